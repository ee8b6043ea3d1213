"""Small models that llama.cpp's converter wrote, against the stored logits of transformers and llama.cpp."""

from dataclasses import replace

import numpy as np
import pytest
from layerline.engine import Features, LayerlineError, Lora
from layerline.engine.files.gguf.writing import write_gguf
from layerline.engine.files.synthetic.model import QUANTS, REAL_SHAPES, synthetic_header, write_synthetic
from layerline.engine.graph.footprint import footprint
from layerline.engine.graph.formats import F32
from layerline.engine.graph.tensors import Tensor
from layerline.engine.loaded_model import LoadedModel
from layerline.engine.models import load_family
from layerline.engine.runtime.offload import OffloadingBackend
from layerline.engine.runtime.single_stage import SingleStage

from support import llama_cpp
from support.changed_files import rewritten, write_changed
from support.converted_families import CONFIGS, GOLDEN_ROWS, SPARSE, TOKENS
from support.family_checks import TOLERANCE, assert_llama_cpp_agrees, stepped_logits, tolerance_of
from support.numbers import NATIVE_BACKENDS, backend, squared_error

DENSE = [name for name in CONFIGS if name not in SPARSE]  # the others' attention is tested in test_sparse_families.py
# llama.cpp rounds the ends of YaRN's ramp, ignores Phi-3's window, and cannot load the third.
UNLIKE_LLAMA_CPP = "gpt-oss", "phi3-window", "deepseek-v2-lite"


def error_against_transformers(families, name, backend_name="cpu", cuts=(), path=None):
    logits = stepped_logits(path or families / f"{name}.gguf", TOKENS, backend_name, cuts)
    return squared_error(logits[GOLDEN_ROWS], np.load(families / f"{name}.npz")["transformers"])


@pytest.mark.parametrize("backend_name", ["reference", *NATIVE_BACKENDS])
@pytest.mark.parametrize("name", DENSE)
def test_logits_match_transformers_unsplit_and_at_every_legal_cut(families, name, backend_name):
    cuts = sorted(LoadedModel(families / f"{name}.gguf").family.legal_cuts)[1:-1]
    assert len(cuts) >= 2
    for chosen in [(), cuts, *([cut] for cut in cuts)]:
        assert error_against_transformers(families, name, backend_name, chosen) < tolerance_of(backend_name), chosen


@pytest.mark.parametrize("name", [name for name in DENSE if name not in UNLIKE_LLAMA_CPP])
def test_llama_cpp_got_the_same_logits_from_the_same_file(families, name):
    actual = stepped_logits(families / f"{name}.gguf", TOKENS)[-1]
    assert (
        squared_error(actual, np.load(families / f"{name}.npz")["llama_cpp"]) < 2 * TOLERANCE
    )  # both have an F16 cache


@pytest.mark.parametrize("backend_name", NATIVE_BACKENDS)
@pytest.mark.parametrize("name", ["gpt-oss", "gemma4-experts", "deepseek-v3", "nemotron_h_moe-latent"])
def test_experts_may_be_cached_or_on_the_cpu(families, name, backend_name):
    path, expected = families / f"{name}.gguf", np.load(families / f"{name}.npz")["transformers"]
    family = LoadedModel(path).family
    half = footprint(family.program(range(family.layers)), 0).experts // 2
    on_the_cpu = OffloadingBackend(backend(backend_name), lambda: backend("cpu"), (("*_exps*", "cpu"),))
    for held, where in (half, backend(backend_name)), (0, on_the_cpu):
        stage = SingleStage(LoadedModel(path, Features(expert_cache=held)), where, 96)
        steps = [
            stage.feed(TOKENS[start:stop], start, stop - start).copy() for start, stop in ((0, 60), (60, 69), (69, 70))
        ]
        assert squared_error(np.concatenate(steps)[GOLDEN_ROWS], expected) < tolerance_of(backend_name)


@pytest.mark.parametrize(
    ("name", "adapted"),
    [
        ("muse-glimmer", ["output", "blk.1.attn_gate"]),
        ("gemma4-small", ["blk.0.proj", "per_layer_model_proj", "blk.5.attn_q"]),
        ("gemma4", ["blk.2.attn_k"]),
        ("deepseek-v3", ["blk.1.attn_q_b", "blk.1.ffn_up_shexp"]),
    ],
)
def test_an_adapter_equals_merged_weights(families, name, adapted, tmp_path):
    random, halves = np.random.default_rng(0), {}

    def merge(metadata, arrays):
        for weight in (f"{part}.weight" for part in adapted):
            a, b = (
                random.integers(-4, 5, shape).astype(np.float32) / 32
                for shape in ((4, arrays[weight].shape[1]), (len(arrays[weight]), 4))
            )
            halves[f"{weight}.lora_a"], halves[f"{weight}.lora_b"], arrays[weight] = a, b, arrays[weight] + b @ a

    path, lora = families / f"{name}.gguf", tmp_path / "lora.gguf"
    merged = rewritten(path, tmp_path / "merged.gguf", merge)
    keys = {
        "general.architecture": LoadedModel(path).family.architecture,
        "general.type": "adapter",
        "adapter.type": "lora",
    }
    tensors = [Tensor(key, F32, values.shape[::-1]) for key, values in halves.items()]
    write_gguf(lora, keys | {"adapter.lora.alpha": 4.0}, tensors, lambda tensor: [halves[tensor.name]])
    models = LoadedModel(path, Features(lora=Lora(lora))), LoadedModel(merged), LoadedModel(path)
    actual, expected, plain = (
        SingleStage(model, backend("cpu"), 96).feed(TOKENS[:60], 0, 60).copy() for model in models
    )
    assert squared_error(actual, expected) < TOLERANCE < squared_error(plain, expected) / 10


def test_gemma_4s_layers_that_share_a_cache_stay_together(families):
    assert LoadedModel(families / "gemma4-small.gguf").family.legal_cuts == {0, 1, 2, 6}


def _swapped(first, second):
    return {first: second, second: first}


@pytest.mark.parametrize(
    ("name", "architecture", "keys", "tensors"),
    [
        (
            "gpt-oss",
            "gptoss",
            {},
            {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention_norm": "ffn_norm"},
        ),
        ("gemma4-experts", "gemma4", {}, {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}),
        ("qwen3next", "qwen3next", {}, {"ssm_dt.bias": "ssm_dt"}),
        (
            "nemotron_h_moe-latent",
            "nemotron_h_moe",
            {"moe_latent_size": "unused"},
            {"latent_down": "latent_in", "latent_up": "latent_out"},
        ),
        ("nemotron_h_moe", "nemotron_h_omni", {}, {}),
        (
            "glm-4.7-flash",
            "glm4moelite",
            _swapped("attention.key_length", "attention.key_length_mla")
            | _swapped("attention.value_length", "attention.value_length_mla"),
            {},
        ),
        (
            "mistral3",
            "mistral3",
            {
                "rope.scaling.yarn_beta_fast": "rope.scaling.beta_fast",
                "rope.scaling.yarn_beta_slow": "rope.scaling.beta_slow",
                "rope.scaling.yarn_log_multiplier": "rope.scaling.mscale_all_dim",
                "attention.temperature_scale": "rope.scaling_beta",
            },
            {},
        ),
    ],
)
def test_files_as_ollama_writes_them(families, name, architecture, keys, tensors, tmp_path):
    def as_ollama(metadata, arrays):
        prefix, metadata["general.architecture"] = metadata["general.architecture"] + ".", architecture
        own = {key.removeprefix(prefix): metadata.pop(key) for key in list(metadata) if key.startswith(prefix)}
        assert keys.keys() <= own.keys()
        metadata |= {f"{architecture}.{keys.get(key, key)}": value for key, value in own.items()}
        for old, new in tensors.items():
            renamed = {name.replace(old, new): arrays.pop(name) for name in list(arrays) if old in name}
            assert renamed
            arrays |= renamed
        if architecture == "glm4moelite":
            metadata["glm4moelite.attention.head_count_kv"] = own["attention.head_count"]
        if architecture == "gemma4":
            arrays["model.vision_tower.std_bias"] = arrays["output_norm.weight"]

    path = rewritten(families / f"{name}.gguf", tmp_path / "ollama.gguf", as_ollama)
    assert error_against_transformers(families, name, path=path) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "keys", "features", "phrase"),
    [
        ("deepseek-v3", {"deepseek2.attention.key_length_mla": None}, {}, "before llama.cpp had a latent cache"),
        ("deepseek-v3", {"deepseek2.expert_gating_func": 3}, {}, "expert_gating_func = 3"),
        ("deepseek-v3", {"deepseek2.expert_group_count": 5}, {}, "2 of 5 groups"),
        ("deepseek-v3", {}, {"kv_quant": "q8_0"}, "takes no kv_quant"),
        ("gemma4-small", {"gemma4.attention.shared_kv_layers": 6}, {}, "share a cache"),
        ("deepseek4", {}, {"kv_quant": "q8_0"}, "takes no kv_quant"),
        ("deepseek4", {"deepseek4.swiglu_clamp_exp": [7.0] * 4}, {}, "swiglu_clamp_exp = 7"),
        ("deepseek4", {"deepseek4.attention.compress_ratios": [0, 4, 96, 4]}, {}, "blocks of 96"),
        ("glm-dsa", {"glm-dsa.attention.indexer.types": [False, True, True, True]}, {}, "none to share"),
        ("glm5-next", {"glm5-next.hyper_connection.count": 2}, {}, "2 streams"),
        ("qwen4exp", {"qwen4exp.attention.compress_ratios": [0] * 4}, {}, "compress_ratios"),
        ("qwen4exp", {"qwen4exp.ple.head_offsets": [0, 101, 204, 500]}, {}, "table of n-grams"),
        ("mistral3", {"mistral3.rope.scaling.mscale": 0.5}, {}, "mscale = 0.5"),
        ("mistral3", {}, {"attention": "sinks:4,60"}, "original context"),
    ],
)
def test_variants_that_would_give_wrong_numbers_are_refused(families, name, keys, features, phrase, tmp_path):
    with pytest.raises(LayerlineError, match=phrase):
        LoadedModel(write_changed(families / f"{name}.gguf", tmp_path / "model.gguf", keys), Features(**features))


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("gpt-oss-20b", 20.9),
        ("gpt-oss-120b", 116.8),
        ("gemma4-26b-a4b", 26),
        ("glm-4.7-flash", 30),
        ("glm-4.5-air", 106),
        ("minimax-m2", 229),
        ("qwen3-next-80b", 80),
        ("devstral-24b", 23.6),
        ("phi-4", 14.7),
        ("muse-glimmer-30b", 28),
        ("nemotron-3-nano", 31.6),
        ("qwen3.8-flash-next", 180),
        ("glm-5", 744),
        ("glm-5.3-flash", 315),
        ("deepseek-v4-flash", 284),
    ],
)
def test_synthetic_shapes_load_and_have_their_models_sizes(name, billions):
    family = load_family(synthetic_header(REAL_SHAPES[name], QUANTS["Q4_K_M"]))
    tensors = family.program(range(family.layers)).tensors
    assert sum(tensor.rows * tensor.columns for tensor in tensors) == pytest.approx(billions * 1e9, rel=0.02)


@llama_cpp.needs("llama-debug")
@pytest.mark.parametrize(
    "name",
    ["gemma4-26b-a4b", "glm-4.7-flash", "glm-4.5-air", "minimax-m2", "qwen3-next-80b", "phi-4", "nemotron-3-nano"],
)
def test_llama_cpp_reads_synthetic_files_alike(name, tmp_path):
    real = REAL_SHAPES[name]
    small = replace(real, layers=6, width=128, heads=2 * real.kv_heads, ffn_width=64, vocabulary=600, context=256)
    small = replace(small, experts=real.experts and (4, 4))  # all are used, so no near-tie decides
    small = replace(
        small, **{key: value for key, value in (("dense_width", 96), ("blocks", "MEM*EM")) if hasattr(real, key)}
    )
    if name == "phi-4":
        small = replace(small, heads=4, kv_heads=2, head_size=32)
    write_synthetic(tmp_path / "model.gguf", small, F32)
    assert_llama_cpp_agrees(tmp_path / "model.gguf")
