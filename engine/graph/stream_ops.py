"""The ops of hyper-connections, in which the hidden state is four residual streams, side by side in a row."""

from dataclasses import dataclass

from .buffers import Buffer, Flow, given
from .tensors import Tensor

STREAMS = 4
STREAM_WEIGHTS = (2 + STREAMS) * STREAMS  # how much a block reads of each stream and adds to each, and how they mix


@dataclass(frozen=True)
class WeighStreams:
    """Turns `out`, a product of the streams, into [a][b][C]. If it is only STREAMS wide, it has just a.

    With m = scale * out / rms(streams) + base, where each of the three parts has its own scale:
        a = sigmoid(m) + floor;  b = 2 sigmoid(m);  C = softmax(each row of m) + floor
    Sinkhorn's iterations then divide C by its columns' and its rows' sums in turn, each plus `floor`. They start and
    end with the columns.
    """

    streams: Buffer
    scale: Tensor
    base: Tensor
    epsilon: float
    floor: float
    iterations: int
    out: Buffer

    @property
    def flow(self) -> Flow:
        return Flow(reads=(self.streams, self.out), writes=(self.out,))


@dataclass(frozen=True)
class ReadStreams:
    """The sum of the streams, each times its a in `weights`. With no weights, their mean."""

    streams: Buffer
    weights: Buffer | None
    out: Buffer

    @property
    def flow(self) -> Flow:
        return Flow(reads=given(self.streams, self.weights), writes=(self.out,))


@dataclass(frozen=True)
class WriteStreams:
    """Stream t of `out` becomes b[t] * x + the sum of C[s, t] * stream s.

    Unless it `mixes`, C is the identity, and b is 2 sigmoid(the last STREAMS columns of `weights`).
    """

    x: Buffer
    weights: Buffer
    out: Buffer
    mixes: bool

    @property
    def flow(self) -> Flow:
        return Flow(reads=(self.x, self.weights, self.out), writes=(self.out,))


@dataclass(frozen=True)
class GateStreams:
    """Each stream of `out` becomes value * sigmoid(sign(s) * sqrt(max(|s|, 1e-6))).

    s is its dot product with that stream of `queries`, divided by the root of a stream's width.
    """

    queries: Buffer
    value: Buffer
    out: Buffer

    @property
    def flow(self) -> Flow:
        return Flow(reads=(self.queries, self.value, self.out), writes=(self.out,))


StreamOp = WeighStreams | ReadStreams | WriteStreams | GateStreams
