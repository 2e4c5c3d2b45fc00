"""One file per architecture: how its checkpoint maps to GGUF."""
