"""What TLS costs: two clusters of two workers, one with it on every link and one without, measured in turns."""

import argparse
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from layerline.client import Client, Sampling
from layerline.engine.files.sources import resolve_model
from layerline.engine.loaded_model import LoadedModel

from harness import decode_rate, pinned_cuts, prefill_rate

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.processes import Processes


def start(cleanup: ExitStack, model: Path, backend: str, is_secure: bool) -> Client:
    folder, layers = Path(cleanup.enter_context(tempfile.TemporaryDirectory())), LoadedModel(model).family.layers
    processes = cleanup.enter_context(Processes(folder, shows_logs=False))
    settings = {"stages": pinned_cuts(layers // 2, layers), "context": 1024, "prefix_cache": False}
    processes.coordinator(model, *["--secure"] * is_secure, **settings)
    if is_secure:
        processes.use_secrets()
    for name in ("w0", "w1"):
        processes.worker(name, "--local-copy", model, backend=backend)
    processes.ready(stages=2)
    return processes.client


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    measures = {
        "decode": lambda client: decode_rate(client, 128, Sampling()),
        "prefill": lambda client: prefill_rate(client, 512),
    }
    with ExitStack() as cleanup:
        clients = [start(cleanup, resolve_model(options.model), options.backend, secure) for secure in (False, True)]
        for what, measure in measures.items():
            turns = (1 if number % 2 else -1 for number in range(options.rounds))
            pairs = [[measure(client) for client in clients[::order]][::order] for order in turns]
            plain, secure = map(median, zip(*pairs, strict=True))
            cost = 1 - median(with_tls / without for without, with_tls in pairs)
            print(f"{what}: {plain:.1f} tokens/s without TLS, {secure:.1f} with it; the median pair loses {cost:.1%}")


if __name__ == "__main__":
    main()
