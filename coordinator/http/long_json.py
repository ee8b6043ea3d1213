"""JSON that is written a little at a time, off the event loop. An iterator in it stands for a long array."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from starlette.responses import Response, StreamingResponse

from .framing import compact

_BATCH = 64  # of an iterator's items: the encoder holds the interpreter's lock
_CHUNK_CHARACTERS = 1 << 18


def long_json_response(content: Any) -> Response:
    return StreamingResponse(_chunks(content), media_type="application/json")  # which iterates on a thread


def long_json(content: Any) -> str:
    return "".join(_parts(content))


def _chunks(content: Any) -> Iterator[str]:
    chunk = ""
    for part in _parts(content):
        if len(chunk := chunk + part) >= _CHUNK_CHARACTERS:
            yield chunk
            chunk = ""
    yield chunk


def _parts(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and value:
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{compact(key)}:"
            yield from _parts(item)
        yield "}"
    elif isinstance(value, list) and value:
        for index, item in enumerate(value):
            yield "," if index else "["
            yield from _parts(item)
        yield "]"
    elif isinstance(value, Iterator):
        yield "["
        for index, batch in enumerate(iter(lambda: list(islice(value, _BATCH)), [])):
            yield "," * bool(index) + compact(batch)[1:-1]
        yield "]"
    else:
        yield compact(value)
