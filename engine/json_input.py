"""JSON from users, kept shallow enough for everything that walks it by recursion."""

import json
from typing import Any

from .errors import RequestError

MAX_DEPTH = 64


def parse_json(text: str | bytes, what: str) -> Any:
    try:
        value = json.loads(text)
    except RecursionError:
        raise RequestError(f"{what} nests more than {MAX_DEPTH} deep: flatten it") from None
    except ValueError as error:
        raise RequestError(f"{what} is not valid JSON ({error}): correct it") from None
    check_depth(value, MAX_DEPTH, what)
    return value


def check_depth(value: Any, limit: int, what: str) -> None:
    level = [value]
    for _ in range(limit + 1):
        containers = [
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        ]
        if not containers:
            return
        level = [item for container in containers for item in container]
    raise RequestError(f"{what} nests more than {limit} deep: flatten it")
