"""Looks up each row's n-grams in a table that stays on disk."""

import numpy as np

from ..arrays import Floats
from ..graph.batch import Batch, Limits
from ..graph.ngrams import NgramLookup
from ..graph.tensors import TensorSource, dequantize, map_table
from ..kv_cache.pages import PAGE_TOKENS, CacheGroup


class NgramTable:
    """Keeps the token ids of the full group's pages, so that earlier tokens last and move as their keys do."""

    def __init__(self, lookup: NgramLookup, source: TensorSource, limits: Limits) -> None:
        self._lookup, self._read = lookup, map_table(source, lookup.table)
        self._tokens = np.zeros((sum(limits.pool_size(CacheGroup.FULL)), PAGE_TOKENS), np.int32)

    def embed(self, batch: Batch) -> Floats:
        for group, source, target in batch.copies.tolist():
            if group == CacheGroup.FULL:
                self._tokens[target] = self._tokens[source]
        positions = batch.row_positions[:, None] - np.arange(len(self._lookup.multipliers))
        columns, places = np.divmod(np.maximum(positions, 0), PAGE_TOKENS)
        pages = batch.block_table[batch.row_sequences[:, None], columns, CacheGroup.FULL]
        self._tokens[pages[:, 0], places[:, 0]] = batch.tokens
        latest = np.where(positions < 0, self._lookup.end_token, self._tokens[pages, places])
        stored = self._read(self._lookup.rows(latest).ravel())
        return dequantize(stored, self._lookup.table.format).reshape(batch.rows, -1)
