"""Many streams at once."""

import asyncio
import time
from dataclasses import dataclass

from layerline.client import AsyncClient, Sampling

from harness import Cluster, random_prompt

PROMPT_TOKENS = 16

run = asyncio.new_event_loop().run_until_complete  # one loop throughout: gRPC reports cancelled calls to it later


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
