"""What sampling costs one stream against greedy decoding, in paired rounds on one worker."""

import argparse
from statistics import median

from layerline.client import Sampling
from layerline.engine.loaded_model import LoadedModel

from harness import cluster, decode_rate

TOKENS = 128
SETTINGS = {
    "greedy": Sampling(temperature=0),
    "default": Sampling(),
    "with penalties": Sampling(repeat_penalty=1.1, presence_penalty=0.5, frequency_penalty=0.2),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model, or synthetic:qwen3-8b:Q4_K_M and the like")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--rounds", type=int, default=7, help="after one that warms up")
    options = parser.parse_args()
    with cluster(LoadedModel.open(options.model).file.path, 1, options.backend, 2, context=2048) as running:
        _, *rounds = (
            {name: decode_rate(running.client, TOKENS, sampling) for name, sampling in SETTINGS.items()}
            for _ in range(1 + options.rounds)
        )
    for name in SETTINGS:
        cost = 1 - median(rates[name] / rates["greedy"] for rates in rounds)
        print(f"{name}: {median(rates[name] for rates in rounds):.1f} a second, a cost of {cost:.1%}")


if __name__ == "__main__":
    main()
