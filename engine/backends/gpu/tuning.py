"""Reads a backend's tuning from its environment variable, which holds settings such as `subgroups=0,block_rows=64`."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from ...errors import BackendError


def read_settings(variable: str, defaults: Any, ranges: Mapping[str, tuple[int, int]]) -> dict[str, int | bool]:
    """`defaults` is a dataclass of switches and numbers. A number that has a range must be a power of two."""
    known = asdict(defaults)

    def parse(name: str, value: str) -> int | bool:
        if name not in known:
            raise BackendError(f"{variable} has no setting {name!r}: use one of {', '.join(known)}")
        number, is_switch = int(value) if value.isdecimal() else -1, isinstance(known[name], bool)
        if is_switch:
            is_valid, remedy = value in ("0", "1"), "0 or 1"
        elif name in ranges:
            least, most = ranges[name]
            is_valid = least <= number <= most and number.bit_count() == 1
            remedy = f"a power of two from {least} to {most}"
        else:
            is_valid, remedy = number > 0, "a whole number"
        if not is_valid:
            raise BackendError(f"{variable} sets {name} to {value!r}: use {remedy}")
        return bool(number) if is_switch else number

    given = (text.partition("=") for text in os.environ.get(variable, "").replace(" ", "").split(",") if text)
    return {name: parse(name, value) for name, _, value in given}
