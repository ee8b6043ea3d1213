"""Layerline beside llama.cpp, alone and split, in turns on the same file. Prints a table of ratios."""

import argparse
import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median

from layerline.cli.commands.bench.load import Case, measure
from layerline.client import AsyncClient
from layerline.engine.loaded_model import LoadedModel
from layerline.proto.net.addresses import Address

from harness import cluster, even_stages, free_address
from load import run

DECODE_TOKENS = 128
STREAM_PROMPT, STREAM_TOKENS = 128, 64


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
        for index in range(options.workers if options.workers > 1 else 0):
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


def peer_rate(options: argparse.Namespace, model: Path, flags: list[str], work: str, size: int) -> float:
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model, or synthetic:qwen3-8b:Q8_0 and the like")
    parser.add_argument("--peer", type=Path, required=True, help="the folder of llama-bench and its companions")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--workers", type=int, default=1, help="above 1, against as many RPC servers")
    parser.add_argument("--threads", type=int, default=2, help="of each worker")
    parser.add_argument("--prefill", type=int, nargs="*", default=[256], help="prompt lengths")
    parser.add_argument("--decode", type=int, nargs="*", default=[1], help="depths to decode at")
    parser.add_argument("--streams", type=int, nargs="*", default=[8])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    model = LoadedModel.open(options.model)
    path, family = model.file.path, model.family
    works = [(work, size) for work in ("prefill", "decode", "streams") for size in getattr(options, work)]
    context = min(family.trained_context, max([*options.prefill, *options.decode]) + 512)
    sizes = {"context": context, "cache_tokens": max(context, 640 * max(options.streams, default=0))}

    print(f"{options.model}, {options.workers} x {options.backend}, {options.threads} threads each; tokens a second")
    print("| Work | Layerline | llama.cpp | Ratio | Least and most |\n|---|---|---|---|---|")
    stages = even_stages(family, options.workers)
    own_cores = options.backend == "cpu" and options.workers > 1
    with (
        cluster(path, options.workers, options.backend, options.threads, own_cores, stages=stages, **sizes) as running,
        rpc_servers(options) as flags,
    ):
        for work in works:
            pairs = [
                (run(our_rate(running.address, family.vocabulary, *work)), peer_rate(options, path, flags, *work))
                for _ in range(options.rounds)
            ]
            ratios, (ours, theirs) = [a / b for a, b in pairs], map(median, zip(*pairs, strict=True))
            spread = f"{min(ratios):.2f}, {max(ratios):.2f}"
            print(f"| {work[0]} {work[1]} | {ours:.1f} | {theirs:.1f} | {median(ratios):.2f} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
