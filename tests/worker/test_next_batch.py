from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from layerline.engine.errors import RequestError
from layerline.engine.graph.batch import Batch, Chunk, Limits
from layerline.engine.loaded_model import LoadedModel
from layerline.engine.runtime.stage import Stage
from layerline.proto import worker_pb2 as pb
from layerline.worker.execution.next_batch import NextBatch
from layerline.worker.transport import sender

from support.numbers import backend


def iteration(position, **changes):
    batch = Batch.of([Chunk(1, [position], position, [0]), Chunk(2, [9], position + 3, [1])])
    arrays = {name: np.array(values, np.int32) for name, values in changes.items()}
    return pb.Step(id=7, iterations=50, batch=replace(batch, **arrays).encode())


@pytest.fixture
def waiting(tiny_model):
    """(a stage, its next_batch), ready for the iteration at position 2"""
    model = LoadedModel(tiny_model)
    with closing(Stage(model.family, range(2), backend("cpu"), model.file, Limits(3, 64, 4))) as stage:
        next_batch = NextBatch(stage)
        for position in range(2):
            stage.forward(next_batch.batch_of(iteration(position)))
            next_batch.prepare()
        yield stage, next_batch


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"sequences": [2, 1]},
        {"counts": [2, 0]},
        {"positions": [2, 6]},
        {"outputs": [0, 1]},
        {"purposes": [0, 1]},
        {"block_table": [[[0]], [[2]]]},
        {"tokens": [1, 2, 3]},
        {"copies": [[0, 0, 2]]},
        {"states": [0, 1]},
        {"adapters": [0, 1]},
    ],
    ids=lambda changes: next(iter(changes), "as expected"),
)
def test_the_prepared_batch_is_used_only_for_the_very_iteration_that_it_was_made_for(waiting, changes):
    stage, next_batch = waiting
    batch, plain = next_batch.batch_of(iteration(2, **changes)), Batch.decode(iteration(2, **changes).batch)
    assert (batch is stage._expected) == (not changes)
    assert all(np.array_equal(getattr(batch, name), value) for name, value in vars(plain).items())


@pytest.mark.parametrize("token", [-1, 1100])
def test_an_expected_iteration_still_has_its_tokens_checked(waiting, token):
    stage, next_batch = waiting
    with pytest.raises(RequestError, match="outside the vocabulary"):
        stage.forward(next_batch.batch_of(iteration(2, tokens=[0, token])))


def test_an_iteration_beyond_its_pages_is_refused_when_it_comes(waiting):
    stage, next_batch = waiting
    stage.forward(next_batch.batch_of(iteration(28)))
    next_batch.prepare()
    with pytest.raises(RequestError, match="outside its pages"):
        stage.forward(next_batch.batch_of(iteration(29)))


@pytest.mark.parametrize(
    ("beats", "wait"),
    [
        ([(1, 0), (1, 5), (1, 9)], 3.3),
        ([(1, 0), (1, 4), (1, 19)], 3.3),
        ([(1, 0), (1, 5)], None),
        ([(1, 0), (2, 5), (1, 10), (2, 15)], None),
        ([(1, 0), (1, 0.5), (1, 1)], None),
        ([(1, 0), (1, 40), (1, 80)], None),
    ],
    ids=["steady", "one late", "too few", "two steps", "no time", "slow"],
)
def test_a_link_is_warmed_just_before_a_lone_step_is_due(beats, wait, monkeypatch):
    tested = sender.WarmUpTimer()
    for step, milliseconds in beats:
        monkeypatch.setattr(sender, "time", SimpleNamespace(monotonic=lambda now=milliseconds: now / 1000))
        tested.beat(step)
    assert tested.seconds_to_warm_up() == (wait and pytest.approx(wait / 1000))
