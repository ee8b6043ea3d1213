"""Model files: reading GGUF, converting to it, and finding a model by name."""
