"""Sizes and durations as people write and read them."""

import math
import re

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*([kmgt])(?:i?b)?|(\d+)\s*b", re.IGNORECASE)
_DURATION_PART = re.compile(r"(\d{1,12}(?:\.\d{1,12})?)(ms|s|m|h|d|$)")
_UNIT_SECONDS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_size(text: str) -> int:
    """Bytes in `8G`, `8 GB` or `8GiB`. All three mean 8 * 2**30, as memory is sold."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a size: write a number and a unit, such as 8GiB or 512MiB")
    if match[3]:
        return int(match[3])
    return int(float(match[1]) * 1024 ** ("kmgt".index(match[2].lower()) + 1))


def parse_duration(given: object) -> float:
    """Seconds in `90`, `5m` or `1h30m`. As in Ollama, a negative one is endless, and so is `forever`."""
    text = str(given)[:80].lower().replace(" ", "").replace("min", "m")
    if text in ("forever", "inf"):
        return math.inf
    parts = _DURATION_PART.findall(text)
    if not parts or "".join(map("".join, parts)) != text.removeprefix("-"):
        raise ValueError(f"{str(given)[:80]!r} is not a duration: write one such as 30s, 5m or 2h, or forever")
    return math.inf if text.startswith("-") else sum(float(count) * _UNIT_SECONDS[unit] for count, unit in parts)


def format_size(size: float) -> str:
    if size >= 2**30:
        return f"{size / 2**30:.1f} GiB"
    if size >= 2**20:
        return f"{size / 2**20:.0f} MiB"
    return f"{size / 2**10:.0f} KiB"


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step
