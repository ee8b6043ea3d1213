"""Choices of how a model is run, beyond what its file says."""

import math
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from .errors import ModelError
from .kv_cache.quantization import CODECS, Codec, codec_name
from .kv_cache.streaming import Sinks
from .units import parse_size

AUTO, NGRAM, NO_DRAFT = DRAFT_WORDS = "auto", "ngram", "none"
NO_PROJECTOR = "none"
MAX_IMAGE_TOKENS = 4096


@dataclass(frozen=True, init=False)
class Lora:
    path: Path  # a GGUF adapter, or a PEFT folder
    scale: float
    name: str

    def __init__(self, path: str | os.PathLike[str], scale: float = 1.0, name: str = "") -> None:
        if not math.isfinite(scale):
            raise ModelError(f"the scale of {path} is {scale}: give a number")
        vars(self).update(path=Path(os.path.expanduser(path)), scale=scale, name=name)

    @classmethod
    def parse(cls, text: str) -> "Lora":
        """PATH or PATH:SCALE"""
        path, _, ending = text.rpartition(":")
        try:
            scale = float(ending)
        except ValueError:
            return cls(Path(text))
        return cls(Path(path), scale) if path and math.isfinite(scale) else cls(Path(text))

    @property
    def served_name(self) -> str:
        return self.name or self.path.resolve().name.removesuffix(".gguf")


@dataclass(frozen=True, kw_only=True)
class Features:
    kv_quant: str = "f16"
    attention: str = "full"
    kv_offload: int = 0  # bytes of host memory, in each stage
    expert_cache: int = 0  # bytes of experts that each stage holds; 0 is all of them
    lora: tuple[Lora, ...] = ()
    draft: str = AUTO  # one of DRAFT_WORDS, or a model
    draft_backend: str | None = None
    mmproj: str = ""  # the image encoder's file, or NO_PROJECTOR. If empty, the model's own is looked for
    image_tokens: int = 0  # the most of one image, where the encoder takes any size; 0 is the encoder's usual limit

    def __post_init__(self) -> None:
        given: Any = self.lora  # a caller may give one adapter alone, or only its path
        adapters = [given] if isinstance(given, Lora | str | os.PathLike) else given
        object.__setattr__(self, "lora", tuple(one if isinstance(one, Lora) else Lora(one) for one in adapters))
        try:
            object.__setattr__(self, "kv_quant", codec_name(self.kv_quant))
            for name in ("kv_offload", "expert_cache"):
                if isinstance(size := getattr(self, name), str):
                    object.__setattr__(self, name, parse_size(size))
            sinks = self.sinks
        except ValueError as error:
            raise ModelError(str(error)) from None
        if min(self.kv_offload, self.expert_cache) < 0:
            raise ModelError("a size of kv_offload or expert_cache is negative: correct it")
        object.__setattr__(self, "mmproj", os.path.expanduser(self.mmproj))
        if not 0 <= self.image_tokens <= MAX_IMAGE_TOKENS:
            raise ModelError(f"image_tokens is {self.image_tokens}: use a value from 1 to {MAX_IMAGE_TOKENS}")
        if sinks and self.kv_offload:
            raise ModelError("sinks overwrite their own pages, so none can be offloaded: use attention or kv_offload")
        names = [adapter.served_name for adapter in self.lora]
        if len(set(names)) < len(names):
            raise ModelError("two adapters have the same name: give each its own")

    @property
    def codec(self) -> Codec | None:
        return CODECS[self.kv_quant]

    @cached_property
    def sinks(self) -> Sinks | None:
        return Sinks.parse(self.attention)
