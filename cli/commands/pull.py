"""`layerline pull`: downloads a model."""

from ..flags.common import CacheDirFlag, ModelArgument
from ..output import printable, progress_bars


def pull(model: ModelArgument, cache_dir: CacheDirFlag = None) -> None:
    """Download a model and any vision encoder into the cache, and print the path of its GGUF file."""
    from ...engine.files.sources import pull_model

    with progress_bars() as progress:
        path = pull_model(model, cache_dir, progress)
    print(printable(str(path)))
