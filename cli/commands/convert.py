"""`layerline convert`: writes a GGUF file."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ...engine.errors import LayerlineError
from ...engine.units import format_size
from ..flags.common import ModelArgument
from ..output import note, progress_bars


def convert(
    model: ModelArgument,
    out: Annotated[Path, Argument(metavar="OUT.gguf")],
    quant: Annotated[str | None, Option(help="Such as F16, Q8_0 (the default), Q6_K or Q4_K_M.")] = None,
    force: Annotated[bool, Option("--force", help="Replace OUT.gguf if it exists.")] = False,
    threads: Annotated[int | None, Option(min=1, max=256, help="CPU threads. Default: one a core, up to 32.")] = None,
) -> None:
    """Write a GGUF file from a Hugging Face model, or from another GGUF file."""
    from ...engine.files.sources import convert_model

    if out.suffix.lower() != ".gguf" or out.is_dir():
        raise LayerlineError(f"{out} is not the name of a GGUF file: give one that ends in .gguf")
    if os.path.lexists(out) and not force:
        raise LayerlineError(f"{out} exists: choose another name, or add --force to replace it")
    with progress_bars() as progress:
        convert_model(model, out, quant, progress, threads)
    note(f"Wrote {out} ({format_size(out.stat().st_size)})")
