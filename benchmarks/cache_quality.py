"""What compressing the cache, and streaming with sinks, cost in perplexity."""

import argparse
import math
import re
import subprocess
import time
from itertools import islice
from pathlib import Path

import psutil
from layerline.engine import Features
from layerline.engine.backends.detect import Choice, open_backend
from layerline.engine.files.sources import resolve_model
from layerline.engine.graph.footprint import footprint
from layerline.engine.kv_cache.quantization import CODECS
from layerline.engine.loaded_model import LoadedModel
from layerline.engine.runtime.perplexity import losses_from, measure_perplexity
from layerline.engine.runtime.single_stage import SingleStage


def compression(options: argparse.Namespace, path: Path, text: str) -> None:
    print("| Cache | Size | Perplexity | Against F16 | Seconds |\n|---|---|---|---|---|")
    plain = None
    for name in CODECS:
        model, started = LoadedModel(path, Features(kv_quant=name)), time.perf_counter()
        size = footprint(model.family.program(range(1)), 0).cache_bytes(1)
        perplexity = measure_perplexity(model, text, Choice(pin=options.backend)).perplexity
        plain = plain or (size, perplexity)
        seconds = time.perf_counter() - started
        print(
            f"| {name} | {size / plain[0]:.1%} | {perplexity:.3f} | {perplexity / plain[1] - 1:+.2%} | {seconds:.0f} |"
        )
    for name in ("f16", "q8_0", "q4_0") if options.peer else ():
        command = options.peer, "-m", path, "-f", options.text, "-c", "512", "-fa", "on", "-ctk", name, "-ctv", name
        output = subprocess.run(command, capture_output=True, text=True, check=True)
        print(f"llama.cpp, {name}:", re.findall(r"PPL = ([\d.]+)", output.stderr + output.stdout)[-1])


def streaming(options: argparse.Namespace, path: Path, text: str) -> None:
    """Repeats one passage, which is longer than the window, so that every turn is equally hard."""
    model = LoadedModel(path, Features(attention=options.sinks))
    length = model.family.trained_context
    passage = model.tokenizer.encode(text)[:length]
    stage = SingleStage(model, open_backend(Choice(pin=options.backend))[0], None)
    losses = losses_from(0, stage, [*passage * 5, passage[0]])
    print("| Up to token | Perplexity | Resident, MB |\n|---|---|---|")
    for turn in range(1, 6):
        perplexity = math.exp(sum(islice(losses, len(passage))) / len(passage))
        print(
            f"| {turn * len(passage):,} | {perplexity:.3f} | {psutil.Process().memory_info().rss / 1e6:.0f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--backend")
    parser.add_argument("--sinks", help="such as sinks:4,1020: measure streaming instead of compression")
    parser.add_argument("--peer", help="the path of llama-perplexity")
    options = parser.parse_args()
    (streaming if options.sinks else compression)(options, resolve_model(options.model), options.text.read_text())


if __name__ == "__main__":
    main()
