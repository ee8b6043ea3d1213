"""Old x86 and ARM processors, under qemu-user. EMULATE_CPUS=1 adds them to the whole numeric suite as well."""

from itertools import pairwise

import numpy as np
import pytest
from layerline.engine.errors import BackendError
from layerline.engine.graph import ops
from layerline.engine.graph.batch import Batch, Chunk, Limits
from layerline.engine.graph.formats import ALL_FORMATS
from layerline.engine.graph.program import Program
from layerline.engine.loaded_model import LoadedModel
from layerline.engine.runtime.stage import Stage

from conftest import TINY_HYBRID
from support.emulated_cpus import EmulatedBackend, emulator, is_available
from support.numbers import RandomTensors, backend, squared_error

LIMITS = Limits(pages=2, context=64, rows=40, sequences=40, states=1)
BETTER = {"generic": "avx", "avx": "avx2", "neon": "neondot", "neondot": None}


@pytest.fixture(scope="module", params=BETTER)
def name(request):
    if not is_available(request.param):
        pytest.skip("run .ci/cross-build first")
    return request.param


@pytest.fixture(scope="module")
def model(every_layer_model):
    return LoadedModel(every_layer_model)


def test_the_best_that_the_processor_has_is_chosen_and_a_better_pin_is_refused(name):
    assert EmulatedBackend(emulator(name), "cpu", 1).device.backend == name
    assert EmulatedBackend(emulator(name), "generic", 1).device.backend == "generic"
    if BETTER[name]:
        with pytest.raises(BackendError, match=f"this processor lacks {BETTER[name]}"):
            EmulatedBackend(emulator(name), BETTER[name], 1)


def test_every_format_multiplies_as_the_reference_does(name):
    tensors, x, out = RandomTensors(), ops.Buffer("x", 512), ops.Buffer("out", 19)
    hidden, tested = tensors.random.standard_normal((21, 512), np.float32), backend(f"emulated {name}")
    for fmt in ALL_FORMATS:
        program = Program((ops.Matmul(x, (ops.Projection(tensors.matrix(512, 19, fmt)),), out),), x, out)
        executable = tested.compile(program, tensors, LIMITS)
        parts = np.split(hidden, np.cumsum(range(1, 6)))  # every size of tile
        actual = np.vstack([executable.run(Batch.of([Chunk(0, [0] * len(part), 0, [0])]), part) for part in parts])
        whole = Batch.of([Chunk(0, [0] * len(hidden), 0, [0])])
        expected = backend("reference").compile(program, tensors, LIMITS).run(whole, hidden)
        assert squared_error(actual, expected) < (2e-4 if fmt.block_values > 1 else 1e-11), fmt.name
        assert executable.run(whole, hidden).tobytes() == actual.tobytes(), fmt.name


def test_a_model_agrees_with_the_reference_and_is_bit_identical_for_any_chunks_and_threads(name, model):
    tokens = np.random.default_rng(0).integers(TINY_HYBRID.vocabulary, size=40).tolist()

    def logits(tested, ends):
        stage = Stage(model.family, range(model.family.layers), tested, model.file, LIMITS)
        chunks = (Chunk(0, tokens[start:end], start, [1, 0], end - start, 0) for start, end in pairwise(ends))
        return np.vstack([stage.forward(Batch.of([chunk])).copy() for chunk in chunks])

    actual = logits(backend(f"emulated {name}", 1), [0, 40])
    assert squared_error(actual, logits(backend("reference"), [0, 40])) < 2e-3
    assert logits(backend(f"emulated {name}"), [0, 1, 2, 9, 35, 40]).tobytes() == actual.tobytes()
