"""Speculative decoding: a cheap drafter proposes several tokens, and one step verifies them all.

A draft token is accepted only if it is the very token that the model samples there, so answers are those of plain
decoding.
"""
