"""Quantizing into a Hugging Face folder, in the layouts of compressed-tensors."""
