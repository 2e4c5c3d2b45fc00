"""From a Hugging Face checkpoint to GGUF's names and metadata, and back."""
