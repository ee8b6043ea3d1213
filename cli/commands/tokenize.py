"""`layerline tokenize`: prints the token ids of a text."""

import json
import sys
from typing import Annotated

from typer import Option

from ...engine.errors import LayerlineError
from ..flags.common import ModelArgument
from ..output import print_json, progress_bars


def tokenize(
    model: ModelArgument,
    jsonl: Annotated[bool, Option("--jsonl", help="Read a JSON string per line, and print a list per line.")] = False,
) -> None:
    """Print the token ids of standard input, with no BOS and no control tokens."""
    from ...engine.files.gguf.file import GgufFile
    from ...engine.files.runnable import check_tokenizer
    from ...engine.files.sources import resolve_model
    from ...engine.text.tokenizer import Tokenizer

    with progress_bars() as progress:
        tokenizer = Tokenizer(GgufFile(resolve_model(model, progress=progress, check=check_tokenizer)).header)
    if not jsonl:
        print_json(tokenizer.encode(_decoded(sys.stdin.buffer.read(), "standard input")))
        return
    for number, line in enumerate(sys.stdin.buffer, 1):
        if line.strip():
            print_json(tokenizer.encode(_json_string(line, number)))
            sys.stdout.flush()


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
