"""Tokens, keys, and finding the CA that they name."""
