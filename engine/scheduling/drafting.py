"""What the scheduler asks of whoever makes draft tokens."""

from typing import NamedTuple, Protocol

from .sequence import Sequence

MAX_DRAFTING_STREAMS = 8  # more of them use the rows that draft tokens would, so the drafter is not even asked


class Drafts(NamedTuple):
    tokens: dict[Sequence, list[int]]
    goes_on: bool = False  # the next step is to have drafts too, so this one is no multi-step decode
    from_head: int = 0  # how many the draft head is to make for that step


class Drafter(Protocol):
    def would_pay(self, group: list[Sequence], streams: int) -> bool:
        """Whether to end their multi-step decode, for the sake of drafts."""
        ...

    def draft(self, group: list[Sequence], streams: int, may_follow: bool) -> Drafts | None:
        """None while tokens are being made. With `may_follow`, steps can be sent ahead of this one's result."""
        ...

    def see_prompts(self, prompts: list[Sequence], streams: int) -> bool:
        """For a step with chunks of these. Returns whether the draft head is to follow it."""
        ...

    def draft_ahead(self, sequence: Sequence, may_send: bool) -> list[int]:
        """For the only stream, while it has steps in flight: tokens to follow `sequence.ahead`, if any are ready."""
        ...
