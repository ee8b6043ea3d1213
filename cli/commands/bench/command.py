"""The command's flags."""

import logging
import socket
from datetime import UTC, datetime
from itertools import product
from typing import Annotated

from typer import Argument, Option

from ....engine.backends.names import backend_name
from ....engine.errors import LayerlineError
from ....engine.sampling.params import Sampling
from ...flags.common import CacheDirFlag, ConfigFlag, JsonFlag, parsed, with_flag_groups
from ...flags.features import FeatureFlags
from ...output import note, print_json, progress_bars, start_logging


@with_flag_groups
def bench(
    features: FeatureFlags,
    model: Annotated[str, Argument(help="A model, or random weights in real shapes: synthetic:qwen3-8b:Q4_K_M.")],
    backend: Annotated[str, Option(help="Backends to compare: cuda,cpu. Default: the best.")] = "",
    workers: Annotated[str, Option(help="Numbers of workers to compare: 1,2,4.")] = "",
    streams: Annotated[str, Option(help="Numbers of requests at once.")] = "1",
    depth: Annotated[str, Option(help="Prompt lengths. Prefill is timed on the prompt, and decode after it.")] = "256",
    tokens: Annotated[int, Option(min=2, help="To decode in each stream.")] = 128,
    rounds: Annotated[int, Option(min=1, help="Each figure is the median of this many.")] = 3,
    threads: Annotated[int | None, Option(min=1, max=4096, help="Per worker.")] = None,
    temperature: Annotated[float, Option(help="0 is greedy.")] = Sampling.temperature,
    repeat_penalty: float = Sampling.repeat_penalty,
    config: ConfigFlag = None,
    save: Annotated[bool, Option("--save", help="Keep the results, for the dashboard to compare.")] = False,
    json: JsonFlag = False,
    cache_dir: CacheDirFlag = None,
) -> None:
    """Measure a model's speed on this machine, at the client, for every combination of the lists."""
    from ....coordinator.config.load import open_model
    from ....coordinator.dashboard.benchmarks import FORMAT_VERSION
    from ....engine.features import AUTO, NO_DRAFT
    from ...chat.served import require_abilities
    from ...flags.policy import policy_for, with_features
    from . import report
    from .load import Case
    from .runs import run_cases

    start_logging(logging.WARNING)
    sampling = {"temperature": temperature, "repeat_penalty": repeat_penalty}
    Sampling(temperature=temperature, repeat_penalty=repeat_penalty)  # refused before a model is loaded
    backends = [parsed("--backend", backend_name, name) for name in backend.split(",")] if backend else [None]
    loads = list(product(_counts("--streams", streams, 1024), _counts("--depth", depth, 2**30)))
    policy = with_features(policy_for(config, model, None, alone=True), features)
    if not features.draft and policy.models[0].draft == AUTO:  # random prompts would say nothing of its gain
        policy = with_features(policy, FeatureFlags(draft=NO_DRAFT))
    entry = policy.models[0]
    pinned = list(dict.fromkeys(stage.worker for stage in entry.stages))
    counts = _counts("--workers", workers, 256) if workers else [len(pinned) or 1]
    if pinned and counts != [len(pinned)]:
        raise LayerlineError(f"the policy pins stages to {len(pinned)} workers: leave --workers out")
    with progress_bars() as progress:
        stored = open_model(entry, cache_dir, progress)
    require_abilities(entry.served_name, stored.capabilities)
    cases = [Case(*load, tokens, stored.family.vocabulary, sampling, *stored.adapters[:1]) for load in loads]

    results = []
    for pin, count in product(backends, counts):
        names = pinned or [f"worker-{number}" for number in range(1, count + 1)]
        for result in run_cases(policy, stored, dict.fromkeys(names, pin), threads, cases, rounds):
            results.append(result)
            note("Measured {backend}, {workers} workers, {streams} streams, depth {depth}".format(**result))
    settings = entry.model_dump(mode="json", exclude_defaults=True, exclude={"source", "name", "stages", "draft"})
    settings |= {} if entry.draft == NO_DRAFT else {"draft": entry.draft}
    settings |= {"kv_quant": entry.kv_quant, "attention": entry.attention}  # even defaults, which may change
    whole = {
        "version": FORMAT_VERSION,
        "model": entry.served_name,
        "weights": report.weights_of(stored),
        "host": socket.gethostname(),
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "settings": {**settings, **sampling, "threads": threads, "tokens": tokens, "rounds": rounds},
        "results": results,
    }
    print_json(whole) if json else report.print_results(results)
    if save:
        note(f"Saved as {report.save(whole, cache_dir)}")


def _counts(flag: str, text: str, most: int) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isascii() and part.isdigit() and len(part) < 11 and 0 < int(part) <= most for part in parts):
        raise LayerlineError(f"{flag} is {text!r}: give whole numbers from 1 to {most}, separated by commas")
    return list(dict.fromkeys(map(int, parts)))
