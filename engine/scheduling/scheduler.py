"""Decides what each step computes: continuous batching with chunked prefill. No sockets, clocks or tensors.

Stages run steps in the order they were sent, so a step may rely on whatever earlier steps write. The exception is a
multi-step decode, which goes round the pipeline by itself: its pages stay untouched until its final result.
"""

from bisect import insort
from collections import Counter
from collections.abc import Callable
from itertools import count
from operator import attrgetter
from typing import NamedTuple

from ..graph.batch import NO_TOKEN, Chunk, ImagePart, Limits, Purpose
from ..kv_cache.streaming import Sinks
from ..units import ceil_div
from .drafting import MAX_DRAFTING_STREAMS, Drafter, Drafts
from .kv_cache import Admission, KvCacheManager
from .sequence import ScheduledStep, Sequence
from .tiles import places_of

MAX_SETUP_BYTES = 8 << 20  # of samplers that one step sets up, unless it has only one
_CHUNKS_PER_STAGE = 10  # a prompt cut this finely keeps every stage busy for about nine tenths of its prefill
_MOST_REPEATED_ROWS = 8  # that a recurrent sequence feeds again after wrong drafts, before it takes a step without

_arrival = attrgetter("arrival")


class PipelineShape(NamedTuple):
    """The pipeline, as far as scheduling cares."""

    stages: int
    limits: Limits
    efficient_rows: int
    sinks: Sinks | None = None
    window: int = 0  # of the layers in the sliding-window cache group
    pools: bool = False  # a sequence ends with its prompt, whose last row is its result
    takes_whole_texts: bool = False  # a prompt must pass in one chunk
    whole_tile_rows: int = 0  # the most of a tile that must pass in one chunk
    max_running: int = 0  # if it is less than the limits allow
    devices: int = 0  # if there are fewer than stages


class Scheduler:
    def __init__(self, shape: PipelineShape, keeps_prefixes: bool = True, drafter: Drafter | None = None) -> None:
        keeps_prefixes &= not shape.takes_whole_texts
        self.cache = KvCacheManager(shape.limits, shape.sinks, shape.window, keeps_prefixes, shape.whole_tile_rows)
        self.computed_tokens = self.draft_tokens = self.accepted_drafts = 0
        self.waiting: list[Sequence] = []  # the oldest first
        self.running: list[Sequence] = []  # likewise
        self.in_flight: dict[int, ScheduledStep] = {}
        self.limits = shape.limits
        self._shape, self._drafter = shape, drafter
        self.groups = shape.devices or shape.stages  # more would take turns, and each read all the weights
        self._step_ids, self._sequence_ids, self._arrivals = count(1), count(1), count(1)
        self._ended: list[int] = []
        self._overtaken: set[str] = set()  # tenants whose oldest prompt sat out their latest turn
        self._last_turns: dict[str, int] = {}  # by tenant
        self._turns = count(1)
        self._wants_reserved = False  # a waiting prompt would fit, but for pages that were taken in advance
        self._encoded = 0  # the label of the tile whose rows the first stage has
        # Texts that are pooled never meet again in a decode step, so each step in flight may have its own.
        self.max_running = shape.max_running or shape.limits.sequences
        self._most_running = self.max_running * (shape.stages + 1 if shape.pools else 1)

    @property
    def drafter(self) -> Drafter | None:
        """None while there are too many streams for drafts."""
        return self._drafter if len(self.running) <= MAX_DRAFTING_STREAMS else None

    def add(self, sequence: Sequence) -> None:
        sequence.steps_in_flight, sequence.has_sampler, sequence.backup = 0, False, None
        sequence.ahead = None
        sequence.arrival = next(self._arrivals)
        self._wait(sequence)

    def finish(self, sequence: Sequence) -> None:
        """Ends a sequence, wherever it is. What it has computed stays in the prefix cache."""
        sequence.is_finished = True
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        elif sequence in self.running and not sequence.steps_in_flight:
            self._retire(sequence)

    def next_step(self) -> ScheduledStep | None:
        """Call until it returns None, whenever anything has changed."""
        # One step more than there are stages lets each stage receive while it computes.
        in_flight = sum(not step.is_void for step in self.in_flight.values())
        if ahead := self._step_ahead(has_room=in_flight <= self._shape.stages):
            return self._send(ahead)
        if in_flight > self._shape.stages:
            return None
        step = ScheduledStep(0)
        decoding, is_short_of_pages = self._decode_group()
        self._add_prefill(step, decoding, may_admit=not is_short_of_pages)
        if not step.chunks and (not decoding or in_flight >= self.groups):
            return None
        step.has_prompt = bool(step.chunks)
        # Drafts fill an idle pipeline. Beside a prompt, or with pages running out, they would only be in the way.
        drafts = Drafts({}) if step.has_prompt or is_short_of_pages else self._drafts(decoding)
        if drafts is None:
            return None
        step.is_speculative, step.head_drafts = drafts.goes_on, drafts.from_head
        if step.has_prompt and self.drafter:  # a first draft token needs no more pages
            step.head_drafts = int(self.drafter.see_prompts(step.members, len(self.running)))
        if not (step.has_prompt or drafts.goes_on or is_short_of_pages):
            step.iterations = self.cache.reserve_iterations(decoding, len(self.running), not self._wants_reserved)
        for sequence in decoding:
            own = drafts.tokens.get(sequence, [])
            self._add_chunk(step, sequence, len(sequence.tokens) - sequence.sent, own)
            sequence.ahead = own if drafts.goes_on else None
        return self._send(step)

    def steps_to_end_early(self) -> list[int]:
        """Multi-step decodes whose members could be grouped better, would gain by drafts, or have finished."""
        iterating = [step for step in self.in_flight.values() if step.iterations > 1 and not step.is_ending_early]
        if not iterating:
            return []
        others_wait = self._wants_reserved or any(
            sequence.is_ready_to_decode or not (sequence.has_sampler or sequence.is_finished)
            for sequence in self.running
        )
        ending = [step for step in iterating if others_wait or self._should_end(step)]
        for step in ending:
            step.is_ending_early = True
        return [step.id for step in ending]

    def complete(
        self, step_id: int, tokens: list[int], is_final: bool, accept: Callable[[Sequence, int], bool]
    ) -> None:
        """Takes the result of one iteration. `accept` gets each new token, and says whether its answer has ended."""
        step = self.in_flight[step_id]
        if step.is_void:
            del self.in_flight[step_id]
            return
        for sequence in step.members if not is_final else ():
            sequence.has_overrun |= sequence.is_finished
        drawn = [pair for pair in zip(step.sampled, tokens, strict=True) if pair[1] != NO_TOKEN]
        for sequence, token in drawn:
            if not sequence.is_finished:
                sequence.tokens.append(token)
                # All but the newest are in the cache, and unless this is final, the last stage has sent that on.
                sequence.sent = len(sequence.tokens) - is_final
                sequence.is_finished = accept(sequence, token)
        self.computed_tokens += 0 if is_final else len(tokens)
        if step.is_speculative:
            self.accepted_drafts += len(drawn) - len(step.members) + step.is_ahead
            for sequence, chunk in zip(step.members, step.chunks, strict=True):
                self.cache.end_drafts(sequence, chunk.position, chunk.position + len(chunk.tokens))
                self._settle_steps_ahead(sequence, step, chunk)
        if is_final:
            del self.in_flight[step_id]
            for sequence in step.members:
                sequence.steps_in_flight -= 1
                if sequence.is_finished and not sequence.steps_in_flight:
                    self._retire(sequence)
                elif not sequence.steps_in_flight:
                    self.cache.trim(sequence)

    def complete_pooled(self, step_id: int) -> list[Sequence]:
        """Takes the end of a step of a model that pools. Returns the sequence of each row of its result."""
        ended = self.in_flight[step_id].sampled
        for sequence in ended:
            sequence.is_finished = True
        self.complete(step_id, [NO_TOKEN] * len(ended), True, lambda *_: True)
        return ended

    def _wait(self, sequence: Sequence) -> None:
        sequence.uncached = len(sequence.tokens) - self.cache.cached_length(sequence)
        insort(self.waiting, sequence, key=_arrival)

    def _send(self, step: ScheduledStep) -> ScheduledStep:
        step.copies = self.cache.take_copies()
        for sequence in step.members:  # only now: a page must not be copied or reused by the step that writes it
            self.cache.publish(sequence)
        step.id, step.end_sampling, self._ended = next(self._step_ids), self._ended, []
        self.in_flight[step.id] = step
        return step

    def _should_end(self, step: ScheduledStep) -> bool:
        if any(sequence.is_finished for sequence in step.members):
            return True
        drafter = self.drafter if self.cache.can_take_back_drafts else None
        return bool(drafter and drafter.would_pay(step.members, len(self.running)))

    def _drafts(self, group: list[Sequence]) -> Drafts | None:
        """The drafter's, as far as there is room for them."""
        if not (self.drafter and self.cache.can_take_back_drafts):
            return Drafts({})
        if (offered := self.drafter.draft(group, len(self.running), self._may_send_ahead)) is None:
            return None
        drafts = {}
        room = min(self.limits.sequences - len(group), self.limits.rows - _unsent(group))
        for sequence, offer in offered.tokens.items():
            offer = offer[: min(room, sequence.max_length - len(sequence.tokens) - 1)]
            can_take_back = self.cache.can_take_back_drafts and _unsent([sequence]) <= _MOST_REPEATED_ROWS
            if offer and can_take_back and self.cache.extend(sequence, len(sequence.tokens) + len(offer)):
                drafts[sequence], room = offer, room - len(offer)
                self.cache.back_up_state(sequence)
        ends = {sequence: len(sequence.tokens) + len(drafts.get(sequence, ())) for sequence in group}
        from_head = min(offered.from_head, *(sequence.max_length - end for sequence, end in ends.items()))
        if from_head > 1 and not all(self.cache.extend(one, end + from_head - 1) for one, end in ends.items()):
            from_head = 1
        return Drafts(drafts, offered.goes_on, max(0, from_head))

    @property
    def _may_send_ahead(self) -> bool:
        """Only one stream leaves stages idle. A recurrent state would need a backup for each step."""
        return len(self.running) == 1 and not (self.waiting or self.cache.states)

    def _step_ahead(self, has_room: bool) -> ScheduledStep | None:
        """A step of draft tokens alone, which counts only if all those in flight turn out right, and its own first."""
        sequence = self.running[0] if len(self.running) == 1 else None
        if not (self._drafter and sequence and sequence.ahead is not None) or sequence.is_finished:
            return None
        start = len(sequence.tokens) + len(sequence.ahead)
        offer = self._drafter.draft_ahead(sequence, has_room and self._may_send_ahead)
        tokens = offer[: min(self.limits.sequences, self.limits.rows, sequence.max_length - start - 1)]
        if not (tokens and self.cache.extend(sequence, start + len(tokens))):
            return None
        step = ScheduledStep(0, is_speculative=True)
        self._append(step, sequence, tokens, start, len(tokens), Purpose.VERIFY_AHEAD)
        sequence.ahead, self.draft_tokens = sequence.ahead + tokens, self.draft_tokens + len(tokens)
        return step

    def _settle_steps_ahead(self, sequence: Sequence, done: ScheduledStep, chunk: Chunk) -> None:
        """After a wrong draft token they are void: the next step need not wait, since stages run it after them."""
        ahead, sequence.ahead = sequence.ahead or [], None
        if sequence.steps_in_flight == 1:
            return
        drawn = sequence.tokens[chunk.position + len(chunk.tokens) + 1 - chunk.outputs :]
        if drawn == ahead[: chunk.outputs] and not sequence.is_finished:
            sequence.ahead = ahead[chunk.outputs :]
            return
        for step in self.in_flight.values():
            if step is not done and step.is_ahead and step.members == [sequence] and not step.is_void:
                step.is_void, sequence.steps_in_flight = True, sequence.steps_in_flight - 1

    def _decode_group(self) -> tuple[list[Sequence], bool]:
        """A device's share of the decoding sequences, each with a page for its token; and whether pages ran out."""
        size = ceil_div(sum(sequence.has_sampler for sequence in self.running), self.groups)
        group: list[Sequence] = []
        is_short, rows = False, 0
        for sequence in list(self.running):
            if len(group) == size or (sequence.is_ready_to_decode and rows + _unsent([sequence]) > self.limits.rows):
                break
            while sequence.is_ready_to_decode and not self.cache.extend(sequence, len(sequence.tokens)):
                is_short, victim = True, self._to_preempt()
                if victim.steps_in_flight:  # so it has to wait
                    return group, True
                if victim in group:
                    group.remove(victim)
                    rows -= _unsent([victim])
                self._retire(victim)
                self._wait(victim)
            if sequence.is_ready_to_decode:
                group.append(sequence)
                rows += _unsent([sequence])
        return group, is_short

    def _to_preempt(self) -> Sequence:
        """The youngest of the tenant that runs the most. So the oldest always finishes."""
        held = Counter(sequence.tenant for sequence in self.running)
        return max(self.running, key=lambda sequence: (held[sequence.tenant], sequence.arrival))

    def _add_prefill(self, step: ScheduledStep, decoding: list[Sequence], may_admit: bool) -> None:
        """Tenants take turns. In a turn the shortest prompts go first, but the oldest never sits out two in a row."""
        self._wants_reserved = False
        left = {s: rest for s in self.running if not (s.has_sampler or s.is_finished) and (rest := _unsent([s]))}
        # While a tile is half sent, no other may take its place on the first stage. So its turn must come.
        amid_tile = next((sequence for sequence in left if sequence.tiles and self._is_amid_tile(sequence)), None)
        if may_admit and len(self.running) < self._most_running:
            left |= {sequence: sequence.uncached for sequence in self.waiting}
        if not left:
            return
        tenants = sorted(dict.fromkeys(s.tenant for s in left), key=lambda tenant: self._last_turns.get(tenant, 0))
        turn, ranks = tenants[0], {tenant: rank for rank, tenant in enumerate(tenants)}
        oldest = min((sequence for sequence in left if sequence.tenant == turn), key=_arrival)
        most_rows, was_overtaken = self.limits.rows - _unsent(decoding), turn in self._overtaken
        first = amid_tile if amid_tile and oldest.tile_at(oldest.sent) else oldest
        rows, outputs, setups = min(self._chunk_rows(), most_rows), self.limits.sequences - len(decoding), 0
        running, youngest, is_turn_blocked = set(self.running), 0, False
        for sequence in sorted(
            left, key=lambda s: (not (was_overtaken and s is first), ranks[s.tenant], left[s], s.arrival)
        ):
            # A prompt that has overtaken this one would otherwise wait for a whole chunk of it after all.
            is_in_the_way = left[sequence] > rows and youngest > sequence.arrival
            if min(rows, outputs) <= 0 or is_in_the_way or (setups and setups + sequence.setup_bytes > MAX_SETUP_BYTES):
                break
            if sequence not in running and is_turn_blocked and sequence.tenant != turn:
                continue  # or the room that it waits for would always go to others
            if sequence not in running and not (may_admit and self._admit(sequence)):
                is_turn_blocked = True
                # Others may pass the oldest only while it waits for still older ones, so its wait has an end.
                may_admit &= sequence is oldest and any(one.arrival < oldest.arrival for one in self.running)
                continue
            tile, wanted = sequence.tile_at(sequence.sent), sequence.run_end - sequence.sent
            if tile and (step.image or (amid_tile and tile.label != self._encoded)):
                continue
            if not (tile.is_whole if tile else self._shape.takes_whole_texts):
                scored = len(sequence.tokens) - 1 - sequence.sent if sequence.is_scored else 0  # the last row samples
                wanted = min(rows, scored, outputs) if scored else min(rows, wanted)
            elif wanted > (rows if step.members else most_rows):
                if tile:
                    continue
                break
            if tile:
                step.image = ImagePart(sequence.sent - tile.start, None if tile.label == self._encoded else tile.pixels)
                self._encoded = tile.label
            self._add_chunk(step, sequence, self.cache.begin_chunk(sequence, wanted), [])
            rows, outputs = rows - len(step.chunks[-1].tokens), outputs - step.chunks[-1].outputs
            setups, youngest = setups + sequence.setup_bytes * sequence.has_sampler, max(youngest, sequence.arrival)
        (self._overtaken.discard if oldest in step.members else self._overtaken.add)(turn)
        if any(sequence.tenant == turn for sequence in step.members):
            self._last_turns[turn] = next(self._turns)

    def _is_amid_tile(self, sequence: Sequence) -> bool:
        tile = sequence.tile_at(sequence.sent)
        return tile is not None and tile.start < sequence.sent and tile.label == self._encoded

    def _chunk_rows(self) -> int:
        """Large chunks are efficient. Small ones fill the pipeline sooner, and keep other answers flowing."""
        stages, efficient_rows = self._shape.stages, self._shape.efficient_rows
        if any(sequence.has_sampler and not sequence.is_finished for sequence in self.running):
            return efficient_rows
        pending = sum(len(sequence.tokens) for sequence in (*self.running, *self.waiting))
        return min(self.limits.rows, prompt_chunk_rows(pending, stages, efficient_rows))

    def _admit(self, sequence: Sequence) -> bool:
        if len(self.running) >= self._most_running:
            return False
        if (admission := self.cache.admit(sequence, self.running)) != Admission.ADMITTED:
            self._wants_reserved |= admission == Admission.ROOM_IS_RESERVED
            return False
        self.waiting.remove(sequence)
        sequence.id = next(self._sequence_ids) % 2**31
        if sequence.reused is None:
            sequence.reused = sequence.sent
        insort(self.running, sequence, key=_arrival)
        return True

    def _add_chunk(self, step: ScheduledStep, sequence: Sequence, rows: int, drafts: list[int]) -> None:
        start, end = sequence.sent, sequence.sent + rows
        needs_output, tokens = end == len(sequence.tokens), sequence.tokens[start:end] + drafts
        is_scored = sequence.is_scored and not needs_output
        purpose = Purpose.SCORE if is_scored else Purpose.VERIFY if drafts else Purpose.SAMPLE
        types = [int(at >= sequence.second_text) for at in range(start, end)] if sequence.second_text else []
        if sequence.tiles and sequence.tile_at(start):
            tokens, types = [0] * rows, [1] * rows  # where Gemma 4 looks up more for a row, it is token 0's
        outputs = rows if is_scored else needs_output + len(drafts)
        following = NO_TOKEN if needs_output else sequence.tokens[end]
        self._append(
            step, sequence, tokens, start, outputs, Purpose.POOL if self._shape.pools else purpose, following, types
        )
        sequence.sent, self.draft_tokens = end, self.draft_tokens + len(drafts)
        if needs_output and not (sequence.has_sampler or self._shape.pools):
            sequence.has_sampler = True
            step.begin_sampling.append(sequence)

    def _append(
        self,
        step: ScheduledStep,
        sequence: Sequence,
        tokens: list[int],
        start: int,
        outputs: int,
        purpose: Purpose,
        next_token: int = NO_TOKEN,
        types: list[int] | None = None,
    ) -> None:
        step.members.append(sequence)
        step.chunks.append(
            Chunk(
                sequence.id,
                tokens,
                start,
                sequence.lease.pages[:],
                outputs,
                sequence.state,
                sequence.adapter,
                sequence.window_lease.pages[:],
                purpose,
                next_token,
                types or [],
                places_of(sequence.tiles, start, len(tokens)) if sequence.tiles else None,
            )
        )
        self.computed_tokens += len(tokens)
        sequence.steps_in_flight += 1

    def _retire(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.cache.release(sequence)
        if sequence.has_sampler:
            self._ended.append(sequence.id)
        sequence.has_sampler = False


def _unsent(sequences: list[Sequence]) -> int:
    return sum(len(sequence.tokens) - sequence.sent for sequence in sequences)


def prompt_chunk_rows(tokens: int, stages: int, efficient_rows: int) -> int:
    """While nothing is being decoded, and so many tokens wait."""
    return max(1, tokens // (_CHUNKS_PER_STAGE * stages * efficient_rows)) * efficient_rows if stages > 1 else tokens
