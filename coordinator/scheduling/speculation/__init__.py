"""Speculative decoding: guess several tokens, and have one lap check them all.

A guess is kept only if it is the very token that the model samples there, so answers are those of plain decoding.
"""
