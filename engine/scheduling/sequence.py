"""What the scheduler works on: sequences, and the steps that it makes of them."""

import hashlib
from dataclasses import dataclass, field

from ..graph.batch import Chunk, ImagePart, Purpose
from ..kv_cache.pages import CacheCopy
from ..sampling.params import Sampling
from .page_pool import Lease
from .tiles import Tile

_USUAL_SAMPLING = Sampling()  # checking a new one would take as long as scheduling a short text to pool


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then the answer so far
    max_length: int  # no step goes beyond it
    sampling: Sampling = field(default_factory=lambda: _USUAL_SAMPLING)
    prompt_length: int = 0
    is_finished: bool = False
    reused: int | None = None  # prompt tokens found in the prefix cache
    adapter: int = 0
    tenant: str = ""  # stands for the API key of its request
    options_bytes: int = 0  # of its grammar and logit bias, which travel with the step that sets its sampler up
    scores_prompt: bool = False  # the log-probability of each prompt token is wanted
    tiles: tuple[Tile, ...] = ()  # of its images, in order
    second_text: int = 0  # where a reranker's document begins, if its tokens have a type of their own
    arrival: int = 0  # its place among all that the scheduler was given
    uncached: int = 0  # tokens that the prefix cache lacked when it began to wait
    # The rest holds while it is running, and starts afresh after a preemption or a new plan.
    id: int = 0
    lease: Lease = field(default_factory=Lease)
    window_lease: Lease = field(default_factory=Lease)
    resume_points: tuple[int, ...] = ()  # positions up to which a later request is likely to share its text
    sent: int = 0  # tokens that steps have carried
    steps_in_flight: int = 0
    has_sampler: bool = False
    ahead: list[int] | None = None  # while it has speculative steps in flight, their draft tokens
    # With recurrent layers:
    state: int | None = None  # its slot
    backup: int | None = None  # while draft tokens are verified, a slot with the state from before them
    checkpoints: list[int] = field(default_factory=list)  # positions still to be snapshotted, in order
    has_overrun: bool = False  # a multi-step decode has taken its state past the tokens that it kept
    _labels: list[int] = field(default_factory=list, init=False, repr=False)

    @property
    def labels(self) -> list[int]:
        """What the prefix cache knows it by: its tokens, but with each image's own label for its rows."""
        if not self.tiles:
            return self.tokens
        is_new = not self._labels
        self._labels += self.tokens[len(self._labels) :]
        for tile in self.tiles if is_new else ():
            self._labels[tile.start : tile.end] = [tile.label] * (tile.end - tile.start)
        return self._labels

    def tile_at(self, position: int) -> Tile | None:
        return next((tile for tile in self.tiles if tile.start <= position < tile.end), None)

    @property
    def run_end(self) -> int:
        """Where the text or the tile ends that is to be sent next."""
        edges = (edge for tile in self.tiles for edge in (tile.start, tile.end) if edge > self.sent)
        return next(edges, len(self.tokens))

    @property
    def may_draft(self) -> bool:
        return self.sampling.logprobs is None  # a result has one set of scores for a sequence

    @property
    def is_scored(self) -> bool:
        """Until its first token, it needs the logits of every position, which no cache holds."""
        return self.scores_prompt and len(self.tokens) == self.prompt_length

    @property
    def cache_salt(self) -> bytes:
        """Only sequences with equal salts share cached tokens. A hit would show one tenant what another has sent."""
        return hashlib.blake2b(f"{self.adapter} {self.tenant}".encode(), digest_size=16).digest()

    @property
    def setup_bytes(self) -> int:
        return self.options_bytes + 4 * len(self.tokens)

    @property
    def is_ready_to_decode(self) -> bool:
        return self.has_sampler and not self.steps_in_flight


@dataclass
class ScheduledStep:
    id: int
    members: list[Sequence] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    copies: list[CacheCopy] = field(default_factory=list)
    begin_sampling: list[Sequence] = field(default_factory=list)
    end_sampling: list[int] = field(default_factory=list)
    iterations: int = 1  # above 1, it is a multi-step decode
    has_prompt: bool = False
    is_speculative: bool = False  # it is a single step for the sake of draft tokens: its own, or the next step's
    head_drafts: int = 0  # if set, the draft head follows it, and drafts up to so many tokens for each member
    is_void: bool = False  # it was sent ahead, after a draft token that has turned out wrong
    is_ending_early: bool = False
    image: ImagePart | None = None

    @property
    def is_ahead(self) -> bool:
        return self.chunks[0].purpose == Purpose.VERIFY_AHEAD

    @property
    def sampled(self) -> list[Sequence]:
        """The sequence of each row that needs output."""
        return [member for member, chunk in zip(self.members, self.chunks, strict=True) for _ in range(chunk.outputs)]
