"""Decide a quantization, then carry it out."""
