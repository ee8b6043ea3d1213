"""200 clients at once over HTTP, then 2,000 requests: are the answers right, and does anything leak?"""

import argparse
import json
import sys
import urllib.error
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

from layerline.engine import Model, Sampling
from layerline.engine.files.sources import resolve_model
from layerline.engine.loaded_model import LoadedModel

from harness import Cluster, cluster, free_address, pinned_cuts

CLIENTS, REQUESTS, TOKENS = 200, 2000, 4
PROMPTS = [f"The number after {number} is" for number in range(CLIENTS)]
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def outcome(address: str, prompt: str, expected: str) -> str:
    body = json.dumps({"prompt": prompt, "max_tokens": TOKENS, "temperature": 0}).encode()
    try:
        with _DIRECT.open(f"http://{address}/v1/completions", body, timeout=120) as response:
            return "correct" if json.load(response)["choices"][0]["text"] == expected else "wrong"
    except urllib.error.HTTPError as error:
        return str(error.code)


def report(running: Cluster, what: str, outcomes: Counter[str]) -> None:
    model = running.model()
    memory = ", ".join(f"{process.memory_info().rss / 1e6:.0f}" for process in (running.coordinator, *running.workers))
    print(f"{what}: {dict(outcomes)}; {model['pages_in_use']} pages in use; MB in coordinator and workers: {memory}")
    if outcomes.keys() - {"correct", "429"} or model["pages_in_use"]:
        sys.exit("FAILED")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    model, address = resolve_model(parser.parse_args().model), free_address()
    with Model(model, backend="cpu") as local:
        expected = [local.generate(text, Sampling(temperature=0), raw=True, max_tokens=TOKENS).text for text in PROMPTS]
    layers = LoadedModel(model).family.layers
    stages = pinned_cuts(layers // 2 + 1, layers)
    keys = {"stages": stages, "context": 2048, "cache_tokens": 2048, "prefix_cache": True, "max_queue": 64}
    with cluster(model, 2, "cpu", 1, own_cores=True, flags=["--http", address], **keys) as running:
        together = Barrier(CLIENTS)

        def ask(number: int, wait: bool = False) -> str:
            if wait:
                together.wait()
            return outcome(address, PROMPTS[number % CLIENTS], expected[number % CLIENTS])

        with ThreadPoolExecutor(CLIENTS) as pool:
            report(running, f"{CLIENTS} at once", Counter(pool.map(ask, range(CLIENTS), [True] * CLIENTS)))
        with ThreadPoolExecutor(48) as pool:
            for done in range(0, REQUESTS, 500):
                report(running, f"requests {done + 1} to {done + 500}", Counter(pool.map(ask, range(done, done + 500))))


if __name__ == "__main__":
    main()
