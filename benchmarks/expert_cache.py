"""Decode with half of a model's memory: the expert cache, beside llama.cpp's plain memory mapping."""

import argparse
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

from layerline.engine import Features
from layerline.engine.backends.detect import Choice, open_backend
from layerline.engine.backends.host import default_threads
from layerline.engine.files.synthetic.model import named_synthetic, write_synthetic
from layerline.engine.graph.footprint import footprint
from layerline.engine.loaded_model import LoadedModel
from layerline.engine.runtime.expert_cache import CachedExperts
from layerline.engine.runtime.single_stage import SingleStage

WARM_UP, TIMED = 48, 48  # tokens
# How many different tokens there are. In a synthetic model, a token mostly decides its experts.
ROUTINGS = {"uniform": 100_000, "skewed": 200, "narrow": 6}
PROCESS_BYTES = 128 << 20  # of the cap, for all that a footprint leaves out


def rate(feed: Callable[[int, int], object], kinds: int, on_warm: Callable[[], None] = lambda: None) -> float:
    weights = [1 / (1 + rank) ** (kinds < 1000) for rank in range(kinds)]
    started = 0.0
    for position, token in enumerate(random.Random(0).choices(range(kinds), weights, k=WARM_UP + TIMED)):
        if position == WARM_UP:
            on_warm()
            started = time.perf_counter()
        feed(token, position)
    return TIMED / (time.perf_counter() - started)


def ours(path: Path, name: str, cap: int) -> list[str]:
    backend, family = open_backend(Choice(pin=name))[0], LoadedModel(path).family
    needs = footprint(family.program(range(family.layers)), backend.max_rows)
    room = min(cap - PROCESS_BYTES, backend.device.memory)  # in a cgroup, a worker offers less than the cap
    size = room - (needs.total(8) - needs.experts) if cap else 0
    if cap and name == "cuda":
        import_module("cupy").get_default_memory_pool().set_limit(cap)
    with closing(SingleStage(LoadedModel(path, Features(expert_cache=size)), backend, 256)) as stage:
        cache, cells = stage.executable.slots if isinstance(stage.executable, CachedExperts) else None, []

        def count_afresh() -> None:
            if cache:
                cache.hits = cache.misses = 0

        for kinds in ROUTINGS.values():
            speed = rate(lambda token, position: stage.feed([token], position, 1), kinds, count_afresh)
            cells.append(f"{speed:.1f}" + (f" ({cache.hits / (cache.hits + cache.misses):.0%})" if cache else ""))
    return cells


def mapped(path: Path) -> list[str]:
    """Needs the llama-cpp-python package. Repacking is off, or the weights would be copied out of the mapping."""
    llama = import_module("llama_cpp")
    llama.llama_backend_init()
    settings, sizes = llama.llama_model_default_params(), llama.llama_context_default_params()
    settings.use_extra_bufts, settings.n_gpu_layers = False, 0
    sizes.n_ctx, sizes.n_batch, sizes.n_threads = 256, 32, default_threads()
    context = llama.llama_init_from_model(llama.llama_model_load_from_file(bytes(path), settings), sizes)

    def feed(token: int, position: int) -> None:
        if position == 0:
            llama.llama_memory_clear(llama.llama_get_memory(context), True)
        tokens = (llama.llama_token * 1)(token)  # the batch only points to them
        if llama.llama_decode(context, llama.llama_batch_get_one(tokens, 1)):
            raise SystemExit("llama.cpp could not decode")

    return [f"{rate(feed, kinds):.1f}" for kinds in ROUTINGS.values()]


def confine(cgroup: Path, cap: int, path: Path) -> None:
    """The cap then covers the file's pages too, which are dropped first so that this process pays for them."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    next(filter(Path.exists, (cgroup / "memory.max", cgroup / "memory.limit_in_bytes"))).write_text(str(cap))
    (cgroup / "cgroup.procs").write_text(str(os.getpid()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="qwen3-30b-a3b:Q4_K_M")
    parser.add_argument("--layers", type=int, default=10)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--cgroup", type=Path, help="an empty memory cgroup to run in, for the CPU's rows from disk")
    options = parser.parse_args()
    shapes, quant = named_synthetic(options.model)
    with tempfile.TemporaryDirectory() as folder:
        write_synthetic(path := Path(folder, "model.gguf"), replace(shapes, layers=options.layers), quant)
        cap = path.stat().st_size // 2
        print(f"{2 * cap / 1e9:.2f} GB, and a cap of half that; tokens a second (hit rate)")
        print("| Experts | " + " | ".join(ROUTINGS) + " |\n" + "|---" * (1 + len(ROUTINGS)) + "|")
        capped, confined = partial(ours, path, options.backend, cap), partial(confine, options.cgroup, cap, path)
        rows = [
            ("All in memory, with no cap", partial(ours, path, options.backend, 0), None),
            ("Cached, with misses from the page cache", capped, None),
            ("Cached, with misses from the disk", capped, confined),
            ("Mapped by llama.cpp", partial(mapped, path), confined),
        ]
        for label, measure, prepare in rows if options.cgroup else rows[:2]:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), prepare) as process:
                print(f"| {label} | {' | '.join(process.submit(measure).result())} |", flush=True)


if __name__ == "__main__":
    main()
