"""What each range of a model's layers needs, from the header alone."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...engine.backends.names import row_step
from ...engine.graph.footprint import encoder_bytes, expert_cache_bytes, footprint
from ...engine.graph.ops import Op
from ...engine.graph.program import Program
from ...engine.kv_cache.sliding_window import window_pool_pages
from ...engine.kv_cache.streaming import ENDLESS
from ...engine.models import Family
from ...engine.runtime.expert_cache import pool_sizes
from ...engine.runtime.offload import Overrides, blocks_of, is_overridden
from .supply import Node

LEAST_STATES = 4  # slots of recurrent state that a stage must have room for; each running request takes one

Table = NDArray[np.float64]  # [first layer, last layer + 1]; meaningful above the diagonal


class Needs(NamedTuple):
    """In bytes."""

    weights: Table
    page: Table  # of the full cache group
    window_page: Table  # of the sliding-window group
    read: Table  # for one token, without the output head
    head: Table  # read by the output head
    state: Table  # one slot

    @property
    def fixed(self) -> Table:
        """Whatever the size of the cache."""
        return self.weights + LEAST_STATES * self.state


class Demand:
    def __init__(self, family: Family) -> None:
        self.layers, self.trained_context, self.width = family.layers, family.most_cache_tokens, family.carried.width
        self.features, self.sinks = family.features, family.sinks
        self.lengths = np.arange(self.layers + 1)[None, :] - np.arange(self.layers + 1)[:, None]
        cuts = [cut in family.legal_cuts for cut in range(self.layers + 1)]
        self.is_legal = np.outer(cuts, cuts) & (self.lengths > 0)
        encoder = family.projector.programs.items() if family.projector else ()
        self.encoder_bytes = sum(encoder_bytes(program, limits, 1) for program, limits in encoder)
        self.check_range, self.step_rows = family.check_range, family.step_rows
        self.takes_whole_texts = family.takes_whole_texts
        self._family, whole = family, family.program(range(family.layers))
        self._parts = family.parts(range(family.layers))
        if family.features.expert_cache:
            pool_sizes(whole, family.features.expert_cache)  # refuses what is too small
        self.scratch = cache(lambda rows: footprint(whole, family.step_rows(rows)).scratch)
        self.window = footprint(whole, 0).window
        self._needs = cache(self._count_needs)
        self.total = self._needs((), False, 1)

    def request_tokens(self, context: int) -> int:
        """How long a request may be, if it can have that much of the cache."""
        return ENDLESS if self.sinks else context

    def least_window_pages(self, pages: int) -> int:
        """That must come with a full pool of so many pages."""
        return min(pages, window_pool_pages(self.window))

    def cache_bytes(self, needs: Needs, pages: int, window_pages: int | None = None) -> Table:
        windows = self.least_window_pages(pages) if window_pages is None else window_pages
        return pages * needs.page + windows * needs.window_page

    def pages_within(self, needs: Needs, memory: Table) -> Table:
        """The inverse of `cache_bytes`."""
        windows = window_pool_pages(self.window) * needs.window_page
        both = memory // np.maximum(needs.page + needs.window_page, 1e-9)
        return np.maximum(both, (memory - windows) // np.maximum(needs.page, 1e-9))

    def shares(self, node: Node) -> list[tuple[Node, Needs]]:
        """The devices that carry a stage on `node`, and what each of them carries."""
        own = node, self._needs(node.overrides, False, row_step(node.backend))
        return [own, (node.helper, self._needs(node.overrides, True, 1))] if node.helper else [own]

    def _count_needs(self, overrides: Overrides, offloaded: bool, step: int) -> Needs:
        family, count = self._family, self.layers

        def part(ops: Sequence[Op]) -> Program:
            blocks = (block for block in blocks_of(ops, family.carried) if is_overridden(block, overrides) == offloaded)
            return Program(tuple(op for block in blocks for op in block), family.carried, family.carried)

        embedding, *layers, output = (footprint(part(ops), 0, step) for ops in self._parts)
        head = np.zeros((count + 1, count + 1))
        head[:, count] = output.weights
        weights = _range_sums([layer.weights for layer in layers]) + head
        weights[0] += embedding.weights
        whole = family.program(range(count))
        weights[0, count] = footprint(part(whole.ops), 0, step).weights  # a tied embedding counts once
        for program, limits in family.projector.programs.items() if family.projector else ():
            weights[0] += encoder_bytes(program, limits, step) * (is_overridden(program.ops, overrides) == offloaded)
        if size := expert_cache_bytes(whole, self.features.expert_cache, step):
            weights -= np.maximum(0, _range_sums([layer.experts for layer in layers]) - size)
        sizes = ((one.page, one.window_page, one.read, one.state) for one in layers)
        page, window_page, read, state = map(_range_sums, zip(*sizes, strict=True))
        return Needs(weights, page, window_page, read, head, state)


def _range_sums(values: Sequence[int]) -> Table:
    before = np.cumsum([0, *values], dtype=np.float64)
    return before[None, :] - before[:, None]
