"""The families with sparse attention, on a text that is twelve times as long as what their indexers may choose.

Rounding to F16 sometimes tips a near-tie between two blocks. So exactness is shown with a cache of F32.
"""

from dataclasses import replace

import numpy as np
import pytest
from layerline.engine import Features
from layerline.engine.backends.reference import backend as reference
from layerline.engine.files.gguf.file import GgufFile
from layerline.engine.files.sources import convert_model
from layerline.engine.files.synthetic.model import REAL_SHAPES, named_synthetic, synthetic_header, write_synthetic
from layerline.engine.graph.footprint import footprint
from layerline.engine.graph.formats import I32, Q8_0
from layerline.engine.graph.sparse_ops import SparseAttention
from layerline.engine.loaded_model import LoadedModel
from layerline.engine.models import load_family
from layerline.engine.runtime.offload import OffloadingBackend, blocks_of, is_overridden
from layerline.engine.runtime.single_stage import SingleStage

from support.converted_families import LONG_ROWS, LONG_TOKENS, SPARSE, TOKENS
from support.family_checks import stepped_logits, tolerance_of
from support.numbers import CPU_BACKENDS, NATIVE_BACKENDS, backend, squared_error

every_family = pytest.mark.parametrize("name", SPARSE)
CUTS = {"glm-dsa": [1, 3], "glm5-next": [1, 2, 3], "qwen4exp": [2, 3], "deepseek4": [1, 2, 3]}


def row_errors(families, name, backend_name, cuts=()):
    logits = stepped_logits(families / f"{name}.gguf", LONG_TOKENS, backend_name, cuts)[LONG_ROWS]
    return list(map(squared_error, logits, np.load(families / f"{name}.npz")["long"]))


@every_family
def test_with_an_exact_cache_every_row_matches_transformers_and_llama_cpp(families, name, monkeypatch):
    monkeypatch.setattr(reference, "CACHE_TYPE", np.float32)
    assert max(row_errors(families, name, "reference")) < 1e-8
    last = stepped_logits(families / f"{name}.gguf", TOKENS, "reference")[-1]
    assert squared_error(last, np.load(families / f"{name}.npz")["llama_cpp"]) < 1e-5


@every_family
@pytest.mark.parametrize("backend_name", NATIVE_BACKENDS)
def test_logits_match_transformers_unsplit_and_at_every_legal_cut(families, name, backend_name):
    for chosen in (), CUTS[name]:
        errors = row_errors(families, name, backend_name, chosen)
        assert np.median(errors) < tolerance_of(backend_name), errors


@every_family
def test_no_cut_parts_an_indexer_or_the_ngrams_from_their_readers(families, name):
    assert sorted(LoadedModel(families / f"{name}.gguf").family.legal_cuts)[1:-1] == CUTS[name]


@every_family
@pytest.mark.parametrize("backend_name", CPU_BACKENDS)
def test_the_cpu_is_bit_identical_for_any_chunks_threads_and_place_of_the_experts(families, name, backend_name):
    def logits(where, rows, cached=0):
        stage = SingleStage(LoadedModel(families / f"{name}.gguf", Features(expert_cache=cached)), where, 320)
        chunks = ((at, LONG_TOKENS[at : at + rows]) for at in range(0, len(LONG_TOKENS), rows))
        return b"".join(stage.feed(tokens, at, len(tokens)).tobytes() for at, tokens in chunks)

    expected, threaded = logits(backend(backend_name, 1), 60), backend(backend_name, 3)
    assert logits(threaded, 1) == logits(threaded, 37, cached=600_000) == expected
    assert logits(OffloadingBackend(threaded, lambda: threaded, (("*_exps*", "cpu"),)), 50) == expected


def test_attention_stays_on_its_device_when_experts_between_layers_that_share_an_indexer_do_not(families):
    family = LoadedModel(families / "glm-dsa.gguf").family
    blocks = blocks_of(family.program(range(family.layers)).ops, family.carried)
    overrides = (("*.ffn_*", "cpu"),)
    moved = [op for block in blocks if is_overridden(block, overrides) for op in block]
    assert moved and not any(isinstance(op, SparseAttention) for op in moved)


def test_the_table_of_ngrams_takes_no_memory():
    family = load_family(synthetic_header(*named_synthetic("qwen3.8-flash-next")))
    program = family.program(range(2))
    assert footprint(program, 0).weights < 8e9 < 50e9 < family.lookup.table.nbytes
    assert family.lookup.table in program.tensors  # so a worker fetches it


@pytest.mark.parametrize("name", ["qwen3.8-flash-next", "glm-5", "glm-5.3-flash", "deepseek-v4-flash"])
def test_synthetic_files_run(name, tmp_path):
    real = REAL_SHAPES[name]
    small = replace(real, layers=4, width=512, heads=8, ffn_width=32, vocabulary=600, context=256, experts=(4, 4))
    more = {"dense_width": 64, "query_rank": 64, "rank": 32, "ngram_rows": 101}
    write_synthetic(
        path := tmp_path / "model.gguf", replace(small, **{k: v for k, v in more.items() if hasattr(real, k)}), Q8_0
    )
    actual, expected = (stepped_logits(path, TOKENS, backend_name) for backend_name in ("cpu", "reference"))
    assert squared_error(actual, expected) < 5e-3


def test_conversion_keeps_the_table_of_experts(families, tmp_path):
    convert_model(str(families / "deepseek4.gguf"), out := tmp_path / "model.gguf", "F16")
    assert GgufFile(out).header.tensors["blk.0.ffn_gate_tid2eid.weight"].format == I32
    assert squared_error(stepped_logits(out, TOKENS), stepped_logits(families / "deepseek4.gguf", TOKENS)) < 1e-9
