"""The time from `layerline run` to its first token, and a CPU worker's memory once its cache is full."""

import argparse
import subprocess
import time
from statistics import median

from layerline.engine.graph.footprint import footprint
from layerline.engine.kv_cache.pages import pages_for
from layerline.engine.loaded_model import LoadedModel

from harness import LAYERLINE, cluster, prefill_rate


def seconds_to_first_token(model: LoadedModel, backend: str) -> float:
    command = [*LAYERLINE, "run", str(model.file.path), "Why is the sky blue?", "--max-tokens=4", "--backend", backend]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
        if not (run.stdout and run.stdout.read(1)):
            raise SystemExit("layerline run gave no answer")
        seconds = time.perf_counter() - started
        run.communicate()
    return seconds


def report_memory(model: LoadedModel, context: int) -> None:
    with cluster(model.file.path, 1, "cpu", 2, context=context, cache_tokens=context) as running:
        prefill_rate(running.client, context - 8)
        resident = running.workers[0].memory_info().rss
    needs = footprint(model.family.program(range(model.family.layers)), 0)
    held = needs.weights + needs.cache_bytes(pages_for(context))
    print(f"with a full cache: {resident / 1e6:.0f} MB resident for {held / 1e6:.0f} MB of weights and cache")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model, or synthetic:qwen3-8b:Q8_0 and the like")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--context", type=int, default=2048)
    options = parser.parse_args()
    model = LoadedModel.open(options.model)
    print(f"command to first token: {median(seconds_to_first_token(model, options.backend) for _ in range(3)):.2f} s")
    if options.backend == "cpu":
        report_memory(model, options.context)


if __name__ == "__main__":
    main()
