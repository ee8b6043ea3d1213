"""The short commands: status, devices and convert."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..engine.errors import LayerlineError
from ..engine.units import format_size
from ..proto.addresses import DEFAULT_COORDINATOR
from .options import CoordinatorFlag, JsonFlag, ModelArgument
from .output import note, print_json, print_model, print_table, progress_bars


def status(coordinator: CoordinatorFlag = DEFAULT_COORDINATOR, json: JsonFlag = False) -> None:
    """Show a coordinator's workers and models."""
    from ..client import Client

    with Client(coordinator) as client:
        fleet = client.status()
    if json:
        print_json(fleet)
        return
    rows = [("WORKER", "STATE", "BACKEND", "DEVICE", "MEMORY", "NOTES")]
    for worker in fleet["workers"]:
        notes = "; ".join(filter(None, [worker["detail"], *worker["passed_over"]]))
        memory = format_size(worker["memory"]) if worker["memory"] else ""
        rows.append((worker["name"], worker["state"], worker["backend"], worker["device"], memory, notes))
    print_table(rows)
    for model in fleet["models"]:
        print()
        print_model(model)


def devices(json: JsonFlag = False) -> None:
    """List this machine's devices, best first."""
    from ..engine.backends.detect import list_devices

    found = list_devices()
    chosen = next(device for device in found if device.usable)
    if json:
        print_json(
            {"devices": [asdict(device) | {"usable": device.usable, "chosen": device is chosen} for device in found]}
        )
        return
    rows = [("BACKEND", "DEVICE", "MEMORY", "STATE")]
    for device in found:
        state = device.problem or ("chosen" if device is chosen else "usable")
        rows.append((device.backend, device.name, format_size(device.memory) if device.memory else "", state))
    print_table(rows)


def convert(
    model: ModelArgument,
    out: Annotated[Path, Argument(metavar="OUT.gguf")],
    quant: Annotated[str | None, Option(help="F32, F16, BF16, Q8_0 (the default) or Q4_0.")] = None,
) -> None:
    """Convert a Hugging Face model to a GGUF file."""
    from ..engine.files.sources import convert_model

    if out.suffix.lower() != ".gguf" or out.is_dir():
        raise LayerlineError(f"{out} is not the name of a GGUF file: give one that ends in .gguf")
    with progress_bars() as progress:
        convert_model(model, out, quant, progress)
    note(f"Wrote {out} ({format_size(out.stat().st_size)})")
