"""What all families share: the common hyperparameters, the legal cuts, and the two ends of a model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from ..errors import ModelError
from ..features import Features
from ..graph.batch import Limits
from ..graph.ngrams import NgramLookup
from ..graph.ops import Buffer, Embed, Function, Matmul, Norm, Op, Pointwise, Projection, SelectOutputs, SoftCap
from ..graph.program import Program
from ..graph.tensors import Header, Tensor
from .lora import adapted
from .pooling import PooledHead
from .reader import HeaderReader
from .unsupported import Neutral
from .vision import load_projector

_MOST_WHOLE_ROWS, _MOST_WHOLE_VALUES = 8192, 8 << 20  # of a text that passes in one step, which crosses in one message
BESIDE = "draft."  # before the names of the keys and tensors of a draft head that has a file of its own


class Family(HeaderReader, ABC):
    """Describes any layer range of one model as a program. A subclass says what a layer is."""

    has_sliding_window = False
    has_output_norm = True
    default_epsilon: float | None = None
    is_causal = True
    marks_second_text = False  # of a pair, by its token type
    has_draft_block = False  # `layer` also describes the block of its draft head: see draft_head.py
    sees_whole_images = False  # an image's rows attend to its later ones too, in some layers at least

    def __init__(self, header: Header, features: Features) -> None:
        super().__init__(header, header.value("general.architecture", str))
        self.features = features
        self.cache_types: Mapping[int, str] = {}  # of the layers for which `features.kv_quant` is not safe
        self._blocks, drafts = self.count("block_count"), self.value("nextn_predict_layers", int, 0)
        self.require(0 <= drafts < self._blocks, f"{drafts} of its {self._blocks} blocks are for drafting")
        self.layers = self._blocks - drafts
        self.width = self.count("embedding_length")
        self.trained_context = self.count("context_length")
        if not self.has_sliding_window and self.value("attention.sliding_window", int, 0):
            # Full attention is the same thing, within one window.
            self.trained_context = min(self.trained_context, self.count("attention.sliding_window"))
        self.sinks = sinks = self.features.sinks
        if sinks and sinks.last_place >= self.trained_context:
            raise ModelError(
                f"the sinks and window exceed the trained length: use {self.trained_context} or less in all"
            )
        epsilon_key = self.spelling("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon")
        self.epsilon = self.positive(epsilon_key, self.default_epsilon)
        self.embedding_scale, self.logit_scale, self.logit_cap = 1.0, 1.0, 0.0
        self.embedding = self.tensor("token_embd.weight", self.width, None)
        self.vocabulary = self.embedding.shape[1]
        self.hidden = Buffer("hidden", self.width)
        self.carried = self.hidden  # what one stage sends the next. Token ids reach every stage besides
        self.lookup: NgramLookup | None = None
        self.normed = Buffer("normed", self.width)
        self.pooled = PooledHead.of(self, self.width, self.is_causal)
        self.result = self.pooled.out if self.pooled else Buffer("logits", self.vocabulary, per_output=True)
        self.takes_whole_texts = bool(self.pooled and self.pooled.needs_whole_texts)  # so no prefix is reusable
        if self.takes_whole_texts:
            self.trained_context = min(self.trained_context, _MOST_WHOLE_ROWS, _MOST_WHOLE_VALUES // self.width)
        if self.pooled and (sinks or (features.codec and self.takes_whole_texts)):
            raise ModelError("this model keeps no text in its cache, since it pools: leave attention and kv_quant out")
        self.projector, self.why_blind = load_projector(header, features, 0 if self.pooled else self.width)
        self.image_rows = self.projector and Buffer("image_rows", self.projector.out_width, lasts=True)

    @abstractmethod
    def layer(self, index: int) -> list[Op]:
        """Ops that update `self.carried`."""

    @abstractmethod
    def neutral_keys(self) -> Neutral:
        """The keys that would change the maths and that this family does not obey, with the values that it implies."""

    def program(self, layers: range) -> Program:
        first, last = layers.start == 0, layers.stop == self.layers
        ops = [op for part in self.parts(layers) for op in part]
        ends = self.image_rows if first else self.carried, self.result if last else self.carried
        return Program(tuple(ops), *ends, carried=self.carried, lookup=self.lookup if first else None)

    def stage_tensors(self, layers: range) -> tuple[Tensor, ...]:
        """All that a stage reads. The first holds the image encoder too."""
        encoder = self.projector.stored if self.projector and layers.start == 0 else ()
        return *self.program(layers).tensors, *encoder

    def step_rows(self, usual: int) -> int:
        """That a stage must have room for, since some chunks cannot be cut."""
        if self.whole_tile_rows:
            return max(usual, self.whole_tile_rows + Limits.sequences)
        return max(usual, self.trained_context) if self.takes_whole_texts else usual

    @property
    def whole_tile_rows(self) -> int:
        return self.projector.most_rows if self.projector and self.sees_whole_images else 0

    @cached_property
    def legal_cuts(self) -> frozenset[int]:
        """The layers at which a stage may start, and the number of layers.

        Layers that share a cache stay together, and no buffer but the carried one crosses a cut.
        """
        cuts, live = set(range(self.layers + 1)), {self.carried}
        for index in reversed(range(self.layers)):
            ops = self.layer(index)
            for cache in Program(tuple(ops), None, self.hidden).caches:
                cuts.difference_update(range(cache.layer + 1, index + 1))
            for op in reversed(ops):
                live = live.difference(op.flow.writes).union(op.flow.inputs)
            if index and live != {self.carried}:
                cuts.discard(index)
        return frozenset(cuts)

    def check_range(self, layers: range) -> None:
        """That a stage can hold just these layers."""
        for cut in {layers.start, layers.stop} - self.legal_cuts:
            nearest = min(self.legal_cuts, key=lambda legal: abs(legal - cut))
            raise ModelError(
                f"a stage cannot start at layer {cut}, which needs the KV cache or another result of an earlier layer: "
                f"cut before layer {nearest} instead"
            )

    def parts(self, layers: range) -> list[list[Op]]:
        """The ops of the embedding, of each layer and of the head, with adapters. Either end may be empty."""
        first, last = self.embed() if layers.start == 0 else [], self.head() if layers.stop == self.layers else []
        return [adapted(self, ops) for ops in (first, *map(self.layer, layers), last)]

    @property
    def most_cache_tokens(self) -> int:
        """That one sequence can take."""
        return self.sinks.cache_tokens if self.sinks else self.trained_context

    def embed(self) -> list[Op]:
        images = [Pointwise(Function.COPY, self.image_rows, self.hidden, only_images=True)] if self.image_rows else []
        return [Embed(self.embedding, self.hidden, self.embedding_scale), *images]

    def head(self) -> list[Op]:
        if self.pooled:
            normed = Buffer("final_normed", self.width) if self.has_output_norm else self.hidden
            norms = [self.norm("output_norm", self.hidden, normed)] if self.has_output_norm else []
            return [*norms, *self.pooled.ops(normed)]
        selected = Buffer("selected", self.width, per_output=True)
        normed = Buffer("selected_normed", self.width, per_output=True) if self.has_output_norm else selected
        return [
            SelectOutputs(self.hidden, selected),
            *([self.norm("output_norm", selected, normed)] if self.has_output_norm else []),
            Matmul(normed, (self.output_projection(),), self.result),
            *([SoftCap(self.logit_cap, self.result)] if self.logit_cap else []),
        ]

    def output_projection(self) -> Projection:
        return Projection(
            self.optional("output.weight", self.width, self.vocabulary) or self.embedding,
            self.optional("output.bias", self.vocabulary),
            self.optional("output.scale", 1),
            self.logit_scale,
        )

    def is_draft_block(self, index: int) -> bool:
        return self.find(f"blk.{index}.nextn.eh_proj.weight") is not None

    def draft_mixer(self, prefix: str) -> list[Op]:
        """If its draft head passes residual streams on as they are: the ops that make `self.hidden` of them."""
        return []

    def skips(self, tensor_name: str) -> bool:
        """Whether the tensor is known to play no part in the model's answer to a text."""
        match tensor_name.split("."):
            case ["v" | "a" | "mm" | "mtp", _, *_]:  # Ollama keeps the encoders and the draft head in the same file
                return True
            case _ if tensor_name.startswith(BESIDE):
                return True
            case ["output", _]:
                return bool(self.pooled)
            case [*_, "input_scale"]:  # is for rounding activations to NVFP4, which we do not do
                return True
            case ["blk", index, *_] if index.isdecimal() and len(index) < 10:
                return self.layers <= int(index) < self._blocks
        return False

    def norm(self, name: str, x: Buffer, out: Buffer) -> Norm:
        return Norm(x, self.tensor(f"{name}.weight", x.width), self.epsilon, out)

    def layer_counts(self, key: str, default: Sequence[int] | None = None) -> list[int]:
        """A number that is given once, or for each layer. A layer that it does not concern may have zero."""
        value = self.header.metadata.get(f"{self.architecture}.{key}")
        if value is None and default:
            return list(default)
        if not isinstance(value, list | np.ndarray):
            return [self.count(key)] * self.layers
        counts = list(value[: self.layers])
        is_sound = all(isinstance(count, int | np.integer) and 0 <= count < 2**31 for count in counts)
        self.require(is_sound and len(counts) == self.layers and any(counts), f"{key} lacks a count for each layer")
        return list(map(int, counts))

    def layer_flags(self, key: str) -> list[bool] | None:
        """A setting that has an entry for each layer, if it is given so."""
        value = self.header.metadata.get(f"{self.architecture}.{key}")
        if not isinstance(value, list | np.ndarray):
            return None
        self.require(len(value) >= self.layers, f"{key} does not cover every layer")
        return [bool(flag) for flag in value[: self.layers]]
