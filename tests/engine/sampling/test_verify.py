import numpy as np
import pytest
from layerline.engine.graph.batch import NO_TOKEN, Batch, Chunk, Purpose
from layerline.engine.sampling.params import Sampling
from layerline.engine.sampling.sampler import Sampler
from layerline.engine.sampling.verify import sample_batch


@pytest.mark.parametrize(
    ("history", "expected"),
    [([1, 1, 4], [5, 7, NO_TOKEN]), ([1, 1, 3], [NO_TOKEN] * 3), ([1, 4], [NO_TOKEN] * 3)],
    ids=["it follows on", "its first token was wrong", "an earlier one was"],
)
def test_a_step_that_was_sent_ahead_counts_only_if_it_begins_with_the_latest_token(history, expected):
    sampler, logits = Sampler(Sampling(temperature=0), history), np.eye(9, dtype=np.float32)[[5, 7, 8]]
    batch = Batch.of([Chunk(0, [4, 5, 6], 2, [0], 3, purpose=Purpose.VERIFY_AHEAD)])
    assert sample_batch({0: sampler}, batch, logits).tokens == expected
    assert sampler.latest[0] == len(history) - 1 + sum(token != NO_TOKEN for token in expected)
