"""Chooses each step's draft tokens among the drafters, and only while they pay.

Estimates can be wrong, so it also keeps each tenant's balance: the time that drafts have gained or lost against
multi-step decode. The further that is below zero, the more gain it asks for. So losses have a bound in the long run.
"""

from collections import defaultdict
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ...engine.scheduling.drafting import Drafts
from ...engine.scheduling.sequence import ScheduledStep, Sequence
from .acceptance import Offer
from .cost_model import MAX_DRAFT_TOKENS, CostModel
from .draft_head import HeadDrafter
from .draft_model import ModelDrafter
from .ngram import NgramDrafter

WORTH_IT = 1.1  # the least gain for which to do without multi-step decode

# The balance counts iterations.
_ALLOWANCE = 0.005  # of a debt, that each step pays off: for trying again
_MOST_CREDIT, _MOST_DEBIT = 8.0, 1.5  # in all; and of one step, which something else may have held up
_FREE_DEBT = 4.0  # so that a bad start does not end drafting
_GAIN_FOR_DEBT = 0.25  # asked for on top, for each iteration owed beyond that

_MOST_FROM_HEAD = 6  # heads are trained for one token or a few
_NOTHING = Offer([], [])


class Timing(NamedTuple):
    """Of one result, in seconds."""

    sent_at: float  # or when the iteration before it arrived
    arrived_at: float
    compute: float  # of all stages, without the draft head
    drafting: float  # of the head, for each draft token
    is_iteration: bool  # it did not start at the coordinator


class Speculator:
    """The scheduler's `Drafter`."""

    def __init__(self, ngrams: NgramDrafter | None = None, model: ModelDrafter | None = None) -> None:
        self._ngrams, self._model = ngrams, model
        self.head: HeadDrafter | None = None  # once the last stage has loaded one
        self._costs: defaultdict[int, CostModel] = defaultdict(CostModel)  # by the number of streams
        self._sizes: set[tuple[int, ...]] = set()
        self._balances: defaultdict[str, float] = defaultdict(float)  # by tenant
        # When each sequence's latest result came, and whether drafting is why its next step starts at the coordinator.
        self._heard: WeakKeyDictionary[Sequence, tuple[float, bool]] = WeakKeyDictionary()

    def would_pay(self, group: list[Sequence], streams: int) -> bool:
        """Ending the iterations costs a trip, and by then a match may be over."""
        costs = self._costs[streams]
        least = self._least_gain(group) + costs.trip_cost
        if self._model:
            return bool(self._for_model(self._model, group, streams, least))
        rates = [self._looked_up(sequence).rates for sequence in group]
        return (any(rates) and costs.choose(rates).gain > least) or self._from_head(group, streams, least) > 0

    def draft(self, group: list[Sequence], streams: int, may_follow: bool) -> Drafts | None:
        if self._model:
            return self._from_model(self._model, group, streams, may_follow)
        costs, least = self._costs[streams], self._least_gain(group)
        offers = looked_up = list(map(self._looked_up, group))
        if self.head:
            pairs = (
                (self.head.offer(one) if one.may_draft else _NOTHING, other)
                for one, other in zip(group, offers, strict=True)
            )
            offers = [max(pair, key=lambda offer: costs.choose([offer.rates]).gain) for pair in pairs]
        (counts, gain), from_head = (
            costs.choose([offer.rates for offer in offers]),
            self._from_head(group, streams, least),
        )
        if offers == looked_up and all(counts):  # while n-grams do better, the head only keeps up
            from_head = min(from_head, 1)
        return _drafts(group, offers, counts)._replace(from_head=from_head) if from_head or gain > least else Drafts({})

    def see_prompts(self, prompts: list[Sequence], streams: int) -> bool:
        if self._model:  # it reads them meanwhile
            self._for_model(self._model, prompts, streams, self._least_gain(prompts))
        if not self.head:
            return False
        for sequence in prompts:
            self.head.begin_prompt(sequence.tenant)
        is_untimed = not self._costs[streams].plain_seconds
        return is_untimed or any(self._from_head([one], streams, self._least_gain([one])) for one in prompts)

    def draft_ahead(self, sequence: Sequence, may_send: bool) -> list[int]:
        if not self._model or sequence.ahead is None:
            return []
        costs = self._costs[1]
        rows, is_making = _step_rows(costs), self._model.go_on(sequence, costs)
        tokens, sent = self._model.offer(sequence).tokens, len(sequence.ahead)
        unsent = (
            tokens[sent : sent + rows] if may_send and costs.overlap_pays and tokens[:sent] == sequence.ahead else []
        )
        return [] if is_making and len(unsent) < rows else unsent

    def record(self, step: ScheduledStep, streams: int, timing: Timing, tokens: int, is_final: bool) -> None:
        """Of a result with so many new tokens, before the scheduler has it."""
        costs, (heard_at, is_owing) = self._costs[streams], self._heard.get(step.members[0], (0.0, False))
        for sequence in step.members:
            self._heard[sequence] = timing.arrived_at, step.is_speculative or (is_final and step.is_ending_early)
        if step.has_prompt or (step.is_speculative and self._is_first_of_its_size(step)):
            return
        rows = 0 if timing.is_iteration else sum(len(chunk.tokens) - 1 for chunk in step.chunks)
        if timing.drafting:
            costs.record_drafting(timing.drafting)
        overlaps = step.is_ahead or step.members[0].steps_in_flight > 1
        (costs.record_overlap if overlaps else costs.record_compute)(timing.compute, rows)
        if not step.is_ahead:  # which waits behind others
            costs.record_transit(timing.arrived_at - timing.sent_at - timing.compute, timing.is_iteration)
        gained = 0.0
        if heard_at and costs.plain_seconds and (is_owing or step.is_speculative):
            gained = tokens / len(step.members) - (timing.arrived_at - heard_at) / costs.plain_seconds
        for tenant in {sequence.tenant for sequence in step.members}:
            balance = self._balances[tenant] + max(-_MOST_DEBIT, gained)
            self._balances[tenant] = min(_MOST_CREDIT, balance + _ALLOWANCE * (balance < 0))
            if self._model and not step.is_speculative:
                self._model.rest(tenant)
            if self.head and not step.head_drafts:
                self.head.rest(tenant)

    def _is_first_of_its_size(self, step: ScheduledStep) -> bool:
        """A GPU records a step for each power of two, so the first one's time says nothing of the next."""
        counts = sum(len(chunk.tokens) for chunk in step.chunks), len(step.sampled), len(step.members)
        size = *((count - 1).bit_length() for count in counts), min(2, step.head_drafts)
        is_first = size not in self._sizes
        self._sizes.add(size)
        return is_first

    def _least_gain(self, group: list[Sequence]) -> float:
        balance = min(self._balances[sequence.tenant] for sequence in group)
        relief = (WORTH_IT - 1) * max(0.0, balance) / _MOST_CREDIT
        return WORTH_IT - relief + _GAIN_FOR_DEBT * max(0.0, -balance - _FREE_DEBT)

    def _looked_up(self, sequence: Sequence) -> Offer:
        return self._ngrams.offer(sequence) if self._ngrams and sequence.may_draft else _NOTHING

    def _from_head(self, group: list[Sequence], streams: int, least: float) -> int:
        """How many tokens the head should draft, if that is likely to gain so much."""
        if not self.head:
            return 0
        rates = [[self.head.usual_rate(sequence) * sequence.may_draft] * _MOST_FROM_HEAD for sequence in group]
        counts, gain = self._costs[streams].choose(rates, 0)
        return max(counts) if gain > least else 0

    def _for_model(self, model: ModelDrafter, group: list[Sequence], streams: int, least: float) -> list[Sequence]:
        """Those to draft for, if that is likely to gain so much."""
        rates = [model.usual_rate(sequence, streams) * sequence.may_draft for sequence in group]
        if not any(rates):
            return []
        counts, gain = self._costs[streams].choose([[rate] * MAX_DRAFT_TOKENS for rate in rates], 0, in_turn=True)
        wanted = (sequence for sequence, count in zip(group, counts, strict=True) if count and gain > least)
        return list(filter(model.has_read, wanted))

    def _from_model(self, model: ModelDrafter, group: list[Sequence], streams: int, may_follow: bool) -> Drafts | None:
        costs, offers = self._costs[streams], list(map(model.offer, group))
        if not (wanted := self._for_model(model, group, streams, self._least_gain(group))):
            return Drafts({})
        # A short step gets to the next stage sooner, if another can follow it.
        most, is_waiting = _step_rows(costs) - 1 if may_follow and costs.overlap_pays else MAX_DRAFT_TOKENS, False
        for sequence, (_, known) in zip(group, offers, strict=True):
            if sequence in wanted and len(known) < most:
                rates = [*known, *[model.usual_rate(sequence, streams)] * (most - len(known))]
                (count,), _ = costs.choose([rates], len(known))
                is_waiting |= count > len(known) and model.go_on(sequence, costs)
        if is_waiting:
            return None
        return _drafts(group, offers, costs.choose([offer.rates[:most] for offer in offers]).counts)


def _step_rows(costs: CostModel) -> int:
    """Of a step that has others before or behind it."""
    return min(MAX_DRAFT_TOKENS, 1 + max(2, costs.nearly_free_rows))


def _drafts(group: list[Sequence], offers: list[Offer], counts: list[int]) -> Drafts:
    chosen = zip(group, offers, counts, strict=True)
    return Drafts({sequence: offer.tokens[:count] for sequence, offer, count in chosen if count}, goes_on=True)
