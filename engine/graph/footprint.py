"""How much memory a program needs, worked out from the header alone."""

from dataclasses import dataclass, replace

from ..errors import ModelError
from ..kv_cache.pages import PAGE_TOKENS, CacheGroup
from ..kv_cache.sliding_window import window_pool_pages
from ..units import round_up
from .batch import Limits
from .ops import CONVOLUTION_TAPS, Attention, ExpertFfn
from .program import Program
from .sparse_ops import RowCache
from .tensors import Tensor

DEFAULT_CONTEXT_CAP = 32768
MIN_CONTEXT = 256  # a model that leaves room for less than this does not fit


@dataclass(frozen=True)
class Footprint:
    weights: int
    scratch: int
    page: int  # of every KV cache of the full group together
    window_page: int = 0  # likewise, of the sliding-window group
    window: int = 0  # the longest of that group's windows
    state: int = 0  # a slot of every recurrent state together
    idle: int = 0  # weights of the experts that one token does not use
    experts: int = 0  # and of all the experts

    @property
    def read(self) -> int:
        """Bytes that a decode step streams through, apart from the cache."""
        return self.weights - self.idle + self.state

    def tokens_within(self, memory: int) -> int:
        """How large the cache can be. Negative if even the weights do not fit."""
        free, windows = memory - self.total(0), window_pool_pages(self.window) * self.window_page
        return PAGE_TOKENS * max(free // max(1, self.page + self.window_page), (free - windows) // max(1, self.page))

    def cache_bytes(self, pages: int) -> int:
        return pages * self.page + min(pages, window_pool_pages(self.window)) * self.window_page

    def total(self, pages: int) -> int:
        """For one sequence."""
        return self.weights + self.scratch + self.state + self.cache_bytes(pages)


def footprint(program: Program, rows: int, row_step: int = 1) -> Footprint:
    """On a backend that pads each row of a matrix to a multiple of `row_step` values."""
    # Four bytes for a value, and up to two more for its copy in the form that a matmul reads.
    scratch = sum((Limits.sequences if buffer.per_output else rows) * buffer.width * 6 for buffer in program.buffers)
    held = replace(program, lookup=None) if program.lookup else program
    weights = sum(_held_bytes(tensor, row_step) for tensor in held.tensors)
    page, window_page = (
        sum(cache.page_bytes for cache in program.caches if cache.group == group)
        for group in (CacheGroup.FULL, CacheGroup.WINDOW)
    )
    windows = [op.window for op in program.ops if isinstance(op, Attention) and op.cache.group == CacheGroup.WINDOW]
    windows += [cache.window for cache in program.caches if isinstance(cache, RowCache)]
    state = sum(state.slot_bytes for state in program.states)
    routed = [op for op in program.ops if isinstance(op, ExpertFfn)]
    experts, used = (
        sum(expert_bytes(op, row_step) * getattr(op, number) for op in routed) for number in ("count", "used")
    )
    return Footprint(weights, scratch, page, window_page, max(windows, default=0), state, experts - used, experts)


def encoder_bytes(program: Program, limits: Limits, row_step: int) -> int:
    """All that a program of an image encoder takes."""
    return footprint(program, limits.rows, row_step).total(limits.pages)


def fit_context(trained: int, wanted: int | None, room: int) -> int:
    """The context to use, where memory has `room` for that many tokens of cache."""
    if wanted is not None and not 2 <= wanted <= trained:
        raise ModelError(f"the context is {wanted}: use a value from 2 to {trained}, the model's trained length")
    if room < (wanted or min(trained, MIN_CONTEXT)):
        if wanted and room >= MIN_CONTEXT:
            raise ModelError(f"a context of {wanted} does not fit in memory: use {room} or less, or add a worker")
        raise ModelError("the model does not fit in memory: use a smaller quantization, or add a worker")
    return wanted or min(trained, DEFAULT_CONTEXT_CAP, room)


def expert_tensors(op: ExpertFfn) -> tuple[Tensor, ...]:
    return tuple(part.weight for part in (*op.gate_and_up, op.down))


def expert_bytes(op: ExpertFfn, row_step: int = 1) -> int:
    """Of one expert."""
    return sum(_held_bytes(tensor, row_step) for tensor in expert_tensors(op)) // op.count


def _held_bytes(tensor: Tensor, row_step: int) -> int:
    is_matrix = len(tensor.shape) > 1 and tensor.columns > CONVOLUTION_TAPS
    return tensor.held.nbytes * (round_up(tensor.columns, row_step) if is_matrix else tensor.columns) // tensor.columns


def expert_cache_bytes(program: Program, size: int, row_step: int) -> int:
    """What an expert cache takes, whose `size` does not count the padding."""
    return size * footprint(program, 0, row_step).experts // footprint(program, 0).experts if size else 0
