"""The scheduler against a simulated pipeline, whose "model" is a hash of what the pages and states really hold."""

import itertools
import random
from collections import deque
from dataclasses import dataclass
from itertools import accumulate, chain

import pytest
from layerline.engine.graph.batch import NO_TOKEN, Batch, Limits, Purpose
from layerline.engine.kv_cache.pages import PAGE_TOKENS, CacheGroup
from layerline.engine.kv_cache.sliding_window import window_pool_pages, window_span
from layerline.engine.kv_cache.streaming import ENDLESS, Sinks
from layerline.engine.scheduling.drafting import MAX_DRAFTING_STREAMS, Drafts
from layerline.engine.scheduling.scheduler import MAX_SETUP_BYTES, PipelineShape, Scheduler
from layerline.engine.scheduling.sequence import Sequence
from layerline.engine.scheduling.tiles import Tile

END = 0


def next_token(context, sinks=None):
    """`context` has (adapter, token) pairs, since an adapter changes what is cached. Numbers hash alike every run."""
    seen = context[: sinks.tokens] + context[sinks.tokens :][-sinks.window :] if sinks else context
    return hash(tuple(seen)) % (997 if sinks else 97)


def expected_tokens(prompt, max_length, adapter=0, sinks=None):
    context = [(adapter, token) for token in prompt]
    while len(context) < max_length and (len(context) == len(prompt) or context[-1][1] != END):
        context.append((adapter, next_token(context, sinks)))
    return [token for _, token in context]


def has_ended(sequence, token):
    return token == END or len(sequence.tokens) >= sequence.max_length


class FakeDrafter:
    """Is right for a while, then wrong; and sometimes has nothing to offer."""

    def __init__(self, chance, sinks):
        self.chance, self.sinks = chance, sinks

    def would_pay(self, group, streams):
        return self.chance.random() < 0.3

    def draft(self, group, streams, may_follow):
        if self.chance.random() < 0.1:
            return Drafts({})
        return Drafts({sequence: self.after(sequence, []) for sequence in group}, True, self.chance.randrange(5))

    def see_prompts(self, prompts, streams):
        return True

    def draft_ahead(self, sequence, may_send):
        return self.after(sequence, sequence.ahead)[: 15 - len(sequence.ahead)] if may_send else []

    def after(self, sequence, ahead):
        text = sequence.tokens + ahead
        right = expected_tokens(text, len(text) + self.chance.randrange(9), sequence.adapter, self.sinks)
        return right[len(text) :] + self.chance.choices(range(97), k=self.chance.choice([0, 0, 1, 2]))


@dataclass
class Iteration:
    step: int
    chunks: list
    copies: list
    iterations: int
    tokens: list | None = None


class FakePipeline:
    """Stages, and the links to and from the coordinator, advance in random order."""

    def __init__(
        self,
        stages,
        pages,
        keeps_prefixes=True,
        seed=0,
        states=0,
        host_pages=0,
        sinks=None,
        drafts=False,
        context=256,
        window=0,
        window_pages=0,
        devices=0,
    ):
        self.limits = Limits(
            pages,
            sinks.cache_tokens if sinks else context,
            80,
            8,
            states,
            host_pages,
            window_pages,
            host_pages * bool(window),
        )
        self.random, self.sinks = random.Random(seed), sinks
        drafter = FakeDrafter(self.random, sinks) if drafts else None
        shape = PipelineShape(stages, self.limits, 20, sinks, window, devices=devices)
        self.scheduler = Scheduler(shape, keeps_prefixes, drafter)
        self.caches = [[[None] * PAGE_TOKENS for _ in range(pages + host_pages)] for _ in range(stages)]
        self.window, size = window, sum(self.limits.pool_size(CacheGroup.WINDOW))
        self.window_caches = [[[None] * PAGE_TOKENS for _ in range(size)] for _ in range(stages)]
        self.states = [[[255] for _ in range(states)] for _ in range(stages)]  # the tokens that each slot has seen
        self.latest = {}  # by sequence: the position of the latest token that was drawn, and that token
        self.inboxes = [deque() for _ in range(stages)]
        self.results, self.ended_early, self.steps, self.rows = deque(), set(), [], 0

    def add(self, prompt, max_length, adapter=0, **fields):
        self.scheduler.add(sequence := Sequence(list(prompt), max_length, adapter=adapter, **fields))
        self.send()
        return sequence

    def send(self):
        while step := self.scheduler.next_step():
            batch = Batch.of(step.chunks, step.copies)
            batch.check(self.limits, 997, bool(self.limits.states), ENDLESS if self.sinks else 0)
            reaches = (len(c.pages) * PAGE_TOKENS - c.position - len(c.tokens) + 1 for c in step.chunks)
            assert self.sinks or min(reaches) >= step.head_drafts, "the draft head would write beyond its pages"
            self.steps.append(step)
            self.inboxes[0].append(Iteration(step.id, step.chunks, step.copies, step.iterations))
        self.ended_early.update(self.scheduler.steps_to_end_early())

    def tick(self):
        busy = [index for index, queue in enumerate([*self.inboxes, self.results]) if queue]
        if busy and (index := self.random.choice(busy)) < len(self.inboxes):
            self.compute(index, self.inboxes[index].popleft())
        elif busy:
            self.scheduler.complete(*self.results.popleft(), has_ended)
            self.send()
        return bool(busy)

    def drain(self):
        for _ in range(200_000):
            if not self.tick():
                return
        pytest.fail("the scheduler never finishes")

    def text_of(self, cache, chunk, end):
        return list(chain(*(cache[page] for page in chunk.pages[: -(-end // PAGE_TOKENS)])))[:end]

    def digests_of(self, cache, chunk):
        text = self.text_of(cache, chunk, chunk.position + len(chunk.tokens))
        return list(accumulate(text, lambda before, token: hash((before, token))))

    def compute(self, stage, work):
        pools, tokens = (self.caches[stage], self.window_caches[stage], self.states[stage]), []
        cache, window_cache, states = pools
        for group, source, target in work.copies:
            pools[group][target] = list(pools[group][source])

        def page_of(chunk, position):
            column = (
                self.sinks.table_columns(position)
                if self.sinks and position >= self.limits.context
                else position // PAGE_TOKENS
            )
            return cache[chunk.pages[column]]

        for chunk in work.chunks:
            self.rows += len(chunk.tokens) * (stage == 0)
            for position, token in enumerate(chunk.tokens, chunk.position):
                page_of(chunk, position)[position % PAGE_TOKENS] = chunk.adapter, token
            digests = self.digests_of(cache, chunk) if self.window else []
            for position in range(chunk.position, chunk.position + len(chunk.tokens)) if self.window else ():
                # What a layer caches depends on all the text before, and on the position.
                page = window_cache[chunk.window_pages[position // PAGE_TOKENS]]
                page[position % PAGE_TOKENS] = digests[position]
        for chunk in work.chunks:
            end, sinks = chunk.position + len(chunk.tokens), self.sinks
            if sinks:
                held = [
                    page_of(chunk, at)[at % PAGE_TOKENS]
                    if at < sinks.tokens or at > chunk.position - sinks.window
                    else None
                    for at in range(end)
                ]
            else:
                held = self.text_of(cache, chunk, end)
            digests = self.digests_of(cache, chunk) if self.window else []
            for at in range(max(0, chunk.position - self.window + 1), end) if self.window else ():
                in_window = window_cache[chunk.window_pages[at // PAGE_TOKENS]][at % PAGE_TOKENS]
                assert in_window == digests[at], "a window holds another text"
            if states:
                fed = [(chunk.adapter, token) for token in chunk.tokens]
                states[chunk.state] = (states[chunk.state] if chunk.position else []) + fed
                seen = states[chunk.state]
                assert held == seen or all(one in (None, other) for one, other in zip(held, seen, strict=True))
            is_alive = True
            for length in range(end - chunk.outputs + 1, end + 1):
                tokens.append(next_token(held[:length], self.sinks) if is_alive else NO_TOKEN)
                is_alive = length < end and END != tokens[-1] == held[length][1]
        assert work.tokens in (None, tokens), "the stages' caches differ"
        work.tokens = tokens
        if stage + 1 < len(self.inboxes):
            self.inboxes[stage + 1].append(work)
            return
        first = work.chunks[0]
        if first.purpose == Purpose.VERIFY_AHEAD and self.latest[first.sequence] != (first.position, first.tokens[0]):
            tokens = [NO_TOKEN] * len(tokens)
        rows = ((c.sequence, c.position + len(c.tokens) - back) for c in work.chunks for back in range(c.outputs)[::-1])
        self.latest |= {id: (at, token) for (id, at), token in zip(rows, tokens, strict=True) if token != NO_TOKEN}
        is_final = work.iterations == 1 or END in tokens or work.step in self.ended_early
        self.results.append((work.step, tokens, is_final))
        if not is_final:
            pairs = zip(work.chunks, tokens, strict=True)
            chunks = [c._replace(tokens=[token], position=c.position + len(c.tokens)) for c, token in pairs]
            self.inboxes[0].append(Iteration(work.step, chunks, [], work.iterations - 1))


@pytest.mark.parametrize("seed", range(240))
def test_every_answer_is_right_under_sharing_eviction_preemption_and_cancellation(seed):
    chance = random.Random(seed)
    states = chance.choice([1, 2, 4, 30]) if seed % 2 else 0
    extras = {"host_pages": chance.choice([0, 0, 1, 5, 40]), "drafts": chance.random() < 0.4}
    if seed % 3 == 0:
        window = chance.choice([1, 20, 33, 64])
        extras |= {"window": window, "window_pages": window_span(window) + chance.choice([1, 2, 5, 20])}
    pipeline = FakePipeline(chance.randint(1, 4), chance.choice([8, 10, 16, 80]), seed % 5 > 0, seed, states, **extras)
    asked, cancelled = [], set()
    for _ in range(25):
        earlier = chance.choice(asked)[0].tokens if asked else []
        prompt = earlier[: chance.randint(0, 150)] + chance.choices(range(1, 97), k=chance.choice([0, 1, 9, 70])) or [1]
        max_length = min(256, len(prompt) + chance.choice([1, 2, 40, 200]))
        adapter = chance.choice([0, 0, 0, 1])
        asked.append((pipeline.add(prompt, max_length, adapter), expected_tokens(prompt, max_length, adapter)))
        for _ in range(chance.choice([0, 0, 5, 60])):
            pipeline.tick()
        if chance.random() < 0.2:
            cancelled.add(sequence := chance.choice(asked)[0])
            pipeline.scheduler.finish(sequence)
            pipeline.send()
    pipeline.drain()
    for sequence, expected in asked:
        assert sequence.tokens == (expected[: len(sequence.tokens)] if sequence in cancelled else expected)
    assert pipeline.scheduler.cache.pages.available == pipeline.limits.pages
    assert seed % 3 or pipeline.scheduler.cache.windows.available == pipeline.limits.window_pages
    assert not states or pipeline.scheduler.cache.states.available == states
    assert not (pipeline.scheduler.running or pipeline.scheduler.waiting or pipeline.scheduler.in_flight)


@pytest.mark.parametrize("states", [0, 1, 4])
def test_a_follow_up_turn_computes_only_its_new_tokens(states):
    pipeline = FakePipeline(2, 40, states=states)
    first = pipeline.add(range(1, 71), 75)
    pipeline.drain()
    pipeline.rows = 0
    second = pipeline.add([*first.tokens, 1, 2, 3], 79)
    pipeline.drain()
    assert (second.reused, pipeline.rows) == (74, 4)  # the answer's last token was never an input


@pytest.mark.parametrize("seed", range(16))
def test_every_answer_is_right_with_sinks(seed):
    chance, sinks = random.Random(seed), Sinks(5, 40)
    pipeline = FakePipeline(
        chance.randint(1, 3), chance.choice([20, 45]), seed=seed, states=seed % 2 * 4, sinks=sinks, drafts=seed % 4 > 1
    )
    asked = []
    for _ in range(6):
        earlier = chance.choice(asked)[0].tokens if asked else []
        prompt = earlier[: chance.choice([400, -3, 9999])] + chance.choices(range(1, 97), k=chance.choice([1, 700]))
        max_length = len(prompt) + chance.choice([1, 90])
        asked.append((pipeline.add(prompt, max_length), expected_tokens(prompt, max_length, sinks=sinks)))
        for _ in range(chance.choice([0, 5, 9999])):
            pipeline.tick()
    pipeline.drain()
    assert [sequence.tokens for sequence, _ in asked] == [expected for _, expected in asked]
    assert pipeline.scheduler.cache.pages.available == pipeline.limits.pages


def test_with_sinks_a_follow_up_takes_over_the_ring():
    pipeline = FakePipeline(2, 20, sinks=Sinks(5, 40))
    first = pipeline.add([1, 2, 3] * 600, 1810)
    pipeline.drain()
    assert pipeline.add([*first.tokens, 1], 1820).reused == 1809


@pytest.mark.parametrize(("host_pages", "reused"), [(0, [32, 32]), (8, [209, 209])])
def test_two_conversations_take_turns_through_host_memory(host_pages, reused):
    pipeline, turns = FakePipeline(2, 8, host_pages=host_pages), []
    for number in range(4):
        turns.append(pipeline.add([*turns[-2].tokens, 7] if number > 1 else [number + 1] * 209, 210 + 5 * (number > 1)))
        pipeline.drain()
    assert [turn.reused for turn in turns[2:]] == reused


def test_a_ring_is_taken_over_only_at_its_snapshots_position():
    sinks, chance = Sinks(5, 1000), random.Random(1)
    pipeline, opening = FakePipeline(1, 200, states=8, sinks=sinks), chance.choices(range(1, 97), k=100)
    long = pipeline.add(opening + chance.choices(range(1, 97), k=100), 500)
    pipeline.drain()
    pipeline.add([*opening, *[1] * 10], 120)
    pipeline.drain()
    third = pipeline.add(prompt := [*long.tokens[:400], 2, 3], 420)
    pipeline.drain()
    assert third.tokens == expected_tokens(prompt, 420, sinks=sinks)


@pytest.mark.parametrize("seed", range(12))
def test_sequences_move_to_a_new_pipeline_in_the_middle_of_drafting(seed):
    old, new = (FakePipeline(1 + seed % 2, 80, seed=seed, states=8, drafts=True) for _ in range(2))
    sequences = [old.add([number + 1] * 20, 70) for number in range(4)]
    for _ in range(15):
        old.tick()
    for sequence in (sequence for sequence in sequences if not sequence.is_finished):
        new.scheduler.add(sequence)
    new.send()
    new.drain()
    assert [one.tokens for one in sequences] == [expected_tokens([number + 1] * 20, 70) for number in range(4)]
    assert new.scheduler.cache.states.available == 8


@pytest.mark.parametrize("seed", range(12))
def test_one_stream_has_several_drafts_in_flight_and_goes_on_past_those_that_are_void(seed):
    extras = [{}, {"window": 20, "window_pages": 4}, {"sinks": Sinks(4, 40)}][seed % 3]
    pipeline = FakePipeline(3, 20, seed=seed, drafts=True, **extras)
    for first in range(1, 5):
        sequence = pipeline.add([first, 2, 3], 150)
        pipeline.drain()
        assert sequence.tokens == expected_tokens([first, 2, 3], 150, sinks=pipeline.sinks)
    assert {step.is_void for step in pipeline.steps if step.is_ahead} == {False, True}
    assert not (pipeline.scheduler.running or pipeline.scheduler.in_flight)


def test_the_drafter_is_not_asked_while_there_are_many_streams():
    scheduler = Scheduler(PipelineShape(1, Limits(200, 256, 80, 64), 80), drafter=object())  # it has no methods
    for token in range(MAX_DRAFTING_STREAMS + 1):
        scheduler.add(Sequence([token], 100))
    for is_final in True, False:
        step = scheduler.next_step()
        scheduler.complete(step.id, [1] * len(step.sampled), is_final, lambda *_: False)
    assert step.iterations > 1 and not scheduler.steps_to_end_early()


def test_snapshots_serve_a_rewritten_tail_and_a_shared_opening():
    pipeline, prompt = FakePipeline(2, 80, states=12), list(range(1, 171))

    def reused(tokens):
        sequence = pipeline.add(tokens, len(tokens) + 3)
        pipeline.drain()
        return sequence.reused

    assert reused(prompt) == 0
    assert reused([*prompt[:-4], 7, 7, 7, 7, 7, 7]) == 160
    assert [reused([*prompt[:70], *[ending] * 50]) for ending in (1, 2, 3)] == [0, 64, 64]


def test_windows_serve_follow_up_turns_and_a_shared_opening_after_a_long_prompt_has_passed():
    pipeline, chance = (
        FakePipeline(2, 400, context=4000, window=64, window_pages=window_pool_pages(64)),
        random.Random(0),
    )

    def ask(tokens, answer=3):
        sequence = pipeline.add(tokens, len(tokens) + answer)
        pipeline.drain()
        assert sequence.tokens == expected_tokens(tokens, len(tokens) + answer)
        return sequence

    opening, question, long = (chance.choices(range(1, 97), k=length) for length in (1500, 1500, 2500))
    first = ask(opening + question)
    assert ask([*opening, 1, 2, 3]).reused < 1400  # its window has gone, but is computed again and then kept
    assert ask(long).reused == 0
    assert ask([*first.tokens, 5]).reused == len(first.tokens) - 1
    assert ask([*opening, 4, 5, 6]).reused == 1500
    assert max(sum(page > 0 for page in chunk.window_pages) for step in pipeline.steps for chunk in step.chunks) <= 6


def test_a_state_that_ran_past_a_stop_is_not_reused():
    pipeline = FakePipeline(1, 40, states=4)
    first = pipeline.add([5, 6, 7], 200)
    while len(first.tokens) < 10:
        pipeline.tick()
    for _ in range(3):
        pipeline.compute(0, pipeline.inboxes[0].popleft())
    pipeline.scheduler.finish(first)
    pipeline.drain()
    second = pipeline.add([*first.tokens, 1], 20)
    pipeline.drain()
    assert (second.reused, second.tokens) == (0, expected_tokens([*first.tokens, 1], 20))


@pytest.mark.parametrize("states", [0, 4])
def test_a_cancelled_prefill_stops_and_stays_cached_for_the_retry(states):
    pipeline, prompt = FakePipeline(2, 40, states=states), list(range(1, 241))
    pipeline.scheduler.finish(pipeline.add(prompt, 250))
    pipeline.drain()
    assert pipeline.rows == 60  # the three chunks that were in flight
    assert pipeline.add(prompt, 250).reused == 60


@pytest.mark.parametrize(("devices", "group"), [(2, 4), (1, 8)])
def test_decode_runs_in_one_group_per_device_and_ahead_of_the_coordinator(devices, group):
    pipeline = FakePipeline(2, 80, devices=devices)
    for number in range(8):
        pipeline.add([number + 10], 30)
    pipeline.drain()
    assert [len(step.chunks) for step in pipeline.steps if step.iterations > 1].count(group) >= devices
    assert len(pipeline.steps) < 20  # a step per token would make 58


def test_answers_keep_flowing_while_a_long_prompt_comes_in():
    pipeline = FakePipeline(2, 80)
    talker = pipeline.add([3], 200)
    while len(talker.tokens) < 5:
        pipeline.tick()
    before, reader = len(talker.tokens), pipeline.add(range(1, 251), 251)
    while not reader.is_finished:
        pipeline.tick()
    assert len(talker.tokens) - before >= 4


@pytest.mark.parametrize("extras", [{}, {"states": 8}, {"sinks": Sinks(5, 40)}], ids=str)
def test_tenants_share_no_cached_prefix(extras):
    pipeline, prompt = FakePipeline(2, 80, **extras), list(range(1, 81))

    def reused(tenant):
        sequence = pipeline.add(prompt, len(prompt) + 1, tenant=tenant)
        pipeline.drain()
        return sequence.reused

    assert [reused("ann"), reused("bob"), reused("")] == [0, 0, 0]
    assert reused("ann") >= 64


@pytest.mark.parametrize("stages", [1, 3])
def test_a_short_prompt_gets_the_next_step_to_itself(stages):
    pipeline = FakePipeline(stages, 200, context=4000)
    long = pipeline.add([1, 2, 3] * 1000, 3001)
    sent, short = len(pipeline.steps), pipeline.add([5], 2)
    pipeline.drain()
    assert pipeline.steps[sent].members == [short]
    assert long.tokens == expected_tokens([1, 2, 3] * 1000, 3001)


@pytest.mark.parametrize("pages", [36, 200])
def test_a_long_prompt_gets_through_an_endless_stream_of_short_ones(pages):
    pipeline = FakePipeline(2, pages, keeps_prefixes=False, context=1100)
    shorts = [pipeline.add([number + 1], 40) for number in range(4)]
    long = pipeline.add([1, 2] * 530, 1061)
    for _ in range(4000):
        if sum(not short.is_finished for short in shorts) < 6:
            shorts.append(pipeline.add([len(shorts) % 90 + 1], 1 + pipeline.random.randint(1, 9)))
        pipeline.tick()
    assert long.is_finished
    assert len(shorts) > 50


def test_equal_prompts_are_computed_once():
    pipeline = FakePipeline(2, 80)
    for _ in range(4):
        pipeline.add(range(1, 226), 226)
    pipeline.drain()
    assert pipeline.rows < 2 * 225


def test_pages_reserved_in_advance_keep_no_prompt_waiting():
    pipeline = FakePipeline(2, 32, context=1024)
    talker = pipeline.add(next([n] for n in range(1, 97) if len(expected_tokens([n], 200)) == 200), 1000)
    while len(talker.tokens) < 5:
        pipeline.tick()
    assert len(talker.lease.pages) > 10
    reader = pipeline.add([7] * 800, 801)
    while not reader.sent:
        pipeline.tick()
    assert len(talker.tokens) < 32


def test_a_step_sets_up_only_as_many_samplers_as_a_message_can_carry():
    pipeline = FakePipeline(1, 80)
    sequences = [pipeline.add([number + 1], 3, options_bytes=3 << 20) for number in range(8)]
    pipeline.drain()
    assert max(sum(one.setup_bytes for one in step.begin_sampling) for step in pipeline.steps) <= MAX_SETUP_BYTES
    assert all(sequence.is_finished for sequence in sequences)


def test_a_stream_of_pictures_does_not_starve_an_older_and_longer_prompt():
    scheduler, labels = Scheduler(PipelineShape(1, Limits(1024, 32768, 256), 48)), itertools.count(1)

    def picture():
        tokens = [label := next(labels)] * 10 + [5] * 1000 + [1] * 20
        scheduler.add(one := Sequence(tokens, 1031, prompt_length=1030, tiles=(Tile(10, 1010, -label, object(), 0),)))
        return one

    pictures, text = [picture() for _ in range(4)], Sequence([0] * 4000, 4001, prompt_length=4000)
    for number in range(400):
        if number == 20:
            scheduler.add(text)
        step = scheduler.next_step()
        scheduler.complete(step.id, [1] * len(step.sampled), True, lambda *_: True)
        pictures = [picture() if one.is_finished else one for one in pictures]
    assert text.is_finished


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize("pages", [12, 400], ids=["short of pages", "short of places"])
def test_a_tenants_long_queue_does_not_hold_up_another_tenants_longer_prompt(stages, pages):
    pipeline = FakePipeline(stages, pages)
    flood = [pipeline.add([1 + number % 90, 1 + number // 90] * 10, 70, tenant="busy") for number in range(200)]
    single = pipeline.add([7] * 120, 170, tenant="other")
    while not single.is_finished:
        assert pipeline.tick()
    assert sum(one.is_finished for one in flood) < 40
    assert single.tokens == expected_tokens([7] * 120, 170)


@pytest.mark.parametrize("seed", range(12))
def test_tenants_that_preempt_each_other_all_get_their_right_answers(seed):
    chance = random.Random(seed)
    extras = [{}, {"states": 6}, {"host_pages": 8}, {"drafts": True}][seed % 4]
    pipeline, asked = FakePipeline(1 + seed % 3, 9, seed=seed, **extras), {}
    for _ in range(30):
        prompt = chance.choices(range(1, 97), k=chance.randrange(1, 100))
        asked[pipeline.add(prompt, len(prompt) + 80, tenant=chance.choice("aaabc"))] = prompt
        for _ in range(chance.randrange(8)):
            pipeline.tick()
    pipeline.drain()
    assert [one.tokens for one in asked] == [expected_tokens(prompt, len(prompt) + 80) for prompt in asked.values()]
