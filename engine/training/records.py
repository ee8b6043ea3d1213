"""Reads a file of training data: plain text, or JSON records. It needs no model."""

import json
import re
from collections.abc import Iterator
from itertools import count
from pathlib import PurePath
from typing import Any, NamedTuple

from ..chat.messages import template_messages, with_whole_characters
from ..errors import RequestError
from ..requests.json_input import count_values
from ..requests.request import Chat

MAX_DATA_BYTES = 256 << 20

_JSON_SUFFIXES = ".jsonl", ".json", ".ndjson"
_TABLE_SUFFIXES = ".csv", ".tsv", ".parquet", ".arrow", ".xlsx"
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_BETWEEN_RECORDS = re.compile(r"[\s,\[\]\ufeff]*")  # files that were joined have a BOM each
_FORMS = "give it `text`, or `prompt` and `completion`, or `messages`"


class Text(NamedTuple):
    text: str
    is_whole_file: bool = False


class Completion(NamedTuple):
    prompt: str
    completion: str


class Conversation(NamedTuple):
    chat: Chat  # its messages are checked
    counted: list[int]  # the messages to learn


class Record(NamedTuple):
    place: str  # its line, and its number if it shares that
    content: Text | Completion | Conversation


def check_size(name: str, size: int) -> None:
    if size > MAX_DATA_BYTES:
        raise RequestError(f"{name} is larger than {MAX_DATA_BYTES >> 20} MiB: train on a part of it")


def read_records(name: str, data: bytes) -> Iterator[Record]:
    check_size(name, len(data))
    if (suffix := PurePath(name).suffix.lower()) in _TABLE_SUFFIXES:
        raise RequestError(f"{name} is a table: save it as JSONL, with a record on each line, and {_FORMS}")
    try:
        text = data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise RequestError(f"{name}, line {line}: it is not UTF-8 text: save the file as that") from None
    if _BETWEEN_RECORDS.fullmatch(text):
        raise RequestError(f"{name} is empty: give a file with examples")
    if "\0" in text:
        raise RequestError(f"{name} is not text: give plain text or JSONL")
    if not (suffix in _JSON_SUFFIXES or _STARTS_AS_JSON.match(text)):
        yield Record("line 1", Text(text, is_whole_file=True))
        return
    decoder, start, end, line = json.JSONDecoder(), 0, 0, 1
    for number in count(1):
        if (following := _BETWEEN_RECORDS.match(text, end).end()) == len(text):  # pyright: ignore[reportOptionalMemberAccess]
            return
        lines = text.count("\n", start, following)
        line, start = line + lines, following
        place = f"line {line}" if lines or number == 1 else f"line {line}, record {number}"
        try:
            value, end = decoder.raw_decode(text, start)
            count_values(value, "it")
            yield Record(place, _content(value))
        except (ValueError, RecursionError) as error:
            why = (
                f"{error.msg}: line {error.lineno}, column {error.colno}"
                if isinstance(error, json.JSONDecodeError)
                else "too large or too deep"
            )
            raise RequestError(f"{name}, {place}: this record is not valid JSON ({why}): correct it") from None
        except RequestError as error:
            raise RequestError(f"{name}, {place}: {error}") from None


def _content(value: Any) -> Text | Completion | Conversation:
    if not isinstance(value, dict):
        raise RequestError(f"this record is not a JSON object: make it one, and {_FORMS}")
    text, prompt, completion, messages = map(value.get, ("text", "prompt", "completion", "messages"))
    if isinstance(messages, list):
        return _conversation(value, messages, 0)
    if isinstance(prompt, list) and isinstance(completion, list):
        return _conversation(value, prompt + completion, len(prompt))
    if messages is None and isinstance(prompt, str) and isinstance(completion, str):
        if not (prompt and completion):
            raise RequestError("its prompt or its completion is empty: fill it in, or remove the record")
        return Completion(*with_whole_characters([prompt, completion]))
    if messages is None and completion is None and isinstance(text, str):
        if not text:
            raise RequestError("its text is empty: fill it in, or remove the record")
        return Text(with_whole_characters(text))
    found = ", ".join(f"{key[:40]!r} ({type(item).__name__})" for key, item in list(value.items())[:8]) or "no keys"
    raise RequestError(f"this record has {found}: {_FORMS}. Texts are strings, and messages a list")


def _conversation(record: dict[str, Any], given: list[Any], first: int) -> Conversation:
    """As in OpenAI's files, a message with `"weight": 0` is only context."""

    def refuse_image(part: object, where: str, role: str) -> str:
        raise RequestError(f"{where} is an image, and only text can be trained on: remove it")

    messages, tools = template_messages(given, refuse_image), record.get("tools") or []
    variables = record.get("chat_template_kwargs") or {}
    if not (isinstance(tools, list) and isinstance(variables, dict)):
        raise RequestError("its tools are not a list, or its chat_template_kwargs not an object: correct them")
    answers = (at for at in range(max(1, first), len(messages)) if messages[at]["role"] == "assistant")
    if not (counted := [at for at in answers if given[at].get("weight") != 0]):
        raise RequestError("it has no answer to learn: add an assistant's message after the user's")
    return Conversation(Chat(messages, tools, template_kwargs=variables), counted)
