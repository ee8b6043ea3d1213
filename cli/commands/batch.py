"""`layerline batch`: answers a file of prompts."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ...engine.errors import LayerlineError
from ..flags.answer import AnswerFlags
from ..flags.client import ClientFlags
from ..flags.common import ServedModelFlag, with_flag_groups
from ..output import note, print_json, progress_bars


@with_flag_groups
def batch(
    source: Annotated[Path, Argument(metavar="IN.jsonl", help="A JSON object a line, with a prompt or messages.")],
    output: Annotated[Path, Option(metavar="OUT.jsonl", help="A line for each, in order. A run that was cut resumes.")],
    flags: AnswerFlags,
    server: ClientFlags,
    model: ServedModelFlag = "",
) -> None:
    """Answer a JSONL file of prompts. The flags are the defaults for its lines."""
    from ..batch.jobs import read_jobs
    from ..batch.runner import run_batch

    jobs = read_jobs(source, model, flags.sampling(), flags.options)
    with server.connect() as client, progress_bars(counts_bytes=False) as progress:
        resumed, failed = run_batch(client, jobs, output, progress)
    if flags.json:
        print_json({"lines": len(jobs), "resumed": resumed, "failed": failed})
    else:
        note(f"{output} has {len(jobs)} answers" + (f", {resumed} of them from before" if resumed else ""))
    if failed:
        raise LayerlineError(f"{failed} of {len(jobs)} lines were refused: see their `error` in {output}")
