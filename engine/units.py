"""Sizes as people write and read them."""

import re

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*([kmgt])(?:i?b)?|(\d+)\s*b", re.IGNORECASE)


def parse_size(text: str) -> int:
    """Bytes in `8G`, `8 GB` or `8GiB`. All three mean 8 * 2**30, as memory is sold."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a size: write a number and a unit, such as 8GiB or 512MiB")
    if match[3]:
        return int(match[3])
    return int(float(match[1]) * 1024 ** ("kmgt".index(match[2].lower()) + 1))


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
