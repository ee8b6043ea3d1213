"""JSON from users, kept small and shallow enough for everything that walks it."""

import json
from collections.abc import Mapping
from typing import Any

from ..errors import RequestError

MAX_DEPTH = 64
MAX_VALUES = 100_000  # in a request, apart from its lists of tokens
MAX_TOKEN_VALUES = 1_000_000  # in those lists

_MAX_KEYS = 300_000  # a logit_bias has one for each token
_SLICE = 1 << 16


class JsonAllowance:
    """Shares `MAX_VALUES` among the JSON texts of one request."""

    def __init__(self) -> None:
        self._left = MAX_VALUES

    def parse(self, text: str, what: str) -> Any:
        value = load_json(text, what)
        self.admit(value, what)
        return value

    def admit(self, value: Any, what: str) -> None:
        self._left -= count_values(value, what, most=self._left)


class NotJsonError(RequestError):
    pass


class TooManyValuesError(RequestError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} has too many values: a request may have {MAX_TOKEN_VALUES:,} token ids and {MAX_VALUES:,} others"
        )


def parse_json(text: str, what: str) -> Any:
    return JsonAllowance().parse(text, what)


def load_json(given: str | bytes | bytearray, what: str, strings: Mapping[str, str] | None = None) -> Any:
    """Refuses, unparsed, what no request may hold. The caller has yet to `count_values`.

    `strings` were taken out of it, and go back in place of the numbers that are their keys.
    """
    try:
        text = given if isinstance(given, str) else given.decode(json.detect_encoding(given), "surrogatepass")
        if len(text) <= _SLICE and not strings:
            return json.loads(text)
        _check_punctuation(text, what)
        known = strings or {}
        # The parser holds the interpreter's lock throughout, unless it has Python to call.
        return json.loads(text, parse_int=lambda one: int(one), parse_float=lambda one: known.get(one) or float(one))
    except RecursionError:
        raise RequestError(f"{what} nests more than {MAX_DEPTH} deep: flatten it") from None
    except ValueError as error:
        raise NotJsonError(f"{what} is not valid JSON ({error}): correct it") from None


def count_values(value: Any, what: str, most: int = MAX_VALUES, depth: int = MAX_DEPTH) -> int:
    """Those within `value`. It is refused if they are more than `most`, or nest more than `depth` deep."""
    level, count = [value], 0
    for _ in range(depth + 1):
        containers = [
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, (dict, list))
        ]
        if not containers:
            return count
        if (count := count + sum(map(len, containers))) > most:
            raise TooManyValuesError(what)
        level = [item for container in containers for item in container]
    raise RequestError(f"{what} nests more than {depth} deep: flatten it")


def _check_punctuation(text: str, what: str) -> None:
    """Three bytes of JSON can become 80 in memory, so values are counted before any is built."""
    quotes = commas = keys = others = at = 0
    while at < len(text):
        part = text[at : at + _SLICE].replace("\\\\", "")
        at += _SLICE + part.endswith("\\")  # past the character that it escapes
        runs = part.replace('\\"', "").split('"')
        outside = "".join(runs[quotes % 2 :: 2])
        quotes, commas = quotes + len(runs) - 1, commas + outside.count(",")
        keys, others = keys + outside.count(":"), others + sum(map(outside.count, "[{uf"))  # true, null and false
        not_numbers = others + quotes // 2 - keys
        if keys > _MAX_KEYS or commas > MAX_TOKEN_VALUES + MAX_VALUES or not_numbers > MAX_VALUES + 1:
            raise TooManyValuesError(what)
