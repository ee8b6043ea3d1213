"""Looking for markers in text that is still arriving."""

from collections.abc import Sequence


def unfinished_match(text: str, markers: Sequence[str]) -> int:
    """Where the longest tail of `text` that begins one of `markers` starts; `len(text)` if there is none."""
    longest = max(map(len, markers), default=0)
    for start in range(max(0, len(text) - longest + 1), len(text)):
        if any(marker.startswith(text[start:]) for marker in markers):
            return start
    return len(text)
