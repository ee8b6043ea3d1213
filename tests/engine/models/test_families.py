"""The families that `convert` writes, as small models with seeded weights, against transformers and llama.cpp."""

import json
from dataclasses import replace

import numpy as np
import pytest
from layerline.engine import LayerlineError
from layerline.engine.files.sources import convert_model
from layerline.engine.files.synthetic.model import write_synthetic
from layerline.engine.graph.formats import F16, F32
from layerline.engine.loaded_model import LoadedModel
from safetensors.numpy import load_file, save_file

from conftest import GOLDEN, TINY_EXPERTS, TINY_HYBRID
from support import hf_models, llama_cpp
from support.changed_files import rewritten
from support.family_checks import TOLERANCE, assert_llama_cpp_agrees, stepped_logits, tolerance_of
from support.numbers import NATIVE_BACKENDS, squared_error

ROUNDED_ACTIVATIONS = 1e-3  # transformers rounds a ternary layer's inputs to 8 bits a row
NOT_IN_LLAMA_CPP = ("-irregular", "-b1.58", "-trained", "-packed", "-packed-auto")


def error_against_transformers(name, path, backend_name="cpu", cuts=()):
    logits = stepped_logits(path, hf_models.TOKENS, backend_name, cuts)
    return squared_error(logits[hf_models.GOLDEN_ROWS], np.load(GOLDEN / "small_models.npz")[name])


@pytest.mark.parametrize("backend_name", ["reference", *NATIVE_BACKENDS])
@pytest.mark.parametrize("name", hf_models.CONFIGS)
def test_logits_match_transformers_unsplit_and_at_every_cut(name, backend_name, converted):
    config = hf_models.CONFIGS[name]
    cuts = range(1, config["num_hidden_layers"])
    tolerance = ROUNDED_ACTIVATIONS if "quantization_config" in config else tolerance_of(backend_name)
    for chosen in [(), cuts, *([cut] for cut in cuts if len(cuts) < 10)]:
        assert error_against_transformers(name, converted(name), backend_name, chosen) < tolerance, chosen


@llama_cpp.needs("llama-debug")
@pytest.mark.parametrize("name", [name for name in hf_models.CONFIGS if not name.endswith(NOT_IN_LLAMA_CPP)])
def test_llama_cpp_gets_the_same_logits_from_the_same_file(name, converted):
    assert_llama_cpp_agrees(converted(name))


@llama_cpp.needs("llama-debug")
@pytest.mark.parametrize(
    "shapes",
    [TINY_EXPERTS, TINY_HYBRID, replace(TINY_HYBRID, architecture="qwen35moe", experts=(10, 3))],
    ids=lambda shapes: shapes.architecture,
)
def test_and_from_a_synthetic_file(shapes, tmp_path):
    write_synthetic(tmp_path / "model.gguf", shapes, F32)
    assert_llama_cpp_agrees(tmp_path / "model.gguf")


@pytest.mark.parametrize("backend_name", ["reference", *NATIVE_BACKENDS])
@pytest.mark.parametrize("name", ["qwen35", "qwen35moe"])
def test_fused_hybrid_layouts_and_draft_blocks(name, backend_name, converted, tmp_path):
    def fuse(metadata, arrays):
        count = len(arrays)
        for fused, *parts in [
            ("attn_qkv_gate", "attn_qkv", "attn_gate"),
            ("ssm_beta_alpha", "ssm_beta", "ssm_alpha"),
            ("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps"),
        ]:
            for layer in (layer for layer in range(4) if f"blk.{layer}.{parts[1]}.weight" in arrays):
                joined = np.concatenate([arrays.pop(f"blk.{layer}.{part}.weight") for part in parts], axis=-2)
                arrays[f"blk.{layer}.{fused}.weight"] = joined
        assert len(arrays) <= count - 6
        metadata |= {f"{name}.block_count": 5, f"{name}.nextn_predict_layers": 1}
        arrays["blk.4.nextn.eh_proj.weight"] = arrays["blk.4.attn_q.weight"] = np.ones((2, 32), np.float32)

    path = rewritten(converted(name), tmp_path / "fused.gguf", fuse)
    assert error_against_transformers(name, path, backend_name, [2]) < tolerance_of(backend_name)


def with_keys(path, out, keys):
    """The keys are named without the architecture. None removes one."""

    def change(metadata, arrays):
        for key, value in keys.items():
            metadata[name := f"{metadata['general.architecture']}.{key}"] = value
            if value is None:
                del metadata[name]

    return rewritten(path, out, change)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3", "attention.causal", False),
        ("qwen3", "pooling_type", 9),
        ("qwen3", "attention.scale", 0.5),
        ("qwen3", "attention.rope_pattern", [True, False, True]),
        ("qwen2", "attention.clamp_kqv", 8.0),
        ("qwen2", "attention.max_alibi_bias", 8.0),
        ("qwen2", "final_logit_softcapping", 30.0),
        ("qwen2", "hidden_activation", "gelu"),
        ("qwen2", "logit_scale", 0.125),
        ("qwen2", "residual_scale", 0.22),
        ("gemma3", "embedding_scale", 1.0),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("qwen3moe", "expert_gating_func", 2),
        ("qwen3moe", "expert_weights_norm", False),
        ("mixtral", "expert_weights_scale", 2.5),
        ("qwen35moe", "expert_group_count", 7),
        ("llama-yarn", "rope.scaling.yarn_attn_factor", 1.5),
        ("llama-yarn", "rope.scaling.yarn_log_multiplier", 0.1),
    ],
)
def test_a_key_that_would_change_the_maths_is_refused_by_name(name, key, value, converted, tmp_path):
    with pytest.raises(LayerlineError, match=f"does not support {key} = "):
        LoadedModel(with_keys(converted(name), tmp_path / "model.gguf", {key: value}))


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("qwen3", {"attention.causal": True, "pooling_type": 0, "attention.scale": 32**-0.5, "a.new.key": "text"}),
        ("qwen3", {"attention.rope_pattern": [True] * 3, "logit_scale": 0.0, "expert_weights_norm": False}),
        ("qwen3moe", {"expert_gating_func": 1, "expert_weights_scale": 1.0, "expert_weights_norm": True}),
        ("llama-yarn", {"rope.scaling.yarn_attn_factor": 1.1386294, "rope.scaling.yarn_beta_fast": 32.0}),
        ("gemma3-irregular", {"rope.freq_base": None, "rope.global.freq_base": 900.0}),  # as Ollama names them
        ("gemma3-irregular", {"rope.freq_base_swa": None, "rope.local.freq_base": 50.0}),
    ],
)
def test_neutral_unknown_and_renamed_keys_give_the_same_logits(name, keys, converted, tmp_path):
    assert error_against_transformers(name, with_keys(converted(name), tmp_path / "model.gguf", keys)) < TOLERANCE


@llama_cpp.needs("llama-debug")
@pytest.mark.parametrize(
    ("name", "keys", "flags"),
    [
        ("llama-yarn", {"attn_factor": 1.3}, ""),
        ("gemma3", {"attn_factor": 1.3}, ""),
        # llama.cpp reads these keys for other architectures only, so it is told by flags.
        ("llama-yarn", {"yarn_beta_fast": 4.0, "yarn_beta_slow": 0.25}, "--yarn-beta-fast 4 --yarn-beta-slow 0.25"),
        (
            "llama-yarn",
            {"yarn_attn_factor": 0.87824886},
            "--override-kv llama.rope.scaling.attn_factor=float:0.87824886",
        ),
    ],
)
def test_rope_scaling_keys_are_obeyed(name, keys, flags, converted, tmp_path):
    keys = {f"rope.scaling.{key}": value for key, value in keys.items()}
    assert_llama_cpp_agrees(with_keys(converted(name), tmp_path / "model.gguf", keys), *flags.split())


def test_gemma_3_as_ollama_writes_it(converted, tmp_path):
    """It has the vision encoder, other names for keys, and no word of the stretch of its global layers."""
    stretch = {"context_length": 131072, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    usual = with_keys(converted("gemma3"), tmp_path / "usual.gguf", stretch)

    def as_ollama(metadata, arrays):
        del metadata["gemma3.rope.scaling.type"], metadata["gemma3.rope.scaling.factor"]
        metadata["gemma3.rope.global.freq_base"] = metadata.pop("gemma3.rope.freq_base")
        arrays["v.blk.0.attn_q.weight"] = arrays["mm.mm_input_projection.weight"] = np.ones((2, 32), np.float32)

    unstretched = with_keys(usual, tmp_path / "plain.gguf", {"rope.scaling.type": None, "rope.scaling.factor": None})
    paths = usual, rewritten(usual, tmp_path / "ollama.gguf", as_ollama), unstretched
    expected, actual, plain = (stepped_logits(path, hf_models.TOKENS) for path in paths)
    assert np.array_equal(actual, expected)
    assert squared_error(plain, expected) > 10 * TOLERANCE


def test_qwen_3_5_as_ollama_writes_it(converted, tmp_path):
    def as_ollama(metadata, arrays):
        metadata["qwen35.attention.head_count_kv"] = [0, 0, 0, hf_models.CONFIGS["qwen35"]["num_key_value_heads"]]
        for layer in range(3):
            arrays[f"blk.{layer}.ssm_dt"] = arrays.pop(f"blk.{layer}.ssm_dt.bias")
        arrays["v.patch_embed.weight"] = arrays["mtp.fc.weight"] = np.ones((2, 32), np.float32)

    assert (
        error_against_transformers("qwen35", rewritten(converted("qwen35"), tmp_path / "o.gguf", as_ollama)) < TOLERANCE
    )


def test_a_sliding_window_limits_the_context_of_a_family_that_has_none(converted, tmp_path):
    path = with_keys(converted("qwen2"), tmp_path / "model.gguf", {"attention.sliding_window": 100})
    assert LoadedModel(path).family.trained_context == 100


def test_bitnet_scale_tensors(converted, tmp_path):
    def factor_out(metadata, arrays):
        for number, name in enumerate([name for name in arrays if name.startswith("blk.") and arrays[name].ndim == 2]):
            arrays[name.replace(".weight", ".scale")] = scale = np.array([0.5 + number / 4], np.float32)
            arrays[name] = arrays[name] / scale

    path = rewritten(converted("bitnet"), tmp_path / "scaled.gguf", factor_out)
    assert error_against_transformers("bitnet", path) < TOLERANCE
    if llama_cpp.has("llama-debug"):
        assert_llama_cpp_agrees(path)


@pytest.mark.parametrize(
    ("name", "kind", "prefix"),
    [("gemma3", "gemma3", "language_model.model."), ("qwen35moe", "qwen3_5_moe", "model.language_model.")],
)
def test_the_text_part_of_a_vision_model_converts(name, kind, prefix, tmp_path):
    folder = hf_models.write_folder(name, tmp_path)
    weights = {
        key.replace("model.", prefix, 1): values for key, values in load_file(folder / "model.safetensors").items()
    }
    others = dict.fromkeys(["vision_tower.a.weight", "model.visual.b.weight", "mtp.fc.weight"], np.ones(2, np.float32))
    save_file(weights | others, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": kind, "text_config": hf_models.CONFIGS[name]}))
    convert_model(str(folder), tmp_path / "model.gguf", "F32")
    assert error_against_transformers(name, tmp_path / "model.gguf") < TOLERANCE


@pytest.mark.parametrize("name", ["mixtral", "qwen35moe", "llama-3"])
def test_conversion_in_small_pieces_writes_the_same_file(name, converted, tmp_path, monkeypatch):
    whole = converted(name, "Q8_0")
    monkeypatch.setattr("layerline.engine.files.convert.hf_tensors.PIECE_VALUES", 500)
    convert_model(str(whole.parent), tmp_path / "pieces.gguf", "Q8_0")
    assert (tmp_path / "pieces.gguf").read_bytes() == whole.read_bytes()


@pytest.mark.parametrize(
    ("name", "change", "phrase"),
    [
        ("qwen3moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3moe", {"num_experts_per_tok": 9}, "9 of 7 experts"),
        ("qwen3moe", {"num_experts": 8}, "header implies"),
        ("gemma3", {"query_pre_attn_scalar": 100}, "query_pre_attn_scalar"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("qwen35", {"linear_num_value_heads": 64}, "does not match the heads"),
        ("qwen35", {"linear_key_head_dim": 8}, "head size"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ],
)
def test_variants_that_would_give_wrong_numbers_are_refused(name, change, phrase, tmp_path):
    (hf_models.write_folder(name, tmp_path) / "config.json").write_text(json.dumps(hf_models.CONFIGS[name] | change))
    with pytest.raises(LayerlineError, match=phrase):
        convert_model(str(tmp_path), tmp_path / "model.gguf", F16.name)
