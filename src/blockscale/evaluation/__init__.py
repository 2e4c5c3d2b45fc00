"""Perplexity, divergence and activation statistics."""
