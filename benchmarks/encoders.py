"""Layerline beside llama-server over HTTP, in turns on the same files: texts a second, or an image's first token."""

import argparse
import base64
import io
import json
import random
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from layerline.engine.loaded_model import LoadedModel
from PIL import Image

from harness import cluster, free_address

WORDS = [word for word in (Path(__file__).parents[1] / "LICENSE").read_text().split() if word.isalpha()]
TEXTS_OF_A_REQUEST, REQUESTS_AT_ONCE = 64, 4

Work = Callable[[str, int], tuple[float, int]]  # (a server's address, a seed) -> (the figure, the prompt's tokens)


def post(address: str, path: str, body: dict[str, Any]) -> Any:
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://{address}{path}", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def embedding(words: int, requests: int) -> Work:
    """Texts have from half as many words to half as many more."""

    def texts_a_second(address: str, seed: int) -> tuple[float, int]:
        chance = random.Random(seed)

        def text() -> str:
            return " ".join(chance.choices(WORDS, k=chance.randint(words // 2, 3 * words // 2)))

        bodies = [
            {"input": [text() for _ in range(TEXTS_OF_A_REQUEST)], "encoding_format": "base64"} for _ in range(requests)
        ]
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            started = time.perf_counter()
            replies = list(pool.map(lambda body: post(address, "/v1/embeddings", body), bodies))
        rate = sum(len(reply["data"]) for reply in replies) / (time.perf_counter() - started)
        return rate, sum(reply["usage"]["prompt_tokens"] for reply in replies) // (requests * TEXTS_OF_A_REQUEST)

    return texts_a_second


def seeing(size: str) -> Work:
    def first_token_seconds(address: str, seed: int) -> tuple[float, int]:
        """Of a picture that neither server has seen."""
        coarse = np.random.default_rng(seed).integers(256, size=(48, 64, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize(tuple(map(int, size.split("x")))).save(file := io.BytesIO(), "JPEG")
        url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
        started = time.perf_counter()
        reply = post(
            address, "/v1/chat/completions", {"messages": [{"role": "user", "content": parts}], "max_tokens": 1}
        )
        return time.perf_counter() - started, reply["usage"]["prompt_tokens"]

    return first_token_seconds


@contextmanager
def llama_server(options: argparse.Namespace, flags: list[object]) -> Iterator[str]:
    address = free_address()
    command = [options.peer / "llama-server", "--port", address.split(":")[1], "-t", options.threads, *flags]
    command += options.peer_flags.split()
    with subprocess.Popen([*map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"http://{address}/health"):
                    break
                time.sleep(0.2)
            yield address
        finally:
            server.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an embedding model, or one that sees")
    parser.add_argument("--peer", type=Path, required=True, help="the folder of llama-server")
    parser.add_argument("--peer-flags", default="", help="more of them, as in --peer-flags='-fa off -np 32'")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--words", type=int, nargs="*", default=[12, 100], help="of a text, on average")
    parser.add_argument("--requests", type=int, default=8, help="of a round")
    parser.add_argument("--sizes", nargs="*", default=["1024x768"], help="of pictures")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    model, address = LoadedModel.open(options.model), free_address()
    context = min(4096, model.family.trained_context)
    if model.mmproj:
        works = {f"{size}: seconds to the first token": seeing(size) for size in options.sizes}
        flags, keys = ["--mmproj", model.mmproj.path, "-c", context, "-np", 1], {"mmproj": str(model.mmproj.path)}
    else:
        works = {f"{words} words: texts a second": embedding(words, options.requests) for words in options.words}
        flags, keys = ["--embeddings", "-c", 32 * context, "-np", 32, "-b", context, "-ub", context], {}
    setup = model.file.path, 1, options.backend, options.threads
    with (
        cluster(*setup, flags=["--http", address], context=context, **keys),
        llama_server(options, ["-m", model.file.path, *flags]) as peer_address,
    ):
        print("| Work | Layerline | llama.cpp | Ratio | Least and most | Tokens of each |\n|---|---|---|---|---|---|")
        for name, work in works.items():
            rounds = [[work(one, seed) for one in (address, peer_address)] for seed in range(options.rounds + 1)][1:]
            ratios = [ours[0] / theirs[0] for ours, theirs in rounds]
            figures = " | ".join(f"{median(figure for figure, _ in side):.2f}" for side in zip(*rounds, strict=True))
            spread, tokens = f"{min(ratios):.2f}, {max(ratios):.2f}", ", ".join(str(count) for _, count in rounds[0])
            print(f"| {name} | {figures} | {median(ratios):.2f} | {spread} | {tokens} |", flush=True)


if __name__ == "__main__":
    main()
