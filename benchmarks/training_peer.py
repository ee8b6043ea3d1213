"""The peer of training.py: transformers with PEFT, on random weights. The first step is not timed.

On a GPU everything is BF16, the adapter too, which is its fastest. On a CPU everything is F32.
"""

import argparse
import json
import time

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("config", type=json.loads)
parser.add_argument("--device")
for name in "threads", "seq-len", "batch-size", "micro-batch", "steps", "rank":
    parser.add_argument(f"--{name}", type=int)
given = parser.parse_args()

torch.set_num_threads(given.threads)
with torch.device(given.device):
    dtype = torch.bfloat16 if given.device == "cuda" else torch.float32
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(**given.config), dtype=dtype, attn_implementation="sdpa"
    )
    model.gradient_checkpointing_enable({"use_reentrant": False})
    lora = LoraConfig(r=given.rank, lora_alpha=16, target_modules="all-linear")
    model = get_peft_model(model, lora, autocast_adapter_dtype=False).train()
    batches = torch.randint(given.config["vocab_size"], (given.steps, given.batch_size, given.seq_len))
parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
optimizer, ends = torch.optim.AdamW(parameters, 1e-4, fused=True), []
for batch in batches:
    for tokens in batch.split(given.micro_batch):
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(parameters, 1)
    optimizer.step()
    optimizer.zero_grad()
    norm.item()  # waits for the GPU
    ends.append(time.perf_counter())
print(json.dumps({"tokens_per_s": batches[1:].numel() / (ends[-1] - ends[0])}))
