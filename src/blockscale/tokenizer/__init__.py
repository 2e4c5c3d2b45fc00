"""A checkpoint's tokenizer as GGUF metadata, and that as a working tokenizer with its chat template."""
