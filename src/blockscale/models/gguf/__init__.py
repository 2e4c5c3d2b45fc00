"""A GGUF's keys and tensors: translated, split, pruned and checked."""
