"""Quantizing into a Hugging Face folder."""
