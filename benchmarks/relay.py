"""What NAT costs: two workers with TLS whose links are direct, reversed one way, or relayed, measured in turns.

Each host is a network namespace, so it needs root. The wire costs almost nothing here: on a real network, add the
trip to the coordinator and back.
"""

import argparse
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from layerline.client import Sampling
from layerline.engine.files.sources import resolve_model
from layerline.engine.loaded_model import LoadedModel

from harness import decode_rate, pinned_cuts, prefill_rate

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.network import Hosts, can_make_namespaces

BEHIND_NAT = {"direct": (), "reversed": ("w1",), "relayed": ("w0", "w1")}  # by the way from w0 to w1


def start(cleanup: ExitStack, model: Path, backend: str, way: str) -> Hosts:
    folder, layers = Path(cleanup.enter_context(tempfile.TemporaryDirectory())), LoadedModel(model).family.layers
    hosts = cleanup.enter_context(Hosts(folder, shows_logs=False))
    hosts.coordinator(model, stages=pinned_cuts(layers // 2, layers), context=1024, prefix_cache=False)
    for name in ("w0", "w1"):
        hosts.add_host(name, behind_nat=name in BEHIND_NAT[way])
        hosts.worker(name, "--local-copy", model, backend=backend)
    hosts.ready(stages=2)
    assert hosts.ways()["w0w1"] == way
    return hosts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if not can_make_namespaces():
        sys.exit("this needs root, iproute2 and network namespaces")
    with ExitStack() as cleanup:
        model = resolve_model(options.model)
        clusters = {way: start(cleanup, model, options.backend, way) for way in BEHIND_NAT}
        rates: dict[str, list[tuple[float, float]]] = {way: [] for way in clusters}
        for number in range(options.rounds):
            for way in list(clusters)[:: -1 if number % 2 else 1]:
                client = clusters[way].client
                rates[way].append((decode_rate(client, 48, Sampling()), prefill_rate(client, 256)))
        print("| Way | One way, ms | MB/s | Decode, tokens/s | More for each token, ms | Prefill, tokens/s |")
        print("|---|---|---|---|---|---|")
        for way, hosts in clusters.items():
            link = next(link for link in hosts.status()["links"] if link["source"] == "w0")
            decode, prefill = map(median, zip(*rates[way], strict=True))
            extra = median(1 / own[0] - 1 / direct[0] for own, direct in zip(rates[way], rates["direct"], strict=True))
            figures = f"{1000 * link['seconds']:.2f} | {link['speed'] / 1e6:.0f} | {decode:.1f} | {1000 * extra:.2f}"
            print(f"| {way} | {figures} | {prefill:.0f} |")


if __name__ == "__main__":
    main()
