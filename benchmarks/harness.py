"""Starts real clusters for the benchmarks, and measures at the client."""

import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
from layerline.client import Client, Sampling, UnavailableError
from layerline.engine.models import Family

LAYERLINE = [sys.executable, "-P", "-m", "layerline.cli"]


class Cluster:
    def __init__(
        self, cleanup: ExitStack, entry: dict[str, Any], flags: Sequence[str], rules: Sequence[Any] = ()
    ) -> None:
        self.address, self.workers = free_address(), list[psutil.Process]()
        self._cleanup, self._entry = cleanup, {"draft": "none", **entry}
        self.config = Path(cleanup.enter_context(tempfile.TemporaryDirectory())) / "fleet.yaml"
        self.config.write_text(json.dumps({"models": [self._entry], "workers": [*rules]}))
        self.coordinator = self._start("coordinator", "--config", self.config, "--listen", self.address, *flags)
        self.client = cleanup.enter_context(Client(self.address))
        self.wait_for(lambda model: True)

    def model(self) -> dict[str, Any]:
        return self.client.status()["models"][0]

    def add_worker(self, name: str, *flags: object, prefix: Sequence[str] = ()) -> psutil.Process:
        self.workers.append(self._start("worker", "--coordinator", self.address, "--name", name, *flags, prefix=prefix))
        return self.workers[-1]

    def repin(self, stages: list[dict[str, str]]) -> bool:
        """Edits the policy, and says whether the split could be followed. No stages means automatic placement."""
        self.config.write_text(json.dumps({"models": [self._entry | {"stages": stages}]}))
        time.sleep(1.5)
        held = self.wait_for(lambda model: model["ready"])["stages"]
        return stages == [{"worker": s["worker"], "layers": "{}-{}".format(*s["layers"])} for s in held]

    def wait_for(self, condition: Callable[[dict[str, Any]], bool], seconds: float = 120) -> dict[str, Any]:
        deadline, model = time.monotonic() + seconds, None
        while time.monotonic() < deadline:
            with suppress(UnavailableError):
                if condition(model := self.model()):
                    return model
            time.sleep(0.1)
        sys.exit(f"the cluster did not come up: {model}")

    def _start(self, *arguments: object, prefix: Sequence[str] = ()) -> psutil.Process:
        process = subprocess.Popen([*prefix, *LAYERLINE, *map(str, arguments)], stderr=subprocess.DEVNULL)
        self._cleanup.callback(process.wait)
        self._cleanup.callback(process.kill)
        return psutil.Process(process.pid)


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


@contextmanager
def cluster(
    model: Path,
    workers: int,
    backend: str | None,
    threads: int,
    own_cores: bool = False,
    flags: Sequence[str] = (),
    rules: Sequence[Any] = (),
    **keys: Any,
) -> Iterator[Cluster]:
    """Every worker, w0 onwards, holds a stage. `keys` go under the model in the policy; the prefix cache is off."""
    cores = sorted(os.sched_getaffinity(0))
    with ExitStack() as cleanup:
        running = Cluster(cleanup, {"source": str(model.absolute()), "prefix_cache": False, **keys}, flags, rules)
        for index in range(workers):
            own = ",".join(map(str, cores[index * threads : (index + 1) * threads]))
            options = *(("--backend", backend) if backend else ()), "--threads", threads, "--local-copy", model
            running.add_worker(f"w{index}", *options, prefix=["taskset", "-c", own] if own_cores else [])
        running.wait_for(
            lambda model: (
                len({stage["worker"] for stage in model["stages"]}) == workers and (model["ready"] or not workers)
            )
        )
        yield running


def pinned_cuts(*cuts: int) -> list[dict[str, str]]:
    """Stages for w0 onwards, each ending just before one of `cuts`."""
    return [
        {"worker": f"w{i}", "layers": f"{start}-{stop - 1}"} for i, (start, stop) in enumerate(pairwise([0, *cuts]))
    ]


def random_prompt(length: int) -> list[int]:
    return random.choices(range(20, 1000), k=length)


def token_times(client: Client, prompt_length: int, tokens: int, sampling: Sampling) -> list[float]:
    """When the request was sent, then when each token arrived."""
    prompt, times = random_prompt(prompt_length), [time.perf_counter()]
    for piece in client.stream(prompt, sampling, max_tokens=tokens, ignore_end=True):
        times += [time.perf_counter()] * len(piece.tokens)
    return times


def prefill_rate(client: Client, length: int) -> float:
    sent, first = token_times(client, length, 1, Sampling())
    return length / (first - sent)


def decode_rate(client: Client, tokens: int, sampling: Sampling, depth: int = 1) -> float:
    times = token_times(client, depth, tokens + 1, sampling)
    return tokens / (times[-1] - times[1])


def even_stages(family: Family, workers: int) -> list[dict[str, str]]:
    """Equal numbers of layers, but for the last stage, which has the output head too."""
    layers = family.layers + (workers > 1)
    return pinned_cuts(*(layers * index // workers for index in range(1, workers)), family.layers)
