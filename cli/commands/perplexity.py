"""`layerline perplexity`: measures how well a model predicts a text."""

import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ...engine.errors import LayerlineError
from ...engine.progress import no_progress
from ..flags.common import JsonFlag, ModelArgument, parsed, with_flag_groups
from ..flags.features import CacheFlags
from ..output import print_json, progress_bars


@with_flag_groups
def perplexity(
    features: CacheFlags,
    model: ModelArgument,
    file: Annotated[Path, Argument(help="UTF-8 text.")],
    context: Annotated[int | None, Option(min=4, help="Tokens in one window. Default: 512.")] = None,
    backend: Annotated[str | None, Option(help="Default: the best that works.")] = None,
    threads: Annotated[int | None, Option(min=1, max=4096, help="CPU threads.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure how well a model predicts a text, by llama-perplexity's method."""
    from ...engine.backends.detect import Choice
    from ...engine.backends.names import backend_name
    from ...engine.features import NO_PROJECTOR
    from ...engine.loaded_model import LoadedModel
    from ...engine.runtime.perplexity import measure_perplexity
    from ..chat.served import require_abilities
    from ..flags.policy import policy_for, with_features

    (entry,) = with_features(policy_for(None, model, None), features).models
    choice = Choice(pin=parsed("--backend", backend_name, backend) if backend else None, threads=threads)
    try:
        text = file.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise LayerlineError(f"{file} is not UTF-8: convert it to UTF-8") from None
    except OSError as error:
        raise LayerlineError(f"cannot read {file} ({error.strerror}): check the path and its permissions") from None
    with progress_bars() as progress:
        stored = LoadedModel.open(model, progress=progress, features=replace(entry.features, mmproj=NO_PROJECTOR))
        require_abilities(entry.served_name, stored.capabilities)
        shown = progress if sys.stderr.isatty() else no_progress
        result = measure_perplexity(stored, text, choice, context, shown)
    if as_json:
        print_json(asdict(result))
    else:
        print(
            f"Perplexity {result.perplexity:.4f} +/- {result.standard_error:.4f} "
            f"({result.scored_tokens} tokens in {result.windows} windows of {result.context}, on {result.backend})"
        )
