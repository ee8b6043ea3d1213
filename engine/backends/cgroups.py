"""The limits that Linux control groups, and so containers and systemd, put on this process."""

import math
from collections.abc import Iterator
from pathlib import Path

_PROC = Path("/proc/self/cgroup")
_ROOT = Path("/sys/fs/cgroup")


def memory_left() -> float:
    """Bytes. File pages count as free, since the kernel can drop them."""
    left = math.inf
    for folder in _folders("memory"):
        limit = _numbers(folder / "memory.max") or _numbers(folder / "memory.limit_in_bytes")
        if limit:
            statistics = dict(line.split()[:2] for line in _text(folder / "memory.stat").splitlines())
            left = min(left, limit[0] - int(statistics.get("anon") or statistics.get("total_rss") or 0))
    return max(left, 0)


def cpu_quota() -> float:
    """In cores."""
    quota = math.inf
    for folder in _folders("cpu"):
        pair = _numbers(folder / "cpu.max") or _numbers(folder / "cpu.cfs_quota_us") + _numbers(
            folder / "cpu.cfs_period_us"
        )
        if len(pair) == 2:
            quota = min(quota, pair[0] / pair[1])
    return quota


def _folders(controller: str) -> Iterator[Path]:
    """This process's group and all above it, in version 2 and in version 1."""
    for line in _text(_PROC).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = Path(group.lstrip("/"))
            yield from (_ROOT / controllers / part for part in (path, *path.parents))


def _numbers(path: Path) -> list[int]:
    """Nothing for "max" and -1, which mean no limit."""
    words = _text(path).split()
    return list(map(int, words)) if all(map(str.isdigit, words)) else []


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
