"""Finds and downloads models on the Hugging Face Hub."""
