"""One answer, or a chat, in the terminal."""

import errno
import io
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import TextIO

from ..client import Client, Completion, Piece
from ..engine.errors import LayerlineError, RequestError, UnavailableError
from ..engine.requests.request import Message, Options, Prompt, with_images
from .flags.answer import AnswerFlags
from .output import note, print_json, printable

_POLL_SECONDS = 0.02
_QUIET_SECONDS = 2.0  # a wait shorter than this needs no explanation
_CHAT_HELP = "Type a message. /clear forgets the conversation, Ctrl-C stops an answer, /exit or Ctrl-D leaves."
_WAITING = f"Waiting for standard input to end, since it joins the prompt. If there is none, add < {os.devnull}"
_NOT_TEXT = "standard input is not UTF-8 text: convert it first"


def read_prompt(argument: str | None) -> str | None:
    """Piped text, then the argument. None stands for a chat."""
    if sys.stdin and sys.stdin.isatty():
        return argument
    piped = _read_pipe() if sys.stdin else ""
    if not piped.strip():
        if argument is None:
            raise RequestError("the prompt is empty: give it as an argument, or on standard input")
        return argument
    return f"{piped.rstrip()}\n\n{argument}" if argument else piped


def _read_pipe() -> str:
    notice = threading.Timer(_QUIET_SECONDS, note, [_WAITING])
    notice.daemon = True
    notice.start()
    try:
        return _piped_text().read()
    except UnicodeDecodeError:
        raise RequestError(_NOT_TEXT) from None
    except OSError as error:
        if error.errno == errno.EBADF:  # nohup opens it for writing only, to say that there is no input
            return ""
        raise RequestError(f"cannot read standard input ({error.strerror}): give a file or a pipe") from None
    finally:
        notice.cancel()


def _piped_text() -> TextIO:
    """Standard input as UTF-8, whatever the locale, with any system's line endings."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    with suppress(AttributeError, OSError):  # a parent may have left it so that a slow pipe reads as empty
        os.set_blocking(sys.stdin.fileno(), True)
    return sys.stdin


def wait_until_ready(client: Client, name: str, check: Callable[[], bool]) -> None:
    """Returns early if the model is unknown, or `check` says that waiting for workers is pointless."""
    last_said, said = time.monotonic(), ""
    while True:
        status = client.status()
        model = next((model for model in status["models"] if name in ("", model["name"], *model["adapters"])), None)
        if model is None or model["ready"]:
            return
        if model["state"] == "failed":
            raise UnavailableError(model["detail"])
        is_measuring = any(worker["state"] == "measuring" for worker in status["workers"])
        if not check() and model["state"] == "waiting" and not is_measuring:
            return
        progress = "; ".join(f"{w['name']}: {w['detail']}" for w in status["workers"] if w["state"] == "loading")
        if progress not in ("", said) and time.monotonic() - last_said > _QUIET_SECONDS:
            last_said, said = time.monotonic(), progress
            note(progress)
        time.sleep(_POLL_SECONDS)


def require_abilities(name: str, capabilities: Sequence[str], has_images: bool = False) -> None:
    """Before anything is loaded, or typed."""
    if "completion" not in capabilities:
        work, route = ("scores documents", "rerank") if "rerank" in capabilities else ("gives embeddings", "embeddings")
        raise RequestError(
            f"{name} {work}, and writes no text: choose another model, or use a coordinator's /v1/{route}"
        )
    if has_images and "vision" not in capabilities:
        raise RequestError(f"{name} reads text only: leave --image out, or use a model with an image encoder (mmproj)")


def _require_served_abilities(client: Client, name: str, flags: AnswerFlags) -> None:
    """The coordinator itself answers for an alias, or a name that is missing."""
    models = client.status()["models"]
    for model in models:
        if model["capabilities"] and (name == model["name"] or (not name and len(models) == 1)):
            require_abilities(model["name"], model["capabilities"], bool(flags.image))


def converse_with(client: Client, model: str, prompt: str | None, flags: AnswerFlags) -> None:
    with client:
        deadline = time.monotonic() + _QUIET_SECONDS  # workers started a moment ago are still on their way
        wait_until_ready(client, model, lambda: time.monotonic() < deadline)
        _require_served_abilities(client, model, flags)
        converse(client, model, prompt, flags)


def converse(client: Client, model: str, prompt: str | None, flags: AnswerFlags) -> None:
    if prompt is not None:
        _answer(client, model, prompt, flags, [])
        return
    if flags.raw:
        raise LayerlineError("a chat needs the chat template: leave --raw out, or give a prompt")
    with suppress(ImportError):
        import readline  # noqa: F401  (gives input() editing and history)
    if not sys.stdin:
        raise RequestError("standard input is closed: chat on a terminal, or pipe in a message a line")
    if not sys.stdin.isatty():
        _piped_text()
    note(_CHAT_HELP)
    history: list[Message] = []
    while (line := _next_line()) not in ("/exit", "/quit"):
        if line == "/clear":
            history = []
        elif line == "/help":
            note(_CHAT_HELP)
        elif line:
            history = _chat_turn(client, model, history, line, flags)


def _next_line() -> str:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        note("")
        return "/exit"
    except UnicodeDecodeError:
        if not sys.stdin.isatty():
            raise RequestError(_NOT_TEXT) from None
        note("error: that line is not in the terminal's encoding: type it again")
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
        note("\n/exit or Ctrl-D leaves.")
    return ""


def _chat_turn(client: Client, model: str, history: list[Message], line: str, flags: AnswerFlags) -> list[Message]:
    asked, said = [*history, {"role": "user", "content": line}], []
    if not history and (images := flags.options.get("images")):  # they go with the first message, and stay there
        asked = with_images(asked, images)
    try:
        if (completion := _answer(client, model, asked, flags, said)) and completion.dropped_messages:
            note(f"[the context is full: the oldest {completion.dropped_messages} messages were dropped]")
            del asked[: completion.dropped_messages]
    except (KeyboardInterrupt, LayerlineError) as error:
        if not sys.stdin.isatty():  # the lines that follow would be answered without this turn
            raise
        if isinstance(error, LayerlineError):
            note(f"error: {error}" + (" (/clear starts afresh)" if isinstance(error, RequestError) else ""))
            return history
    return [*asked, {"role": "assistant", "content": "".join(said)}]


def _answer(client: Client, model: str, prompt: Prompt, flags: AnswerFlags, said: list[str]) -> Completion | None:
    """Adds to `said` as it goes, so that an interrupted answer is not lost."""
    options = flags.options if isinstance(prompt, str) else flags.options | Options(truncate=True, images=())
    pieces = client.stream(prompt, flags.sampling(), model=model, **options)
    completion, was_thinking = None, False
    try:
        for piece in pieces:
            said.append(piece.text)
            completion = piece.completion
            if not flags.json:
                _show_reasoning(piece, was_thinking)
                was_thinking = bool(piece.reasoning) or (was_thinking and not piece.text)
                print(printable(piece.text) if sys.stdout.isatty() else piece.text, end="", flush=True)
    finally:
        pieces.close()
        if said and not flags.json:
            print(flush=True)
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
