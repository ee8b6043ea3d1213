"""Layerline beside llama.cpp, alone and split, in turns on the same file. Prints a table of ratios."""

import argparse
import json
import math
import operator
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median

from layerline.cli.commands.bench.load import Case, measure
from layerline.client import AsyncClient
from layerline.engine.loaded_model import LoadedModel
from layerline.engine.units import parse_size
from layerline.proto.net.addresses import Address

from harness import LAYERLINE, cluster, even_stages, free_address
from load import run

DECODE_TOKENS = 128
STREAM_PROMPT, STREAM_TOKENS = 128, 64

Work = tuple[str, int]


def wait_until_listening(address: str) -> None:
    """llama.cpp would run without a server that is not up yet."""
    for _ in range(300):
        with suppress(OSError), socket.create_connection(Address.parse(address)):
            return
        time.sleep(0.1)
    raise SystemExit("an RPC server did not start: run it by hand to see why")


@contextmanager
def rpc_servers(options: argparse.Namespace) -> Iterator[list[str]]:
    """Gives the flags that put every layer on them. With one worker, llama.cpp runs alone."""
    cores, addresses = sorted(os.sched_getaffinity(0)), []
    with ExitStack() as cleanup:
        for index in range(options.workers if options.workers > 1 and options.peer else 0):
            addresses.append(free_address())
            own = ",".join(map(str, cores[index * options.threads : (index + 1) * options.threads]))
            command = [next(options.peer.glob("*rpc-server")), "-t", options.threads, "-p", addresses[-1].split(":")[1]]
            command = ["taskset", "-c", own, *command] if options.backend == "cpu" else command
            server = subprocess.Popen([*map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            cleanup.callback(server.kill)
        for address in addresses:
            wait_until_listening(address)
        devices = "/".join(f"RPC{index}" for index in range(len(addresses)))
        yield ["--rpc", ",".join(addresses), "-ngl", "999", "-dev", devices] if addresses else []


@contextmanager
def gpu_with_only(size: str | None) -> Iterator[None]:
    """Takes the rest of the GPU's memory, so that neither side needs a setting to keep within it."""
    ballast = []
    if size:
        import cupy

        ballast.append(cupy.cuda.Memory(cupy.cuda.Device().mem_info[0] - parse_size(size)))
    yield


def peer_rate(options: argparse.Namespace, model: Path, servers: list[str], work: Work) -> float:
    """With the best of its sets of flags. One that fails, as for want of memory, does not count."""
    rates = []
    for flags in options.peer_flags or [""]:
        with suppress(subprocess.CalledProcessError):
            rates.append(peer_rate_with(options, model, [*servers, *flags.split()], *work))
    return max(rates, default=math.nan)


def peer_rate_with(options: argparse.Namespace, model: Path, flags: list[str], work: str, size: int) -> float:
    common = ["-m", model, "-t", options.threads, *flags]
    if work == "streams":
        common = [str(part).replace("/RPC", ",RPC") for part in common]
        sizes = "-npp", STREAM_PROMPT, "-ntg", STREAM_TOKENS, "-npl", size, "-c", 256 * size
        command = [options.peer / "llama-batched-bench", *common, *sizes, "--output-format", "jsonl"]
    else:
        sizes = ("-p", size, "-n", 0) if work == "prefill" else ("-p", 0, "-n", DECODE_TOKENS, "-d", size - 1)
        command = [options.peer / "llama-bench", *common, *sizes, "-r", 1, "-o", "jsonl"]
    output = subprocess.run([*map(str, command)], capture_output=True, check=True, text=True).stdout
    figures = json.loads([line for line in output.splitlines() if line.startswith("{")][-1])
    return figures["speed_tg" if work == "streams" else "avg_ts"]


async def our_rate(address: str, vocabulary: int, work: str, size: int) -> float:
    shape, key = {
        "prefill": ((1, size, 4), "prefill_tokens_per_s"),
        "decode": ((1, size, DECODE_TOKENS), "decode_tokens_per_s"),
        "streams": ((size, STREAM_PROMPT, STREAM_TOKENS), "total_tokens_per_s"),
    }[work]
    async with AsyncClient(address) as client:
        return (await measure(client, Case(*shape, vocabulary, {}), rounds=1))[key]


@contextmanager
def ours(options: argparse.Namespace, model: LoadedModel) -> Iterator[Callable[[Work], float]]:
    family, streams = model.family, max(options.streams, default=0)
    context = min(family.trained_context, max([*options.prefill, *options.decode, 12 * streams]) + 512)
    keys = {"kv_quant": options.kv_quant, "stages": even_stages(family, options.workers)}
    keys |= {"context": context, "cache_tokens": max(context, 640 * streams)}
    setup = options.workers, options.backend, options.threads, options.backend == "cpu" and options.workers > 1
    if options.gpu_memory:  # nothing is set: not the backend, nor the context, nor where the experts go
        keys, setup = {}, (1, None, options.threads)
    rules = [{"overrides": {"*_exps*": "cpu"}}] if options.experts_in_ram else []
    with cluster(model.file.path, *setup, rules=rules, **keys) as running:
        stages = running.model()["stages"]
        if layers := sum(len(stage["ram_layers"]) for stage in stages):
            print(f"The experts of {layers} layers are in RAM, and the context is {running.model()['context']}")
        plan = [*LAYERLINE, "plan", "--config", running.config, "--coordinator", running.address]
        print(subprocess.run([*map(str, plan)], capture_output=True, text=True).stdout.splitlines()[-1].strip())
        yield lambda work: run(our_rate(running.address, family.vocabulary, *work))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model, or synthetic:qwen3-8b:Q8_0 and the like")
    parser.add_argument("--peer", type=Path, help="the folder of llama-bench and its companions")
    parser.add_argument("--peer-flags", action="append", help="as in --peer-flags='-fa 1'; of several, the best counts")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--workers", type=int, default=1, help="above 1, against as many RPC servers")
    parser.add_argument("--threads", type=int, default=2, help="of each worker")
    parser.add_argument("--kv-quant", default="f16", help="ours; the peer's goes in its flags")
    parser.add_argument("--experts-in-ram", action="store_true", help="all of them")
    parser.add_argument("--gpu-memory", help="as in 8GiB: leaves so much of an NVIDIA GPU free, and sets nothing")
    parser.add_argument("--prefill", type=int, nargs="*", default=[256], help="prompt lengths")
    parser.add_argument("--decode", type=int, nargs="*", default=[1], help="depths to decode at")
    parser.add_argument("--streams", type=int, nargs="*", default=[8])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    model = LoadedModel.open(options.model)
    works = [(work, size) for work in ("prefill", "decode", "streams") for size in getattr(options, work)]
    rates: dict[Work, tuple[list[float], list[float]]] = {work: ([], []) for work in works}

    print(f"{options.model}, {options.workers} x {options.backend}, {options.threads} threads each; tokens a second")
    with gpu_with_only(options.gpu_memory), rpc_servers(options) as servers:

        def measure_peer(work: Work) -> None:
            rates[work][1].append(peer_rate(options, model.file.path, servers, work) if options.peer else math.nan)

        turns = [work for work in works for _ in range(options.rounds)]
        with ours(options, model) as our_side:
            for work in turns:
                rates[work][0].append(our_side(work))
                if not options.gpu_memory:
                    measure_peer(work)
        for work in turns if options.gpu_memory else ():  # there is no room for both at once
            measure_peer(work)
    print("| Work | Layerline | llama.cpp | Ratio | Least and most |\n|---|---|---|---|---|")
    for (work, size), sides in rates.items():
        ratios, (own, theirs) = list(map(operator.truediv, *sides)), map(median, sides)
        spread = f"{min(ratios):.2f}, {max(ratios):.2f}"
        print(f"| {work} {size} | {own:.1f} | {theirs:.1f} | {median(ratios):.2f} | {spread} |")


if __name__ == "__main__":
    main()
