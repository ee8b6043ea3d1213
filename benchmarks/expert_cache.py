"""Decode with part of a model's experts in memory. On the CPU and on CUDA, allocations are capped."""

import argparse
import os
import random
import resource
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import psutil
from layerline.engine import Features
from layerline.engine.alone import LoneStage
from layerline.engine.backends.detect import Choice, open_backend
from layerline.engine.expert_cache import CachedExperts
from layerline.engine.files.synthetic import named_synthetic, write_synthetic
from layerline.engine.footprint import footprint
from layerline.engine.stored_model import StoredModel

WARM_UP, TIMED = 48, 48  # tokens
# How many different tokens there are. In a synthetic model, a token mostly decides its experts.
ROUTINGS = {"uniform": 100_000, "skewed": 200, "narrow": 6}


def decode(stage: LoneStage, path: Path, kinds: int, is_cold: bool) -> str:
    tokens = random.Random(0).choices(
        range(kinds), [1 / (1 + rank) ** (kinds < 1000) for rank in range(kinds)], k=WARM_UP + TIMED
    )
    cache = stage.executable if isinstance(stage.executable, CachedExperts) else None
    seconds = 0.0
    with path.open("rb") as file:
        for position, token in enumerate(tokens):
            if position == WARM_UP:
                seconds = 0.0
                if cache:
                    cache.hits = cache.misses = 0
            if is_cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            started = time.perf_counter()
            stage.feed([token], position, 1)
            seconds += time.perf_counter() - started
    return f"{cache.hits / (cache.hits + cache.misses) if cache else 1:.0%}, {TIMED / seconds:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="qwen3-30b-a3b:Q4_K_M")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--backend", default="cpu")
    options = parser.parse_args()
    shapes, quant = named_synthetic(options.model)
    backend = open_backend(Choice(pin=options.backend))[0]
    with tempfile.TemporaryDirectory() as folder:
        write_synthetic(path := Path(folder, "model.gguf"), replace(shapes, layers=options.layers), quant)
        os.sync()
        needs = footprint(StoredModel(path).family.program(range(options.layers)), backend.max_rows)
        cap = needs.weights // 2
        print(f"{needs.weights / 1e9:.2f} GB of weights, a cap of {cap / 1e9:.2f} GB; hit rate, tokens a second")
        print("| Experts | " + " | ".join(ROUTINGS) + " |\n" + "|---" * (1 + len(ROUTINGS)) + "|")
        for label, size, is_cold in (
            ("All in memory", 0, False),
            ("Cached; misses from the page cache", cap - (needs.total(8) - needs.experts) - (64 << 20), False),
            ("Cached; misses from the disk", cap - (needs.total(8) - needs.experts) - (64 << 20), True),
        ):
            if size and options.backend == "cpu":
                resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + cap, -1))
            if size and options.backend == "cuda":
                import_module("cupy").get_default_memory_pool().set_limit(cap)
            with closing(LoneStage(StoredModel(path, Features(expert_cache=size)), backend, 256)) as stage:
                cells = [decode(stage, path, kinds, is_cold) for kinds in ROUTINGS.values()]
            del stage
            print(f"| {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
