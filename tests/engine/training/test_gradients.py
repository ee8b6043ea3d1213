"""Whole models' gradients: against PyTorch's autograd with PEFT, and from one split to another."""

import numpy as np
import pytest
from layerline.engine.backends.names import backend_kind
from layerline.engine.errors import ModelError
from layerline.engine.files.lora.writing import TrainedAdapter
from layerline.engine.loaded_model import LoadedModel
from layerline.engine.training.forward import LoraShape
from safetensors.numpy import load_file

from support import training
from support.numbers import CUDA, backend, squared_error
from support.training import TRAINING_CPUS, losses_and_gradients


@pytest.fixture
def model_of(converted, families):
    return lambda name: LoadedModel(converted(name) if name in training.CONVERTED else families / f"{name}.gguf")


def inner_cuts(model):
    return sorted(model.family.legal_cuts - {0, model.family.layers})


def errors_against_peft(name, model, losses, gradients, folder):
    """Of the losses, and of each matrix's gradient."""
    matrices = training.by_weight(training.loras_of(model.family), gradients)
    TrainedAdapter(model.family, matrices, 1, "", "").write_peft(folder)
    ours, golden = sorted(load_file(folder / "adapter_model.safetensors").items()), np.load(training.GOLDEN)
    theirs = np.split(golden[f"{name} gradients"], np.cumsum([matrix.size for _, matrix in ours])[:-1])
    errors = [squared_error(matrix.ravel(), one) for (_, matrix), one in zip(ours, theirs, strict=True)]
    return squared_error(losses, golden[f"{name} losses"]), np.array(errors)


@pytest.mark.parametrize("device", ["reference", *TRAINING_CPUS, CUDA])
@pytest.mark.parametrize("name", training.MODELS)
def test_gradients_match_peft_unsplit_and_at_every_cut(name, device, model_of, tmp_path, monkeypatch):
    model, backends = model_of(name), [backend(device)]
    if device == "cuda":  # as on a card without BF16, so that rounding hides no fault
        training.pretend_capability(monkeypatch, 75)
    losses, gradients = losses_and_gradients(model, backends)
    of_losses, errors = errors_against_peft(name, model, losses, gradients, tmp_path)
    print(f"squared errors: {of_losses=}, median {np.median(errors)}, largest {errors.max()}")
    if device == "cuda":  # its weights pass through F16
        assert of_losses < 1e-5 and errors.max() < 3e-3
    else:
        assert of_losses < 1e-10 and errors.max() < 1e-7
    assert inner_cuts(model)
    for cuts in [*([cut] for cut in inner_cuts(model) if device in ("reference", TRAINING_CPUS[0])), inner_cuts(model)]:
        split = losses_and_gradients(model, backends, cuts)
        assert (split[0].tobytes(), split[1].tobytes()) == (losses.tobytes(), gradients.tobytes())


@pytest.mark.parametrize("device", [CUDA])
@pytest.mark.parametrize("name", training.MODELS)
def test_gradients_from_bf16_products_point_the_same_way(name, device, model_of, tmp_path):
    """Their rounding also changes a few tokens' experts."""
    model = model_of(name)
    of_losses, errors = errors_against_peft(name, model, *losses_and_gradients(model, [backend(device)]), tmp_path)
    print(f"squared errors: {of_losses=}, median {np.median(errors)}, largest {errors.max()}")
    assert of_losses < 1e-3 and errors.max() < 0.1


@pytest.mark.parametrize("device", TRAINING_CPUS)
@pytest.mark.parametrize("name", ["gemma3", "qwen35moe"])
def test_on_the_cpu_neither_threads_nor_micro_batches_change_a_bit(name, device, converted):
    model = LoadedModel(converted(name, "Q8_0"))
    whole = losses_and_gradients(model, [backend(device, 1)])
    apart = losses_and_gradients(model, [backend(device, 3)], [2], training.SEQUENCES)
    assert [one.tobytes() for one in whole] == [one.tobytes() for one in apart]


@pytest.mark.parametrize("device", ["reference", CUDA])
@pytest.mark.parametrize("targets", ["qkvo", "ffn"])
def test_backends_mix_in_a_pipeline_on_quantized_weights(targets, device, converted):
    model, shape = LoadedModel(converted("qwen3", "Q8_0")), LoraShape(5, 8, targets)
    expected = losses_and_gradients(model, [backend("reference")], shape=shape)
    backends = [backend(device), backend(TRAINING_CPUS[0])]
    assert len({backend_kind(one.device.backend) for one in backends}) == 2
    mixed = losses_and_gradients(model, backends, [1, 2], training.SEQUENCES, shape)
    assert squared_error(mixed[0], expected[0]) < 1e-4 and squared_error(mixed[1], expected[1]) < 1e-2


def test_targets_choose_the_weights(model_of):
    def roles(name, targets):
        loras = training.loras_of(model_of(name).family, LoraShape(2, 2, targets))
        return {name.split(".")[2] for lora in loras for name in lora.names}

    attention, ffn = {"attn_q", "attn_k", "attn_v", "attn_output"}, {"ffn_gate", "ffn_up", "ffn_down"}
    delta_net = {"attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha", "ssm_out"}
    assert [roles("qwen3", one) for one in ("qkvo", "ffn", "all")] == [attention, ffn, attention | ffn]
    assert roles("qwen35moe", "all") == roles("qwen35", "qkvo") == attention | delta_net
    with pytest.raises(ModelError, match="experts, which stay frozen: use --targets qkvo"):
        roles("mixtral", "ffn")


@pytest.mark.parametrize(("name", "said"), [("gpt-oss", "gpt-oss"), ("phi3-long", "phi3"), ("qwen3next", "qwen3next")])
def test_other_families_are_refused_by_name(name, said, model_of):
    with pytest.raises(ModelError, match=f"^{said} models cannot be trained: use a text model of llama, qwen2"):
        training.loras_of(model_of(name).family)
