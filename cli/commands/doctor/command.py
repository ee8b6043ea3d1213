"""The command's flags, and the order of its checks."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from typing import Annotated

from typer import Exit, Option

from ....proto.auth.private_files import default_state_dir
from ....proto.net.addresses import DEFAULT_COORDINATOR, Address
from ...flags.client import ApiKeyFlag, CaFlag
from ...flags.common import JsonFlag, with_flag_groups
from ...flags.join import JoinFlags
from ...flags.worker import WorkerFlags
from ...output import print_json, printable
from .report import Check, Redactor, line_of

Section = Callable[[], Iterable[Check]]


@with_flag_groups
def doctor(
    joining: JoinFlags,
    flags: WorkerFlags,
    api_key: ApiKeyFlag = None,
    ca: CaFlag = None,
    listen: Annotated[
        list[str] | None,
        Option(envvar="LAYERLINE_LISTEN", metavar="HOST:PORT", help="A port to check here. May be repeated."),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Check this machine and its links, for a bug report. It takes the flags of `worker`."""
    from .links import Links
    from .machine import check_backends, check_drivers, check_folder, check_system
    from .ports import check_port
    from .worker import check_worker

    ports = [(Address.parse(text), bool(listen)) for text in listen or [DEFAULT_COORDINATOR]]
    ports += [(health, True)] if (health := flags.health_address()) else []
    settings = flags.settings(joining, listen[0] if listen else None)
    links = Links(settings, api_key, ca)
    sections: dict[str, Section] = {
        "System": check_system,
        "Drivers": check_drivers,
        "Backends": check_backends,
        "Folders": lambda: [
            check_folder("Cache", settings.cache_dir, "--cache-dir", wants_room=True),
            check_folder("State", settings.state_dir or default_state_dir(), "--state-dir", wants_room=False),
        ],
        "Ports": lambda: [check_port(address, is_wanted) for address, is_wanted in ports],
        "Coordinator": links.check_coordinator,
        "Worker": lambda: check_worker(settings, links.enrolment),
        "Neighbours": links.check_neighbours,
    }
    redact = Redactor([settings.token, api_key, *map(os.environ.get, ("LAYERLINE_ADMIN_KEY", "HF_TOKEN"))])
    if not _report(sections, redact, json):
        raise Exit(1)


def _report(sections: dict[str, Section], redact: Redactor, as_json: bool) -> bool:
    """Returns whether no check failed. Text is shown as it comes, in case a driver then hangs."""
    found: list[dict[str, str]] = []

    def show(line: str) -> None:
        if not as_json:
            print(printable(line), flush=True)

    for title, section in sections.items():
        show(title)
        for check in map(redact, _survived(title, section)):
            found.append({"section": title.lower(), **asdict(check)})
            show(line_of(check))
    failures, warnings = (sum(check["state"] == state for check in found) for state in ("failed", "warning"))
    show(f"\nFailures: {failures}. Warnings: {warnings}. This report has names and addresses, but no token or key.")
    if as_json:
        print_json({"ok": not failures, "checks": found})
    return not failures


def _survived(title: str, section: Section) -> Iterator[Check]:
    try:
        yield from section()
    except Exception as error:  # a broken install is when the rest of the report is needed most
        yield Check("failed", title, f"the check broke off with {error!r}: please report this")
