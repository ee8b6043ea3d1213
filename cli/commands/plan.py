"""`layerline plan`: shows a split without loading it."""

import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ...engine.errors import AccessError, UnavailableError
from ...engine.units import format_size
from ...proto.net.addresses import DEFAULT_COORDINATOR
from ..flags.client import ApiKeyFlag, CaFlag, ClientFlags, InsecureFlag
from ..flags.common import CacheDirFlag, ConfigFlag, ContextFlag, JsonFlag
from ..flags.join import JoinFlags
from ..flags.worker import WorkerFlags
from ..output import note, print_experts_in_ram, print_json, print_table, printable

if TYPE_CHECKING:
    from ...coordinator.config.schema import Policy
    from ...coordinator.planning.supply import Supply


def plan(
    config: ConfigFlag = None,
    model: Annotated[str | None, Option(help="Plan for this model, in place of the file's.")] = None,
    coordinator: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Plan for its workers, in place of the file's `fleet`.")
    ] = None,
    api_key: ApiKeyFlag = None,
    ca: CaFlag = None,
    insecure: InsecureFlag = False,
    context: ContextFlag = None,
    cache_dir: CacheDirFlag = None,
    json: JsonFlag = False,
) -> None:
    """Show the split, memory and predicted speed, without loading or downloading a model."""
    from ...coordinator.planning.demand import Demand
    from ...coordinator.planning.preview import described_supply, preview, reported_supply
    from ...engine.files.runnable import check_runnable
    from ...engine.files.sources import read_header, read_projector_header
    from ...engine.loaded_model import family_of_header
    from ..flags.policy import policy_for

    policy = policy_for(config, model, context, alone=True)
    headers = [read_header(entry.source, cache_dir) for entry in policy.models]
    for header in headers:  # before the coordinator is asked, since no fleet would help
        check_runnable(header)
    if policy.fleet and not coordinator:
        supply, labels = described_supply(policy), {worker.name: worker.labels for worker in policy.fleet}
    else:
        status = _fleet_status(
            ClientFlags(coordinator or DEFAULT_COORDINATOR, api_key, ca, insecure), bool(coordinator)
        )
        supply = reported_supply(status) if status else _own_supply(policy)
        workers = status["workers"] if status else []
        labels = {one["name"]: dict(label.split("=", 1) for label in one["labels"]) for one in workers}
    projectors = [None if entry.mmproj else read_projector_header(entry.source, cache_dir) for entry in policy.models]
    claims = [
        (entry, Demand(family_of_header(header, entry.features, projector)))
        for entry, header, projector in zip(policy.models, headers, projectors, strict=True)
    ]
    models = preview(claims, supply, labels)
    if json:
        print_json({"models": models})
    else:
        for entry in filter(lambda entry: entry["fits"], models):
            _print_plan(entry)
    if problems := [f"{entry['name']}: {entry['problem']}" for entry in models if not entry["fits"]]:
        sys.exit(f"error: {printable('; '.join(problems))}")


def _fleet_status(server: ClientFlags, was_named: bool) -> dict[str, Any] | None:
    """None if no coordinator was named, and none with workers runs at the default address."""
    try:
        with server.connect() as client:
            status = client.status()
    except (UnavailableError, AccessError):
        if was_named:
            raise
        return None
    if status["workers"] and not was_named:
        note(f"Planning for the workers of the coordinator at {server.coordinator}")
    return status if was_named or status["workers"] else None


def _own_supply(policy: "Policy") -> "Supply":
    """What `layerline serve` would have, at the devices' nominal speeds."""
    from ...coordinator.planning.supply import Node, Supply, worker_nodes
    from ...coordinator.rpc.enrolment import enrolment_for
    from ...engine.backends.device import HOST_POOL
    from ...engine.runtime.speed import Speed
    from ...worker.devices import Devices

    settings = WorkerFlags().settings(JoinFlags())
    note(f"Planning for this machine alone, as {settings.name}; --coordinator plans for a fleet")
    devices, nodes = Devices.open(settings, enrolment_for(policy.rule_for(settings.name, {}))), []
    for index, backend in enumerate(devices.backends):
        device, speed = backend.device, Speed(backend.nominal_speed, backend.nominal_speed)
        node = Node(settings.name, index, device.backend, device.name, devices.memory(index), speed, backend.max_rows)
        nodes.append(node if device.memory_pool == HOST_POOL else replace(node, host_memory=devices.host_memory))
    return Supply(tuple(worker_nodes(nodes, devices.gpu_layers, devices.overrides)))


def _print_plan(model: dict[str, Any]) -> None:
    print(
        printable(
            f"{model['name']}: goal {model['goal']}, context {model['context']}{', on demand' * model['on_demand']}"
        )
    )
    rows: list[tuple[str, ...]] = [("REPLICA", "WORKER", "LAYERS", "BACKEND", "WEIGHTS", "CACHE", "SCRATCH", "BUDGET")]
    for stage in model["stages"]:
        where = str(stage["replica"] + 1), stage["worker"], "{}-{}".format(*stage["layers"]), stage["backend"]
        rows.append((*where, *map(format_size, stage["memory"].values())))
    print_table(rows, indent="  ")
    print_experts_in_ram(model["stages"])
    for worker, reason in model["spares"].items():
        print(printable(f"  {worker} is a spare: {reason}"))
    if model["context_note"]:
        print(printable(f"  {model['context_note']}"))
    rates = model["predicted_tokens_per_s"], model["predicted_total_tokens_per_s"]
    print("  predicted: {:.1f} tokens/s for one stream, {:.0f} in all under load".format(*rates))
    seconds, tokens = model["predicted_first_token_s"], model["prompt_tokens"]
    print(f"  predicted: {seconds:.{1 + (seconds < 1)}f} s to the first token after a prompt of {tokens} tokens")
