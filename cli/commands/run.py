"""`layerline run`: answers with a cluster on this machine."""

import logging
import sys
from typing import Annotated

from typer import Option

from ...engine.errors import LayerlineError
from ...engine.requests.request import request_of
from ..flags.answer import AnswerFlags
from ..flags.common import (
    ChatTemplateFlag,
    ConfigFlag,
    ContextFlag,
    HistoryFlag,
    ModelArgument,
    PromptArgument,
    backend_names,
    with_flag_groups,
)
from ..flags.features import FeatureFlags
from ..output import print_model, progress_bars, start_logging


@with_flag_groups
def run(
    flags: AnswerFlags,
    features: FeatureFlags,
    model: ModelArgument,
    prompt: PromptArgument = None,
    workers: Annotated[int | None, Option(min=1, max=256, help="Split over exactly this many processes.")] = None,
    backend: Annotated[
        str | None, Option(help="A backend, or one per worker: cuda,cpu.", autocompletion=backend_names)
    ] = None,
    threads: Annotated[int | None, Option(min=1, max=4096, help="Per worker.")] = None,
    gpu_layers: Annotated[int | None, Option(min=0, help="Per worker; the rest run on its CPU.")] = None,
    context: ContextFlag = None,
    config: ConfigFlag = None,
    chat_template: ChatTemplateFlag = None,
    history: HistoryFlag = True,
) -> None:
    """Answer a prompt with a cluster on this machine."""
    from ...coordinator.config.load import open_model
    from ...engine.chat.sandbox import warm_up
    from ...engine.loaded_model import VISION
    from ...engine.prepare import prepare
    from ..chat.served import require_abilities
    from ..conversation import converse
    from ..flags.policy import policy_for, with_features
    from ..local_cluster import backends_of, local_cluster
    from ..standard_input import read_prompt

    start_logging(logging.WARNING)
    backends = backends_of(backend, workers)
    policy = with_features(policy_for(config, model, context, chat_template, alone=True), features)
    if len(features.lora or ()) > 1:
        raise LayerlineError("one answer uses one adapter: give one --lora, or serve several with a coordinator")
    names = list(dict.fromkeys(stage.worker for stage in policy.models[0].stages))
    pins = backends_of(backend, workers or len(names) or len(backends))
    count = len(pins)
    if names and len(names) != count:
        raise LayerlineError(f"the policy pins stages to {len(names)} workers, not {count}: leave --workers out")
    names = names or [f"worker-{number}" for number in range(1, count + 1)]
    text = read_prompt(prompt)
    with progress_bars() as progress:
        stored = open_model(policy.models[0], progress=progress)
    require_abilities(policy.models[0].served_name, stored.capabilities)
    if flags.image:
        stored.require(VISION)
    if not flags.raw:
        warm_up()
    with local_cluster(
        policy, stored, dict(zip(names, pins, strict=True)), {"threads": threads, "gpu-layers": gpu_layers}
    ) as client:
        served = client.status()["models"][0]
        if text is not None:  # a prompt that will be refused gets its error line alone
            prepare(stored, request_of(text, None, flags.options), served["context"])
        print_model(served, sys.stderr)
        converse(client, stored.adapters[0] if features.lora else "", text, flags, history)
