"""One request at a time, through the coordinator, beside llama-bench if that is given."""

import argparse
import json
import subprocess
import time
from pathlib import Path
from statistics import median

from layerline.client import Sampling
from layerline.engine.batch import pages_for
from layerline.engine.files.sources import resolve_model
from layerline.engine.footprint import footprint
from layerline.engine.stored_model import StoredModel

from harness import LAYERLINE, cluster, decode_rate, pinned_cuts, prefill_rate

DECODE_TOKENS = 128


def peer_rates(options: argparse.Namespace, model: Path) -> tuple[float, float]:
    command = [options.peer, "-m", model, "-t", options.threads, "-p", options.prompt, "-n", DECODE_TOKENS, "-r", 1]
    output = subprocess.run([*map(str, command), "-o", "json"], capture_output=True, check=True).stdout
    prefill, decode = json.loads(output)
    return prefill["avg_ts"], decode["avg_ts"]


def seconds_to_first_token(options: argparse.Namespace, model: Path) -> float:
    command = [*LAYERLINE, "run", str(model), "Why is the sky blue?", "--max-tokens=4", f"--backend={options.backend}"]
    started = time.perf_counter()
    with subprocess.Popen(
        [*command, f"--workers={options.workers}"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as run:
        if not (run.stdout and run.stdout.read(1)):
            raise SystemExit("layerline run gave no answer")
        seconds = time.perf_counter() - started
        run.communicate()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model, or synthetic:qwen3-8b:Q8_0 and the like")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--prompt", type=int, default=256, help="tokens to prefill")
    parser.add_argument("--context", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peer", help="the path of llama-bench")
    options = parser.parse_args()
    model = resolve_model(options.model)

    ours, theirs = [], []
    layers = StoredModel(model).family.layers
    stages = pinned_cuts(*(layers * (index + 1) // options.workers for index in range(options.workers)))
    sizes = {"context": options.context, "cache_tokens": options.context, "stages": stages}
    with cluster(model, options.workers, options.backend, options.threads, **sizes) as running:
        client = running.client
        prefill_rate(client, options.prompt)  # compiles and records what this size needs
        for _ in range(options.rounds):  # in turns, so that a busy machine slows both alike
            decode_rates = (decode_rate(client, DECODE_TOKENS, Sampling(temperature=heat)) for heat in (0, 0.8))
            ours.append((prefill_rate(client, options.prompt), *decode_rates))
            if options.peer:
                theirs.append(peer_rates(options, model))
        deep = decode_rate(client, DECODE_TOKENS, Sampling(temperature=0), depth=options.context - DECODE_TOKENS - 1)
        first_stage, resident = running.model()["stages"][0], running.workers[0].memory_info().rss

    prefill, greedy, sampled = map(median, zip(*ours, strict=True))
    print(f"{options.model}, {options.workers} x {first_stage['backend']} on {first_stage['device']}; tokens/s")
    print(f"prefill {options.prompt}: {prefill:.0f}   decode: {greedy:.1f} greedy, {sampled:.1f} sampled")
    print(f"decode at the end of a context of {options.context}: {deep:.1f}")
    if theirs:
        peer_prefill, peer_decode = map(median, zip(*theirs, strict=True))
        print(f"llama.cpp prefill: {peer_prefill:.0f} ({prefill / peer_prefill:.2f}x)", end="   ")
        print(f"decode: {peer_decode:.1f} ({greedy / peer_decode:.2f}x)")
    if options.backend != "cuda":
        needs = footprint(StoredModel(model).family.program(range(first_stage["layers"][1] + 1)), 0)
        held = needs.weights + pages_for(options.context) * needs.page
        print(
            f"first worker, cache full: {resident / 1e6:.0f} MB resident for {held / 1e6:.0f} MB of weights and cache"
        )
    print(f"command to first token: {median(seconds_to_first_token(options, model) for _ in range(3)):.2f} s")


if __name__ == "__main__":
    main()
