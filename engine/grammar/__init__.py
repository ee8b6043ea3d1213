"""Structured output. Every constraint becomes llguidance's Lark, which the last stage enforces."""
