"""The commands that work on a model's file."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..engine.errors import LayerlineError
from ..engine.units import format_size
from .options import ModelArgument
from .output import note, progress_bars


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


COMMANDS = (convert,)
