import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from layerline.engine import Sampling
from layerline.engine.errors import BackendError, RequestError
from layerline.engine.sampling.sampler import Sampler, candidates


def plainly_filtered(logits, sampling):
    order = np.argsort(-logits, kind="stable")[: sampling.top_k or None]
    probabilities = np.exp(logits[order].astype(np.float64) - logits.max())
    probabilities /= probabilities.sum()
    in_nucleus = (probabilities.cumsum() - probabilities < sampling.top_p) | (sampling.top_p == 1)
    return set(order[in_nucleus & (probabilities >= sampling.min_p * probabilities[0])]) | {order[0]}


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    seed=st.integers(0, 1000),
    size=st.sampled_from([5, 1024, 5000]),
    top_k=st.sampled_from([0, 1, 40, 300, 9000]),
    top_p=st.sampled_from([0, 0.5, 0.95, 1]),
    min_p=st.sampled_from([0, 0.05, 1]),
)
def test_filters_equal_a_full_sort(seed, size, top_k, top_p, min_p):
    logits = np.random.default_rng(seed).standard_normal(size, np.float32) * 3
    sampling = Sampling(top_k=top_k, top_p=top_p, min_p=min_p)
    assert set(candidates(logits, float(logits.max()), sampling)[0]) == plainly_filtered(logits, sampling)


@pytest.mark.parametrize("top_k", [3, 40, 128, 129, 0])
@pytest.mark.parametrize(("top_p", "min_p"), [(0.3, 0), (0.9, 0.4), (0, 0)])
def test_a_sampler_draws_just_what_the_filters_leave(top_k, top_p, min_p):
    logits = np.random.default_rng(top_k).standard_normal(200, np.float32)
    sampling = Sampling(temperature=100, top_k=top_k, top_p=top_p, min_p=min_p, seed=0)
    sampler = Sampler(sampling, [0])
    assert {sampler.sample(logits.copy()) for _ in range(400)} == plainly_filtered(logits, sampling)


def test_draws_follow_the_tempered_distribution():
    logits = np.array([2, 1, 0, -1], np.float32)
    sampler = Sampler(Sampling(temperature=2, top_k=0, top_p=1, min_p=0, seed=1), [0])
    shares = np.bincount([sampler.sample(logits.copy()) for _ in range(8000)]) / 8000
    assert shares == pytest.approx(np.exp(logits / 2) / np.exp(logits / 2).sum(), abs=0.02)


def test_a_replay_from_any_point_draws_the_same_tokens():
    rows, sampling = (
        np.random.default_rng(0).standard_normal((30, 50), np.float32),
        Sampling(seed=5, repeat_penalty=1.3),
    )

    def draw(sampling, history):
        sampler = Sampler(sampling, history[:1], history[1:])
        return history + [sampler.sample(row.copy()) for row in rows[len(history) :]]

    whole = draw(sampling, [7])
    assert draw(sampling, whole[:13]) == whole
    assert draw(Sampling(seed=6, repeat_penalty=1.3), [7]) != whole


@pytest.mark.parametrize("logits", [[2.0, 1.5], [-1.0, -1.5]])
def test_the_repeat_penalty_lowers_recent_tokens_of_either_sign(logits):
    sampling = Sampling(temperature=0, repeat_penalty=2, repeat_window=2)
    assert Sampler(sampling, [0, 0]).sample(np.array(logits, np.float32)) == 1
    assert Sampler(sampling, [0, 1, 1]).sample(np.array(logits, np.float32)) == 0


def test_nan_is_an_error_not_a_token():
    with pytest.raises(BackendError, match="not numbers"):
        Sampler(Sampling(), [0]).sample(np.array([1, np.nan, 2], np.float32))


@pytest.mark.parametrize("setting", [{"temperature": -1}, {"top_p": 2}, {"min_p": float("nan")}, {"top_k": -1}])
def test_values_out_of_range_are_refused(setting):
    with pytest.raises(RequestError, match=next(iter(setting))):
        Sampling(**setting)


def test_presence_and_frequency_count_the_answer_only_and_bias_adds():
    def pick(prompt, answered, **settings):
        return Sampler(Sampling(temperature=0, **settings), prompt, answered).sample(np.array([2, 1], np.float32))

    assert pick([0, 0, 0], [], presence_penalty=2, frequency_penalty=2) == 0
    assert (pick([1], [0, 0], presence_penalty=0.6), pick([1], [0], presence_penalty=1.1)) == (0, 1)
    assert (pick([1], [0], frequency_penalty=0.6), pick([1], [0, 0], frequency_penalty=0.6)) == (0, 1)
    assert pick([1], [], logit_bias={1: 1.5}) == 1
