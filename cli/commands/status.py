"""`layerline status`: shows a coordinator's workers and models."""

import sys
import time
from typing import Annotated, Any

from typer import Option

from ...engine.errors import UnavailableError
from ...engine.units import format_size
from ..flags.client import ClientFlags
from ..flags.common import JsonFlag, with_flag_groups
from ..output import note, print_json, print_model, print_table, printable

_CLEAR_SCREEN = "\x1b[H\x1b[2J"


@with_flag_groups
def status(
    server: ClientFlags,
    json: JsonFlag = False,
    watch: Annotated[bool, Option("--watch", help="Show it again every second, until Ctrl-C.")] = False,
) -> None:
    """Show a coordinator's workers and models."""
    show = print_json if json else _print_status
    with server.connect() as client:
        fleet: dict[str, Any] | UnavailableError = client.status()
        while True:
            if watch and not json and sys.stdout.isatty():
                print(_CLEAR_SCREEN, end="")
            note(f"Waiting: {fleet}") if isinstance(fleet, UnavailableError) else show(fleet)
            if not watch:
                return
            sys.stdout.flush()
            time.sleep(1)
            try:
                fleet = client.status()
            except UnavailableError as error:  # it may be restarting
                fleet = error


def _print_status(fleet: dict[str, Any]) -> None:
    rows, notes = [("WORKER", "STATE", "BACKEND", "DEVICE", "MEMORY", "SPEED", "VERSION", "LABELS")], []
    for worker in fleet["workers"]:
        devices = [
            (device["backend"], device["name"], format_size(device["memory"]), f"{device['speed'] / 1e9:.1f} GB/s")
            for device in worker["devices"]
        ]
        about = worker["version"], " ".join(worker["labels"])
        rows += [(worker["name"], worker["state"], *device, *about) for device in devices or [("",) * 4]]
        notes += [f"{worker['name']}: {worker['detail']}"] * bool(worker["detail"])
        notes += [f"{worker['name']} passed over {reason}" for reason in worker["passed_over"]]
    notes += [link["problem"] for link in fleet["links"] if link["problem"]]
    indirect = (link for link in fleet["links"] if link["way"] in ("reversed", "relayed") and not link["problem"])
    notes += [f"{one['source']} to {one['target']}: {one['way']}, {1000 * one['seconds']:.1f} ms" for one in indirect]
    if any(worker["version"] not in ("", fleet["version"]) for worker in fleet["workers"]):
        notes.append(f"The coordinator has version {fleet['version']}: upgrade all machines alike")
    notes += fleet["idle_rules"]
    notes += [f"The earlier policy stays: {fleet['policy_problem']}"] * bool(fleet["policy_problem"])
    print_table(rows)
    print("".join(f"\n{printable(line)}" for line in notes), end="\n" if notes else "")
    unloaded = [model for model in fleet["models"] if model["state"] == "unloaded"]
    for model in (model for model in fleet["models"] if model not in unloaded):
        print()
        print_model(model)
        print(printable(f"  {model['context_note']}\n") * bool(model["context_note"]), end="")
    if job := fleet["training"]:
        facts = [
            f"step {job['step']} of {job['steps']}",
            *(f"loss {one['loss']:.3f}" for one in job["losses"][-1:]),
            job["detail"],
        ]
        print(printable(f"\nAn adapter for {job['model']}: {job['state']}, {', '.join(filter(None, facts))}"))
    if unloaded:
        print()
        print_table([(f"{model['name']}: unloaded", format_size(model["size"])) for model in unloaded])
