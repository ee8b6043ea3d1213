"""The last quarter of an hour's figures, and recent events. They are kept here so that a new page has a past."""

import asyncio
import logging
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from ..cluster import Cluster
from ..serving.deployment import Deployment
from ..serving.pipeline import Pipeline

Json = dict[str, Any]

_SAMPLE_SECONDS = 1.0
_KEPT_SAMPLES = 900
_KEPT_EVENTS = 200
_MOST_EVENT_LETTERS = 1000
_BUSY_READINGS = 4  # a step is counted only when it ends, so one second alone would jump about

_COORDINATOR = __name__.rpartition(".dashboard.")[0]
# These name keys and their files.
_ADMINS_ONLY = tuple(
    f"{_COORDINATOR}.{name}" for name in ("rpc.admin", "security", "serving.accounting", "serving.usage")
)


class History:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._run = secrets.token_hex(4)  # tells a page that the coordinator has restarted
        self._number, self._started = 0, time.time()
        self._samples: deque[tuple[int, Json]] = deque(maxlen=_KEPT_SAMPLES)
        self._events: deque[tuple[int, Json]] = deque(maxlen=_KEPT_EVENTS)
        self._busy_readings: WeakKeyDictionary[Pipeline, deque[tuple[float, list[float]]]] = WeakKeyDictionary()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Events are the coordinator's log, which holds no prompts and no secrets."""
        loop, logger = asyncio.get_running_loop(), logging.getLogger(_COORDINATOR)
        handler = _EventHandler(lambda event: loop.call_soon_threadsafe(self._keep, self._events, event))
        logger.addHandler(handler)
        self._keep(self._events, {"time": self._started, "level": "info", "text": "The coordinator started"})
        sampling = asyncio.create_task(self._keep_sampling())
        try:
            yield
        finally:
            sampling.cancel()
            logger.removeHandler(handler)

    def since(self, cursor: str) -> Json:
        """What came after the answer that held `cursor`; with any other cursor, all that is kept."""
        run, _, digits = cursor[:30].partition("-")
        continues = run == self._run and digits.isdecimal()
        seen = int(digits) if continues else 0
        return {
            "cursor": f"{self._run}-{self._number}",
            "continues": continues,
            "started": self._started,
            "samples": [sample for number, sample in self._samples if number > seen],
            "events": [event | {"number": number} for number, event in self._events if number > seen],
        }

    def busy_shares(self, pipeline: Pipeline) -> list[float]:
        """Of the last few seconds, by stage."""
        readings = self._busy_readings.get(pipeline, ())
        if len(readings) < 2:
            return [0.0] * len(pipeline.stages)
        (start, before), (end, after) = readings[0], readings[-1]
        return [min(1.0, max(0.0, (new - old) / (end - start))) for old, new in zip(before, after, strict=True)]

    async def _keep_sampling(self) -> None:
        while True:
            start = time.monotonic()
            await asyncio.sleep(_SAMPLE_SECONDS)
            seconds = time.monotonic() - start
            sampled = ((one, self._sample(one, seconds)) for one in self._cluster.deployments.values())
            models = {one.name: figures for one, figures in sampled if one.pipelines or any(figures.values())}
            self._keep(self._samples, {"time": time.time(), "models": models})

    def _sample(self, deployment: Deployment, seconds: float) -> Json:
        for pipeline in deployment.pipelines:
            readings = self._busy_readings.setdefault(pipeline, deque(maxlen=_BUSY_READINGS))
            readings.append((time.monotonic(), list(pipeline.steps.busy_seconds)))
        traffic = deployment.requests.take_traffic()
        figures = {
            "generated_per_s": (traffic.first.count + traffic.later.count) / seconds,
            "prompt_per_s": traffic.prompt_tokens / seconds,
            "first_token_ms": traffic.first.mean_ms,
            "between_tokens_ms": traffic.later.mean_ms,
        }
        return {name: value and round(value, 3) for name, value in figures.items()}

    def _keep(self, entries: deque[tuple[int, Json]], entry: Json) -> None:
        self._number += 1
        entries.append((self._number, entry))


class _EventHandler(logging.Handler):
    def __init__(self, keep: Callable[[Json], object]) -> None:
        super().__init__(logging.INFO)
        self._keep = keep

    def emit(self, record: logging.LogRecord) -> None:
        if not record.name.startswith(_ADMINS_ONLY):
            text = record.getMessage()[:_MOST_EVENT_LETTERS]
            self._keep({"time": record.created, "level": record.levelname.lower(), "text": text})
