"""What a model is: how its checkpoint maps to GGUF, and the function that it computes."""
