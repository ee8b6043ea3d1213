import numpy as np
import pytest
from layerline.coordinator.planning.prefill import MAX_STEP_BYTES
from layerline.engine.errors import RequestError
from layerline.proto import worker_pb2 as pb
from layerline.proto.net.channels import MAX_HIDDEN_BYTES
from layerline.worker.transport.chunking import PART_BYTES, Outgoing, gathered
from layerline.worker.transport.wire import hidden_of


def test_hidden_states_of_any_size_arrive_whole():
    sizes = [1, PART_BYTES // 4, PART_BYTES // 4 + 1, 5, 3 * PART_BYTES // 4 - 7]
    states = [np.random.default_rng(size).standard_normal((size, 1), np.float32) for size in sizes]
    outgoing = [Outgoing.of(pb.Step(id=number, hidden=b"the input"), one) for number, one in enumerate(states)]
    for _ in range(2):  # a link may send them again
        messages = [message for step in outgoing for message in step.messages()]
        assert len(messages) == len(sizes) + 5
        arrived = [(message.step.id, hidden_of(message).tobytes()) for message in gathered(messages)]
        assert arrived == [(number, one.tobytes()) for number, one in enumerate(states)]


@pytest.mark.parametrize("announced", [8, 2**32 - 1])
def test_parts_cannot_pile_up(announced):
    with pytest.raises(RequestError, match="too large"):
        list(gathered([pb.Step(hidden=bytes(PART_BYTES), part_of=announced)] * (MAX_HIDDEN_BYTES // PART_BYTES + 1)))


def test_a_link_takes_the_largest_step_that_is_planned():
    assert MAX_STEP_BYTES <= MAX_HIDDEN_BYTES
