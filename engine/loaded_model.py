"""A model's file with what is built from its header: the family, the tokenizer and the chat template."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np

from .chat.formats import is_marker
from .chat.sampling_defaults import sampling_defaults
from .chat.template import ChatTemplate
from .errors import ModelError, RequestError
from .features import NO_PROJECTOR, Features
from .files.draft_heads import check_draft_head
from .files.gguf.file import GgufFile
from .files.projectors import find_projector, refuse_projector, why_skipped
from .files.sources import resolve_model
from .files.stores import stored_defaults
from .graph.batch import Limits
from .graph.tensors import Header, TensorSource, tensor_digest
from .models import Family, load_family
from .models.draft_head import with_draft_head
from .models.family import BESIDE
from .models.key_bias import safe_cache_types
from .models.lora import is_adapters
from .models.vision import is_encoders, with_projector
from .progress import Progress, no_progress
from .sampling.params import Sampling
from .scheduling.scheduler import PipelineShape
from .text.infill import InfillTokens
from .text.tokenizer import Tokenizer

COMPLETION, VISION, EMBEDDING, RERANK = "completion", "vision", "embedding", "rerank"
_ABILITIES = {COMPLETION: "write text", VISION: "see images", EMBEDDING: "make embeddings", RERANK: "rerank documents"}
_ROUTES = {COMPLETION: "/v1/chat/completions", EMBEDDING: "/v1/embeddings", RERANK: "/v1/rerank"}


class DraftSource(Protocol):
    """A small model that makes draft tokens for this one: see runtime/draft_model.py."""

    memory: Counter[str]  # that it takes, by memory pool

    def drafts(self, tokens: Sequence[int], sampling: Sampling, tenant: str) -> Iterator[tuple[int, float]]: ...


def family_of_header(header: Header, features: Features, mmproj: Header | None = None) -> Family:
    """For planning, when the weights may not have been downloaded. `mmproj` is the one that comes with the model."""
    if features.mmproj:
        mmproj = None if features.mmproj == NO_PROJECTOR else GgufFile(Path(features.mmproj)).header
    header = with_projector(header, mmproj) if mmproj else header
    return _family(header.with_tensors(_adapter_tensors(header, features, None)), features, None)


def _family(header: Header, features: Features, weights: TensorSource | None) -> Family:
    family = load_family(header, features)
    family.cache_types = safe_cache_types(list(map(family.layer, range(family.layers))), features.kv_quant, weights)
    return family


def _adapter_tensors(header: Header, features: Features, weights: TensorSource | None) -> dict[str, np.ndarray]:
    if not features.lora:
        return {}
    from .files.lora.tensors import adapter_tensors

    return adapter_tensors(load_family(header, features), features.lora, weights)


class LoadedModel:
    def __init__(self, path: Path, features: Features | None = None) -> None:
        self.file, self.features = GgufFile(path), features or Features()
        refuse_projector(self.file.header, str(path))
        skipped: list[str] = []
        self.mmproj = self._open_projector(skipped)
        if self.mmproj:
            self.file.attach(self.mmproj, with_projector(self.file.header, self.mmproj.header))
        self.file.add_tensors(_adapter_tensors(self.file.header, self.features, self.file))
        self.family = _family(self.file.header, self.features, self.file)
        if skipped and not self.mmproj:
            self.family.why_blind = why_skipped(skipped)
        self.adapters = [adapter.served_name for adapter in self.features.lora]
        self.own_adapter = 0  # the number of the one that every request gets
        self.system = ""  # the message that its store has for it
        self.draft: DraftSource | None = None
        self.head_file: GgufFile | None = None  # of its draft head, if that is not in its own

    @classmethod
    def open(
        cls,
        source: str,
        cache_dir: Path | None = None,
        progress: Progress = no_progress,
        features: Features | None = None,
    ) -> "LoadedModel":
        path = resolve_model(source, cache_dir, progress, with_projector=not (features and features.mmproj))
        model = cls(path, features)
        defaults = stored_defaults(source, path, cache_dir)
        model.system = defaults.pop("system", "")
        model.sampling_defaults |= defaults
        return model

    @cached_property
    def capabilities(self) -> tuple[str, ...]:
        if pooled := self.family.pooled:
            return (RERANK if pooled.ranks else EMBEDDING,)
        return (COMPLETION, VISION) if self.family.projector else (COMPLETION,)

    @cached_property
    def stamp(self) -> str:
        """Changes with the weights, and with the features that change what they compute."""
        file, features = self.file, self.features
        adapters = [tensor_digest(file, tensor) for tensor in file.header.tensors.values() if is_adapters(tensor)]
        settings = features.kv_quant, features.attention, features.image_tokens
        return repr((file.stamp, self.mmproj and self.mmproj.stamp, adapters, settings))

    def attach_draft_head(self, file: GgufFile) -> None:
        check_draft_head(self.family, file.header)
        self.file.attach_renamed(file, with_draft_head(self.file.header, file.header), BESIDE)
        self.head_file, self.family = file, _family(self.file.header, self.features, self.file)

    def require(self, capability: str) -> None:
        if capability in self.capabilities:
            return
        own = self.capabilities[0]
        why = f" ({self.family.why_blind})" if (capability, own) == (VISION, COMPLETION) else ""
        raise RequestError(
            f"this model cannot {_ABILITIES[capability]}{why}, but it can {_ABILITIES[own]}, "
            f"as at {_ROUTES[own]}: ask it for that, or use another model"
        )

    def pipeline_shape(self, stages: int, limits: Limits, efficient_rows: int, window: int) -> PipelineShape:
        family = self.family
        wholes = family.takes_whole_texts, family.whole_tile_rows
        return PipelineShape(stages, limits, efficient_rows, family.sinks, window, bool(family.pooled), *wholes)

    def adapter_number(self, name: str) -> int:
        """As in a `Batch`. Any other name is the model's own."""
        return self.adapters.index(name) + 1 if name in self.adapters else self.own_adapter

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.file.header)

    @cached_property
    def template(self) -> ChatTemplate:
        return self._template(None)

    @cached_property
    def sampling_defaults(self) -> dict[str, float]:
        return sampling_defaults(self.file.header)

    @cached_property
    def longest_token(self) -> int:
        return max(map(len, self.tokenizer.vocabulary.spellings))

    @cached_property
    def infill(self) -> InfillTokens:
        return InfillTokens(self.tokenizer)

    def bytes_with_markers(self, token: int) -> bytes:
        """What a token adds to a chat's answer: the control tokens that mark thoughts and calls have their text."""
        return self._markers.get(token) or self.tokenizer.vocabulary.bytes_of(token)

    def token_bytes(self) -> list[bytes]:
        """As grammars see them, for every row of the logits."""
        return list(map(self.bytes_with_markers, range(self.family.vocabulary)))

    def use_template(self, path: Path | None) -> None:
        """Builds the tokenizer and the chat template now, so that a problem shows before the first request."""
        try:
            source = path.read_text(encoding="utf-8-sig") if path else None
        except (OSError, UnicodeError) as error:
            raise ModelError(f"cannot read the chat template {path} ({error}): give a Jinja file in UTF-8") from None
        self.template = self._template(source)

    def _template(self, source: str | None) -> ChatTemplate:
        projector = self.family.projector
        return ChatTemplate(self.file.header, self.tokenizer, source, projector.placeholder if projector else "")

    def _open_projector(self, skipped: list[str]) -> GgufFile | None:
        if self.features.mmproj:
            return None if self.features.mmproj == NO_PROJECTOR else GgufFile(Path(self.features.mmproj))
        is_inside = any(map(is_encoders, self.file.header.tensors))
        path = None if is_inside else find_projector(self.file.path, self.file.header, skipped)
        return GgufFile(path) if path else None

    @cached_property
    def _markers(self) -> dict[int, bytes]:
        return {token: text.encode() for text, token in self.tokenizer.vocabulary.special.items() if is_marker(text)}
