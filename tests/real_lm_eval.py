"""Runs a multiple-choice task with lm-eval, on two stages and in transformers, and compares the log-likelihoods.

python tests/real_lm_eval.py LM_EVAL     # the lm_eval program of an environment with lm-eval[api,hf]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import yaml
from layerline.engine.files.sources import resolve_model

from support.processes import Processes, eventually, free_address, pinned

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Brazil": "Brasília", "Kenya": "Nairobi", "Malaysia": "Kuala Lumpur"}


def results(folder, name, *flags):
    """(accuracy, each choice's log-likelihood, whether each is the greedy one)"""
    common = "--tasks", "capitals", "--include_path", folder, "--num_fewshot", "4", "--batch_size", "8", "--log_samples"
    subprocess.run([sys.argv[1], *flags, *common, "--output_path", folder / name], check=True, capture_output=True)
    (path,) = (folder / name).rglob("samples_*.jsonl")
    samples = list(map(json.loads, path.read_text().splitlines()))
    scores, is_greedy = zip(*(choice for sample in samples for choice in sample["filtered_resps"]), strict=True)
    return np.mean([sample["acc"] for sample in samples]), np.array(scores, float), is_greedy


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, Processes(folder := Path(name), shows_logs=False) as processes:
        rows = ({"country": one, "choices": [*CAPITALS.values()], "gold": at} for at, one in enumerate(CAPITALS))
        (folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
        task = {
            "task": "capitals",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(folder / "data.jsonl")}},
            "test_split": "test",
            "output_type": "multiple_choice",
            "doc_to_text": "Question: Which city is the capital of {{country}}?\nAnswer:",
            "doc_to_choice": "choices",
            "doc_to_target": "gold",
            "metric_list": [{"metric": "acc"}],
        }
        (folder / "task.yaml").write_text(yaml.safe_dump(task))
        address, stages = free_address(), pinned(a="0-14", b="15-29")
        processes.coordinator(resolve_model(f"{MODEL}:F16"), "--http", address, name="m", stages=stages)
        for worker in "ab":
            processes.worker(worker)
        processes.ready(stages=2)
        eventually(lambda: "Serving OpenAI" in processes.log("coordinator"))
        served = f"model=m,base_url=http://{address}/v1/completions,tokenizer={MODEL}"
        ours = results(folder, "ours", "--model", "local-completions", "--model_args", served)
        theirs = results(
            folder, "theirs", "--model", "hf", "--model_args", f"pretrained={MODEL},dtype=float32", "--device", "cpu"
        )
    gap = np.abs(ours[1] - theirs[1]).max()
    print(f"accuracy {ours[0]} and {theirs[0]}; {len(ours[1])} log-likelihoods down to {theirs[1].min():.1f}")
    print(f"they differ by at most {gap:.4f}")
    assert (ours[0], ours[2]) == (theirs[0], theirs[2]) and gap < 0.05
