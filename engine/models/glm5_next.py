"""GLM-5.3-Flash: residual streams, Kimi's DeltaNet in most layers, and an indexer over blocks of tokens in the rest."""

from ..features import Features
from ..graph.ops import (
    CONVOLUTION_TAPS,
    Activation,
    Buffer,
    DeltaNet,
    Function,
    KeyDecay,
    Matmul,
    Op,
    Pointwise,
    RecurrentState,
)
from ..graph.rope import NO_ROPE
from ..graph.stream_ops import ReadStreams
from ..graph.tensors import Header
from .glm_dsa import GlmDsa
from .indexer import pool
from .streams import Streams
from .unsupported import Neutral


class Glm5Next(Streams, GlmDsa):
    usual_rope = NO_ROPE
    activation = Activation.CLAMPED_SILU
    drafts_densely = False

    def __init__(self, header: Header, features: Features) -> None:
        super().__init__(header, features)
        self._delta_size, self._least = self.count("kda.head_dim"), self.value("kda.gate_lower_bound", float)
        self.require_head_size(self._delta_size)
        self.require(-100 < self._least < 0, f"kda.gate_lower_bound is {self._least}")

    def neutral_keys(self) -> Neutral:
        implied = {"attention.indexer.kpool_select_tail": (True,), "rope.dimension_count": (0,)}
        return {**super().neutral_keys(), **implied}

    def layer(self, index: int) -> list[Op]:
        return GlmDsa.layer(self, index) if self.is_draft_block(index) else super().layer(index)  # it has no streams

    def head(self) -> list[Op]:
        return [ReadStreams(self.carried, None, self.hidden), *super().head()]

    def attention(self, index: int) -> list[Op]:
        return super().attention(index) if self.layer_kv_heads[index] else self._delta_net(index)

    def index_key(self, index: int) -> list[Op]:
        prefix, size = f"blk.{index}.indexer", self.indexer.size
        parts = tuple(self.projection(prefix + name, self.width, size) for name in (".attn_k", "_compressor_gate"))
        x, bias = (
            Buffer("index_keys_and_gates", 2 * size),
            self.tensor(prefix + "_compressor_ape.weight", size, self.block),
        )
        return [
            Matmul(self.normed, parts, x),
            self.norm_index_key(index, x),
            *pool(index, x, self.block, bias, self.indexer.key),
        ]

    def _delta_net(self, index: int) -> list[Op]:
        prefix, heads, size = f"blk.{index}.", self.layer_heads[index], self._delta_size
        state, width = RecurrentState(index, heads, heads, size, size), heads * size
        qkv, x = Buffer("qkv", 3 * width), Buffer("qkvzb", 4 * width + heads)
        z, kept, out = (Buffer(name, width) for name in ("output_gates", "kept", "recalled"))
        b, low = Buffer("rates", heads), Buffer("gate_rank", size)

        def product(name: str, source: Buffer, target: Buffer) -> Op:
            return Matmul(source, (self.projection(prefix + name, source.width, target.width),), target)

        taps = tuple(self.tensor(f"{prefix}ssm_conv1d_{part}.weight", CONVOLUTION_TAPS, 1, width) for part in "qkv")
        norm, convolved = self.tensor(prefix + "ssm_norm.weight", size), Buffer("convolved", state.channels)
        return [
            Matmul(
                self.normed, tuple(self.projection(f"{prefix}attn_{part}", self.width, width) for part in "qkv"), qkv
            ),
            product("ssm_beta", self.normed, b),
            product("ssm_g_a", self.normed, low),
            product("ssm_g_b", low, z),
            product("ssm_f_a", self.normed, low),
            product("ssm_f_b", low, kept),
            KeyDecay(
                kept, self.tensor(prefix + "ssm_a", heads), self.tensor(prefix + "ssm_dt.bias", width), self._least
            ),
            *(
                Pointwise(Function.COPY, part, x, at, at == 0)
                for part, at in ((qkv, 0), (z, 3 * width), (b, 4 * width))
            ),
            DeltaNet(x, state, taps, None, None, norm, self.epsilon, convolved, out, gates_by_sigmoid=True, kept=kept),
            *self.add_back(index, "attn_output", out),
        ]
