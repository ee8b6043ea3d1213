"""The head of a model that pools: it gives a text's embedding, or a reranker's scores, in place of logits."""

from enum import IntEnum

from ..errors import ModelError
from ..graph.ops import Buffer, Matmul, Op, Pooling, SelectOutputs, SoftCap
from .reader import HeaderReader

_UNSET = 0, -1, 2**32 - 1


class PoolingType(IntEnum):
    """GGUF's `pooling_type`."""

    MEAN = 1
    FIRST = 2
    LAST = 3
    RANK = 4


class PooledHead:
    def __init__(self, model: HeaderReader, kind: PoolingType, width: int, is_causal: bool) -> None:
        self.ranks = kind == PoolingType.RANK
        takes_first = kind == PoolingType.FIRST or (self.ranks and not is_causal)
        self._pooling = Pooling.MEAN if kind == PoolingType.MEAN else Pooling.FIRST if takes_first else Pooling.OWN
        self.needs_whole_texts = self._pooling != Pooling.OWN or not is_causal
        self.out = self._pooled = Buffer("pooled", width, per_output=True)
        self._products: list[Op] = []
        for name in ("cls", "cls.output") if self.ranks else ("dense_2", "dense_3"):
            if weight := model.find(f"{name}.weight"):
                x, rows = self.out, weight.shape[1:2]  # a single row may be stored as a vector
                self.out = Buffer(name, rows[0] if rows else 1, per_output=True)
                self._products.append(Matmul(x, (model.projection(name, x.width, *rows),), self.out))
                self._products += [SoftCap(1.0, self.out)] * (name == "cls")  # tanh
        if self.ranks:
            # A decoder's two scores are those of the answers "yes" and "no".
            model.require(self.out.width == 1 + is_causal, f"it has {self.out.width} labels, so it is no reranker")

    @classmethod
    def of(cls, model: HeaderReader, width: int, is_causal: bool) -> "PooledHead | None":
        number = model.value("pooling_type", int, 0)
        if number in _UNSET and is_causal:
            return None
        if number in _UNSET:
            number = PoolingType.RANK if model.find("cls.output.weight") else PoolingType.MEAN
        if number not in list(PoolingType):
            raise ModelError(f"Layerline does not support pooling_type = {number}: use another file")
        return cls(model, PoolingType(number), width, is_causal)

    def ops(self, x: Buffer) -> list[Op]:
        return [SelectOutputs(x, self._pooled, self._pooling), *self._products]
