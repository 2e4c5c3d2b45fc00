"""Fit a model's rounded weights to its own activations. This gives tensors, and writes no output."""
