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
from layerline.engine.training.forward import LoraShape
from layerline.engine.training.optimizer import AdamW
from layerline.engine.training.schedule import Schedule
from layerline.engine.training.settings import TrainingSettings
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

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


def smollm_losses(folder):
    """Only the first matrices and the order of the examples are ours."""
    name, settings = "HuggingFaceTB/SmolLM2-135M-Instruct", TrainingSettings(**training.REAL_SETTINGS)
    family, tokenizer = LoadedModel.open(name).family, AutoTokenizer.from_pretrained(name)
    loras = training.loras_of(family, LoraShape(settings.rank, settings.alpha, settings.targets))
    start = training.by_weight(loras, AdamW.start(loras, settings.seed).parameters)
    TrainedAdapter(family, start, settings.alpha, name, "").write_peft(folder)
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), folder, is_trainable=True
    )
    parameters = [one for one in model.parameters() if one.requires_grad]
    optimizer = torch.optim.AdamW(parameters, settings.lr, weight_decay=settings.weight_decay)
    schedule, losses = Schedule(training.REAL_CHATS, settings), []
    rates = get_cosine_schedule_with_warmup(optimizer, int(settings.warmup), schedule.steps)
    for step in range(1, schedule.steps + 1):
        if step <= settings.warmup:  # ours has no step at a rate of zero
            optimizer.param_groups[0]["lr"] = settings.lr * step / settings.warmup
        total, count = 0, 0
        for messages in schedule.examples(step):
            prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=False)
            tokens = torch.tensor(tokenizer.apply_chat_template(messages, return_dict=False)[:-1])  # less its newline
            logits = model(input_ids=tokens[None, :-1]).logits[0, len(prompt) - 1 :]
            total += torch.nn.functional.cross_entropy(logits, tokens[len(prompt) :], reduction="sum")
            count += len(logits)
        (total / count).backward()
        torch.nn.utils.clip_grad_norm_(parameters, settings.max_grad_norm)
        optimizer.step(), rates.step(), optimizer.zero_grad()
        losses.append(total.item() / count)
    return np.array(losses)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        results = {"smollm losses": smollm_losses(Path(scratch))}
    for name in training.MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            results |= results_of(name, Path(scratch))
    np.savez(training.GOLDEN, **results)
