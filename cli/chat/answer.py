"""Streams one answer to the terminal."""

import json
import sys
from contextlib import suppress
from dataclasses import asdict

from ...client import Client, Completion, Piece
from ...engine.errors import LayerlineError
from ...engine.requests.request import Options, Prompt
from ..flags.answer import AnswerFlags
from ..output import note, print_json, printable


class _PlainStream:
    def write(self, text: str) -> None:
        print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)

    def close(self) -> None:
        print(flush=True)


def answer(
    client: Client,
    model: str,
    prompt: Prompt,
    flags: AnswerFlags,
    options: Options,
    said: list[str],
    as_markdown: bool = False,
) -> Completion | None:
    """Adds to `said` as it goes, so that an interrupted answer is not lost."""
    stream = _PlainStream()
    if as_markdown:
        from .markdown import MarkdownStream

        stream = MarkdownStream()
    pieces = client.stream(prompt, flags.sampling(), model=model, **options)
    completion, was_thinking = None, False
    try:
        for piece in pieces:
            said.append(piece.text)
            completion = piece.completion
            if not flags.json:
                _show_reasoning(piece, was_thinking)
                was_thinking = bool(piece.reasoning) or (was_thinking and not piece.text)
                stream.write(piece.text)
    finally:
        pieces.close()
        if said and not flags.json:
            stream.close()
    if completion and flags.json:
        print_json(asdict(completion))
    elif completion:
        note(_speed_line(completion))
    if completion:
        _require_whole(completion, flags)
    return completion


def _require_whole(completion: Completion, flags: AnswerFlags) -> None:
    """A script takes success to mean that the answer fits its schema or grammar."""
    is_at_limit = completion.finish_reason == "length"
    remedy = "raise --max-tokens or the context" if is_at_limit else "leave --stop out"
    if flags.json_schema is not None and (is_at_limit or flags.stop):
        with suppress(ValueError, RecursionError):
            value = json.loads(completion.text)
            if not is_at_limit or type(value) not in (int, float):  # a number may have had more digits
                return
        raise LayerlineError(f"the JSON was cut off before its end: {remedy}")
    if flags.grammar is not None and is_at_limit:
        raise LayerlineError(f"the answer was cut off before its grammar's end: {remedy}")


def _show_reasoning(piece: Piece, was_thinking: bool) -> None:
    """On standard error, so that only the answer reaches a pipe."""
    text = printable(piece.reasoning) + ("\n\n" if piece.text and (was_thinking or piece.reasoning) else "")
    if text:
        print(f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text, end="", file=sys.stderr, flush=True)


def _speed_line(completion: Completion) -> str:
    cached = f" ({completion.cached_tokens} cached)" if completion.cached_tokens > 1 else ""
    return (
        f"[prompt: {len(completion.prompt_tokens)} tokens{cached}, {completion.prefill_tokens_per_s:.0f} tokens/s; "
        f"answer: {len(completion.tokens)} tokens, {completion.decode_tokens_per_s:.1f} tokens/s"
        f"{'; cut at the length limit' if completion.finish_reason == 'length' else ''}]"
    )
