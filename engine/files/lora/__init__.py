"""Reads LoRA adapters."""
