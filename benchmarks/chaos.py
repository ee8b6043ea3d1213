"""Faults of every kind under eight streams, on five workers in network namespaces. Needs root and iproute2."""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from layerline.engine.files.sources import resolve_model

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.chaos import Chaos
from support.network import Hosts, can_make_namespaces


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--memory", default="100MiB", help="of each worker: three must hold the model, and five not two"
    )
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--silence", type=float, default=2, help="the coordinator's; faults last about as long")
    parser.add_argument("--tokens", type=int, default=64, help="in each answer")
    parser.add_argument("--goal", default="latency", help="throughput gives replicas")
    options = parser.parse_args()
    os.environ["LAYERLINE_STORES"] = "none"  # workers fetch their weights, as on another machine
    if not can_make_namespaces():
        sys.exit("this needs root, iproute2 and network namespaces")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the hosts are removed
    folder, model, started = (
        Path(tempfile.mkdtemp(prefix="layerline-chaos-")),
        resolve_model(options.model),
        time.time(),
    )
    print(f"The logs are in {folder}", file=sys.stderr)
    with Hosts(folder, shows_logs=False) as hosts:
        chaos = Chaos(hosts, model, options.memory, options.seed, options.silence, options.tokens, options.goal)
        report = chaos.run(options.faults)
    print(json.dumps(report | {"minutes": round((time.time() - started) / 60, 1)}))


if __name__ == "__main__":
    main()
