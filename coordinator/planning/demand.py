"""What each range of a model's layers needs, from the header alone."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...engine.backends.names import row_step
from ...engine.graph.batch import Limits
from ...engine.graph.footprint import encoder_bytes, expert_cache_bytes, footprint
from ...engine.graph.ops import ExpertFfn, Op
from ...engine.graph.program import Program
from ...engine.graph.work import attention_work, product_work
from ...engine.kv_cache.sliding_window import window_pool_pages
from ...engine.kv_cache.streaming import ENDLESS
from ...engine.models import Family
from ...engine.models.draft_head import usable_draft_head
from ...engine.runtime.expert_cache import pool_sizes
from ...engine.runtime.offload import Overrides, blocks_of, experts_in_ram, is_overridden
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
        self.family, self.features, self.sinks = family, family.features, family.sinks
        self.lengths = np.arange(self.layers + 1)[None, :] - np.arange(self.layers + 1)[:, None]
        cuts = [cut in family.legal_cuts for cut in range(self.layers + 1)]
        self.is_legal = np.outer(cuts, cuts) & (self.lengths > 0)
        encoder = family.projector.programs.items() if family.projector else ()
        self.encoder_bytes = sum(encoder_bytes(program, limits, 1) for program, limits in encoder)
        self.check_range, self.step_rows = family.check_range, family.step_rows
        self.takes_whole_texts = family.takes_whole_texts
        whole = family.program(range(family.layers))
        self._parts = family.parts(range(family.layers))
        layers = self._parts[1:-1]
        if family.features.expert_cache:
            pool_sizes(whole.ops, family.features.expert_cache)  # refuses what is too small
        self.scratch = cache(lambda rows: footprint(whole, family.step_rows(rows)).scratch)
        self.output_bytes = sum(buffer.width * 6 for buffer in whole.buffers if buffer.per_output)  # of one row
        self.window = footprint(whole, 0).window
        self._needs = cache(self._count_needs)
        self.total = self._needs((), False, 1, True)
        self.experts = cache(self._count_experts)
        self.overridden_experts = cache(self._overridden_experts)
        self.attention_work = cache(lambda tokens: range_sums([attention_work(ops, tokens) for ops in layers]))
        self._draft_head, self._head_needs = usable_draft_head(family), cache(self._count_head_needs)
        self.product_work = range_sums([product_work(ops) for ops in layers])

    def request_tokens(self, context: int) -> int:
        """How long a request may be, if it can have that much of the cache."""
        return ENDLESS if self.sinks else context

    def more_outputs(self, running: int) -> int:
        """The bytes that so many requests at once take beyond `scratch`."""
        return max(0, running - Limits.sequences) * self.output_bytes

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

    def draft_head_bytes(self, node: Node, layers: range, pages: int, window_pages: int) -> int:
        """What the draft head adds to a last stage. 0 if there is none, or if that stage cannot run it."""
        head = self._draft_head
        if not head or layers.start > head.first_layer or node.helper or self.features.expert_cache:
            return 0
        fixed, page, window_page = self._head_needs(layers.start == 0, node.rows, row_step(node.backend))
        return fixed + pages * page + window_pages * window_page

    def shares(self, node: Node) -> list[tuple[Node, Needs]]:
        """The devices that carry a stage on `node`, and what each of them carries."""
        step, ram_layers = row_step(node.backend), self.ram_layers(node)
        if not node.helper:
            return [(node, self._needs(node.overrides, False, step, True))]
        own, helper = (self._needs(node.overrides, *side, not ram_layers) for side in ((False, step), (True, 1)))
        if ram_layers:
            is_moved = np.isin(np.arange(self.layers), ram_layers)
            (left, left_read), (kept, kept_read) = (
                [range_sums(sizes * is_moved) for sizes in self.experts(one)] for one in (step, 1)
            )
            buffers = (left > 0) * self.stream_bytes(node)
            own = own._replace(weights=own.weights - left + buffers, read=own.read - left_read)
            held = np.minimum(kept, self.features.expert_cache or np.inf)
            helper = helper._replace(weights=helper.weights + held, read=helper.read + kept_read)
        return [(node, own), (node.helper, helper)]

    def ram_layers(self, node: Node) -> tuple[int, ...]:
        """Whose experts are in host memory, while the rest of them is on the GPU."""
        return node.ram_layers or self.overridden_experts(node.overrides)

    def ram_layers_among(self, node: Node, layers: range) -> list[int]:
        return [layer for layer in self.ram_layers(node) if layer in layers]

    def stream_bytes(self, node: Node) -> float:
        """On the GPU: one layer's experts as they arrive, and another's as they are multiplied."""
        return node.streams * float(self.experts(1)[0].max() + self.experts(row_step(node.backend))[0].max())

    def uncached(self, node: Node) -> Needs:
        """With every expert on the device, whatever `expert_cache` says."""
        return self._needs((), False, row_step(node.backend), False)

    def _count_head_needs(self, is_first: bool, rows: int, step: int) -> tuple[int, int, int]:
        """(weights and scratch, a page, a window's page). It shares the output matrix, and perhaps the embedding."""
        assert self._draft_head
        family, head = self.family, self._draft_head
        stage = family.program(range(0 if is_first else head.first_layer, self.layers))
        whole = replace(stage, ops=(*stage.ops, *head.store.ops, *head.draft.ops))
        less, more = (footprint(program, family.step_rows(rows), step) for program in (stage, whole))
        fixed = more.weights + more.scratch - less.weights - less.scratch
        return fixed, more.page - less.page, more.window_page - less.window_page

    def _count_experts(self, step: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """By layer: (the bytes of all its experts, and of those that one token reads)"""
        routed = (tuple(op for op in ops if isinstance(op, ExpertFfn)) for ops in self._parts[1:-1])
        sizes = [footprint(Program(ops, None, self.family.carried), 0, step) for ops in routed]
        held, idle = np.array([(size.experts, size.idle) for size in sizes], np.float64).T
        return held, held - idle

    def _overridden_experts(self, overrides: Overrides) -> tuple[int, ...]:
        blocks = (blocks_of(ops, self.family.carried) for ops in self._parts[1:-1] if overrides)
        return tuple(at for at, own in enumerate(blocks) if any(experts_in_ram(block, overrides) for block in own))

    def _count_needs(self, overrides: Overrides, offloaded: bool, step: int, is_cached: bool) -> Needs:
        family, count = self.family, self.layers

        def part(ops: Sequence[Op]) -> Program:
            blocks = (block for block in blocks_of(ops, family.carried) if is_overridden(block, overrides) == offloaded)
            return Program(tuple(op for block in blocks for op in block), family.carried, family.carried)

        embedding, *layers, output = (footprint(part(ops), 0, step) for ops in self._parts)
        head = np.zeros((count + 1, count + 1))
        head[:, count] = output.weights
        weights = range_sums([layer.weights for layer in layers]) + head
        weights[0] += embedding.weights
        whole = family.program(range(count))
        weights[0, count] = footprint(part(whole.ops), 0, step).weights  # a tied embedding counts once
        for program, limits in family.projector.programs.items() if family.projector else ():
            weights[0] += encoder_bytes(program, limits, step) * (is_overridden(program.ops, overrides) == offloaded)
        if size := is_cached and expert_cache_bytes(whole, self.features.expert_cache, step):
            weights -= np.maximum(0, range_sums([layer.experts for layer in layers]) - size)
        sizes = ((one.page, one.window_page, one.read, one.state) for one in layers)
        page, window_page, read, state = map(range_sums, zip(*sizes, strict=True))
        return Needs(weights, page, window_page, read, head, state)


def range_sums(values: Iterable[float]) -> Table:
    before = np.cumsum([0, *values], dtype=np.float64)
    return before[None, :] - before[:, None]
