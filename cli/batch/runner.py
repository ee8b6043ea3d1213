"""Keeps the fleet full, and appends the answers in the input's order. The output file is the only state."""

import json
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from ...client import Client
from ...client.messages import AT_ONCE
from ...engine.errors import LayerlineError, RequestError, UnknownModelError
from ...engine.progress import Progress
from .jobs import Job

_VERSION = 1  # of an output line
_LINE_START = b'{"version": '
_MOST_AHEAD = 16 * AT_ONCE  # answers that wait behind a slow one, and that a kill would lose


def run_batch(client: Client, jobs: Sequence[Job], output: Path, progress: Progress) -> tuple[int, int]:
    """(how many were answered already, how many were refused)"""
    if output.exists() and not output.is_file():
        raise RequestError(f"{output} is not a regular file: name one, so that a run can resume")
    try:
        with output.open("a+b") as file, FileLock(f"{output}.lock", timeout=0):
            resumed, failed = _resume(file, jobs, output)
            return resumed, failed + _append(client, jobs, resumed, file, progress)
    except Timeout:
        raise RequestError(f"another run is writing {output}: wait for it, or name another file") from None
    except OSError as error:
        raise LayerlineError(f"cannot write {output} ({error.strerror}): correct that, and run again") from None


def _resume(file: BinaryIO, jobs: Sequence[Job], output: Path) -> tuple[int, int]:
    """Cuts off the half line that a kill may have left."""
    file.seek(0)
    done = failed = length = 0
    for line in file:
        if not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)]):
            break
        record: Any = None
        with suppress(ValueError, RecursionError):
            record = json.loads(line)
        is_ours = isinstance(record, dict) and record.get("version") == _VERSION
        if not (is_ours and done < len(jobs) and record.get("request") == jobs[done].digest):
            raise RequestError(
                f"line {done + 1} of {output} answers other input or flags: name another file, or remove it"
            )
        done, failed, length = done + 1, failed + ("error" in record), length + len(line)
    file.truncate(length)
    return done, failed


def _append(client: Client, jobs: Sequence[Job], done: int, file: BinaryIO, progress: Progress) -> int:
    threads, pending, failed = ThreadPoolExecutor(AT_ONCE), deque[Future[dict[str, Any]]](), 0
    try:
        while done < len(jobs):
            progress("Answering", done, len(jobs))
            ahead = jobs[done + len(pending) : done + _MOST_AHEAD]
            pending += (threads.submit(_record, client, job) for job in ahead)
            record = pending.popleft().result()
            file.write(json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
            file.flush()
            done, failed = done + 1, failed + ("error" in record)
        progress("Answering", done, len(jobs))
        return failed
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _record(client: Client, job: Job) -> dict[str, Any]:
    """A line that is at fault gets its error. Any other trouble ends the run, so that the next one tries again."""
    record = {"version": _VERSION, "line": job.line, "id": job.id, "request": job.digest}
    try:
        answer = client.generate(job.prompt, job.sampling, model=job.model, **job.options)
    except UnknownModelError:
        raise
    except RequestError as error:
        return record | {"error": str(error)}
    usage = {"prompt_tokens": len(answer.prompt_tokens), "completion_tokens": len(answer.tokens)}
    shown = "text", "reasoning", "tool_calls", "finish_reason", *["logprobs", "tokens"] * bool(answer.logprobs)
    return record | {name: value for name, value in asdict(answer).items() if name in shown} | {"usage": usage}
