"""`layerline requests`: lists the requests that are running or queued."""

from datetime import timedelta

from ..flags.client import AdminFlags
from ..flags.common import JsonFlag, with_flag_groups
from ..output import note, print_json, print_table


@with_flag_groups
def requests(admin: AdminFlags, json: JsonFlag = False) -> None:
    """List the requests that are running or queued."""
    running = admin.connect().requests()
    if json:
        return print_json({"requests": running})
    if not running:
        return note("No request is running.")
    rows = [
        [one["id"], one["key"], one["model"], one["state"], str(timedelta(seconds=round(one["seconds"])))]
        + [f"{one[name]:,}" for name in ("prompt_tokens", "generated_tokens")]
        for one in running
    ]
    print_table([("ID", "KEY", "MODEL", "STATE", "TIME", "PROMPT", "GENERATED"), *rows])
