"""Finds the file of a model's draft head. Another model's could only lower the acceptance rate."""

import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePath

from ..errors import ModelError
from ..graph.tensors import Header
from ..models import Family
from ..models.draft_head import load_draft_head, with_draft_head
from ..models.gemma4_assistant import ASSISTANT
from .gguf.file import GgufFile
from .gguf.names import without_quants
from .gguf.parts import common_stem

log = logging.getLogger(__name__)

_HEAD_WORD = re.compile(r"(?<![A-Z0-9])(?:MTP|ASSISTANT)(?![A-Z0-9])")


def is_draft_head(header: Header) -> bool:
    """Whether the file has nothing else."""
    has_block = any(name.endswith(".nextn.eh_proj.weight") for name in header.tensors)
    has_layers = any(name.startswith("blk.0.") for name in header.tensors)
    return header.metadata.get("general.architecture") == ASSISTANT or (has_block and not has_layers)


def check_draft_head(family: Family, head: Header) -> None:
    if not load_draft_head(type(family)(with_draft_head(family.header, head), family.features)):
        raise ModelError("the draft head is for a model with another number of layers: use this model's own")


def _likely_heads(model: str, files: Sequence[str]) -> list[str]:
    """By their names: those named after the model first."""
    named = (
        file for file in files if file != model and file.lower().endswith(".gguf") and _HEAD_WORD.search(file.upper())
    )
    return sorted(named, key=lambda file: (_bare(file) != _bare(model), "Q8_0" not in file.upper(), file))


def find_draft_head(model: Path, family: Family) -> GgufFile | None:
    """Beside the model, in a folder MTP there, or above a folder that is named after its quant."""
    folder = model.absolute().parent
    folders = [folder, *([folder.parent] if folder.name and not without_quants(folder.name) else [])]
    for base in folders:
        for name in _likely_heads(model.name, [*_names_in(base, ""), *_names_in(base, "MTP")]):
            try:
                if is_draft_head((file := GgufFile(base / name)).header):
                    check_draft_head(family, file.header)
                    return file
            except ModelError as error:
                (log.warning if _bare(name) == _bare(model.name) else log.debug)(
                    "Not drafting with %s: %s", name, error
                )
    return None


def _bare(file: str) -> str:
    return re.sub(r"[\W_]", "", _HEAD_WORD.sub("", without_quants(common_stem(PurePath(file).name))))


def _names_in(base: Path, folder: str) -> list[str]:
    with suppress(OSError):
        return [
            os.path.join(folder, name) for name in os.listdir(base / folder) if os.path.isfile(base / folder / name)
        ]
    return []
