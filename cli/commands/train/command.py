"""`layerline train`: trains a LoRA adapter, on workers of its own or on a running fleet."""

import logging
import os
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ....engine.errors import LayerlineError
from ....engine.training.settings import TrainingSettings
from ....proto.net.addresses import Address
from ...flags.client import AdminFlags, AdminKeyFlag, InsecureFlag
from ...flags.common import ChatTemplateFlag, JsonFlag, ModelArgument, StateDirFlag, backend_names, with_flag_groups
from ...output import progress_bars, start_logging

_USUAL = TrainingSettings()


@dataclass(frozen=True)
class LearningFlags:
    """As the engine's TrainingSettings."""

    rank: Annotated[int, Option(help="Of the adapter's matrices.")] = _USUAL.rank
    alpha: Annotated[float, Option(help="The adapter counts alpha / rank times.")] = _USUAL.alpha
    targets: Annotated[str, Option(help="The weights to adapt: qkvo, ffn or all.")] = _USUAL.targets
    lr: Annotated[float, Option(help="The highest learning rate.")] = _USUAL.lr
    epochs: Annotated[int, Option(help="Passes over the data.")] = _USUAL.epochs
    seq_len: Annotated[int | None, Option(help="Tokens of an example. Default: 2048, or 512 of plain text.")] = None
    batch_size: Annotated[int | None, Option(help="Examples in a batch. Default: 8, or fewer of little data.")] = None
    grad_accum: Annotated[int, Option(help="Batches in an optimizer step.")] = _USUAL.grad_accum
    warmup: Annotated[float, Option(help="Steps of rising learning rate, or below 1 their share.")] = _USUAL.warmup
    weight_decay: Annotated[float, Option(help="AdamW's.")] = _USUAL.weight_decay
    max_grad_norm: Annotated[float, Option(help="Gradients are clipped to this. 0: never.")] = _USUAL.max_grad_norm
    seed: Annotated[int, Option(help="Of the first matrices, and of the order of examples.")] = _USUAL.seed
    raw: Annotated[bool, Option("--raw", help="Keep `prompt` and `completion` out of the chat template.")] = False


@dataclass(frozen=True)
class WhereFlags:
    workers: Annotated[int | None, Option(min=1, max=256, help="Split over this many processes here.")] = None
    backend: Annotated[
        str | None, Option(help="A backend, or one per worker: cuda,cpu.", autocompletion=backend_names)
    ] = None
    threads: Annotated[int | None, Option(min=1, max=4096, help="Per worker. Default: a share of the cores.")] = None
    memory: Annotated[str | None, Option(metavar="SIZE", help="The most that each worker may use.")] = None
    coordinator: Annotated[str | None, Option(metavar="HOST:PORT", help="Train on this running fleet instead.")] = None
    admin_key: AdminKeyFlag = None
    state_dir: StateDirFlag = None
    insecure: InsecureFlag = False


@with_flag_groups
def train(
    model: ModelArgument,
    data: Annotated[Path, Argument(help="Plain text, or JSONL with text, prompt and completion, or messages.")],
    output: Annotated[Path, Option("--output", "-o", help="ADAPTER.gguf, or a folder for PEFT's files.")],
    learning: LearningFlags,
    where: WhereFlags,
    eval_data: Annotated[Path | None, Option("--eval", help="Data whose loss is taken after each epoch.")] = None,
    save_every: Annotated[
        int | None, Option(min=1, max=10**9, help="Steps between checkpoints. Default: five minutes' worth.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from OUTPUT.checkpoint.")] = False,
    force: Annotated[bool, Option("--force", help="Replace an adapter or a checkpoint of this name.")] = False,
    serve: Annotated[bool, Option(help="Have a running fleet offer the result, under the output's name.")] = True,
    chat_template: ChatTemplateFlag = None,
    json: JsonFlag = False,
) -> None:
    """Train a LoRA adapter on a GGUF model, split over workers."""
    from ....client import Admin
    from ....engine.features import NO_PROJECTOR, Features
    from ....engine.loaded_model import LoadedModel
    from ....engine.training.forward import check_trainable
    from ....proto.coordinator_pb2 import TrainSettings, TrainStart
    from ....proto.training import CHECKPOINT, DATA, EVAL
    from ...local_cluster import idle_cluster
    from .files import AdapterOutput, read_data, read_template
    from .session import follow_job

    start_logging(logging.WARNING)
    settings, workers = TrainingSettings(**vars(learning)), _own_workers(where)
    target = AdapterOutput(output, force, resume)
    files = {role: read_data(path) for role, path in ((DATA, data), (EVAL, eval_data)) if path}
    files |= {CHECKPOINT: target.read_checkpoint()} if resume else {}
    start = TrainStart(settings=TrainSettings(**vars(settings)), save_every=save_every, writes_peft=target.is_peft)
    start.data_name, start.eval_name = _text(data.name), _text(eval_data.name if eval_data else "")
    start.chat_template, start.replaces = read_template(chat_template), force
    is_here = not where.coordinator or Address.parse(where.coordinator).is_loopback
    start.model = _text(os.path.abspath(model) if is_here and os.path.exists(model) else model)
    with ExitStack() as cleanup:
        if where.coordinator:
            start.serve_as = _text(target.name) * serve
            admin = AdminFlags(where.coordinator, where.admin_key, where.state_dir, where.insecure).connect()
        else:
            with progress_bars() as progress:
                stored = LoadedModel.open(model, None, progress, Features(mmproj=NO_PROJECTOR))
            check_trainable(stored.family, settings.targets)
            admin = Admin(cleanup.enter_context(idle_cluster(stored, *workers)))
        follow_job(admin, start, files, target, json)


def _own_workers(where: WhereFlags) -> tuple[dict[str, str | None], dict[str, object]]:
    """Each one's backend by its name, and their flags. They all compute at once, so they share the cores out."""
    from ....engine.backends.host import default_threads
    from ....engine.units import parse_size
    from ...flags.common import parsed
    from ...local_cluster import backends_of

    if where.coordinator and (where.workers or where.backend or where.threads or where.memory):
        raise LayerlineError(
            "a running fleet has its own workers: leave out --workers, --backend, --threads and --memory"
        )
    backends = backends_of(where.backend, where.workers)
    memory = where.memory and f"{parsed('--memory', parse_size, where.memory)}B"
    sharers = max(1, sum(not (name or "").startswith("cuda") for name in backends))
    flags = {"threads": where.threads or max(1, default_threads() // sharers), "memory": memory}
    return {f"worker-{number}": name for number, name in enumerate(backends, 1)}, flags


def _text(name: str) -> str:
    """A file's name may have bytes that are no characters."""
    return name.encode(errors="replace").decode()
