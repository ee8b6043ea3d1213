"""The commands that work on a model's file."""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ...engine.errors import LayerlineError
from ...engine.progress import no_progress
from ...engine.units import format_size
from ..flags.common import CacheDirFlag, CacheFlags, JsonFlag, ModelArgument, parsed, with_flag_groups
from ..output import note, print_json, printable, progress_bars


def convert(
    model: ModelArgument,
    out: Annotated[Path, Argument(metavar="OUT.gguf")],
    quant: Annotated[str | None, Option(help="A weight type, such as F16, Q8_0 (the default) or Q4_0.")] = None,
    force: Annotated[bool, Option("--force", help="Replace OUT.gguf if it exists.")] = False,
) -> None:
    """Write a GGUF file from a Hugging Face model, or from another GGUF file."""
    from ...engine.files.sources import convert_model

    if out.suffix.lower() != ".gguf" or out.is_dir():
        raise LayerlineError(f"{out} is not the name of a GGUF file: give one that ends in .gguf")
    if os.path.lexists(out) and not force:
        raise LayerlineError(f"{out} exists: choose another name, or add --force to replace it")
    with progress_bars() as progress:
        convert_model(model, out, quant, progress)
    note(f"Wrote {out} ({format_size(out.stat().st_size)})")


def pull(model: ModelArgument, cache_dir: CacheDirFlag = None) -> None:
    """Download a model into the cache, and print the path of its GGUF file."""
    from ...engine.files.sources import resolve_model

    with progress_bars() as progress:
        path = resolve_model(model, cache_dir, progress)
    print(printable(str(path)))


def inspect(
    model: ModelArgument,
    tensors: Annotated[bool, Option("--tensors", help="List every tensor, not one line for all layers.")] = False,
    cache_dir: CacheDirFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a model's shapes, weight types and memory needs, without downloading its weights."""
    from ...engine.files.sources import model_name, read_header
    from ...engine.files.summary import summarize
    from .inspect import print_summary

    summary = {"name": model_name(model), **summarize(read_header(model, cache_dir))}
    if as_json:
        print_json(summary)
    else:
        print_summary(summary, tensors)


def tokenize(
    model: ModelArgument,
    jsonl: Annotated[bool, Option("--jsonl", help="Read a JSON string per line, and print a list per line.")] = False,
) -> None:
    """Print the token ids of standard input, with no BOS and no control tokens."""
    from ...engine.files.gguf.file import GgufFile
    from ...engine.files.sources import resolve_model
    from ...engine.text.tokenizer import Tokenizer

    with progress_bars() as progress:
        tokenizer = Tokenizer(GgufFile(resolve_model(model, progress=progress)).header)
    if not jsonl:
        print_json(tokenizer.encode(_decoded(sys.stdin.buffer.read(), "standard input")))
        return
    for number, line in enumerate(sys.stdin.buffer, 1):
        if line.strip():
            print_json(tokenizer.encode(_json_string(line, number)))
            sys.stdout.flush()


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
    from ...engine.loaded_model import StoredModel
    from ...engine.runtime.perplexity import measure_perplexity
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
        stored = StoredModel.open(model, progress=progress, features=entry.features)
        shown = progress if sys.stderr.isatty() else no_progress
        result = measure_perplexity(stored, text, choice, context, shown)
    if as_json:
        print_json(asdict(result))
    else:
        print(
            f"Perplexity {result.perplexity:.4f} +/- {result.standard_error:.4f} "
            f"({result.scored_tokens} tokens in {result.windows} windows of {result.context}, on {result.backend})"
        )


def _decoded(data: bytes, name: str) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise LayerlineError(f"{name} is not UTF-8 (at byte {error.start}): convert it to UTF-8") from None


def _json_string(line: bytes, number: int) -> str:
    try:
        text = json.loads(_decoded(line, f"line {number}"))
    except (ValueError, RecursionError):
        text = None
    if not isinstance(text, str):
        raise LayerlineError(f'line {number} is not a JSON string: write each text as "..." on a line of its own')
    return text


COMMANDS = (pull, inspect, convert, tokenize, perplexity)
