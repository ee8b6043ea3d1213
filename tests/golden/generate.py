"""Writes the golden files with transformers. Needs torch, accelerate and peft.

TORCHDYNAMO_DISABLE=1 PYTHONPATH=tests python tests/golden/generate.py
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import adapters, hf_models

HERE = Path(__file__).parent
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "What is 1234 + 4321?",
    "Translate to French: The café opens at 9 — don't be late! ☕",
    "Summarise this list:\n" + "".join(f"- item {number} weighs {number * 7} kg\n" for number in range(25)),
]
TEXTS = [
    "def f(x):\n\treturn  x**2   # 12345.678\r\n\n\n",
    "日本語のテキスト、中文，한국어 😀👩‍👩‍👧 naïve",
    "   leading,\u00a0odd\u2003spaces  and I'M sure they've   \n trailing   ",
]


def small_models():
    logits = {}
    for name in hf_models.CONFIGS:
        with tempfile.TemporaryDirectory() as folder:
            model, loading = AutoModelForCausalLM.from_pretrained(
                hf_models.write_folder(name, Path(folder)), dtype=torch.float32, output_loading_info=True
            )
            assert not loading["unexpected_keys"] and all(key.endswith(".bias") for key in loading["missing_keys"])
            logits[name] = model(torch.tensor([hf_models.TOKENS])).logits[0, hf_models.GOLDEN_ROWS].numpy()
    np.savez(HERE / "small_models.npz", **logits)


def adapted_models():
    logits = {}
    for name, (base, _) in adapters.ADAPTERS.items():
        with tempfile.TemporaryDirectory() as folder:
            model = AutoModelForCausalLM.from_pretrained(
                hf_models.write_folder(base, Path(folder)), dtype=torch.float32
            )
            model = PeftModel.from_pretrained(model, adapters.write_adapter(name, Path(folder, "adapter")))
            logits[name] = model(torch.tensor([hf_models.TOKENS])).logits[0, hf_models.GOLDEN_ROWS].numpy()
    np.savez(HERE / "adapted_models.npz", **logits)


def smollm():
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    answers = []
    for prompt in PROMPTS:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        result = model.generate(
            **inputs, do_sample=False, max_new_tokens=48, output_logits=True, return_dict_in_generate=True
        )
        prompt_tokens = inputs["input_ids"][0].tolist()
        tokens = result.sequences[0, len(prompt_tokens) :].tolist()
        answers.append(
            {
                "prompt": prompt,
                "prompt_tokens": prompt_tokens,
                "tokens": tokens,
                "text": tokenizer.decode(tokens, skip_special_tokens=True),
                "margins": [round(-logits[0].topk(2).values.diff().item(), 4) for logits in result.logits],
            }
        )
    texts = [{"text": text, "tokens": tokenizer.encode(text)} for text in TEXTS]
    (HERE / "smollm2.json").write_text(json.dumps({"answers": answers, "texts": texts}) + "\n")


if __name__ == "__main__":
    with torch.no_grad():
        small_models()
        adapted_models()
        smollm()
