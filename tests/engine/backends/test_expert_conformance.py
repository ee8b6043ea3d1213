"""Routing and experts, on every backend, against the NumPy reference."""

import numpy as np
import pytest
from layerline.engine.graph import ops
from layerline.engine.graph.batch import Batch, Chunk
from layerline.engine.graph.formats import (
    F16,
    F32,
    FORMATS,
    I2_S,
    I32,
    Q4_0,
    Q4_K,
    Q6_K,
    Q8_0,
)
from layerline.engine.graph.program import Program

from support.conformance import (
    F32_ROUNDING,
    LIMITS,
    assert_conforms,
    matmul_tolerance,
)
from support.numbers import NATIVE_BACKENDS, RandomTensors, backend, prompt

pytestmark = pytest.mark.parametrize("name", NATIVE_BACKENDS)


def experts_program(
    tensors,
    formats,
    count,
    used,
    width=256,
    inner=256,
    has_shared=False,
    gains=(2, 3),
    has_gate=True,
    is_affine=False,
    **options,
):
    """Scores are the first columns of x, exactly, so that no rounding changes the routing."""
    x, scores = ops.Buffer("x", width), ops.Buffer("scores", count + has_shared)
    picker = tensors.add_stored(np.eye(scores.width, width, dtype=np.float32), F32, (width, scores.width))
    *gate_formats, down_format = formats

    def projection(columns, rows, fmt):
        affine = (tensors.floats(-1, 1, rows, count), tensors.floats(0.5, 2, count)) if is_affine else ()
        return ops.Projection(tensors.experts(columns, rows, count, fmt), *affine)

    gate_and_up = tuple(projection(width, (1 + has_gate) * inner // len(gate_formats), fmt) for fmt in gate_formats)
    normed, shared = ops.Buffer("normed", width), ops.Buffer("shared", width) if has_shared else None
    scratch = ops.Buffer("gated", used * inner), ops.Buffer("results", used * width)
    steps = [ops.Matmul(x, (ops.Projection(picker),), scores), ops.Norm(x, tensors.floats(*gains, width), 0.0, normed)]
    if shared:
        steps.append(ops.Matmul(normed, (ops.Projection(tensors.matrix(width, width, F16)),), shared))
    down = projection(inner, width, down_format)
    routes = ops.Buffer("routes", 2 * used + has_shared)
    steps.append(ops.Route(scores, used, routes, has_shared))
    steps.append(ops.ExpertFfn(normed, routes, gate_and_up, down, x, *scratch, shared, **options))
    return Program(tuple(steps), x, x)


@pytest.mark.parametrize(
    ("formats", "count", "used", "shape"),
    [
        ((F16, F16, F16), 8, 2, {"width": 96, "inner": 32}),
        ((F16, F16), 130, 8, {"width": 160, "inner": 64, "has_shared": True}),
        ((Q4_K, Q4_K, Q6_K), 5, 3, {"width": 512}),
        ((Q8_0, F16, Q4_0), 3, 3, {"width": 288, "inner": 96, "activation": ops.Activation.SQUARED_RELU}),
        ((Q8_0, Q8_0), 2, 1, {"inner": 1056, "activation": ops.Activation.GELU}),
        ((I2_S, FORMATS["IQ3_S"], I2_S), 4, 2, {}),
        (
            (FORMATS["MXFP4"],) * 3,
            6,
            2,
            {"width": 288, "inner": 96, "is_affine": True, "activation": ops.Activation.CLAMPED_SWIGLU},
        ),
        ((F16, F16), 5, 2, {"width": 96, "inner": 64, "is_affine": True, "accumulate": False}),
        ((Q8_0, F16, Q8_0), 5, 2, {"width": 96, "inner": 64, "is_affine": True}),
        (
            (F16, F16),
            26,
            22,
            {"width": 64, "inner": 96, "has_gate": False, "is_affine": True, "activation": ops.Activation.SQUARED_RELU},
        ),
    ],
    ids=[
        "dense",
        "fused and shared",
        "K-quants",
        "mixed",
        "few experts",
        "grids",
        "biases",
        "replaces",
        "mixed with biases",
        "no gate",
    ],
)
def test_experts(name, formats, count, used, shape):
    tensors = RandomTensors()
    program = experts_program(tensors, formats, count, used, **shape)
    tolerance = 3 * matmul_tolerance(name, *formats)
    assert_conforms(name, program, tensors, map(prompt, [1, 2, 13, 200, 3]), tolerance, is_coarse=True)


@pytest.mark.parametrize(("count", "used", "gates_shared"), [(4, 4, False), (130, 8, True), (300, 16, True)])
def test_route(name, count, used, gates_shared):
    scores, routes = ops.Buffer("scores", count + gates_shared), ops.Buffer("routes", 2 * used + gates_shared)
    program = Program((ops.Route(scores, used, routes, gates_shared),), scores, routes)
    tested, reference = (backend(which).compile(program, RandomTensors(), LIMITS) for which in (name, "reference"))
    for rows in 1, 70:
        hidden = np.random.default_rng(rows).integers(-40, 40, (rows, scores.width)).astype(np.float32) / 8  # ties
        assert np.allclose(tested.run(prompt(rows), hidden), reference.run(prompt(rows), hidden), 0, 1e-5)
    tested.close()


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(
    "gating",
    [
        ops.Gating(normalizes=False, scale=2.5),
        ops.Gating(ops.Score.SIGMOID, scale=1.8),
        ops.Gating(groups=8, used_groups=3),
        ops.Gating(ops.Score.SIGMOID, False, 1, 4, 2),
        ops.Gating(ops.Score.ROOT_OF_SOFTPLUS, scale=1.5),
    ],
    ids=["softmax of all", "sigmoid", "groups", "sigmoid in groups", "root of softplus"],
)
def test_route_gatings(name, gating, has_bias):
    tensors, scores, routes = RandomTensors(), ops.Buffer("scores", 160), ops.Buffer("routes", 12)
    op = ops.Route(scores, 6, routes, gating=gating, bias=tensors.floats(0, 0.1, 160) if has_bias else None)
    tested, reference = (
        backend(which).compile(Program((op,), scores, routes), tensors, LIMITS) for which in (name, "reference")
    )
    for rows in 1, 70:
        hidden = tensors.random.standard_normal((rows, 160), np.float32)
        assert np.allclose(tested.run(prompt(rows), hidden), reference.run(prompt(rows), hidden), 0, 1e-5)
    hidden[1] = np.nan
    chosen, shares = tested.run(prompt(70), hidden)[1].reshape(6, 2).T
    assert len(set(chosen) & set(range(160))) == 6
    assert np.isnan(shares).all()
    tested.close()


@pytest.mark.parametrize("score", ops.Score, ids=lambda score: score.name)
def test_route_by_a_table_that_may_name_an_expert_twice(name, score):
    tensors, scores, routes = RandomTensors(), ops.Buffer("scores", 40), ops.Buffer("routes", 12)
    table = tensors.add_stored(tensors.random.integers(40, size=(90, 6), dtype=np.int32), I32, (6, 90))
    program = Program((ops.Route(scores, 6, routes, gating=ops.Gating(score, scale=1.5), table=table),), scores, routes)
    batches = [Batch.of([Chunk(0, tokens, 0, range(3))]) for tokens in (range(90), [89])]
    assert_conforms(name, program, tensors, batches, F32_ROUNDING)


def test_experts_let_nan_through_in_its_own_row(name):
    tensors, hidden = RandomTensors(), np.ones((2, 256), np.float32)
    hidden[1, 3] = np.nan
    result = backend(name).compile(experts_program(tensors, (Q8_0, Q8_0), 8, 2), tensors, LIMITS).run(prompt(2), hidden)
    assert np.isfinite(result[0]).all()
    assert np.isnan(result[1]).all()


@pytest.mark.parametrize("gains", [(500, 900), (1e5, 2e5)], ids=["large inside", "large inputs"])
def test_experts_of_values_beyond_f16(name, gains):
    tensors = RandomTensors()
    program = experts_program(tensors, (Q8_0, Q8_0), 6, 2, width=96, inner=64, gains=gains)
    tolerance = 4 * matmul_tolerance(name, Q8_0)
    assert_conforms(name, program, tensors, map(prompt, [1, 13, 200, 64]), tolerance, is_coarse=True)
