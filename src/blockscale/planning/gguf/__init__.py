"""Plans for GGUF output."""
