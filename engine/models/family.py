"""What all families share: hyperparameters, checked tensor look-up, and the two ends of a model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import zip_longest

import numpy as np

from ..errors import ModelError
from ..features import Features
from ..graph.formats import I32
from ..graph.ngrams import NgramLookup
from ..graph.ops import Buffer, Embed, Matmul, Norm, Op, Projection, SelectOutputs, SoftCap
from ..graph.program import Program
from ..graph.tensors import Header, T, Tensor
from .lora import adapted
from .unsupported import Neutral


class Family(ABC):
    """Describes any layer range of one model as a program. A subclass says what a layer is."""

    has_sliding_window = False
    has_output_norm = True
    default_epsilon: float | None = None
    other_names: tuple[tuple[str, str], ...] = ()  # (part of a tensor's name, what Ollama's converter writes for it)

    def __init__(self, header: Header, features: Features) -> None:
        self.header, self.features = header, features
        self.cache_types: Mapping[int, str] = {}  # of the layers for which `features.kv_quant` is not safe
        self.architecture = header.value("general.architecture", str)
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
        self.logit_scale, self.logit_cap = 1.0, 0.0
        self.embedding = self.tensor("token_embd.weight", self.width, None)
        self.vocabulary = self.embedding.shape[1]
        self.hidden = Buffer("hidden", self.width)
        self.carried = self.hidden  # what one stage sends the next. Token ids reach every stage besides
        self.lookup: NgramLookup | None = None
        self.normed = Buffer("normed", self.width)
        self.logits = Buffer("logits", self.vocabulary, per_output=True)

    @abstractmethod
    def layer(self, index: int) -> list[Op]:
        """Ops that update `self.carried`."""

    @abstractmethod
    def neutral_keys(self) -> Neutral:
        """The keys that would change the maths and that this family does not obey, with the values that it implies."""

    def program(self, layers: range) -> Program:
        first, last = layers.start == 0, layers.stop == self.layers
        ops = [op for part in self.parts(layers) for op in part]
        ends = None if first else self.carried, self.logits if last else self.carried
        return Program(tuple(ops), *ends, carried=self.carried, lookup=self.lookup if first else None)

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
        return [Embed(self.embedding, self.hidden)]

    def head(self) -> list[Op]:
        selected = Buffer("selected", self.width, per_output=True)
        normed = Buffer("selected_normed", self.width, per_output=True) if self.has_output_norm else selected
        output = Projection(
            self.optional("output.weight", self.width, self.vocabulary) or self.embedding,
            self.optional("output.bias", self.vocabulary),
            self.optional("output.scale", 1),
            self.logit_scale,
        )
        return [
            SelectOutputs(self.hidden, selected),
            *([self.norm("output_norm", selected, normed)] if self.has_output_norm else []),
            Matmul(normed, (output,), self.logits),
            *([SoftCap(self.logit_cap, self.logits)] if self.logit_cap else []),
        ]

    def skips(self, tensor_name: str) -> bool:
        """Whether the tensor is known to play no part in the model's answer to a text."""
        match tensor_name.split("."):
            case ["v" | "a" | "mm" | "mtp", _, *_]:  # Ollama keeps the encoders and the draft head in the same file
                return True
            case [*_, "input_scale"]:  # is for rounding activations to NVFP4, which we do not do
                return True
            case ["blk", index, *_] if index.isdecimal() and len(index) < 10:
                return self.layers <= int(index) < self._blocks
        return False

    def norm(self, name: str, x: Buffer, out: Buffer) -> Norm:
        return Norm(x, self.tensor(f"{name}.weight", x.width), self.epsilon, out)

    def projection(self, name: str, columns: int, rows: int, experts: int | None = None) -> Projection:
        each = (experts,) if experts else ()
        weight, bias = self.tensor(f"{name}.weight", columns, rows, *each), self.optional(f"{name}.bias", rows, *each)
        return Projection(weight, bias, self.optional(f"{name}.scale", experts or 1))

    def find(self, name: str) -> Tensor | None:
        names = name, *(name.replace(usual, other) for usual, other in self.other_names)
        return next(filter(None, map(self.header.tensors.get, names)), None)

    def tensor(self, name: str, *shape: int | None) -> Tensor:
        """None in `shape` stands for any size. A file may add dimensions of 1."""
        tensor = self.find(name)
        if tensor is None:
            raise ModelError(f"the model has no tensor {name}: download or convert it again")
        if len(tensor.shape) < len(shape) or any(
            wanted not in (None, size) for wanted, size in zip_longest(shape, tensor.shape, fillvalue=1)
        ):
            raise ModelError(
                f"the model's {name} has shape {list(tensor.shape)}, but its header implies {list(shape)}: "
                "download or convert it again"
            )
        self.require(tensor.format != I32 or "tid2eid" in name, f"its {name} holds whole numbers")
        return tensor

    def optional(self, name: str, *shape: int | None) -> Tensor | None:
        return self.tensor(name, *shape) if self.find(name) else None

    def value(self, key: str, kind: type[T], default: T | None = None) -> T:
        return self.header.value(f"{self.architecture}.{key}", kind, default)

    def has_key(self, key: str) -> bool:
        return f"{self.architecture}.{key}" in self.header.metadata

    def count(self, key: str, default: int | None = None) -> int:
        value = self.value(key, int, default)
        self.require(0 < value < 2**31, f"{key} is {value}")
        return value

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

    def numbers(self, key: str) -> tuple[int, ...]:
        """A list of whole numbers, none negative."""
        value = self.header.metadata.get(f"{self.architecture}.{key}")
        given = value.tolist() if isinstance(value, np.ndarray) else value
        is_sound = isinstance(given, list) and all(type(number) is int and 0 <= number < 2**64 for number in given)
        self.require(is_sound, f"{key} is not a list of whole numbers")
        return tuple(given) if isinstance(given, list) else ()

    def layer_flags(self, key: str) -> list[bool] | None:
        """A setting that has an entry for each layer, if it is given so."""
        value = self.header.metadata.get(f"{self.architecture}.{key}")
        if not isinstance(value, list | np.ndarray):
            return None
        self.require(len(value) >= self.layers, f"{key} does not cover every layer")
        return [bool(flag) for flag in value[: self.layers]]

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.value(key, float, default)
        self.require(0 < value < math.inf, f"{key} is {value}")
        return value

    def positive_or(self, key: str, unset: float) -> float:
        """Of a setting for which llama.cpp writes 0 when it is not set."""
        return self.positive(key) if self.value(key, float, 0.0) else unset

    def spelling(self, *keys: str) -> str:
        """The first of these names for one setting that the file uses."""
        return next(filter(self.has_key, keys), keys[0])

    def require_neutral(self, keys: Neutral) -> None:
        """A key may have one value, or one for each layer."""
        for key, neutral in keys.items():
            given = self.header.metadata.get(f"{self.architecture}.{key}", [])
            for value in given if isinstance(given, list | np.ndarray) else [given]:
                is_neutral = any(_is_same(value, usual) for usual in neutral)
                self.require(is_neutral, f"Layerline does not support {key} = {value!s:.40}")

    def require(self, condition: bool, problem: str) -> None:
        if not condition:
            raise ModelError(f"this {self.architecture} model cannot be run ({problem}): use another file")


def _is_same(value: object, usual: float | str) -> bool:
    if isinstance(value, int | float | np.number | np.bool_) and not isinstance(usual, str):
        return math.isclose(float(value), usual, rel_tol=1e-5)  # files hold float32
    return isinstance(value, str) and value == usual
