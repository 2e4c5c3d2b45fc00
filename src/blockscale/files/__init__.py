"""GGUF, safetensors, imatrix and hub access."""
