"""Every op of training, on every backend that has them, against the reference."""

from contextlib import closing
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
from layerline.engine.backends import training_workspace
from layerline.engine.graph import training_ops as t
from layerline.engine.graph.formats import ALL_FORMATS, F16, F32, Q4_K, Q8_0
from layerline.engine.graph.ops import Projection
from layerline.engine.graph.rope import Rope
from layerline.engine.graph.training_ops import Curve, LowRank, Rows, Value, View
from layerline.engine.graph.training_program import RowTables, Sizes, TrainingProgram

from support.numbers import CUDA, RandomTensors, backend, squared_error
from support.training import TRAINING_CPUS, pretend_capability

DEVICES = [*TRAINING_CPUS, CUDA]
COUNTS, EXPERTS, USED = [53, 1, 2, 19], 5, 2
SIZES = Sizes(80, 53, used_experts=USED)


def row_tables():
    random, rows = np.random.default_rng(0), sum(COUNTS)
    chosen = np.array([random.permutation([0, 1, 3, 4])[:USED] for _ in range(rows)]).ravel()  # one expert has no jobs
    order, piece = np.argsort(chosen, kind="stable"), np.sort(random.permutation(rows)[:21])
    jobs = np.argsort(order), order // USED, np.searchsorted(chosen[order], np.arange(EXPERTS + 1))
    lists = random.integers(37, size=rows), COUNTS, *jobs, piece, np.r_[0, 36, random.integers(37, size=19)]
    return RowTables(*(np.array(one, np.int32) for one in lists))


class Bench(RandomTensors):
    """Values lie side by side, start out random, and are all compared: so a stray write shows too."""

    def __init__(self):
        super().__init__()
        self.views, self.floats_used, self.loras = [], 0, []

    def value(self, width, rows=Rows.TOKENS, adds=False):
        self.views.append(View.of(Value(len(self.views), width, rows, self.floats_used)))
        self.floats_used += -(-SIZES.rows(rows) * width // 64) * 64
        return self.views[-1]._replace(adds=adds)

    def heads(self, count, size, adds=False):
        """With gaps around each."""
        return View(self.value(8 + 2 * count * size).value, 8, size, count, 2 * size, adds)

    def lora(self, inputs, outputs, rank):
        self.loras.append(
            LowRank(("",) * len(outputs), inputs, outputs, rank, 0.7, self.loras[-1].end if self.loras else 0)
        )
        return self.loras[-1]

    def results(self, ops, device):
        program = TrainingProgram(tuple(ops), SIZES, self.floats_used, 0, tuple(self.loras))
        tables, random = row_tables(), np.random.default_rng(1)
        with closing(backend(device).compile_training(program, self)) as compiled:
            compiled.set_parameters(random.normal(0, 0.1, program.parameters).astype(np.float32))
            for view in self.views:
                compiled.write(view, 0, random.standard_normal((SIZES.rows(view.value.rows), view.width), np.float32))
            compiled.run(range(len(ops)), 0, tables)
            values = [compiled.read(view, 0, SIZES.rows(view.value.rows)) for view in self.views]
            gradients = compiled.take_gradients()
            assert not compiled.take_gradients().any()
        return values + [matrix for lora in self.loras for pair in lora.matrices(gradients) for matrix in pair]

    def check(self, ops, device, tolerance=1e-11):
        pairs = zip(self.results(ops, device), self.results(ops, "reference"), strict=True)
        for index, (actual, expected) in enumerate(pairs):
            assert squared_error(actual, expected) < tolerance, index


def products(bench, fmt=Q8_0, rank=3):
    inputs, outputs = (
        256 + max(32, fmt.block_values) * (fmt.block_values > 1) + 7 * (fmt.block_values == 1),
        (150, 1, 40),
    )
    parts = [Projection(bench.matrix(inputs, rows, fmt)) for rows in outputs]
    parts = replace(parts[0], bias=bench.vector(150)), parts[1], replace(parts[2], scale=bench.vector(1), factor=2)
    x, dy, lora = bench.value(inputs), bench.value(191), bench.lora(inputs, outputs, rank)
    return [
        t.Lookup(parts[0].weight, 1.5, bench.value(inputs)),
        t.Linear(x, parts, lora, bench.value(191)),
        t.Linear(bench.value(inputs, Rows.PIECE), parts[2:], None, bench.value(40, Rows.PIECE)),
        t.LinearBackward(x, parts, lora, dy, bench.value(inputs)),
        t.LinearBackward(x, parts, lora, dy, None),
        t.LinearBackward(None, parts, None, dy, bench.value(inputs, adds=True)),
    ]


def experts(bench, fmt=Q8_0):
    part = (Projection(bench.experts(256, 160, EXPERTS, fmt), scale=bench.vector(EXPERTS)),)
    wide, narrow = ([bench.value(width, Rows.JOBS) for _ in range(2)] for width in (256, 160))
    return [t.Linear(wide[0], part, None, narrow[0]), t.LinearBackward(None, part, None, narrow[1], wide[1])]


def norms(bench):
    ops = []
    for count, size, weight in ((3, 48, bench.vector(48)), (1, 1300, bench.vector(1300)), (2, 37, None)):
        x, dy = bench.heads(count, size), bench.heads(count, size)
        ops.append(t.Norm(x, weight, 0.1, 0.7, bench.heads(count, size)))
        ops += [t.NormBackward(x, weight, 0.1, 0.7, dy, bench.heads(count, size, adds)) for adds in (False, True)]
    return ops


def rotations(bench):
    ropes = Rope(48, 500, True), Rope(20, 500, True, attention_factor=1.2), Rope(32, 500, False, 4, 16)
    return [
        t.Rotate(bench.heads(3, 48), rope, back, bench.heads(3, 48, back)) for rope in ropes for back in (False, True)
    ]


def pointwise(bench):
    x, y, dy = (bench.heads(2, 44) for _ in range(3))
    ops = [t.Sum(x, y, bench.vector(1), bench.heads(2, 44, True)), t.Sum(None, None, None, bench.value(1101))]
    for curve in Curve:
        ops += [t.Gate(curve, x, y, bench.heads(2, 44)), t.Gate(curve, bench.value(1), None, bench.value(1))]
        ops.append(t.GateBackward(curve, x, y, dy, bench.heads(2, 44), bench.heads(2, 44, True)))
        ops.append(t.GateBackward(curve, x, None, dy, bench.heads(2, 44, True), None))
    return ops


def moves(bench):
    tokens, jobs, piece = (bench.value(44, rows) for rows in Rows)
    return [
        *(t.Gather(tokens, bench.value(44, rows)) for rows in (Rows.JOBS, Rows.PIECE)),
        *(t.Scatter(x, bench.value(44, adds=adds)) for x in (jobs, piece) for adds in (False, True)),
        t.ScaleRows(jobs, bench.value(1, Rows.JOBS), bench.value(44, Rows.JOBS)),
        t.RowDots(jobs, bench.value(44, Rows.JOBS), bench.value(1, Rows.JOBS)),
        *(t.Convolve(tokens, bench.floats(-1, 1, 4, 44), back, bench.value(44)) for back in (False, True)),
    ]


def losses(bench):
    logits = [(bench.value(width, Rows.PIECE), cap) for width in (37, 1300) for cap in (0, 1.5)]
    return [t.CrossEntropy(x, cap, bench.value(1, Rows.PIECE)) for x, cap in logits]


def attention(bench, heads=4, kv_heads=2, size=48, window=0):
    q, k, v = bench.heads(heads, size), bench.heads(kv_heads, size), bench.heads(kv_heads, size)
    forward = t.Attention(q, k, v, 0.2, window, bench.value(heads * size).grouped(size), bench.value(heads))
    gradients = bench.heads(heads, size), bench.heads(kv_heads, size, True), bench.heads(kv_heads, size)
    return [forward, t.AttentionBackward(forward, bench.value(heads * size).grouped(size), *gradients)]


def delta_rule(bench, size=16):
    q, k, v, out, errors, dy, *wide = (bench.heads(3, size) for _ in range(9))
    b, a, *narrow = (bench.value(3) for _ in range(4))
    forward = t.DeltaRule(q, k, v, b, a, bench.floats(-2, 0, 3), bench.vector(3), out, errors)
    unit_keys = t.Norm(bench.heads(3, size), None, 0, size**-0.5, k)
    return [unit_keys, forward, t.DeltaRuleBackward(forward, dy, *wide, *narrow)]


IN_F32 = norms, rotations, pointwise, moves, losses


def test_no_op_is_left_out():
    ops = [op for case in (products, experts, attention, delta_rule, *IN_F32) for op in case(Bench())]
    assert set(map(type, ops)) == set(get_args(t.DeviceOp))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", IN_F32)
def test_ops_on_rows(case, device):
    (bench := Bench()).check(case(bench), device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fmt", ALL_FORMATS, ids=lambda fmt: fmt.name)
def test_products_forward_and_backward(fmt, device):
    ops = products(bench := Bench(), fmt)
    bench.check(ops, device, 1e-4 if device == "cuda" or fmt.block_values > 1 else 1e-11)
    if device != "cuda":  # only the forward product rounds its input
        bench.check([op for op in ops if isinstance(op, t.LinearBackward)], device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fmt", [F32, F16, Q4_K], ids=lambda fmt: fmt.name)
def test_products_of_experts(fmt, device):
    (bench := Bench()).check(experts(bench, fmt), device, 1e-4 if device == "cuda" or fmt == Q4_K else 1e-11)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(4, 2, 48, 0), (3, 1, 16, 1), (2, 2, 128, 26), (2, 1, 512, 0)], ids=str)
def test_attention_forward_and_backward(shape, device):
    (bench := Bench()).check(attention(bench, *shape), device, 1e-3 if device == "cuda" else 1e-10)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [16, 128])
def test_the_delta_rule_forward_and_backward(size, device):
    (bench := Bench()).check(delta_rule(bench, size), device, 1e-9)


@pytest.mark.parametrize("device", [CUDA])
@pytest.mark.parametrize("capability", [75, 80])
def test_work_that_is_cut_into_pieces_also_on_a_card_without_bf16(capability, device, monkeypatch):
    pretend_capability(monkeypatch, capability)
    monkeypatch.setattr(training_workspace, "_CUDA_EXPANDED_BYTES", 128 * 512 * 4)
    monkeypatch.setattr(training_workspace, "_CUDA_SCORES", 1)
    bench = Bench()
    ops = [*products(bench, rank=16), *experts(bench), *attention(bench), *attention(bench, window=9)]
    bench.check(ops, device, 1e-3 if capability == 80 else 1e-6)
