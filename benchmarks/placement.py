"""How good is the automatic plan? Two workers of one core each, one of them throttled, neither holding the model."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from layerline.client import Sampling
from layerline.coordinator.config.schema import ModelPolicy
from layerline.coordinator.planning.demand import Demand
from layerline.coordinator.planning.placement import place
from layerline.coordinator.planning.supply import Link, Node, Speed, Supply
from layerline.engine.files.sources import resolve_model
from layerline.engine.files.synthetic.model import Shapes, write_synthetic
from layerline.engine.graph.formats import Q8_0
from layerline.engine.loaded_model import LoadedModel

from harness import Cluster, cluster, decode_rate, pinned_cuts
from load import run, throughput

CONTEXT = 2048
# Stops a process for 2 ms of every 4, until it is gone.
THROTTLE = """
import contextlib, os, signal, sys, time
with contextlib.suppress(ProcessLookupError):
    while True:
        for order in (signal.SIGSTOP, signal.SIGCONT):
            os.kill(int(sys.argv[1]), order)
            time.sleep(0.002)
"""


@contextmanager
def unequal_pair(model: Path, goal: str, memory: str) -> Iterator[Cluster]:
    with cluster(model, 0, "cpu", 1, goal=goal, context=CONTEXT, cache_tokens=CONTEXT) as running:
        for index, core in enumerate(sorted(os.sched_getaffinity(0))[:2]):
            flags = "--backend", "cpu", "--memory", memory, "--local-copy", model
            running.add_worker(f"w{index}", *flags, prefix=["taskset", "-c", str(core)])
        subprocess.Popen([sys.executable, "-c", THROTTLE, str(running.workers[1].pid)])
        running.wait_for(lambda model: model["ready"])
        speeds = [f"{worker['devices'][0]['speed'] / 1e9:.1f}" for worker in running.client.status()["workers"]]
        print(f"the workers measure {' and '.join(speeds)} GB/s")
        yield running


def rate(running: Cluster, goal: str) -> float:
    if goal == "latency":
        return median(decode_rate(running.client, 24, Sampling()) for _ in range(3))
    return run(throughput(running, 16, 3))[0]


def compare_cuts(model: Path, goal: str, memory: str) -> None:
    layers = LoadedModel(model).family.layers
    with unequal_pair(model, goal, memory) as running:
        planned, measured = running.model(), rate(running, goal)
        predicted = planned["predicted_tokens_per_s" if goal == "latency" else "predicted_total_tokens_per_s"]
        print(f"{goal}: automatic {[(s['worker'], s['layers']) for s in planned['stages']]}")
        print(f"  measured {measured:.1f}, predicted {predicted:.1f} ({predicted / measured - 1:+.0%})")
        manual = {}
        for cut in range(layers // 2, layers, 2):
            if running.repin(pinned_cuts(cut, layers)):
                manual[cut] = rate(running, goal)
        print(f"  manual, by layers on the fast worker: { {cut: round(value, 1) for cut, value in manual.items()} }")
        print(f"  automatic / best manual: {measured / max(manual.values()):.2f}")

        running.repin([])
        before = rate(running, goal)
        running.add_worker("slow", "--backend", "reference", "--memory", memory)
        time.sleep(8)  # it is measured, and the fleet settles
        state = running.client.status()["workers"][-1]["state"]
        print(f"  with a slow worker added ({state}): {rate(running, goal) / before:.2f}")


def planning_time() -> None:
    with tempfile.TemporaryDirectory() as folder:  # narrow layers: the planner's work does not depend on their size
        write_synthetic(Path(folder) / "deep.gguf", Shapes("llama", 126, 1024, 8, 1, 16, 256, 1000), Q8_0)
        family = LoadedModel(Path(folder) / "deep.gguf").family
    chance = random.Random(0)
    for goal in ("latency", "throughput"):
        for low, high in ((17, 20), (20, 120)):
            speeds = [chance.uniform(2e7, 8e8) for _ in range(64)]
            nodes = [
                Node(f"w{i}", 0, "cpu", "", int(chance.uniform(low, high) * 2**20), Speed(s, s), 192)
                for i, s in enumerate(speeds)
            ]
            links = {(a.worker, b.worker): Link(chance.uniform(2e-4, 5e-3), 1e8) for a in nodes for b in nodes}
            started = time.perf_counter()
            plan = place(Demand(family), ModelPolicy(source="m", goal=goal), Supply(tuple(nodes), dict(links)))
            stages = [len(replica.stages) for replica in plan.replicas]
            print(f"64 x {low}-{high} MiB, 126 layers, {goal}: {time.perf_counter() - started:.2f} s; stages {stages}")


def transfer_speed() -> None:
    model = resolve_model("synthetic:tinyllama:Q8_0")
    with tempfile.TemporaryDirectory() as cache, cluster(model, 0, "cpu", 1, context=256, cache_tokens=256) as running:
        worker = running.add_worker("fetcher", "--backend", "cpu", "--cache-dir", cache)
        started, peaks = 0.0, [0, 0]
        while "loading weights" not in (detail := running.model()["detail"]) and not running.model()["ready"]:
            if detail.startswith("fetcher"):
                started = started or time.perf_counter()
                peaks = [
                    max(peak, p.memory_info().rss) for peak, p in zip(peaks, (running.coordinator, worker), strict=True)
                ]
            time.sleep(0.05)
        size, seconds = model.stat().st_size / 1e6, time.perf_counter() - started
    print(f"{size:.0f} MB digested, fetched and checked at {size / seconds:.0f} MB/s; ", end="")
    print(
        "at most {:.0f} MB resident in the coordinator, {:.0f} MB in the worker".format(*(peak / 1e6 for peak in peaks))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["planning", "transfer", "latency", "throughput"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--memory", default="420MiB", help="of each worker")
    options = parser.parse_args()
    for part in options.parts:
        if part == "planning":
            planning_time()
        elif part == "transfer":
            transfer_speed()
        else:
            compare_cuts(resolve_model(options.model), part, options.memory)


if __name__ == "__main__":
    main()
