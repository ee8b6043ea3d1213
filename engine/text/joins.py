"""Finds every way in which two tokens join to a third. Large vocabularies have millions of cuts to try."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]
Indices = NDArray[np.intp]

_BASE = 0x9E3779B97F4A7C15  # odd, so that it has an inverse modulo 2**64
_GROUP_TEXTS = 4096  # handled at a time, so that the arrays stay in the processor's cache
_SIEVE_BITS = 22


def joins(texts: Sequence[str]) -> list[tuple[str, str]]:
    """All (left, right) of `texts` whose sum is in `texts` too, in the order of that sum. None may be empty.

    Substrings are compared by a 64-bit polynomial hash: with 250,000 texts, one vocabulary in 10**7 has a collision.
    """
    if not texts:
        return []
    groups = [_hashes(texts[start : start + _GROUP_TEXTS]) for start in range(0, len(texts), _GROUP_TEXTS)]
    wholes = np.concatenate([whole for whole, _ in groups])
    order = wholes.argsort()
    known, spellings = wholes[order], np.array(texts, object)[order]
    sieve = np.zeros(1 << _SIEVE_BITS, bool)  # by a hash's top bits: rules most cuts out without a search
    sieve[known >> (64 - _SIEVE_BITS)] = True
    pairs: list[tuple[str, str]] = []
    for _, halves in groups:
        likely = halves[:, sieve[halves >> (64 - _SIEVE_BITS)].all(axis=0)]
        places = known.searchsorted(likely).clip(max=len(known) - 1)
        pairs += zip(*spellings[places[:, (known[places] == likely).all(axis=0)]].tolist(), strict=True)
    return pairs


def _hashes(texts: Sequence[str]) -> tuple[Hashes, Hashes]:
    """[texts] of each whole text, and [2, cuts] of what lies before and after each cut."""
    letters = np.frombuffer("".join(texts).encode("utf-32-le"), np.uint32) + np.uint64(1)
    lengths = np.fromiter(map(len, texts), np.intp, len(texts))
    ends = lengths.cumsum()
    starts = ends - lengths
    powers, inverses = (np.full(len(letters), base, np.uint64).cumprod() for base in (_BASE, pow(_BASE, -1, 2**64)))
    sums = np.concatenate([np.zeros(1, np.uint64), (letters * powers).cumsum()])

    def between(start: Indices, end: Indices) -> Hashes:
        return (sums[end] - sums[start]) * inverses[start] * np.uint64(_BASE)  # which stirs even one letter's top bits

    cuts = np.delete(np.arange(len(letters)), starts)
    halves = between(starts.repeat(lengths - 1), cuts), between(cuts, ends.repeat(lengths - 1))
    return between(starts, ends), np.stack(halves)
