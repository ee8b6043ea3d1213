"""Chooses who holds which layers. Pure functions of plain data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from ..engine.batch import PAGE_TOKENS, pages_for
from ..engine.errors import LayerlineError, ModelError
from ..engine.footprint import DEFAULT_CONTEXT_CAP, MIN_CONTEXT, fit_context, footprint
from ..engine.models import Family
from ..engine.ops import Program
from ..engine.units import format_size
from .policy import ModelPolicy

HOP_SECONDS = 0.0005  # from one worker to the next, on a local network
_HEAD_SHARE = 0.5  # the output head works for every decoded token, but hardly at all during prefill

Table = NDArray[np.float64]  # [first layer, last layer + 1]; infinite where that is no range


class NotYetError(LayerlineError):
    """More workers could change this."""


@dataclass(frozen=True)
class Offer:
    worker: str
    memory: int
    speed: float  # bytes of weights a second
    rows: int  # the most that a step may have


@dataclass(frozen=True)
class Demand:
    """What each range of a model's layers needs."""

    layers: int
    trained_context: int
    weight_bytes: Table
    page_bytes: Table
    read_bytes: Table  # for one token
    scratch_bytes: Callable[[int], int]  # by rows in a step

    @classmethod
    def of(cls, family: Family) -> "Demand":
        count = family.layers
        layers = [Program(tuple(family.layer(index)), family.hidden, family.hidden) for index in range(count)]
        needs = [footprint(layer, 0) for layer in layers]
        weights, pages = _range_sums([need.weights for need in needs]), _range_sums([need.page for need in needs])
        read = weights.copy()
        head = footprint(Program(tuple(family.head()), family.hidden, family.logits), 0).weights
        whole = family.program(range(count))
        weights[0] += family.embedding.nbytes
        weights[:, count] += head
        weights[0, count] = footprint(whole, 0).weights  # a tied embedding is held once
        read[:, count] += head * _HEAD_SHARE
        return cls(count, family.trained_context, weights, pages, read, lambda rows: footprint(whole, rows).scratch)


@dataclass(frozen=True)
class Placement:
    stages: tuple[tuple[str, range], ...]  # (worker, layers)
    context: int
    pages: int


def check_policy(demand: Demand, model: ModelPolicy) -> None:
    """Refuses what no fleet could carry out."""
    fit_context(demand.trained_context, model.context, room=demand.trained_context)
    if model.stages and (end := model.stages[-1].layers[1]) != demand.layers - 1:
        raise ModelError(
            f"the pinned stages end at layer {end}: make them end at {demand.layers - 1}, the model's last"
        )


def place(demand: Demand, model: ModelPolicy, offers: Sequence[Offer], use_all: bool = False) -> Placement:
    """With `use_all`, every worker gets layers, in the order given."""
    if model.stages:
        split = _pinned_splitter(demand, model, offers)
    elif not offers:
        raise NotYetError("no worker has joined: start one with `layerline worker`")
    elif use_all and len(offers) > demand.layers:
        raise ModelError(f"the model has only {demand.layers} layers: use at most that many workers")
    else:
        ordered = offers if use_all else sorted(offers, key=lambda offer: (-offer.speed, offer.worker))
        split = _best_splitter(demand, ordered, use_all or model.goal == "throughput", use_all)

    # The longest context that fits comes first; then the pool grows as far as that same split has room.
    least = pages_for(model.cache_tokens or model.context or min(MIN_CONTEXT, demand.trained_context))
    most = pages_for(model.cache_tokens or model.context or min(DEFAULT_CONTEXT_CAP, demand.trained_context))
    if split(least) is None:
        raise NotYetError(_shortfall(demand, offers, least, _most_pages(split, 0, least)))
    pages = _most_pages(split, least, most)
    stages = split(pages) or ()
    context = model.context or min(demand.trained_context, DEFAULT_CONTEXT_CAP, pages * PAGE_TOKENS)
    if not model.cache_tokens:
        room = min(_room(demand, offer, stages) for offer in offers)
        pages = max(pages, int(min(room, pages_for(DEFAULT_CONTEXT_CAP))))
    return Placement(stages, context, pages)


Stages = tuple[tuple[str, range], ...]
Splitter = Callable[[int], Stages | None]  # the stages for a pool of so many pages, if it fits


def _pinned_splitter(demand: Demand, model: ModelPolicy, offers: Sequence[Offer]) -> Splitter:
    stages = tuple((stage.worker, range(stage.layers[0], stage.layers[1] + 1)) for stage in model.stages)
    if absent := sorted({worker for worker, _ in stages} - {offer.worker for offer in offers}):
        raise NotYetError(f"the pinned worker {absent[0]} has not joined: start it with --name {absent[0]}")
    room = min(_room(demand, offer, stages) for offer in offers)
    return lambda pages: stages if pages <= room else None


def _best_splitter(demand: Demand, offers: Sequence[Offer], level: bool, use_all: bool) -> Splitter:
    """`level` minimises the slowest stage's time; otherwise the sum of all stages' times is minimised."""
    scratch = {rows: demand.scratch_bytes(rows) for rows in {offer.rows for offer in offers}}
    join = np.maximum if level else np.add

    def split(pages: int) -> Stages | None:
        memory = demand.weight_bytes + max(pages, 1) * demand.page_bytes
        best = np.full(demand.layers + 1, np.inf)  # by how many layers the workers so far hold
        best[0], starts = 0, []
        for offer in offers:
            fits = memory + scratch[offer.rows] <= offer.memory
            costs = join(best[:, None], np.where(fits, demand.read_bytes / offer.speed + HOP_SECONDS, np.inf))
            is_used = use_all | (costs.min(axis=0) < best)
            starts.append(np.where(is_used, costs.argmin(axis=0), np.arange(len(best))))
            best = np.where(is_used, costs.min(axis=0), best)
        if best[-1] == np.inf:
            return None
        cuts = [demand.layers]
        for start in reversed(starts):
            cuts.insert(0, int(start[cuts[0]]))
        ranges = (range(*ends) for ends in pairwise(cuts))
        return tuple((offer.worker, layers) for offer, layers in zip(offers, ranges, strict=True) if layers)

    return split


def _room(demand: Demand, offer: Offer, stages: Stages) -> float:
    """For how many pages a worker has memory, beside the weights of its stages."""
    held = [(layers.start, layers.stop) for worker, layers in stages if worker == offer.worker]
    if not held:
        return np.inf
    fixed = sum(demand.weight_bytes[ends] + demand.scratch_bytes(offer.rows) for ends in held)
    return (offer.memory - fixed) // sum(demand.page_bytes[ends] for ends in held)


def _most_pages(split: Splitter, low: int, high: int) -> int:
    """`low` is returned if nothing above it fits."""
    if split(high) is not None:
        return high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if split(middle) is not None else (low, middle)
    return low


def _shortfall(demand: Demand, offers: Sequence[Offer], pages: int, fitting_pages: int) -> str:
    needed = demand.weight_bytes[0, -1] + pages * demand.page_bytes[0, -1]
    needed += sum(demand.scratch_bytes(offer.rows) for offer in offers)
    offered = sum(offer.memory for offer in offers)
    tokens = fitting_pages * PAGE_TOKENS
    remedy = f"use a context of {tokens} or less" if tokens >= MIN_CONTEXT else "use a smaller quantization"
    cause = "" if needed > offered else ", but not where the layers have to go"
    return (
        f"the model does not fit: with {pages * PAGE_TOKENS} tokens of cache it needs {format_size(needed)}, "
        f"and the workers offer {format_size(offered)}{cause}: add a worker, or {remedy}"
    )


def _range_sums(values: Sequence[int]) -> Table:
    before = np.cumsum([0, *values], dtype=np.float64)
    sums = before[None, :] - before[:, None]
    sums[np.tril_indices(len(before))] = np.inf
    return sums
