"""GGUF files: headers, values, shards and the forks' numberings."""
