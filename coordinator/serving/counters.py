"""Counts a model's tokens as they pass. `tally` hears of a request only when it ends, too late for a live plot."""

from dataclasses import dataclass, field, replace


@dataclass
class Waits:
    """Of clients, each for one token."""

    count: int = 0
    seconds: float = 0.0

    def add(self, seconds: float) -> None:
        self.count += 1
        self.seconds += seconds

    @property
    def mean_ms(self) -> float | None:
        return 1000 * self.seconds / self.count if self.count else None


@dataclass
class Traffic:
    prompt_tokens: int = 0  # that were not cached
    first: Waits = field(default_factory=Waits)  # for an answer's first token, with queueing
    later: Waits = field(default_factory=Waits)

    def take(self) -> "Traffic":
        """Returns the counts, and starts them afresh."""
        taken = replace(self)
        self.prompt_tokens, self.first, self.later = 0, Waits(), Waits()
        return taken
