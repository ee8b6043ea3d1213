"""Measures how fast a backend runs a model's layers, before any weights have been fetched."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..backends.base import Backend, Executable
from ..backends.filler_weights import FillerWeights
from ..backends.names import backend_kind, row_step
from ..graph.batch import Batch, Chunk, Limits
from ..graph.footprint import footprint
from ..graph.ops import Attention, Buffer, ExpertFfn, Op, SelectOutputs
from ..graph.program import Program
from ..graph.work import attention_work, product_work
from ..kv_cache.pages import PAGE_TOKENS, pages_for
from ..models import Family
from .host_experts import cpu_rows
from .offload import OffloadingBackend, expert_overrides

GROUP_ROWS = 8  # a typical decode group

_SECONDS = {1: 0.25, GROUP_ROWS: 0.15}  # by rows; long enough to average over a CPU quota's periods
_SAMPLE_SECONDS = 0.008  # of weights at the nominal speed: more than any cache holds
_LEAST_SAMPLE_BYTES = 100 << 20
_MOST_SAMPLE_BYTES = 1 << 30
_MOST_STEPS, _BYTES_FOR_A_STEP = 300, 128 << 10  # the speed of a toy model is not worth as many steps
_ATTENTION_DEPTH = 12  # in steps of a prompt
_INPUTS = 32  # taken in turn, so that the same few experts do not stay in the cache


class Speed(NamedTuple):
    """Of one device on one model, a second. The last three are for prompts, and are 0 where they are not known."""

    single: float  # bytes of weights, in steps of one row
    batched: float  # and of a decode group's rows
    products: float = 0  # multiplications by a weight
    attention: float = 0  # multiplications by a cached key or value
    streamed: float = 0  # bytes of experts, from host memory to a GPU


def measure_speed(
    backend: OffloadingBackend, family: Family, memory: int, has_host: bool = False, layers: Sequence[int] = ()
) -> Speed:
    """`has_host` is for a GPU that may keep experts in host memory. If given, only `layers` can run."""
    layers = layers or range(family.layers)
    layer_bytes = footprint(_layers(family, 1, layers[0]), 0).total(0)
    if layer_bytes > memory:
        return Speed(backend.nominal_speed, backend.nominal_speed)  # it will hold no layer anyway
    rows = _prompt_rows(backend, family, memory - layer_bytes)
    wanted = min(max(backend.nominal_speed * _SAMPLE_SECONDS, _LEAST_SAMPLE_BYTES), _MOST_SAMPLE_BYTES, memory * 0.6)
    if backend.device.is_software:  # it is bound by its arithmetic, so one layer will do
        wanted = 0
    consecutive = sum(layer == layers[0] + index for index, layer in enumerate(layers))
    program = _layers(family, min(consecutive, max(1, int(wanted // layer_bytes))), layers[0])
    context = max(64, rows)
    limits = Limits(max(2 * GROUP_ROWS, pages_for(rows)), context, rows, GROUP_ROWS, GROUP_ROWS)
    size = footprint(program, 0).read
    steps = min(_MOST_STEPS, max(_INPUTS, size // _BYTES_FOR_A_STEP))
    with closing(backend.compile(program, FillerWeights(), limits)) as executable:
        single, batched = (_step_seconds(executable, count, family.carried.width, steps) for count in _SECONDS)
        seconds = _prompt_seconds(backend, executable, program, rows, 0)
    attention = _attention_speed(backend, family, rows, memory)
    if attention:
        seconds = max(seconds / 2, seconds - attention_work(program.ops, rows) / attention)
    streamed = _streaming_speed(backend, family, memory) if has_host else 0
    return Speed(size / single, size / batched, rows * product_work(program.ops) / seconds, attention, streamed)


def _layers(family: Family, count: int, first: int = 0) -> Program:
    """Their result has no rows in a step with no outputs, so that none is fetched."""
    ops = tuple(op for index in range(first, first + count) for op in family.layer(index))
    return _without_result(ops, family.carried, family.carried)


def _without_result(ops: tuple[Op, ...], given: Buffer, last: Buffer) -> Program:
    result = Buffer("selected", last.width, per_output=True)
    return Program((*ops, SelectOutputs(last, result)), given, result, carried=given)


def _prompt_rows(backend: Backend, family: Family, memory: int) -> int:
    """As many as a prompt's steps have, or else as there is room for. A CPU would take long over all of its own."""
    rows = min(backend.max_rows, family.trained_context) // (1 if _is_gpu(backend) else 2)
    while rows >= 2 * GROUP_ROWS and footprint(_layers(family, 1), rows).scratch > memory * 0.3:
        rows //= 2
    return max(GROUP_ROWS, rows)


def _attention_speed(backend: Backend, family: Family, rows: int, memory: int) -> float:
    """Of the layer that sees furthest back."""
    ops = [op for op in family.program(range(family.layers)).ops if isinstance(op, Attention) and not op.cache.sinks]
    if not (ops := list(filter(backend.supports, ops))):
        return 0
    op = replace(min(ops, key=lambda op: op.window > 0), window=0)
    pages = min(pages_for(_ATTENTION_DEPTH * rows), int(memory * 0.5) // op.cache.page_bytes)
    if (position := pages * PAGE_TOKENS - rows) < 0:
        return 0
    program = _without_result((op,), op.qkv, op.out)
    with closing(backend.compile(program, FillerWeights(), Limits(pages, position + rows, rows, 1))) as executable:
        seconds = _prompt_seconds(backend, executable, program, rows, position)
    return (attention_work([op], position + rows) - attention_work([op], position)) / seconds


def _streaming_speed(backend: OffloadingBackend, family: Family, memory: int) -> float:
    """In the shortest step that streams a layer's experts, which is hardly more than their transfer."""
    layer = family.layers - 1
    program = _layers(family, 1, layer)
    routed = [op for op in program.ops if isinstance(op, ExpertFfn)]
    if not routed:
        return 0
    rows = cpu_rows(routed) + 1
    needs = footprint(program, rows, row_step(backend.device.backend))
    if needs.total(pages_for(rows)) + needs.experts > memory:
        return 0
    limits, offloading = Limits(pages_for(rows), rows, rows, 1, 1), backend.with_overrides(expert_overrides([layer]))
    with closing(offloading.compile(program, FillerWeights(), limits)) as executable:
        return footprint(program, 0).experts / _prompt_seconds(backend, executable, program, rows, 0)


def _prompt_seconds(backend: Backend, executable: Executable, program: Program, rows: int, position: int) -> float:
    """The first run meets fresh memory, and on a GPU records the step and takes its input. A slow CPU has no other."""
    assert program.input
    state = 0 if program.states else None
    batch = Batch.of([Chunk(0, [0] * rows, position, range(pages_for(position + rows)), 0, state)])
    inputs = np.random.default_rng(0).random((rows, program.input.width), np.float32) - 0.5
    seconds, is_gpu = [], _is_gpu(backend)
    while len(seconds) < 4 and (is_gpu or sum(seconds) < _SECONDS[GROUP_ROWS]):
        started = time.perf_counter()
        executable.run(batch, None if seconds and is_gpu else inputs)
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def _is_gpu(backend: Backend) -> bool:
    return backend_kind(backend.device.backend) not in ("cpu", "reference") and not backend.device.is_software


def _step_seconds(executable: Executable, rows: int, width: int, steps: int) -> float:
    """If the steps end before their time, one interruption would weigh too much in their mean."""
    batch = Batch.of([Chunk(index, [0], 63, [2 * index, 2 * index + 1], 1, index) for index in range(rows)])
    inputs = np.random.default_rng(0).standard_normal((_INPUTS, rows, width), np.float32)
    executable.run(batch, inputs[-1])
    times = [time.perf_counter()]
    for step in range(steps):
        executable.run(batch, inputs[step % _INPUTS])
        times.append(time.perf_counter())
        if (elapsed := times[-1] - times[0]) >= _SECONDS[rows]:
            return elapsed / (step + 1)
    return sorted(np.diff(times).tolist())[steps // 2]
