"""`layerline pull`: downloads a model, or refreshes it."""

import logging
from typing import Annotated

from typer import Option

from ..flags.common import CacheDirFlag, ModelArgument
from ..output import printable, progress_bars, start_logging


def pull(
    model: ModelArgument,
    refresh: Annotated[bool, Option(help="Bring a cached model up to the Hub's newest revision.")] = True,
    copy: Annotated[bool, Option("--copy", help="Download it even if another tool's store has it.")] = False,
    cache_dir: CacheDirFlag = None,
) -> None:
    """Download a model and any vision encoder into the cache, and print the path of its GGUF file."""
    from ...engine.files.sources import pull_model

    start_logging(logging.INFO, with_times=False)
    with progress_bars() as progress:
        path = pull_model(model, cache_dir, progress, refresh, copy)
    print(printable(str(path)))
