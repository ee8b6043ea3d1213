"""Converts Hugging Face models to GGUF, and GGUF files to another weight format."""
