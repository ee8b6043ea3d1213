"""A full pipeline: two workers of one core each, against one such worker."""

import argparse
import asyncio
import time
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from layerline.client import AsyncClient, Sampling
from layerline.engine.stored_model import StoredModel

from harness import Cluster, cluster, model_path, prefill_rate, random_prompt

PROMPT_TOKENS = 16


@dataclass
class Load:
    """Streams that decode until they are told to stop."""

    client: AsyncClient
    arrivals: list[list[float]]
    tasks: list[asyncio.Task[None]]

    @classmethod
    async def start(cls, address: str, streams: int) -> "Load":
        load = cls(AsyncClient(address), [[] for _ in range(streams)], [])
        load.tasks = [asyncio.create_task(load._follow(times)) for times in load.arrivals]
        while not all(len(times) > 4 for times in load.arrivals):
            await asyncio.sleep(0.05)
        return load

    def between(self, start: float, end: float) -> list[list[float]]:
        return [[moment for moment in times if start <= moment < end] for times in self.arrivals]

    async def stop(self) -> None:
        for task in self.tasks:
            task.cancel()
        await self.client.close()

    async def _follow(self, times: list[float]) -> None:
        async for piece in self.client.stream(random_prompt(PROMPT_TOKENS), Sampling(), ignore_end=True):
            times += [time.perf_counter()] * len(piece.tokens)


async def throughput(running: Cluster, streams: int, seconds: float) -> tuple[float, list[float]]:
    """(tokens a second in all, each stage's share of the time spent computing)"""
    load = await Load.start(running.address, streams)
    before, start = running.model()["stages"], time.perf_counter()
    await asyncio.sleep(seconds)
    after, end = running.model()["stages"], time.perf_counter()
    await load.stop()
    busy = [(new["busy_seconds"] - old["busy_seconds"]) / (end - start) for old, new in zip(before, after, strict=True)]
    return sum(map(len, load.between(start, end))) / (end - start), busy


async def during_long_prompt(running: Cluster) -> str:
    load = await Load.start(running.address, 4)
    start = time.perf_counter()
    await load.client.generate(random_prompt(2000), max_tokens=1)
    end = time.perf_counter()
    await load.stop()
    streams = load.between(start, end)
    pause = max(later - earlier for times in streams for earlier, later in pairwise([start, *times, end]))
    return f"{end - start:.1f} s; each of 4 streams got {min(map(len, streams))} tokens or more, at most {pause:.2f} s apart"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--cut", type=int, help="the second stage's first layer; default: just past the middle")
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    model = model_path(options.model)
    layers = StoredModel(model).family.layers
    cut = options.cut or layers // 2 + 1  # the last stage also has the output head
    stages = [{"worker": "w0", "layers": f"0-{cut - 1}"}, {"worker": "w1", "layers": f"{cut}-{layers - 1}"}]

    rounds = []
    with (
        cluster(model, 1, "cpu", 1, own_cores=True) as one,
        cluster(model, 2, "cpu", 1, own_cores=True, stages=stages) as two,
    ):
        for _ in range(options.rounds + 1):  # in turns, so that a busy machine slows both alike
            alone, _ = asyncio.run(throughput(one, 8, options.seconds))
            split, busy = asyncio.run(throughput(two, 16, options.seconds))
            time.sleep(0.2)
            rounds.append((alone, split, *busy, prefill_rate(one.client, 1024), prefill_rate(two.client, 1024)))
        long_prompt = asyncio.run(during_long_prompt(two))
    alone, split, first, second, prefill_alone, prefill_split = map(median, zip(*rounds[1:], strict=True))
    print(f"decode: one worker, 8 streams {alone:.0f}; two workers, 16 streams {split:.0f} ({split / alone:.2f}x)")
    print(f"stages busy: {first:.0%} and {second:.0%}")
    print(
        f"prefill 1024: one worker {prefill_alone:.0f}; two {prefill_split:.0f} ({prefill_split / prefill_alone:.2f}x)"
    )
    print(f"a prompt of 2000 tokens: {long_prompt}")


if __name__ == "__main__":
    main()
