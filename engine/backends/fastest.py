"""Chooses among fast paths, and among backends, by their timings. What a driver offers is not always fast, or real."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from .device import Device
from .timings import Outcome
from .trial import Timing

Timer = Callable[[Device], Outcome]

# The usual choice stands unless it costs so many times as much, lest noise decide.
_PATH_MARGIN, _BACKEND_MARGIN = 1.1, 1.2


def with_fastest_paths(device: Device, timed: Timer) -> Device:
    """Adds one fast path at a time to the plain one, so any number of them may be broken."""
    best = replace(device, left_out=device.fast_paths)
    if timed(best) is None:
        return device
    for path in device.fast_paths:
        tried = replace(best, left_out=tuple(other for other in best.left_out if other != path))
        before, after = timed(best), timed(tried)
        is_slower = isinstance(before, Timing) and isinstance(after, Timing) and after.cost > before.cost * _PATH_MARGIN
        if not (is_slower or (isinstance(after, str) and not isinstance(before, str))):
            best = tried
    return replace(best, problem=outcome) if isinstance(outcome := timed(best), str) else best


def backend_cost(devices: Sequence[Device], timed: Timer) -> float | None:
    """For a model that fills the devices. Beside a card, an integrated GPU only takes what is left over."""
    counted = [device for device in devices if not device.uses_host_memory] or devices
    timings = [(max(1, device.memory), timed(device)) for device in counted]
    costs = [(memory, timing.cost) for memory, timing in timings if isinstance(timing, Timing)]
    if len(costs) < len(timings):
        return None
    return sum(memory * cost for memory, cost in costs) / sum(memory for memory, _ in costs)


def fastest_first(costs: Mapping[str, float | None]) -> list[str]:
    """`costs` is in the usual order of backends. One that could not be timed neither passes another nor is passed."""
    waiting, ranked = dict(costs), []
    while waiting:
        best = next(iter(waiting))
        for name, cost in waiting.items():
            if cost and (least := waiting[best]) and cost * _BACKEND_MARGIN < least:
                best = name
        ranked.append(best)
        del waiting[best]
    return ranked
