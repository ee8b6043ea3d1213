"""BERT and Nomic BERT: encoders, which norm the hidden state after each block."""

from ..errors import ModelError
from ..features import Features
from ..graph.ops import Activation, Buffer, Embed, Function, Matmul, NormGroups, Op, Pointwise, RowIndex
from ..graph.rope import NO_ROPE
from ..graph.tensors import Header
from .transformer import Transformer


class NomicBert(Transformer):
    is_causal = has_output_norm = False

    def __init__(self, header: Header, features: Features) -> None:
        super().__init__(header, features)
        self.require(self.width % 4 == 0, "its width does not divide by 4")
        self.normed = self.hidden
        types = self.find("token_types.weight")
        self.token_types = types and self.tensor(types.name, self.width, *types.shape[1:2])
        self.marks_second_text = bool(types and types.rows > 1)

    def embed(self) -> list[Op]:
        ops, added = super().embed(), Buffer("added", self.width)
        for table in self.added_embeddings(added):
            ops += table, Pointwise(Function.ADD, added, self.hidden)
        return [*ops, self._layer_norm("token_embd_norm")]

    def added_embeddings(self, out: Buffer) -> list[Embed]:
        return [Embed(self.token_types, out, index=RowIndex.TOKEN_TYPE)] if self.token_types else []

    def layer(self, index: int) -> list[Op]:
        return [
            *self.attention(index),
            self._layer_norm(f"blk.{index}.attn_output_norm"),
            *self.feed_forward(index),
            self._layer_norm(f"blk.{index}.layer_output_norm"),
        ]

    def _layer_norm(self, name: str) -> NormGroups:
        weight, bias = (self.tensor(f"{name}.{part}", self.width) for part in ("weight", "bias"))
        return NormGroups(self.hidden, weight, self.epsilon, self.width, bias=bias)


class Bert(NomicBert):
    usual_rope = NO_ROPE
    activation = Activation.GELU

    def __init__(self, header: Header, features: Features) -> None:
        super().__init__(header, features)
        self._positions = self.tensor("position_embd.weight", self.width, None)
        self.trained_context = min(self.trained_context, self._positions.rows)
        if self.pooled and self.pooled.ranks:
            self.require(bool(self.token_types), "it is DistilBERT, whose classifier is of another kind")
        if self.pooled and self.pooled.ranks and not self.find("cls.weight"):
            raise ModelError(
                "this reranker's file lacks BERT's pooler, which llama.cpp's converter drops, so its scores would be "
                "wrong: name the original repository or folder, which Layerline converts itself"
            )

    def added_embeddings(self, out: Buffer) -> list[Embed]:
        return [*super().added_embeddings(out), Embed(self._positions, out, index=RowIndex.POSITION)]

    def feed_forward(self, index: int) -> list[Op]:
        inner = Buffer("inner", self.layer_counts("feed_forward_length")[index])
        return [
            Matmul(self.hidden, (self.projection(f"blk.{index}.ffn_up", self.width, inner.width),), inner),
            Pointwise(Function.EXACT_GELU, inner, inner),
            *self.add_back(index, "ffn_down", inner),
        ]
