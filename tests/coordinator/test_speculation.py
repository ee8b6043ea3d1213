"""When to draft: the real scheduler and drafters, on a pipeline whose times are made up."""

import random
from collections import deque
from typing import NamedTuple

import pytest
from layerline.coordinator.config.schema import ModelPolicy
from layerline.coordinator.speculation.cost_model import CostModel
from layerline.coordinator.speculation.draft_head import HeadDrafter
from layerline.coordinator.speculation.head_cache import HeadCache
from layerline.coordinator.speculation.ngram import NgramDrafter
from layerline.coordinator.speculation.speculator import Speculator, Timing
from layerline.engine.graph.batch import NO_TOKEN, Chunk, Limits
from layerline.engine.kv_cache.pages import CacheCopy, CacheGroup
from layerline.engine.scheduling.scheduler import PipelineShape, Scheduler
from layerline.engine.scheduling.sequence import ScheduledStep, Sequence

LIMITS = Limits(pages=100, context=1024)
PROMPT, ANSWER = 100, 300


class Times(NamedTuple):
    """In milliseconds."""

    step: float
    first_row: float  # that a draft adds
    row: float
    hops: float
    trip: float
    head: float  # for a token
    recording: float = 0  # of a new size of step


GPU = Times(2.5, 0.4, 0.02, 0, 0.8, 0.4, recording=200)
CPU = Times(100, 10, 25, 1, 2, 15)
FAR = Times(30, 2, 5, 30, 40, 3)


def decode_time(times, texts, head_rate=None, stalled_steps=0):
    """Against plain decoding. A multi-step decode goes on for two tokens after it is told to end."""
    speculator, chance, sizes, now, total = Speculator(NgramDrafter()), random.Random(0), {1}, 1.0, 0.0
    speculator.head = None if head_rate is None else HeadDrafter(None)
    scheduler = Scheduler(PipelineShape(1, LIMITS, 256), False, speculator)
    for text in texts:
        scheduler.add(sequence := Sequence(text[:PROMPT], PROMPT + ANSWER, prompt_length=PROMPT))
        while step := scheduler.next_step():
            (chunk,), left = step.chunks, deque(range(step.iterations))
            while left:
                is_iteration, at = left.popleft() > 0, len(sequence.tokens)
                drafts = [] if is_iteration else chunk.tokens[len(chunk.tokens) + 1 - chunk.outputs :]
                right = next((n for n, token in enumerate(drafts) if token != text[at + n]), len(drafts))
                compute = times.step + (times.first_row + times.row * (len(drafts) - 1) if drafts else 0)
                compute += times.recording * (len(drafts).bit_length() + 1 not in sizes)
                sizes.add(len(drafts).bit_length() + 1)
                seconds = compute + (times.hops if is_iteration else times.trip) + times.head * step.head_drafts
                stall = 10 * times.step * (step.is_speculative and (stalled_steps := stalled_steps - 1) >= 0)
                drafting = times.head * bool(step.head_drafts)
                timing = Timing(now, now := now + seconds + stall, compute + stall, drafting, is_iteration)
                total += 0 if step.has_prompt else seconds - times.recording * (compute > times.recording)
                speculator.record(step, 1, timing, right + 1, not left)
                tokens = text[at : at + right + 1] + [NO_TOKEN] * (len(drafts) - right)
                scheduler.complete(step.id, tokens, not left, lambda one, _: len(one.tokens) >= one.max_length)
                if step.head_drafts:
                    following = text[len(sequence.tokens) :][: step.head_drafts]
                    speculator.head.take(sequence, [(t + (chance.random() > head_rate), 0.9) for t in following])
                if scheduler.steps_to_end_early():
                    left = deque(list(left)[:2])
        assert sequence.tokens == text[: PROMPT + ANSWER]
    return total / (len(texts) * ((ANSWER - 1) * (times.step + times.hops) + times.trip - times.hops))


def random_texts(vocabulary, count=8):
    chance = random.Random(1)
    return [chance.choices(range(vocabulary), k=PROMPT + ANSWER + 20) for _ in range(count)]


@pytest.mark.parametrize("times", [GPU, CPU, FAR])
@pytest.mark.parametrize("head_rate", [None, 0, 0.3])
@pytest.mark.parametrize("vocabulary", [3, 12, 10_000])  # with a small one, n-grams match all the time, by chance
def test_guesses_that_fail_cost_less_than_two_percent(times, head_rate, vocabulary):
    assert decode_time(times, random_texts(vocabulary), head_rate) < 1.02


@pytest.mark.parametrize(("times", "most"), [(GPU, 0.8), (CPU, 0.85), (FAR, 0.55)])
def test_a_good_head_pays_and_so_does_a_copy_after_drafts_have_failed(times, most):
    assert decode_time(times, random_texts(10_000), 0.85) < most
    failing, copies = random_texts(12, 1), [text[:PROMPT] * 5 for text in random_texts(10_000, 7)]
    assert decode_time(times, failing + copies, 0) < 0.5


@pytest.mark.parametrize("times", [GPU, CPU, FAR])
def test_a_machine_that_is_busy_during_the_first_drafts_does_not_end_drafting(times):
    texts = random_texts(10_000, 3)
    assert decode_time(times, texts, 0.85, stalled_steps=5) < 1.25 * decode_time(times, texts, 0.85)


def test_n_grams_follow_the_longest_match_and_each_tenant_has_its_own_rates():
    drafter, text = NgramDrafter(), [1, 2, 3, 4, 5, 9, 2, 3, 7, 8, 1, 2, 3]
    before = drafter.offer(Sequence(text, 99))
    assert before.tokens[:3] == [4, 5, 9]
    other = Sequence([0], 999, tenant="other")
    for token in random_texts(3)[0]:
        other.tokens.append(token)
        drafter.offer(other)
    assert drafter.offer(Sequence(text, 99)) == before != drafter.offer(Sequence(text, 99, tenant="other"))


def test_steps_are_not_sent_ahead_where_they_slow_each_other_down():
    for seconds, pays in (1.25, True), (1.9, False):
        (costs := CostModel()).record_compute(1, 0)
        for _ in range(10):
            costs.record_overlap(seconds, 2)
        assert costs.overlap_pays == pays


def test_a_head_does_not_draft_from_keys_that_another_tenant_left():
    cache = HeadCache(LIMITS, {CacheGroup.FULL})

    def is_exposed(tenant, position, pages, copies=()):
        chunk, sequence = Chunk(0, [0] * 10, position, pages), Sequence([], 99, tenant=tenant)
        return bool(cache.apply(ScheduledStep(0, [sequence], [chunk], list(copies), head_drafts=3)))

    assert not is_exposed("a", 0, [5]) and not is_exposed("a", 40, [5, 6])
    assert is_exposed("b", 50, [7, 6])  # the head has not followed it up to here
    assert is_exposed("b", 20, [8], [CacheCopy(CacheGroup.FULL, 5, 8)])
    assert not is_exposed("b", 0, [5]) and not is_exposed("b", 10, [5])


@pytest.mark.parametrize(
    ("given", "meant"),
    [("", "none"), (False, "none"), ("None", "none"), (True, "auto"), ("NGRAM", "ngram"), ("A", "A")],
)
def test_the_words_for_draft(given, meant):
    assert (ModelPolicy(source="m").draft, ModelPolicy(source="m", draft=given).draft) == ("auto", meant)
