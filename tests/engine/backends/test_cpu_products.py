"""The CPU's kinds of product give the same bits: on stored panels, on expanded chunks, and on AMX."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from ctypes import c_int32

import numpy as np
import pytest
from layerline.engine.arrays import Floats
from layerline.engine.backends.cpu.library import load_library
from layerline.engine.graph import ops
from layerline.engine.graph.batch import Limits
from layerline.engine.graph.formats import ALL_FORMATS, WeightFormat
from layerline.engine.graph.program import Program
from layerline.engine.units import round_up

from support.numbers import CPU_BACKENDS, RandomTensors, backend, prompt

LIMITS = Limits(pages=8, context=256, rows=131, sequences=1)
# Around the counts from which panels are expanded, whole and overlapping AMX tiles, and two groups of tokens.
TOKEN_COUNTS = 6, 7, 11, 12, 13, 24, 35, 49, 96, 131

every_quantized_format = pytest.mark.parametrize(
    "fmt", [fmt for fmt in ALL_FORMATS if fmt.block_values > 1], ids=lambda fmt: fmt.name
)
# One block, and several chunks with a short one at the end.
every_width = pytest.mark.parametrize("columns", [32, 2144])


def products(name: str, fmt: WeightFormat, columns: int, step_tokens: int, tokens: int) -> Floats:
    """Of the first `tokens` rows of one input, in steps of `step_tokens`."""
    columns = round_up(columns, fmt.block_values)
    tensors, x, out = RandomTensors(), ops.Buffer("x", columns), ops.Buffer("out", 45)
    program = Program((ops.Matmul(x, (ops.Projection(tensors.matrix(columns, 45, fmt)),), out),), x, out)
    hidden = tensors.random.standard_normal((tokens, columns), np.float32)
    executable = backend(name).compile(program, tensors, LIMITS)
    steps = [executable.run(prompt(step_tokens), rows).copy() for rows in np.split(hidden, tokens // step_tokens)]
    executable.close()
    return np.concatenate(steps)


@pytest.fixture
def uses_amx() -> Iterator[c_int32]:
    switch = c_int32(0)
    if "avx512" in CPU_BACKENDS:
        with suppress(ValueError):  # built without AMX
            switch = c_int32.in_dll(load_library("avx512"), "uses_amx")
    if not switch.value:
        pytest.skip("needs AMX")
    yield switch
    switch.value = 1


@every_width
@every_quantized_format
@pytest.mark.parametrize("name", CPU_BACKENDS)
def test_tokens_together_get_the_bits_that_each_gets_alone(name: str, fmt: WeightFormat, columns: int) -> None:
    alone = products(name, fmt, columns, 1, max(TOKEN_COUNTS))
    for tokens in TOKEN_COUNTS:
        assert products(name, fmt, columns, tokens, tokens).tobytes() == alone[:tokens].tobytes(), tokens


@every_width
@every_quantized_format
def test_amx_gives_the_bits_of_vnni(uses_amx: c_int32, fmt: WeightFormat, columns: int) -> None:
    for tokens in TOKEN_COUNTS:
        results = set()
        for uses_amx.value in (0, 1):
            results.add(products("avx512", fmt, columns, tokens, tokens).tobytes())
        assert len(results) == 1, tokens


@pytest.mark.usefixtures("uses_amx")
def test_the_environment_turns_amx_off() -> None:
    code = "import ctypes, sys; print(ctypes.c_int32.in_dll(ctypes.CDLL(sys.argv[1]), 'uses_amx').value)"
    command = sys.executable, "-c", code, load_library("avx512")._name
    for setting in "01":
        assert (
            subprocess.check_output(command, env=os.environ | {"LAYERLINE_AMX": setting}, text=True).strip() == setting
        )
