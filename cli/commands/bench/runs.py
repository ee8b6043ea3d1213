"""Runs a benchmark's cases on a cluster of this machine."""

import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from ....coordinator.config.schema import Policy
from ....engine.errors import LayerlineError
from ....engine.graph.footprint import footprint
from ....engine.graph.ops import Embed
from ....engine.graph.program import Program
from ....engine.kv_cache.pages import PAGE_TOKENS, pages_for
from ....engine.loaded_model import LoadedModel
from ...local_cluster import OWN_PROCESS_GROUP, local_cluster
from . import load
from .load import Case, Figures


def run_cases(
    policy: Policy,
    model: LoadedModel,
    workers: dict[str, str | None],
    threads: int | None,
    cases: Sequence[Case],
    rounds: int,
) -> Iterator[Figures]:
    sinks = model.family.sinks
    lengths = [sinks.cache_tokens if sinks else PAGE_TOKENS * pages_for(one.depth + one.max_tokens) for one in cases]
    longest = max(case.depth + case.max_tokens for case in cases)
    if longest > model.family.trained_context and not sinks:
        raise LayerlineError(
            f"a stream would reach {longest} tokens, but the model was trained for {model.family.trained_context}: "
            "lower --depth, --tokens or --streams"
        )
    # With the spare pages that let decode run ahead.
    cache = max(case.streams * (length + 4 * PAGE_TOKENS) for case, length in zip(cases, lengths, strict=True))
    sizes = {
        "context": None if sinks else longest,
        "cache_tokens": cache,
        "max_running": max(one.streams for one in cases),
    }
    entry = policy.models[0].model_copy(update=sizes | {"prefix_cache": False})
    with local_cluster(policy.model_copy(update={"models": (entry,)}), model, workers, {"threads": threads}) as client:
        status = client.status()["models"][0]
        stages = [{key: stage[key] for key in ("worker", "backend", "device", "layers")} for stage in status["stages"]]
        for case, figures in zip(cases, _timed(client.address, cases, rounds), strict=True):
            steps = figures["decode_tokens_per_s"] * min(case.streams, status["decode_groups"])
            weights, cached = _bytes_read(model, case)
            speed = (steps * weights + figures["total_tokens_per_s"] * cached) / 1e9
            setting = {"backend": stages[0]["backend"], "workers": len(workers), "streams": case.streams}
            yield {**setting, "depth": case.depth, **figures, "decode_gb_per_s": speed, "stages": stages}


def _timed(address: str, cases: Sequence[Case], rounds: int) -> Iterator[Figures]:
    command = [sys.executable, "-P", "-m", load.__name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **OWN_PROCESS_GROUP) as process:
        assert process.stdin and process.stdout
        try:
            with process.stdin as orders:
                orders.write(
                    json.dumps({"address": address, "rounds": rounds, "cases": [*map(asdict, cases)]}).encode()
                )
            for _ in cases:
                figures = json.loads(process.stdout.readline() or '{"error": "the client process ended: run it again"}')
                if "error" in figures:
                    raise LayerlineError(figures["error"])
                yield figures
        finally:
            process.kill()


def _bytes_read(model: LoadedModel, case: Case) -> tuple[int, int]:
    """(of weights by a step, with one token's experts; of cache and state by each token in it)"""
    whole = model.family.program(range(model.family.layers))
    needs = footprint(Program(tuple(op for op in whole.ops if not isinstance(op, Embed)), None, whole.result), 0)
    depth = min(case.depth + case.tokens // 2, model.family.most_cache_tokens)
    return needs.weights - needs.idle, needs.state + (
        needs.page * depth + needs.window_page * min(depth, needs.window)
    ) // PAGE_TOKENS
