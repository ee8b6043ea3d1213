"""`layerline keys`: lists, adds, limits and removes API keys."""

import sys
from datetime import datetime
from typing import Annotated, Any

from typer import Option

from ...engine.errors import LayerlineError
from ..flags.client import AdminFlags
from ..flags.common import JsonFlag, with_flag_groups
from ..output import note, print_json, print_table, printable


@with_flag_groups
def keys(
    admin: AdminFlags,
    add: Annotated[str | None, Option(metavar="NAME", help="Make an API key, and print it this once.")] = None,
    change: Annotated[str | None, Option(metavar="NAME", help="Change the limits that you give of that key.")] = None,
    remove: Annotated[str | None, Option(metavar="NAME", help="Refuse that key from now on.")] = None,
    model: Annotated[
        list[str] | None, Option(metavar="NAME", help="Limit the key to this model or adapter. May be repeated.")
    ] = None,
    all_models: Annotated[bool, Option("--all-models", help="Lift the limit on models.")] = False,
    max_requests: Annotated[
        int | None, Option(min=0, max=1_000_000, metavar="N", help="Limit the key's requests at once. 0 lifts it.")
    ] = None,
    sees_usage: Annotated[
        bool | None, Option("--sees-usage/--no-sees-usage", help="Show it every key's usage, as Prometheus needs.")
    ] = None,
    usage: Annotated[bool, Option("--usage", help="List usage and limits in a pipe too, not only names.")] = False,
    json: JsonFlag = False,
    show_admin: Annotated[bool, Option("--admin", help="Print this machine's admin key.")] = False,
    rotate_admin: Annotated[bool, Option("--rotate-admin", help="Replace the admin key, and print it.")] = False,
) -> None:
    """List API keys with their usage, or add, limit or remove one."""
    if model and all_models:
        raise LayerlineError("--model and --all-models contradict each other: leave one of them out")
    limits: dict[str, Any] = {"models": [] if all_models else model or None}
    limits |= {"max_requests": max_requests, "sees_usage": sees_usage}
    has_limits = any(value is not None for value in limits.values())
    if has_limits and (add is None) == (change is None):
        raise LayerlineError("limits are for one key: give either --add NAME or --change NAME")
    if change is not None and not has_limits:
        raise LayerlineError(
            "--change has nothing to change: add --model, --all-models, --max-requests or --sees-usage"
        )
    if remove is not None:
        admin.connect().remove_key(remove)
    if add is not None:
        print(printable(admin.connect().add_key(add, **limits)))
    if change is not None:
        admin.connect().change_key(change, **limits)
    if rotate_admin:
        print(printable(admin.connect().rotate_admin_key()))
    elif show_admin:
        if not (key := admin.own_key()):
            raise LayerlineError(
                "there is no admin key here: run this where the coordinator runs, with its --state-dir"
            )
        print(key)
    elif add is None and remove is None and change is None:
        _list(admin, json, usage or sys.stdout.isatty())


def _list(admin: AdminFlags, as_json: bool, with_usage: bool) -> None:
    if as_json:
        return print_json({"keys": admin.connect().keys()})
    if with_usage:
        headings = "KEY", "REQUESTS", "PROMPT", "GENERATED", "LAST USED", "RUNNING", "SEES", "MODELS"
        print_table([headings, *map(_cells, admin.connect().keys())])
    else:  # programs read one name a line
        print(printable("\n".join(admin.connect().key_names())))
    note("The admin key also serves as an API key; --rotate-admin replaces it.")


def _cells(key: dict[str, Any]) -> list[str]:
    return [
        key["name"],
        *(f"{key[name]:,}" for name in ("requests", "prompt_tokens", "generated_tokens")),
        f"{datetime.fromtimestamp(key['last_used']).astimezone():%Y-%m-%d %H:%M}" if key["last_used"] else "never",
        f"{key['active_requests']}" + f" of {key['max_requests']}" * bool(key["max_requests"]),
        "all usage" if key["sees_usage"] else "its own",
        ", ".join(key["models"]) or "all",
    ]
