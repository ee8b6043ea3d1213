"""`layerline plan`: shows a split without loading it."""

import sys
from typing import Annotated, Any

from typer import Option

from ...engine.units import format_size
from ...proto.net.addresses import DEFAULT_COORDINATOR
from ..flags.client import ApiKeyFlag, CaFlag, ClientFlags, InsecureFlag
from ..flags.common import CacheDirFlag, ConfigFlag, ContextFlag, JsonFlag
from ..output import print_json, print_table, printable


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
        supply = described_supply(policy)
    else:
        with ClientFlags(coordinator or DEFAULT_COORDINATOR, api_key, ca, insecure).connect() as client:
            supply = reported_supply(client.status())
    projectors = [None if entry.mmproj else read_projector_header(entry.source, cache_dir) for entry in policy.models]
    claims = [
        (entry, Demand(family_of_header(header, entry.features, projector)))
        for entry, header, projector in zip(policy.models, headers, projectors, strict=True)
    ]
    models = preview(claims, supply)
    if json:
        print_json({"models": models})
    else:
        for entry in filter(lambda entry: entry["fits"], models):
            _print_plan(entry)
    if problems := [f"{entry['name']}: {entry['problem']}" for entry in models if not entry["fits"]]:
        sys.exit(f"error: {printable('; '.join(problems))}")


def _print_plan(model: dict[str, Any]) -> None:
    print(printable(f"{model['name']}: goal {model['goal']}, context {model['context']}"))
    rows: list[tuple[str, ...]] = [("REPLICA", "WORKER", "LAYERS", "BACKEND", "WEIGHTS", "CACHE", "SCRATCH", "BUDGET")]
    for stage in model["stages"]:
        where = str(stage["replica"] + 1), stage["worker"], "{}-{}".format(*stage["layers"]), stage["backend"]
        rows.append((*where, *map(format_size, stage["memory"].values())))
    print_table(rows, indent="  ")
    for worker, reason in model["spares"].items():
        print(printable(f"  {worker} is a spare: {reason}"))
    rates = model["predicted_tokens_per_s"], model["predicted_total_tokens_per_s"]
    print("  predicted: {:.1f} tokens/s for one stream, {:.0f} in all under load".format(*rates))
