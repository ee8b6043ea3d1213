"""The scheduler against a simulated ring, whose "model" is a hash of what the cache pages and states really hold."""

import random
import zlib
from collections import deque
from dataclasses import dataclass
from itertools import pairwise

import pytest
from layerline.coordinator.scheduler import Scheduler, Sequence, Shape
from layerline.engine.batch import PAGE_TOKENS, Batch, Limits

END = 0


def next_token(context):
    return zlib.crc32(bytes(context)) % 97


def expected_tokens(prompt, max_length):
    tokens = list(prompt)
    while len(tokens) < max_length and (len(tokens) == len(prompt) or tokens[-1] != END):
        tokens.append(next_token(tokens))
    return tokens


@dataclass
class Lap:
    step: int
    chunks: list
    copies: list
    state_copies: list
    laps: int
    tokens: list | None = None


class Ring:
    """Stages, and the links to and from the coordinator, advance in random order."""

    def __init__(self, stages, pages, keeps_prefixes=True, seed=0, states=0):
        self.limits = Limits(pages, context=256, rows=80, sequences=8, states=states)
        self.scheduler = Scheduler(Shape(stages, self.limits, efficient_rows=20), keeps_prefixes)
        self.random = random.Random(seed)
        self.caches = [[[255] * PAGE_TOKENS for _ in range(pages)] for _ in range(stages)]
        self.states = [[[255] for _ in range(states)] for _ in range(stages)]  # the tokens that each slot has seen
        self.inboxes = [deque() for _ in range(stages)]
        self.results, self.recalled, self.steps, self.rows = deque(), set(), [], 0

    def add(self, prompt, max_length):
        self.scheduler.add(sequence := Sequence(list(prompt), max_length))
        self.send()
        return sequence

    def send(self):
        while step := self.scheduler.next_step():
            Batch.of(step.chunks, step.copies, step.state_copies).check(self.limits, 256, bool(self.limits.states))
            self.steps.append(step)
            self.inboxes[0].append(Lap(step.id, step.chunks, step.copies, step.state_copies, step.laps))
        self.recalled.update(self.scheduler.recalls())

    def tick(self):
        busy = [index for index, queue in enumerate([*self.inboxes, self.results]) if queue]
        if busy and (index := self.random.choice(busy)) < len(self.inboxes):
            self.compute(index, self.inboxes[index].popleft())
        elif busy:
            for sequence, token in self.scheduler.complete(*self.results.popleft()):
                if token == END:
                    self.scheduler.finish(sequence)
            self.send()
        return bool(busy)

    def drain(self):
        for _ in range(200_000):
            if not self.tick():
                return
        pytest.fail("the scheduler never finishes")

    def compute(self, stage, lap):
        cache, states, tokens = self.caches[stage], self.states[stage], []
        for pool, copies in ((cache, lap.copies), (states, lap.state_copies)):
            for source, target in copies:
                pool[target] = list(pool[source])
        for chunk in lap.chunks:
            self.rows += len(chunk.tokens) * (stage == 0)
            for position, token in enumerate(chunk.tokens, chunk.position):
                cache[chunk.pages[position // PAGE_TOKENS]][position % PAGE_TOKENS] = token
        for chunk in lap.chunks:
            held = [token for page in chunk.pages for token in cache[page]][: chunk.position + len(chunk.tokens)]
            if states:
                states[chunk.state] = (states[chunk.state] if chunk.position else []) + list(chunk.tokens)
                assert states[chunk.state] == held
            if chunk.outputs:
                tokens.append(next_token(held))
        assert lap.tokens in (None, tokens), "the stages' caches differ"
        lap.tokens = tokens
        if stage + 1 < len(self.inboxes):
            self.inboxes[stage + 1].append(lap)
            return
        is_final = lap.laps == 1 or END in tokens or lap.step in self.recalled
        self.results.append((lap.step, tokens, is_final))
        if not is_final:
            chunks = [c._replace(tokens=[t], position=c.position + 1) for c, t in zip(lap.chunks, tokens, strict=True)]
            self.inboxes[0].append(Lap(lap.step, chunks, [], [], lap.laps - 1))


@pytest.mark.parametrize("seed", range(240))
def test_every_answer_is_right_under_sharing_eviction_preemption_and_cancellation(seed):
    chance = random.Random(seed)
    states = chance.choice([1, 2, 4, 30]) if seed % 2 else 0
    ring = Ring(chance.randint(1, 4), chance.choice([8, 10, 16, 80]), seed % 5 > 0, seed, states)
    asked, cancelled = [], set()
    for _ in range(25):
        earlier = chance.choice(asked)[0].tokens if asked else []
        prompt = earlier[: chance.randint(0, 150)] + chance.choices(range(1, 97), k=chance.choice([0, 1, 9, 70])) or [1]
        max_length = min(256, len(prompt) + chance.choice([1, 2, 40, 200]))
        asked.append((ring.add(prompt, max_length), expected_tokens(prompt, max_length)))
        for _ in range(chance.choice([0, 0, 5, 60])):
            ring.tick()
        if chance.random() < 0.2:
            cancelled.add(sequence := chance.choice(asked)[0])
            ring.scheduler.finish(sequence)
            ring.send()
    ring.drain()
    for sequence, expected in asked:
        assert sequence.tokens == (expected[: len(sequence.tokens)] if sequence in cancelled else expected)
    assert ring.scheduler.pool.available == ring.limits.pages
    assert not states or ring.scheduler.states.available == states
    assert not (ring.scheduler.running or ring.scheduler.waiting or ring.scheduler.in_flight)


@pytest.mark.parametrize("states", [0, 1, 4])
def test_a_follow_up_turn_computes_only_its_new_tokens(states):
    ring = Ring(2, 40, states=states)
    first = ring.add(range(1, 71), 75)
    ring.drain()
    ring.rows = 0
    second = ring.add([*first.tokens, 1, 2, 3], 79)
    ring.drain()
    assert (second.reused, ring.rows) == (74, 4)  # the answer's last token was never an input


def test_snapshots_serve_a_rewritten_tail_and_a_shared_opening():
    ring, prompt = Ring(2, 80, states=12), list(range(1, 171))

    def reused(tokens):
        sequence = ring.add(tokens, len(tokens) + 3)
        ring.drain()
        return sequence.reused

    assert reused(prompt) == 0
    assert reused([*prompt[:-4], 7, 7, 7, 7, 7, 7]) == 160
    assert [reused([*prompt[:70], *[ending] * 50]) for ending in (1, 2, 3)] == [0, 64, 64]


def test_a_state_that_ran_past_a_stop_is_not_reused():
    ring = Ring(1, 40, states=4)
    first = ring.add([5, 6, 7], 200)
    while len(first.tokens) < 10:
        ring.tick()
    for _ in range(3):
        ring.compute(0, ring.inboxes[0].popleft())
    ring.scheduler.finish(first)
    ring.drain()
    second = ring.add([*first.tokens, 1], 20)
    ring.drain()
    assert (second.reused, second.tokens) == (0, expected_tokens([*first.tokens, 1], 20))


@pytest.mark.parametrize("states", [0, 4])
def test_a_cancelled_prefill_stops_and_stays_cached_for_the_retry(states):
    ring, prompt = Ring(2, 40, states=states), list(range(1, 241))
    ring.scheduler.finish(ring.add(prompt, 250))
    ring.drain()
    assert ring.rows == 60  # the three chunks that were in flight
    assert ring.add(prompt, 250).reused == 60


def test_decode_runs_in_one_group_per_stage_and_ahead_of_the_coordinator():
    ring = Ring(2, 80)
    for number in range(8):
        ring.add([number + 10], 30)
    ring.drain()
    assert (4, 4) in pairwise(len(step.chunks) for step in ring.steps if step.laps > 1)
    assert len(ring.steps) < 20  # a step per token would make 58


def test_answers_keep_flowing_while_a_long_prompt_comes_in():
    ring = Ring(2, 80)
    talker = ring.add([3], 200)
    while len(talker.tokens) < 5:
        ring.tick()
    before, reader = len(talker.tokens), ring.add(range(1, 251), 251)
    while not reader.is_finished:
        ring.tick()
    assert len(talker.tokens) - before >= 4
