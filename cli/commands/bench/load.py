"""Puts streams on a coordinator and times them. It runs as a process of its own, so as not to slow the coordinator."""

import asyncio
import json
import random
import sys
import time
from contextlib import aclosing
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Any

import numpy as np

from ....client import AsyncClient, LayerlineError, Sampling
from ....engine.units import ceil_div

Figures = dict[str, Any]

_PERCENTILES = (50, 90, 99)
_SMALLEST_CHUNK = 32  # rows of others' prompts, for each token that an early stream gets meanwhile


@dataclass(frozen=True)
class Case:
    streams: int
    depth: int  # tokens in each stream's prompt
    tokens: int  # timed in each stream, once all are decoding
    vocabulary: int
    sampling: dict[str, Any]
    model: str = ""

    @property
    def max_tokens(self) -> int:
        head_start = ceil_div((self.streams - 1) * self.depth, _SMALLEST_CHUNK) + 4 * (self.streams > 1)
        return 1 + head_start + self.tokens


async def measure(client: AsyncClient, case: Case, rounds: int) -> Figures:
    """Medians, after a round that lets the backends compile and record what these sizes need."""
    await _round(client, case)
    return _medians([await _round(client, case) for _ in range(rounds)])


async def _round(client: AsyncClient, case: Case) -> Figures:
    arrivals: list[list[float]] = [[] for _ in range(case.streams)]
    prompts = [random.choices(range(case.vocabulary), k=case.depth) for _ in arrivals]
    ends: list[float] = []
    readings: list[asyncio.Task[tuple[float, Figures]]] = []

    async def read_counters() -> tuple[float, Figures]:
        status = await client.status()
        return time.perf_counter(), status["models"][0]

    async def follow(prompt: list[int], times: list[float]) -> None:
        pieces = client.stream(
            prompt, Sampling(**case.sampling), model=case.model, max_tokens=case.max_tokens, ignore_end=True
        )
        enough = case.max_tokens
        async with aclosing(pieces):
            async for piece in pieces:
                times += [time.perf_counter()] * len(piece.tokens)
                if not readings and all(arrivals):
                    readings.append(asyncio.create_task(read_counters()))
                    enough = len(times) + case.tokens  # of the stream that began last
                if len(times) >= enough and times[-1] > times[0]:
                    break
        ends.append(times[-1])

    sent = time.perf_counter()
    streams = [asyncio.create_task(follow(*pair)) for pair in zip(prompts, arrivals, strict=True)]
    try:
        # The window closes as the first stream ends: from then on, fewer would be measured.
        (ended, *_), _ = await asyncio.wait(streams, return_when=asyncio.FIRST_COMPLETED)
        ended.result()
        if not readings:
            raise LayerlineError(f"the model cannot run {case.streams} streams at once here: use fewer --streams")
        last_reading = await read_counters()
    finally:
        for stream in streams:
            stream.cancel()
        await asyncio.gather(*streams, return_exceptions=True)
    while (await client.status())["models"][0]["pages_in_use"]:  # cancelled steps would slow the next round
        await asyncio.sleep(0.01)
    figures = _rates(case, sent, ends[0], arrivals)
    return figures | {"token_ms": _breakdown(case, figures["decode_tokens_per_s"], await readings[0], last_reading)}


def _rates(case: Case, sent: float, end: float, arrivals: list[list[float]]) -> Figures:
    start = max(times[0] for times in arrivals)
    gaps = [
        later - sooner for times in arrivals for sooner, later in pairwise(times) if start <= sooner and later <= end
    ]
    if not sum(gaps):
        raise LayerlineError("the streams ended before they could be timed: raise --tokens")
    # A piece may have several tokens. Those of a stream's first piece in the window were made before it.
    spans = [inside for times in arrivals if (inside := [at for at in times if start <= at <= end])]
    decode = sum(len(times) - times.count(times[0]) for times in spans) / sum(gaps)
    return {
        "prefill_tokens_per_s": case.streams * case.depth / (start - sent),
        "decode_tokens_per_s": decode,
        "total_tokens_per_s": decode * case.streams,
        "first_token_ms": _percentiles([times[0] - sent for times in arrivals]),
        "between_tokens_ms": _percentiles(gaps),
    }


def _breakdown(case: Case, decode_rate: float, first: tuple[float, Figures], last: tuple[float, Figures]) -> Figures:
    """Of one decode step. Each group of streams has its own steps, and gets its share of each counter."""
    (started, before), (ended, after) = first, last
    lap_ms, groups = 1000 / decode_rate, min(case.streams, after["decode_groups"])
    per_second = lap_ms / groups / (ended - started)
    pairs = zip(before["stages"], after["stages"], strict=True)
    stages = [(new["busy_seconds"] - old["busy_seconds"]) * per_second for old, new in pairs]
    sampling, scheduling = (
        (after[key] - before[key]) * per_second for key in ("sampling_seconds", "scheduling_seconds")
    )
    hops = max(0.0, lap_ms - sum(stages))
    stages[-1] -= sampling
    return {"stages": stages, "sampling": sampling, "hops": hops, "scheduling": scheduling}


def _percentiles(seconds: list[float]) -> Figures:
    return {f"p{rank}": 1000 * float(np.percentile(seconds, rank)) for rank in _PERCENTILES}


def _medians(rounds: list[Any]) -> Any:
    if isinstance(rounds[0], dict):
        return {key: _medians([one[key] for one in rounds]) for key in rounds[0]}
    if isinstance(rounds[0], list):
        return [median(column) for column in zip(*rounds, strict=True)]
    return median(rounds)


async def _main(address: str, rounds: int, cases: list[dict[str, Any]]) -> None:
    async with AsyncClient(address) as client:
        for case in cases:
            try:
                print(json.dumps(await measure(client, Case(**case), rounds)), flush=True)
            except LayerlineError as error:
                print(json.dumps({"error": str(error)}), flush=True)


if __name__ == "__main__":
    asyncio.run(_main(**json.load(sys.stdin)))
