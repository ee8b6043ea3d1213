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
    quant: Annotated[
        str | None, Option(help="Such as F16, Q8_0, Q6_K or Q4_K_M. Default: Q8_0, or F16 for a BERT folder.")
    ] = None,
    lora: Annotated[
        list[str] | None, Option(metavar="PATH[:SCALE]", help="An adapter to merge into the weights. May be repeated.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace OUT.gguf and mmproj-OUT.gguf.")] = False,
    threads: Annotated[int | None, Option(min=1, max=256, help="CPU threads. Default: one a core, up to 32.")] = None,
) -> None:
    """Write a GGUF file from a Hugging Face model, or from another GGUF file."""
    from ...engine.features import Lora
    from ...engine.files.sources import convert_model

    def check_target(path: Path) -> None:
        if os.path.lexists(path) and not force:
            raise LayerlineError(f"{path} exists: choose another name, or add --force to replace it")

    if out.suffix.lower() != ".gguf" or out.is_dir():
        raise LayerlineError(f"{out} is not the name of a GGUF file: give one that ends in .gguf")
    check_target(out)
    adapters = list(map(Lora.parse, lora or ()))
    if any(adapter.path.resolve() == out.resolve() for adapter in adapters):
        raise LayerlineError(f"{out} is the adapter itself: give the new model another name")
    with progress_bars() as progress:
        _, *projectors = convert_model(model, out, quant, progress, threads, check_target, adapters)
    note(f"Wrote {out} ({format_size(out.stat().st_size)})")
    for path in projectors:
        note(f"Wrote its vision encoder, {path} ({format_size(path.stat().st_size)}): keep the two in one folder")
