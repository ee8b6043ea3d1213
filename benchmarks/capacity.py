"""Big jobs on workers with memory caps: the time to load, to read a long prompt, and to go on from it."""

import argparse
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml
from layerline.client import Sampling
from layerline.engine.graph.footprint import footprint
from layerline.engine.kv_cache.pages import pages_for
from layerline.engine.loaded_model import LoadedModel

from harness import Cluster, decode_rate, random_prompt

DECODE_TOKENS = 64
GIB = 1 << 30


@contextmanager
def gpu_use() -> Iterator[list[int]]:
    """Gives readings, in bytes, of all that is in use on the first NVIDIA GPU."""
    readings: list[int] = []
    command = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=250"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
        lines = watcher.stdout or ()
        threading.Thread(target=lambda: [readings.append(int(line) << 20) for line in lines], daemon=True).start()
        try:
            yield readings
        finally:
            watcher.kill()


def converse(running: Cluster, options: argparse.Namespace) -> None:
    texts = [random_prompt(options.prompt) for _ in range(options.conversations)]
    for turn in range(options.turns):
        for number, text in enumerate(texts):
            before, started = running.model()["computed_tokens"], time.perf_counter()
            reply = running.client.generate(text, Sampling(), max_tokens=DECODE_TOKENS, ignore_end=True)
            wait = time.perf_counter() - started - (DECODE_TOKENS - 1) / reply.decode_tokens_per_s
            print(
                f"conversation {number + 1}, turn {turn + 1}: {len(text)} tokens, {reply.cached_tokens} cached, "
                f"{running.model()['computed_tokens'] - before} computed with the answer; "
                f"first token after {wait:.2f} s, then {reply.decode_tokens_per_s:.1f} a second"
            )
            text += [*reply.tokens, *random_prompt(20)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model, or synthetic:llama-70b:Q4_K_M and the like")
    parser.add_argument("--backend", default="cuda")
    parser.add_argument("--memory", nargs="+", required=True, help="each worker's cap, such as 24GiB or cpu:8GiB")
    parser.add_argument("--prompt", type=int, default=20_000)
    parser.add_argument("--conversations", type=int, default=1, help="that take turns")
    parser.add_argument("--turns", type=int, default=1)
    parser.add_argument("--fetch", action="store_true", help="the workers start without the weights")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="the model's keys in the policy")
    options = parser.parse_args()
    os.environ["LAYERLINE_STORES"] = "none"  # workers fetch their weights, as on another machine
    model = LoadedModel.open(options.model)
    path, context = model.file.path, options.prompt + 256 * options.turns
    entry = {"source": str(path), "context": context, "cache_tokens": context}
    entry |= {key: yaml.safe_load(value) for key, value in (setting.split("=") for setting in options.set)}

    with ExitStack() as cleanup:
        readings = cleanup.enter_context(gpu_use()) if options.backend != "cpu" else []
        folder, started = Path(cleanup.enter_context(tempfile.TemporaryDirectory())), time.perf_counter()
        running = Cluster(cleanup, entry, ())
        for index, offer in enumerate(options.memory):
            backend, _, memory = offer.rpartition(":")
            weights = ("--cache-dir", folder / str(index)) if options.fetch else ("--local-copy", path)
            running.add_worker(f"w{index}", "--backend", backend or options.backend, "--memory", memory, *weights)
        stages = running.wait_for(lambda served: served["ready"], seconds=600)["stages"]
        print(f"{options.model}: ready after {time.perf_counter() - started:.1f} s")
        for stage in stages:
            first, last = stage["layers"]
            held = footprint(model.family.program(range(first, last + 1)), 0).total(pages_for(context))
            print(f"{stage['worker']}: layers {first}-{last}, {held / GIB:.2f} GiB of weights and F16 cache")
        print(f"decode with no prompt: {decode_rate(running.client, DECODE_TOKENS, Sampling()):.1f} a second")
        converse(running, options)
        if readings:
            print(f"the GPU's memory in use, at most: {max(readings) / GIB:.2f} GiB")
        busy = [sum(worker.cpu_times()[:2]) for worker in running.workers]
        time.sleep(2)
        idle = max(sum(worker.cpu_times()[:2]) - old for worker, old in zip(running.workers, busy, strict=True))
        print(f"the busiest worker's CPU time in the next 2 s: {idle:.2f} s")


if __name__ == "__main__":
    main()
