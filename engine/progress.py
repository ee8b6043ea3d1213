"""How long jobs report to whoever shows progress."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]  # (what, bytes done, bytes in all)


def no_progress(what: str, done: int, total: int) -> None:
    pass
