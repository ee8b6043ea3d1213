"""Starts real clusters for the benchmarks, and measures at the client."""

import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from layerline.client import Client, Sampling, UnavailableError
from layerline.engine.files.sources import resolve_model
from layerline.engine.files.synthetic import QUANTS, REAL_SHAPES, write_synthetic

LAYERLINE = [sys.executable, "-P", "-m", "layerline.cli"]


@dataclass
class Cluster:
    client: Client
    address: str
    coordinator: psutil.Process
    workers: list[psutil.Process]

    def model(self) -> dict[str, Any]:
        return self.client.status()["models"][0]


def model_path(source: str) -> Path:
    """Also takes `synthetic:SHAPES:QUANT`, which is written to the temporary folder once."""
    if not source.startswith("synthetic:"):
        return resolve_model(source)
    _, shapes, quant = source.split(":")
    path = Path(tempfile.gettempdir()) / f"layerline-{shapes}-{quant}.gguf"
    if not path.exists():
        write_synthetic(path, REAL_SHAPES[shapes], QUANTS[quant.upper()])
    return path


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


@contextmanager
def cluster(
    model: Path,
    workers: int,
    backend: str,
    threads: int,
    own_cores: bool = False,
    flags: Sequence[str] = (),
    **keys: Any,
) -> Iterator[Cluster]:
    """Every worker holds a stage. `keys` go under the model in the policy. The prefix cache is off unless they say."""
    address, cores = free_address(), sorted(os.sched_getaffinity(0))
    with ExitStack() as cleanup:

        def start(*arguments: object, prefix: Sequence[str] = ()) -> psutil.Process:
            process = subprocess.Popen([*prefix, *LAYERLINE, *map(str, arguments)], stderr=subprocess.DEVNULL)
            cleanup.callback(process.wait)
            cleanup.callback(process.kill)
            return psutil.Process(process.pid)

        config = Path(cleanup.enter_context(tempfile.TemporaryDirectory())) / "fleet.yaml"
        entry = {"source": str(model.absolute()), "goal": "throughput", "prefix_cache": False, **keys}
        config.write_text(json.dumps({"models": [entry]}))
        coordinator = start("coordinator", "--config", config, "--listen", address, *flags)
        started = []
        for index in range(workers):
            own = ",".join(map(str, cores[index * threads : (index + 1) * threads]))
            options = "--name", f"w{index}", "--backend", backend, "--threads", threads, "--local-copy", model
            prefix = ["taskset", "-c", own] if own_cores else []
            started.append(start("worker", "--coordinator", address, *options, prefix=prefix))
        running = Cluster(cleanup.enter_context(Client(address)), address, coordinator, started)
        _wait_for(running, workers)
        yield running


def _wait_for(running: Cluster, stages: int) -> None:
    deadline, model = time.monotonic() + 120, None
    while time.monotonic() < deadline:
        time.sleep(0.1)
        try:
            model = running.model()
        except UnavailableError:
            continue
        if model["ready"] and len(model["stages"]) == stages:
            return
    sys.exit(f"the cluster did not come up with {stages} stages: {model}")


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
