from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from layerline.engine.batch import Limits
from layerline.engine.errors import RequestError
from layerline.engine.stage import Stage
from layerline.engine.stored_model import StoredModel
from layerline.proto import worker_pb2 as pb
from layerline.worker import messages, rhythm
from layerline.worker.lookahead import Lookahead

from support.numbers import backend, ints


def lap(position, **changes):
    fields = {"id": 7, "laps": 50, "sequences": ints(1, 2), "counts": ints(1, 1), "outputs": ints(1, 1)}
    fields |= {"positions": ints(position, position + 3), "page_table": ints(0, 1), "tokens": ints(position, 9)}
    return pb.Step(**fields | changes)


@pytest.fixture
def waiting(tiny_model):
    """(a stage, its lookahead), ready for the lap at position 2"""
    model = StoredModel(tiny_model)
    with closing(Stage(model.family, range(2), backend("cpu"), model.file, Limits(3, 64, 4))) as stage:
        lookahead = Lookahead(stage)
        for position in range(2):
            stage.forward(lookahead.batch_of(lap(position)))
            lookahead.prepare()
        yield stage, lookahead


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"sequences": ints(2, 1)},
        {"counts": ints(2, 0)},
        {"positions": ints(2, 6)},
        {"outputs": ints(0, 1)},
        {"page_table": ints(0, 2)},
        {"tokens": ints(1, 2, 3)},
        {"copies": ints(0, 2)},
        {"states": ints(0, 1)},
        {"state_copies": ints(0, 1)},
        {"adapters": ints(0, 1)},
    ],
    ids=lambda changes: next(iter(changes), "as expected"),
)
def test_the_prepared_batch_is_used_only_for_the_very_lap_that_it_was_made_for(waiting, changes):
    stage, lookahead = waiting
    batch, plain = lookahead.batch_of(lap(2, **changes)), messages.batch_of(lap(2, **changes))
    assert (batch is stage._expected) == (not changes)
    assert all(np.array_equal(getattr(batch, name), value) for name, value in vars(plain).items())


@pytest.mark.parametrize("token", [-1, 1100])
def test_an_expected_lap_still_has_its_tokens_checked(waiting, token):
    stage, lookahead = waiting
    with pytest.raises(RequestError, match="outside the vocabulary"):
        stage.forward(lookahead.batch_of(lap(2, tokens=ints(0, token))))


def test_a_lap_beyond_its_pages_is_refused_when_it_comes(waiting):
    stage, lookahead = waiting
    stage.forward(lookahead.batch_of(lap(28)))
    lookahead.prepare()
    with pytest.raises(RequestError, match="outside its pages"):
        stage.forward(lookahead.batch_of(lap(29)))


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
    tested = rhythm.Rhythm()
    for step, milliseconds in beats:
        monkeypatch.setattr(rhythm, "time", SimpleNamespace(monotonic=lambda now=milliseconds: now / 1000))
        tested.beat(step)
    assert tested.seconds_to_warm_up() == (wait and pytest.approx(wait / 1000))
