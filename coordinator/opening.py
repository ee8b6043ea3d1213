"""Opens a model as its policy describes it."""

from pathlib import Path

from ..engine.features import NGRAM
from ..engine.loaded_model import StoredModel
from ..engine.progress import Progress, no_progress
from .config.schema import ModelPolicy


def open_model(entry: ModelPolicy, cache_dir: Path | None = None, progress: Progress = no_progress) -> StoredModel:
    stored = StoredModel.open(entry.source, cache_dir, progress, entry.features)
    if entry.draft not in ("", NGRAM):
        from ..engine.runtime.draft_model import DraftModel

        stored.draft = DraftModel(StoredModel.open(entry.draft, cache_dir, progress), stored)
    return stored
