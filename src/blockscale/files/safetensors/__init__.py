"""Hugging Face checkpoints: their folders, and the safetensors files in them."""
