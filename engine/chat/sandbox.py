"""Renders templates in a child process. Jinja's sandbox keeps a template from the machine; only a process can be
held to a time and a size, since a single expression such as 9**9**9 cannot be interrupted."""

import json
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from queue import LifoQueue
from typing import Any, NoReturn

CPU_SECONDS = 3
MAX_CHARACTERS = 16 << 20

_WALL_SECONDS = 60  # where there is no limit on CPU time
_MEMORY_BYTES = 1 << 30
_CHILDREN = 2  # so that one slow request does not hold up all others


class TemplateFailure(Exception):
    pass


class TemplateRefusal(TemplateFailure):
    """The template's own `raise_exception`."""


class TemplateOverrun(TemplateFailure):
    """It went past a limit, so another try would only cost as much again."""


_idle: LifoQueue[subprocess.Popen[bytes] | None] = LifoQueue()  # None stands for one that is yet to be started
for _ in range(_CHILDREN):
    _idle.put(None)


def warm_up() -> None:
    """Starts a child now, so that the first prompt need not wait for it."""
    _idle.put(_idle.get() or _start())


def render(source: str, variables: dict[str, Any]) -> str:
    try:
        request = json.dumps([source, variables]).encode() + b"\n"
    except (TypeError, ValueError) as error:
        raise TemplateFailure(error) from None
    child, line = _idle.get(), b""
    try:
        if child is None or child.poll() is not None:
            child = _start()
        line = _exchange(child, request)
    except OSError as error:
        raise TemplateOverrun(f"its process is not running: {error.strerror}") from None
    finally:
        if child and not line:
            child.kill()
            child.communicate()
        _idle.put(child if line else None)
    if not line:
        raise TemplateOverrun(f"it took more than {CPU_SECONDS} s")
    outcome, text = json.loads(line)
    if outcome != "text":
        raise {"refusal": TemplateRefusal, "overrun": TemplateOverrun}.get(outcome, TemplateFailure)(text[:500])
    return text


def _start() -> subprocess.Popen[bytes]:
    """It ends when its standard input closes, so it cannot outlive this process."""
    pipe, command = subprocess.PIPE, [sys.executable, "-P", __file__]
    own_group = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)  # keeps Ctrl-C away on Windows, as a session does
    return subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True, creationflags=own_group
    )


def _exchange(child: subprocess.Popen[bytes], request: bytes) -> bytes:
    assert child.stdin is not None and child.stdout is not None
    deadline = threading.Timer(_WALL_SECONDS, child.kill)
    deadline.daemon = True
    deadline.start()
    try:
        child.stdin.write(request)
        child.stdin.flush()
        line = child.stdout.readline()
        return line if line.endswith(b"\n") else b""
    finally:
        deadline.cancel()


def _serve() -> None:
    with suppress(ImportError, ValueError, OSError):  # not every system has it
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    compile_template = _compiler()
    for line in sys.stdin.buffer:
        if hasattr(signal, "setitimer"):
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # its signal ends the process
        try:
            source, variables = json.loads(line)
            reply = "text", _limited(compile_template(source), variables)
        except TemplateRefusal as refusal:
            reply = "refusal", str(refusal)
        except MemoryError:
            reply = "overrun", "it took too much memory"
        except TemplateOverrun as overrun:
            reply = "overrun", str(overrun)
        except Exception as error:  # a template is a program, and can fail in any way
            reply = "failure", str(error)
        print(json.dumps(reply), flush=True)


def _compiler() -> Callable[[str], Any]:
    """With the settings and helpers that templates expect from transformers."""
    from jinja2.ext import Extension
    from jinja2.sandbox import SandboxedEnvironment

    class Generation(Extension):
        """Marks the assistant's text, for training."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    # Templates may change their lists, as Kimi's do: each rendering has its own copy of all that it is given.
    extensions = ["jinja2.ext.loopcontrols", Generation]
    environment = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters.update(tojson=_to_json, from_json=json.loads)
    helpers = {"raise_exception": _refuse, "strftime_now": _format_now}
    return lru_cache(maxsize=16)(lambda source: environment.from_string(source, helpers))


def _limited(template: Any, variables: dict[str, Any]) -> str:
    parts, length = [], 0
    for part in template.generate(variables):
        parts.append(part)
        if (length := length + len(part)) > MAX_CHARACTERS:
            raise TemplateOverrun(f"it wrote more than {MAX_CHARACTERS:,} characters")
    return "".join(parts)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _refuse(reason: str) -> NoReturn:
    raise TemplateRefusal(reason)


if __name__ == "__main__":
    _serve()
