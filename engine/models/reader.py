"""Checked look-up of a header's tensors and hyperparameters."""

import math
from itertools import zip_longest

import numpy as np

from ..errors import ModelError
from ..graph.formats import I32
from ..graph.ops import Projection
from ..graph.tensors import Header, T, Tensor
from .unsupported import Neutral


class HeaderReader:
    other_names: tuple[tuple[str, str], ...] = ()  # (part of a tensor's name, what Ollama's converter writes for it)

    def __init__(self, header: Header, architecture: str) -> None:
        """The keys that it reads begin with `architecture`."""
        self.header, self.architecture = header, architecture

    def projection(self, name: str, columns: int, rows: int | None = None, experts: int | None = None) -> Projection:
        """With no `rows`, the weight is a vector."""
        shape = [size for size in (rows, experts) if size is not None]
        weight, bias = self.tensor(f"{name}.weight", columns, *shape), self.optional(f"{name}.bias", *shape)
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

    def numbers(self, key: str) -> tuple[int, ...]:
        """A list of whole numbers, none negative."""
        value = self.header.metadata.get(f"{self.architecture}.{key}")
        given = value.tolist() if isinstance(value, np.ndarray) else value
        is_sound = isinstance(given, list) and all(type(number) is int and 0 <= number < 2**64 for number in given)
        self.require(is_sound, f"{key} is not a list of whole numbers")
        return tuple(given) if isinstance(given, list) else ()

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
