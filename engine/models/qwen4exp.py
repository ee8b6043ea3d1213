"""Qwen3.8-Flash-Next: Qwen3.5 with residual streams, an indexer over blocks of tokens, and an embedding of n-grams."""

from dataclasses import replace

from ..features import Features
from ..graph.formats import I2_S
from ..graph.ngrams import NgramLookup
from ..graph.ops import CONVOLUTION_TAPS, Buffer, Function, GateHeads, Matmul, NormGroups, Op, Pointwise
from ..graph.sparse_ops import MAX_VALUE_SIZE, ConvolveRows, Rotate, RowCache, SparseAttention, StoreRows
from ..graph.stream_ops import STREAMS, GateStreams, ReadStreams, WriteStreams
from ..graph.tensors import Header
from .indexer import Indexer, pool
from .qwen35 import Qwen35
from .streams import Streams

_MAX_NGRAM = 8


class Qwen4Exp(Streams, Qwen35):
    gates_by_sigmoid = True
    has_output_norm = False

    def __init__(self, header: Header, features: Features) -> None:
        super().__init__(header, features)
        self._indexer, self._rank = Indexer(self), self.count("hyper_connection.low_rank")
        self.require(
            self._rank % 4 == 0 and self.head_size <= MAX_VALUE_SIZE, "its low rank is odd, or its heads too wide"
        )
        self._ngram_layers = self.numbers("ple.layers") if self.has_key("ple.layers") else ()
        self.require(len(self._ngram_layers) <= 1, "it has several tables of n-grams")
        self.lookup = self._read_lookup() if self._ngram_layers else None

    def layer(self, index: int) -> list[Op]:
        first = self._add_ngrams(index, self.lookup) if self.lookup and index in self._ngram_layers else []
        return [*first, *super().layer(index)]

    def head(self) -> list[Op]:
        return [*self._gated_mean("output_hc", Buffer("stream_rank", self._rank), self.hidden), *super().head()]

    def draft_mixer(self, prefix: str) -> list[Op]:
        return self._gated_mean(prefix + "hc_head", Buffer("stream_rank", self._rank), self.hidden)

    def connection(self, index: int, block: str) -> tuple[list[Op], WriteStreams]:
        low = Buffer("stream_rank_and_weights", self._rank + STREAMS)
        read = self._gated_mean(f"blk.{index}.hc_{block}", low, self.normed)
        return read, WriteStreams(self.hidden, low, self.carried, mixes=False)

    def attend(self, index: int, qkv: Buffer, attended: Buffer) -> list[Op]:
        prefix, (heads, kv_heads, size) = f"blk.{index}.attn_", self.attention_shape(index)
        cache, block = (
            RowCache(index, "keys_and_values", 2 * kv_heads * size),
            self.layer_counts("attention.compress_ratios")[index],
        )
        chosen = Buffer("chosen", self._indexer.blocks_in_top_k(block) + 1)
        return [
            NormGroups(qkv, self.tensor(prefix + "q_norm.weight", size), self.epsilon, size, heads),
            NormGroups(qkv, self.tensor(prefix + "k_norm.weight", size), self.epsilon, size, kv_heads, heads * size),
            Rotate(qkv, self.rope, heads + kv_heads, size),
            StoreRows(qkv, cache),
            *self._choose(index, block, chosen),
            SparseAttention(qkv, heads, size, cache, self.score_scale, attended, block, chosen),
            GateHeads(self.with_gates(index, qkv), size, attended),
        ]

    def _choose(self, index: int, block: int, chosen: Buffer) -> list[Op]:
        prefix, indexer = f"blk.{index}.indexer.", self._indexer
        queries, heads, size, keys = indexer.queries, indexer.heads, indexer.size, Buffer("unpooled_keys", indexer.size)
        return [
            Matmul(self.normed, (self.projection(prefix + "q_proj", self.width, queries.width),), queries),
            NormGroups(queries, self.tensor(prefix + "q_norm.weight", size), self.epsilon, size, heads),
            Rotate(queries, self.rope, heads, size),
            Matmul(self.normed, (self.projection(prefix + "k_proj", self.width, size),), keys),
            *pool(index, keys, block, None, indexer.key),
            NormGroups(indexer.key, self.tensor(prefix + "k_norm.weight", size), self.epsilon, size),
            Rotate(indexer.key, self.rope, 1, size, block=block),
            *indexer.choose(index, block, None, chosen),
        ]

    def _norm_streams(self, name: str, x: Buffer) -> Op:
        return NormGroups(x, self.tensor(f"{name}.weight", x.width), self.epsilon, self.width, STREAMS)

    def _gated_mean(self, prefix: str, low: Buffer, out: Buffer) -> list[Op]:
        """Of the normed streams. If `low` is wider than the rank, it also gets the weights for the block's result."""
        normed, gates = (Buffer(name, self.carried.width) for name in ("normed_streams", "stream_gates"))
        rows = {"down": self._rank, "inject": STREAMS} if low.width > self._rank else {"down": self._rank}
        rows = {"down_inject": low.width} if self.find(f"{prefix}_down_inject.weight") else rows
        down = (self.projection(f"{prefix}_{name}", normed.width, count) for name, count in rows.items())
        activated = Buffer("stream_rank_activated", self._rank)
        return [
            Pointwise(Function.COPY, self.carried, normed),
            self._norm_streams(f"{prefix}_norm", normed),
            Matmul(normed, tuple(replace(part, factor=1 / STREAMS) for part in down), low),
            Pointwise(Function.SILU, low, activated),
            Matmul(activated, (self.projection(f"{prefix}_up", self._rank, gates.width),), gates),
            Pointwise(Function.SIGMOID_GATE, gates, normed),
            ReadStreams(normed, None, out),
        ]

    def _read_lookup(self) -> NgramLookup:
        table = self.tensor("per_layer_token_embd.weight", None, None)
        multipliers, starts, rows = (
            self.numbers(f"ple.{key}") for key in ("layer_multipliers", "head_offsets", "head_vocab_sizes")
        )
        heads = (len(multipliers) - 1) * self.count("ple.heads_per_ngram")
        is_sound = 2 <= len(multipliers) <= _MAX_NGRAM and len(starts) == len(rows) == heads and table.format != I2_S
        is_sound = is_sound and all(0 < count <= table.rows - start for start, count in zip(starts, rows, strict=True))
        self.require(is_sound, "its keys do not describe its table of n-grams")
        end_token = self.value("ple.eos_token_id", int)
        self.require(0 <= end_token < self.vocabulary, f"ple.eos_token_id is {end_token}")
        return NgramLookup(table, multipliers, starts, rows, end_token, Buffer("ngrams", heads * table.columns))

    def _add_ngrams(self, index: int, lookup: NgramLookup) -> list[Op]:
        prefix, x, dilation = f"blk.{index}.ple_", lookup.out, len(lookup.multipliers)
        queries, gated = (Buffer(name, self.carried.width) for name in ("normed_streams", "stream_gates"))
        cache = RowCache(index, "ngrams", gated.width, window=(CONVOLUTION_TAPS - 1) * dilation + 1)
        return [
            Matmul(x, (self.projection(prefix + "key", x.width, gated.width),), gated),
            Matmul(x, (self.projection(prefix + "value", x.width, self.width),), self.normed),
            self._norm_streams(prefix + "norm_key", gated),
            Pointwise(Function.COPY, self.carried, queries),
            self._norm_streams(prefix + "norm_query", queries),
            GateStreams(queries, self.normed, gated),
            Pointwise(Function.ADD, gated, self.carried),
            self._norm_streams(prefix + "norm_conv", gated),
            StoreRows(gated, cache),
            ConvolveRows(
                cache, self.tensor(prefix + "conv1d.weight", CONVOLUTION_TAPS, gated.width), dilation, self.carried
            ),
        ]
