"""Takes base64 strings out of a large body before it is parsed.

JSON's parser holds the interpreter's lock for a whole string, and a single emoji would make it keep all of the body at
four bytes a letter.
"""

import json
import re
import secrets

_START = re.compile(rb'"(?<!\\")(?:data:|[\w+/\\-]{64})')  # no closing quote is followed by these
_START_BYTES = 65
_SHORTEST = 1 << 10
_SLICE = 1 << 18


def without_long_strings(data: bytes | bytearray, most: int) -> tuple[bytearray, dict[str, str]] | None:
    """(the JSON with a number in place of each, the strings by those numbers), unless over `most` bytes remain."""
    rest, strings, stem = bytearray(), dict[str, str](), f"0.{secrets.randbits(64)}"
    at = copied = 0
    while at < len(data) and len(rest) + at - copied <= most:
        if not (match := _START.search(data, at, at + _SLICE + _START_BYTES)):
            at = min(at + _SLICE, len(data))
            continue
        start = match.start()
        at = data.find(b'"', start + 1) + 1 or len(data) + 1
        if at - start >= _SHORTEST and at <= len(data) and (text := _ascii_string(data, start + 1, at - 1)):
            strings[number := f"{stem}{len(strings)}"] = text
            rest += data[copied:start] + f" {number} ".encode()
            copied = at
    if len(rest) + len(data) - copied > most:
        return None
    return rest + data[copied:], strings


def _ascii_string(data: bytes | bytearray, start: int, end: int) -> str | None:
    """Encoders may escape a slash, a plus or a line break. None if it is anything but such a string, and whole."""
    parts = []
    while start < end:
        cut = min(start + _SLICE, end)
        if cut < end and (escape := data.find(b"\\", cut - 6, cut)) >= 0:
            cut = escape
        try:
            parts.append(json.loads(f'"{data[start:cut].decode("ascii")}"'))
        except ValueError:
            return None
        if not parts[-1].isascii():
            return None
        start = cut
    return "".join(parts)
