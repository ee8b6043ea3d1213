"""Writes training.npz: losses and gradients from PyTorch's autograd, for adapters that we write and PEFT loads.

It needs layerline, torch, transformers and peft, and llama.cpp's source as generate_families.py does.

PYTHONPATH=tests:LLAMA_CPP:LLAMA_CPP/gguf-py python tests/golden/generate_training.py
"""

import tarfile
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from generate_families import transformers_model
from layerline.engine.files.lora.writing import TrainedAdapter
from layerline.engine.files.sources import convert_model
from layerline.engine.loaded_model import LoadedModel
from peft import PeftModel
from transformers import AutoModelForCausalLM

from support import converted_families, hf_models, training


def both_models(name, folder):
    if name in training.CONVERTED:
        convert_model(str(hf_models.write_folder(name, folder)), folder / "model.gguf", "F32")
        theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        return LoadedModel(folder / "model.gguf"), theirs
    with tarfile.open(converted_families.ARCHIVE) as archive, torch.no_grad():
        archive.extract(f"{name}.gguf", folder, filter="data")
        return LoadedModel(folder / f"{name}.gguf"), transformers_model(converted_families.CONFIGS[name])


def results_of(name, folder):
    """The gradients are in the order of their sorted names, in transformers' layout."""
    ours, theirs = both_models(name, folder)
    loras, adapter = training.loras_of(ours.family), folder / "adapter"
    matrices = training.by_weight(loras, training.seeded_parameters(loras))
    adapter.mkdir()
    TrainedAdapter(ours.family, matrices, training.SHAPE.alpha, name, "").write_peft(adapter)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        model = PeftModel.from_pretrained(theirs, adapter, is_trainable=True)
    losses = []
    for one in training.SEQUENCES:
        logits = model(input_ids=torch.tensor(one.tokens[None]).long()).logits[0]
        counts = one.targets >= 0
        losses.append(
            torch.nn.functional.cross_entropy(
                logits[counts], torch.tensor(one.targets[counts]).long(), reduction="none"
            )
        )
    torch.cat(losses).sum().backward()
    gradients = {key: one.grad for key, one in model.named_parameters() if one.requires_grad}
    assert len(gradients) == 2 * len(matrices)
    flat = torch.cat([gradients[key].ravel() for key in sorted(gradients)])
    return {f"{name} losses": torch.cat(losses).detach().numpy(), f"{name} gradients": flat.numpy()}


if __name__ == "__main__":
    results = {}
    for name in training.MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            results |= results_of(name, Path(scratch))
    np.savez(training.GOLDEN, **results)
