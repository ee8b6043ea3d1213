"""Reads a prompt that is piped in."""

import errno
import io
import os
import sys
import threading
from contextlib import suppress
from typing import TextIO

from ..engine.errors import RequestError
from .output import note

_QUIET_SECONDS = 2.0  # a wait shorter than this needs no explanation
_WAITING = f"Waiting for standard input to end, since it joins the prompt. If there is none, add < {os.devnull}"
NOT_TEXT = "standard input is not UTF-8 text: convert it first"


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
        return piped_text().read()
    except UnicodeDecodeError:
        raise RequestError(NOT_TEXT) from None
    except OSError as error:
        if error.errno == errno.EBADF:  # nohup opens it for writing only, to say that there is no input
            return ""
        raise RequestError(f"cannot read standard input ({error.strerror}): give a file or a pipe") from None
    finally:
        notice.cancel()


def piped_text() -> TextIO:
    """Standard input as UTF-8, whatever the locale, with any system's line endings."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    with suppress(AttributeError, OSError):  # a parent may have left it so that a slow pipe reads as empty
        os.set_blocking(sys.stdin.fileno(), True)
    return sys.stdin
