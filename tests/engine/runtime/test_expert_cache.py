import sys
from dataclasses import replace

import numpy as np
import pytest
from layerline.engine import Features, LayerlineError
from layerline.engine.errors import ModelError
from layerline.engine.files.gguf import mapping
from layerline.engine.files.synthetic.model import QUANTS, named_synthetic, synthetic_header, write_synthetic
from layerline.engine.graph.footprint import expert_bytes, footprint
from layerline.engine.loaded_model import LoadedModel
from layerline.engine.models import load_family
from layerline.engine.runtime import expert_cache
from layerline.engine.runtime.expert_cache import pool_sizes
from layerline.engine.runtime.single_stage import SingleStage
from layerline.engine.units import parse_size

from conftest import TINY_EXPERTS, TINY_HYBRID
from support.numbers import NATIVE_BACKENDS, backend, squared_error

TOKENS = np.random.default_rng(0).integers(1000, size=50).tolist()
MODELS = {
    "two kinds of layer": (replace(TINY_EXPERTS, width=256, ffn_width=256, experts=(6, 2)), "Q4_K_M"),
    "a shared expert": (replace(TINY_HYBRID, architecture="qwen35moe", layers=4, experts=(10, 2)), "Q8_0"),
    # A prompt crowds this many experts, but not as many as there are slots. Sums of two spans have an order.
    "wide": (replace(TINY_EXPERTS, ffn_width=288, layers=4, experts=(12, 2)), "Q8_0"),
    "grid formats": (replace(TINY_EXPERTS, width=256, ffn_width=256, layers=3, experts=(4, 2)), "IQ3_S"),
}


@pytest.mark.parametrize("name", ["reference", *NATIVE_BACKENDS])
@pytest.mark.parametrize(("shapes", "quant"), MODELS.values(), ids=MODELS)
def test_output_is_unchanged_with_less_than_half_the_experts_held(name, shapes, quant, tmp_path, monkeypatch):
    monkeypatch.setattr(expert_cache, "_BYTES_AHEAD", 250_000)  # a prompt's experts come in several rounds
    monkeypatch.setattr(mapping, "_PIECE_BYTES", 12_000)  # and each in several pieces
    write_synthetic(tmp_path / "model.gguf", shapes, QUANTS[quant])
    size = int(0.45 * footprint(LoadedModel(tmp_path / "model.gguf").family.program(range(shapes.layers)), 0).experts)
    whole, cached = (
        SingleStage(LoadedModel(tmp_path / "model.gguf", Features(expert_cache=held)), backend(name), 64)
        for held in (0, size)
    )
    for start, stop in [(0, 40), *((at, at + 1) for at in range(40, 50))]:
        actual, expected = (stage.feed(TOKENS[start:stop], start, stop - start) for stage in (cached, whole))
        assert squared_error(actual, expected) <= (1e-10 if name == "reference" else 0)
    assert cached.executable.slots.hits > 0
    assert cached.executable.slots.misses > shapes.layers * shapes.experts[0]  # so some were evicted, and read again


@pytest.fixture
def half_cached(tmp_path):
    """(a file, a stage that holds all its experts, one that holds half, the same model with other weights)"""
    shapes, quant = MODELS["a shared expert"]
    write_synthetic(path := tmp_path / "model.gguf", shapes, QUANTS[quant])
    size = footprint(LoadedModel(path).family.program(range(shapes.layers)), 0).experts // 2
    whole, cached = (
        SingleStage(LoadedModel(path, Features(expert_cache=held)), backend("reference"), 64) for held in (0, size)
    )
    size = path.stat().st_size
    return path, whole, cached, path.read_bytes()[: size // 2].ljust(size, b"\0")


def test_experts_that_failed_to_arrive_are_read_again(half_cached, monkeypatch):
    _, whole, cached, _ = half_cached
    with monkeypatch.context() as patch:
        patch.setattr(mapping, "_read_at", lambda *_: b"")
        with pytest.raises(ModelError, match="cannot read"):
            cached.feed(TOKENS, 0, 1)
    assert squared_error(cached.feed(TOKENS, 0, 1), whole.feed(TOKENS, 0, 1)) <= 1e-10


@pytest.mark.skipif(sys.platform == "win32", reason="an open file cannot be replaced")
def test_a_file_that_is_replaced_is_still_read_as_it_was(half_cached):
    path, whole, cached, other = half_cached
    path.unlink()
    path.write_bytes(other)
    assert squared_error(cached.feed(TOKENS, 0, 1), whole.feed(TOKENS, 0, 1)) <= 1e-10


def test_a_file_that_is_written_over_gives_no_experts(half_cached):
    path, _, cached, other = half_cached
    with path.open("r+b") as file:
        file.write(other)
    with pytest.raises(ModelError, match="has changed"):
        cached.feed(TOKENS, 0, 1)


@pytest.mark.parametrize("quant", ["Q4_K_M", "Q8_0", "F16"])
def test_the_size_that_a_refusal_asks_for_is_enough(quant):
    program = load_family(synthetic_header(*named_synthetic(f"qwen3-30b-a3b:{quant}"))).program(range(48))
    with pytest.raises(ModelError, match="raise it to") as refusal:
        pool_sizes(program.ops, 1)
    assert pool_sizes(program.ops, parse_size(str(refusal.value).rpartition(" to ")[2]))


@pytest.mark.parametrize("gibibytes", [0.75, 4, 15])
def test_pools_use_the_size_and_no_more(gibibytes):
    family = load_family(synthetic_header(*named_synthetic("qwen3-30b-a3b:Q4_K_M")))
    pools = pool_sizes(family.program(range(48)).ops, int(gibibytes * 2**30))
    assert sum(len(layers) for layers, _ in pools) == 48
    assert all(128 <= slots <= 1024 for _, slots in pools)
    assert 0.93 < sum(slots * expert_bytes(layers[0]) for layers, slots in pools) / (gibibytes * 2**30) <= 1
    with pytest.raises(LayerlineError, match="raise it to 698 MiB"):
        pool_sizes(family.program(range(48)).ops, 500 << 20)
