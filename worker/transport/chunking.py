"""Steps with their hidden states. Large ones cross a link in parts, whose copies stay in the cache and overlap."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...engine.arrays import Bytes, Floats
from ...engine.errors import RequestError
from ...proto import worker_pb2 as pb
from ...proto.net.channels import MAX_HIDDEN_BYTES

PART_BYTES = 1 << 20


class Outgoing(NamedTuple):
    step: pb.Step
    parts: Sequence[bytes] = ()  # of hidden states that are too large for the step itself

    @classmethod
    def of(cls, step: pb.Step, hidden: Floats) -> "Outgoing":
        if hidden.nbytes <= PART_BYTES:
            step.hidden = hidden.tobytes()
            return cls(step)
        step.ClearField("hidden")
        data = hidden.reshape(-1).view(np.uint8)
        return cls(step, [data[start : start + PART_BYTES].tobytes() for start in range(0, len(data), PART_BYTES)])

    def messages(self) -> Iterator[pb.Step]:
        size = sum(map(len, self.parts))
        yield from (pb.Step(hidden=part, part_of=size) for part in self.parts)
        yield self.step


class Incoming(NamedTuple):
    step: pb.Step
    hidden: Bytes | None = None  # if it came in parts


def gathered(messages: Iterable[pb.Step]) -> Iterator[Incoming]:
    hidden, filled = None, 0
    for message in messages:
        if not message.part_of:
            yield Incoming(message, None if hidden is None else hidden[:filled])
            hidden, filled = None, 0
            continue
        if hidden is None:
            hidden = np.empty(min(message.part_of, MAX_HIDDEN_BYTES), np.uint8)
        part = np.frombuffer(message.hidden, np.uint8)
        if filled + len(part) > len(hidden):
            raise RequestError("a step's hidden states are too large")
        hidden[filled : filled + len(part)] = part
        filled += len(part)
