"""Follows a training job: shows its progress, stores what it sends, and has Ctrl-C end it with a checkpoint."""

import signal
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from queue import SimpleQueue
from statistics import fmean

from rich import console, progress

from ....client import Admin
from ....client.connection import UnreachableError
from ....engine.errors import STOPPING, LayerlineError, RequestError
from ....engine.units import format_size
from ....proto.convert import as_dicts
from ....proto.coordinator_pb2 import TrainingStatus, TrainStart
from ....proto.training import CHECKPOINT, GGUF_ADAPTER, PEFT_FILES
from ...output import note, print_json, print_table, printable
from .files import AdapterOutput

_LINE_SECONDS = 10.0  # between lines of progress, where there is no terminal for a bar
_SMOOTHING_STEPS = 10


def follow_job(
    admin: Admin, start: TrainStart, files: Mapping[str, bytes], output: AdapterOutput, as_json: bool
) -> None:
    wanted, written = PEFT_FILES if output.is_peft else (GGUF_ADAPTER,), None
    received: dict[str, bytearray] = {}
    whole: dict[str, bytes] = {}
    problem = STOPPING  # unless another turns up
    with _signals() as (stop, caught), _Display() as display:
        try:
            for event in admin.train(start, files, stop):
                if event.HasField("status"):
                    display.show(event.status)
                elif event.note:
                    note(event.note)
                elif (name := event.piece.name) in (CHECKPOINT, *wanted):
                    received.setdefault(name, bytearray()).extend(event.piece.data)
                    if event.piece.is_last and name == CHECKPOINT:
                        output.write_checkpoint(bytes(received.pop(name)))
                    elif event.piece.is_last:
                        whole[name] = bytes(received.pop(name))
                        written = output.write_adapter(whole) if len(whole) == len(wanted) else None
        except RequestError:  # the same job would fail again
            raise
        except LayerlineError as error:
            if not display.status.steps:
                raise
            problem = (
                "the connection to the coordinator was lost, which ends the job"
                if isinstance(error, UnreachableError)
                else str(error)
            )
    if not written:
        saved = f"add --resume to go on from {output.checkpoint}" if output.checkpoint.exists() else "nothing was saved"
        if not caught:
            raise LayerlineError(f"{problem}. It had done {display.status.step} steps: {saved}")
        note(f"Stopped after step {display.status.step}: {saved}")
        sys.exit(128 + caught[0])
    note(f"Wrote {written} ({format_size(sum(map(len, whole.values())))})")
    if as_json:
        (status,) = as_dicts([display.status])
        kept = {key: status[key] for key in ("model", "steps", "tokens_per_s", "stages", "parameters", "recoveries")}
        print_json({"losses": display.losses, "eval_losses": display.eval_losses, "output": str(written), **kept})


@contextmanager
def _signals() -> Iterator[tuple[SimpleQueue[bool], list[int]]]:
    """The first signal goes into both. A second one acts as it always does."""
    stop, caught = SimpleQueue[bool](), list[int]()

    def restore() -> None:
        for number, handler in earlier.items():
            signal.signal(number, handler)

    def ask_to_stop(number: int, frame: object) -> None:
        restore()
        caught.append(number)
        stop.put(True)

    earlier = {number: signal.signal(number, ask_to_stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop, caught
    finally:
        restore()


class _Display:
    def __init__(self) -> None:
        self.status, self.losses, self.eval_losses = TrainingStatus(), list[float](), list[dict[str, float]]()
        words = (progress.TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[facts]}"))
        columns = next(words), progress.BarColumn(20), progress.MofNCompleteColumn(), next(words)
        errors = console.Console(stderr=True)
        self._bar = progress.Progress(*columns, console=errors, disable=not errors.is_terminal, redirect_stdout=False)
        self._task = self._bar.add_task("preparing", total=None, facts="")
        self._last_line = time.monotonic()

    def __enter__(self) -> "_Display":
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, status: TrainingStatus) -> None:
        is_new_state, self.status = status.state != self.status.state, status
        if is_new_state and status.state == "training":
            _print_stages(status)
        self.losses += [point.loss for point in status.losses]
        self.eval_losses += as_dicts(status.eval_losses)
        for point in status.eval_losses:
            note(f"Eval loss after step {point.step}: {point.loss:.4f}")
        facts = [f"loss {fmean(self.losses[-_SMOOTHING_STEPS:]):.3f}"] if self.losses else []
        facts += [f"{status.tokens_per_s:,.0f} tokens/s"] * bool(status.tokens_per_s)
        facts += [f"{timedelta(seconds=round(status.seconds_left))} left"] * bool(status.seconds_left)
        text = printable(status.detail or ", ".join(facts))
        self._bar.update(self._task, description=status.state, completed=status.step, total=status.steps, facts=text)
        is_due = time.monotonic() - self._last_line > _LINE_SECONDS or (
            is_new_state and status.state in ("waiting", "done")
        )
        if self._bar.disable and is_due:
            self._last_line = time.monotonic()
            note(f"Step {status.step} of {status.steps}: {text}")


def _print_stages(status: TrainingStatus) -> None:
    note(f"{status.model}: training {status.parameters:,} parameters, in {status.steps:,} steps")
    rows = [
        (
            one.worker,
            "layers {}-{}".format(*one.layers),
            one.backend,
            one.device,
            format_size(one.planned_bytes),
            one.note,
        )
        for one in status.stages
    ]
    print_table(rows, sys.stderr, indent="  ")
