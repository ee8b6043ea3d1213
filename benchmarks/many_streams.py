"""A full pipeline: two workers of one core each, against one such worker."""

import argparse
import time
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

from layerline.engine.files.sources import resolve_model
from layerline.engine.loaded_model import LoadedModel

from harness import Cluster, cluster, pinned_cuts, prefill_rate, random_prompt
from load import Load, run, throughput


async def during_long_prompt(running: Cluster) -> str:
    load = await Load.start(running.address, 4)
    start = time.perf_counter()
    await load.client.generate(random_prompt(2000), max_tokens=1)
    end = time.perf_counter()
    await load.stop()
    streams = load.between(start, end)
    pause = max(later - earlier for times in streams for earlier, later in pairwise([start, *times, end]))
    return f"{end - start:.1f} s; 4 streams got {min(map(len, streams))}+ tokens each, at most {pause:.2f} s apart"


def compared(one: Sequence[float], two: Sequence[float]) -> str:
    ratios = [after / before for before, after in zip(one, two, strict=True)]
    return f"{median(one):.0f} and {median(two):.0f}; {median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--cut", type=int, help="the second stage's first layer; default: just past the middle")
    parser.add_argument("--seconds", type=float, default=1.5)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    model = resolve_model(options.model)
    layers = LoadedModel(model).family.layers
    cut = options.cut or layers // 2 + 1  # the last stage also has the output head
    stages = pinned_cuts(cut, layers)

    rounds = []
    with (
        cluster(model, 1, "cpu", 1, own_cores=True) as one,
        cluster(model, 2, "cpu", 1, own_cores=True, stages=stages) as two,
    ):
        for _ in range(options.rounds + 1):  # in turns, so that a busy machine slows both alike
            alone, _ = run(throughput(one, 8, options.seconds))
            split, busy = run(throughput(two, 16, options.seconds))
            time.sleep(0.2)
            rounds.append((alone, split, *busy, prefill_rate(one.client, 1024), prefill_rate(two.client, 1024)))
        long_prompt = run(during_long_prompt(two))
    alone, split, first, second, prefill_alone, prefill_split = zip(*rounds[1:], strict=True)
    print(f"decode, 8 streams on one worker and 16 on two: {compared(alone, split)}")
    print(f"stages busy: {median(first):.0%} and {median(second):.0%}")
    print(f"prefill of 1024, on one worker and on two: {compared(prefill_alone, prefill_split)}")
    print(f"a prompt of 2000 tokens: {long_prompt}")


if __name__ == "__main__":
    main()
