"""A transformer whose hidden state is four residual streams. Its blocks read and write them as in DeepSeek V4."""

from dataclasses import replace

from ..features import Features
from ..graph.ops import Buffer, ExpertFfn, Function, Matmul, Op, Pointwise
from ..graph.stream_ops import STREAM_WEIGHTS, STREAMS, ReadStreams, WeighStreams, WriteStreams
from ..graph.tensors import Header
from .feed_forward import WIDTH_STEP
from .transformer import Transformer

_MAX_ITERATIONS = 100


class Streams(Transformer):
    """Here `self.hidden` holds one block's result."""

    def __init__(self, header: Header, features: Features) -> None:
        super().__init__(header, features)
        count = self.count("hyper_connection.count")
        self.require(count == STREAMS and self.width % WIDTH_STEP == 0, f"it has {count} streams of {self.width}")
        self.carried = Buffer("streams", STREAMS * self.width)

    def embed(self) -> list[Op]:
        starts = range(0, self.carried.width, self.width)
        return [*super().embed(), *(Pointwise(Function.COPY, self.hidden, self.carried, at, at == 0) for at in starts)]

    def layer(self, index: int) -> list[Op]:
        ops: list[Op] = []
        for name, block in (("attn", self.attention(index)), ("ffn", self.feed_forward(index))):
            read, write = self.connection(index, name)
            ops += [*read, *self._replacing_hidden(block), write]
        return ops

    def connection(self, index: int, block: str) -> tuple[list[Op], WriteStreams]:
        """(the ops that write `self.normed` for the named block, the one that takes its result)"""
        weights = Buffer("stream_weights", STREAM_WEIGHTS)
        norm = self.norm(f"blk.{index}.{block}_norm", self.hidden, self.normed)
        read = self.weighted_sum(f"blk.{index}.hc_{block}", weights)
        return [*read, norm], WriteStreams(self.hidden, weights, self.carried, mixes=True)

    def weighted_sum(self, prefix: str, weights: Buffer) -> list[Op]:
        """Of the streams, into `self.hidden`."""
        scale = self.tensor(f"{prefix}_scale.weight", 3 if weights.width == STREAM_WEIGHTS else 1)
        base, floor = self.tensor(f"{prefix}_base.weight", weights.width), self.positive("hyper_connection.epsilon")
        iterations = self.count("hyper_connection.sinkhorn_iterations")
        self.require(iterations <= _MAX_ITERATIONS, f"it takes {iterations} of Sinkhorn's iterations")
        return [
            Matmul(self.carried, (self.projection(f"{prefix}_fn", self.carried.width, weights.width),), weights),
            WeighStreams(self.carried, scale, base, self.epsilon, floor, iterations, weights),
            ReadStreams(self.carried, weights, self.hidden),
        ]

    def _replacing_hidden(self, block: list[Op]) -> list[Op]:
        at, first = next((at, op) for at, op in enumerate(block) if self.hidden in op.flow.writes)
        assert isinstance(first, Matmul | ExpertFfn)
        return [*block[:at], replace(first, accumulate=False), *block[at + 1 :]]
