"""How long a stream pauses when a worker fails. No worker holds the model, and the spare has the weights on disk."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import count, pairwise
from pathlib import Path
from statistics import median

from layerline.client import Sampling
from layerline.engine.files.sources import resolve_model

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.processes import Processes, eventually

PROMPT, BEFORE, AFTER = list(range(20, 148)), 32, 96  # tokens, around the fault


class Fleet:
    def __init__(self, processes: Processes, model: Path, memory: str) -> None:
        self.processes, self._memory, self._numbers = processes, memory, count()
        (processes.folder / "cache").mkdir()
        processes.coordinator(model, context=512, cache_tokens=512, prefix_cache=False)
        self.fill(2)
        self._expected = self._tokens(lambda: None)[0]

    def fill(self, size: int) -> None:
        processes = self.processes
        for _ in range(size - len(processes.states())):
            name = f"w{next(self._numbers)}"
            (processes.folder / f"cache-{name}").symlink_to(processes.folder / "cache")
            processes.worker(name, "--memory", self._memory)
        eventually(lambda: processes.states() == ["serving"] * 2 + ["spare"] * (size - 2))
        time.sleep(6)  # any move to a better plan is over
        processes.ready(stages=2)

    def pause(self, fault: Callable[[], object]) -> float:
        tokens, times = self._tokens(fault)
        if tokens != self._expected:
            sys.exit("the answer has changed")
        return max(later - earlier for earlier, later in pairwise(times))

    def _tokens(self, fault: Callable[[], object]) -> tuple[list[int], list[float]]:
        tokens, times = [], []
        for piece in self.processes.client.stream(PROMPT, Sampling(seed=1), max_tokens=BEFORE + AFTER, ignore_end=True):
            times.append(time.perf_counter())
            if len(tokens) < BEFORE <= len(tokens) + len(piece.tokens):
                fault()
            tokens += piece.tokens
        return tokens, times


def lose(fleet: Fleet, stage: int, freezes: bool) -> float:
    fleet.fill(3)
    processes = fleet.processes
    name = processes.holders()[stage]
    with ExitStack() as thaw:
        seconds = fleet.pause(lambda: thaw.enter_context(processes.frozen(name)) if freezes else processes.kill(name))
    eventually(lambda: len(processes.states()) == 2 + freezes and "away" not in processes.states())
    return seconds


def sleep(fleet: Fleet, seconds: float) -> None:
    processes = fleet.processes
    name, plans = processes.holders()[1], processes.log("coordinator").count("Placing")

    def nap() -> None:
        with processes.frozen(name):
            start = time.perf_counter()
            eventually(lambda: processes.worker_status(name)["state"] == "away")
            print(f"silence is noticed after {time.perf_counter() - start:.1f} s")
            time.sleep(start + seconds - time.perf_counter())

    pause = fleet.pause(nap)
    plans = processes.log("coordinator").count("Placing") - plans
    print(f"asleep for {seconds:.0f} s with no spare: a pause of {pause:.1f} s, and {plans} new plans")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--memory", default="150MiB", help="of each worker: two must hold the model, and not one")
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    os.environ["LAYERLINE_STORES"] = "none"  # workers fetch their weights, as on another machine
    with tempfile.TemporaryDirectory() as folder, Processes(Path(folder), shows_logs=False) as processes:
        fleet = Fleet(processes, resolve_model(options.model), options.memory)
        sleep(fleet, 40)
        for fault, rounds in ("killed", options.rounds), ("frozen", 2):
            pauses = [lose(fleet, number % 2, fault == "frozen") for number in range(rounds)]
            print(f"{fault}, with a spare: a pause of {median(pauses):.2f} s (the median), {max(pauses):.2f} s at most")


if __name__ == "__main__":
    main()
