"""Reads the fleet file, says where it is wrong, and opens the models that it names."""

import logging
import os
import re
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ...engine.errors import LayerlineError, ModelError
from ...engine.features import AUTO, DRAFT_WORDS, NO_PROJECTOR, Features
from ...engine.files.draft_heads import find_draft_head, is_draft_head
from ...engine.files.gguf.file import GgufFile
from ...engine.files.runnable import check_runnable
from ...engine.files.sources import SYNTHETIC, is_repo_name, resolve_model
from ...engine.files.stores import find_named, is_searched
from ...engine.graph.tensors import Header
from ...engine.loaded_model import LoadedModel
from ...engine.models.draft_head import load_draft_head
from ...engine.progress import Progress, no_progress
from ...proto.served_files import STORE, announce_file
from .schema import ModelPolicy, Policy, plain_key

log = logging.getLogger(__name__)

_TAGGED = re.compile(r"\w[\w./-]+:\w[\w.@-]*")


class PolicyError(LayerlineError):
    pass


def load_policy(path: Path) -> Policy:
    try:
        content = path.read_bytes()  # PyYAML works out the encoding from any byte-order mark
        root, data = yaml.compose(content, yaml.SafeLoader), yaml.safe_load(content)
    except OSError as error:
        raise PolicyError(f"cannot read {path} ({error.strerror}): check --config") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise PolicyError(
            f"{path}, line {line}: {error.problem}: check quotes and indentation, and use plain spaces"
        ) from None
    except (yaml.YAMLError, RecursionError, ValueError):
        raise PolicyError(f"{path} is not YAML text: save it as UTF-8") from None
    if repeated := _repeated_key(root, set()):
        raise PolicyError(f"{path}, line {repeated.start_mark.line + 1}: {repeated.value!r} appears twice: keep one")
    try:
        policy = Policy.model_validate(data or {})
    except ValidationError as invalid:
        # A misspelt key also shows up as a missing one; the misspelling is the more useful message.
        error = min(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden")
        raise PolicyError(f"{path}, line {_line_of(root, error['loc'])}: {_explain(error)}") from None
    return policy.model_copy(update={"models": tuple(_anchored(model, path.parent) for model in policy.models)})


def _anchored(model: ModelPolicy, folder: Path) -> ModelPolicy:
    """A relative path is relative to the file."""

    def path_of(given: str | Path) -> Path:
        return folder / os.path.expanduser(given)  # Path.expanduser raises if ~name is no user

    def located(source: str) -> str:
        path = path_of(source)
        return source if not os.path.exists(path) and _is_name(source) else str(path.absolute())

    paths = {
        "source": located(model.source),
        "draft": model.draft if model.draft in DRAFT_WORDS else located(model.draft),
        "mmproj": model.mmproj if model.mmproj in ("", NO_PROJECTOR) else str(path_of(model.mmproj).absolute()),
        "chat_template": model.chat_template and path_of(model.chat_template),
        "lora": tuple(one.model_copy(update={"path": path_of(one.path)}) for one in model.lora),
    }
    return model.model_copy(update=paths)


def _is_name(source: str) -> bool:
    """A name with a tag stays one even if no store has it yet. A bare word may be a folder that is still to come."""
    if is_repo_name(source) or source.startswith(SYNTHETIC) or "://" in source:
        return True
    if source.lower().endswith(".gguf") or os.path.isabs(source):
        return False
    return bool(_TAGGED.fullmatch(source) or find_named(source))


def _repeated_key(node: yaml.Node | None, visited: set[int]) -> yaml.Node | None:
    """YAML would silently keep the last."""
    if not isinstance(node, yaml.CollectionNode) or id(node) in visited:
        return None
    visited.add(id(node))
    children = node.value
    if isinstance(node, yaml.MappingNode):
        names = [plain_key(key.value) for key, _ in node.value]
        if repeated := [key for index, (key, _) in enumerate(node.value) if names[index] in names[:index]]:
            return repeated[0]
        children = [value for _, value in node.value]
    return next(filter(None, (_repeated_key(child, visited) for child in children)), None)


def _line_of(node: yaml.Node | None, location: Sequence[str | int]) -> int:
    line = 0
    for part in location:
        if isinstance(node, yaml.MappingNode):
            key, node = next(((key, value) for key, value in node.value if plain_key(key.value) == part), (None, None))
            line = key.start_mark.line if key else line
        elif isinstance(node, yaml.SequenceNode) and isinstance(part, int):
            node = node.value[part]
            line = node.start_mark.line if node else line
    return line + 1


def _explain(error: ErrorDetails) -> str:
    key = next((part for part in reversed(error["loc"]) if isinstance(part, str)), "the file")
    if error["type"] == "extra_forbidden":
        schema = Policy.model_json_schema()
        known = {name for section in (schema, *schema["$defs"].values()) for name in section.get("properties", ())}
        close = get_close_matches(key.lower(), sorted(known - {key}), n=1)
        remedy = (
            "it belongs in another section" if key in known else f"did you mean {close[0]}?" if close else "remove it"
        )
        return f"{key!r} is not a key here: {remedy}"
    if error["type"] == "missing":
        return f"{key} is missing: add it"
    shapes = {"tuple_type": "write a list here", "model_type": "write `key: value` lines here"}
    return f"{key}: {shapes.get(error['type'], error['msg'].removeprefix('Value error, '))}"


def open_model(entry: ModelPolicy, cache_dir: Path | None = None, progress: Progress = no_progress) -> LoadedModel:
    stored = LoadedModel.open(entry.source, cache_dir, progress, entry.features)
    for file in filter(None, (stored.file, stored.mmproj)) if is_searched(STORE) else ():
        announce_file(file.identity, file.path)
    if entry.draft == AUTO:
        _find_draft_head(stored)
    elif entry.draft not in DRAFT_WORDS:
        from ...engine.runtime.draft_model import DraftModel

        file = GgufFile(resolve_model(entry.draft, cache_dir, progress, _check_draft, with_projector=False))
        if is_draft_head(file.header):
            stored.attach_draft_head(file)
        else:
            stored.draft = DraftModel(LoadedModel(file.path, Features(mmproj=NO_PROJECTOR)), stored)
    return stored


def _check_draft(header: Header) -> None:
    if not is_draft_head(header):
        check_runnable(header)


def _find_draft_head(model: LoadedModel) -> None:
    try:
        if load_draft_head(model.family):
            return
    except ModelError as error:
        log.warning("Not drafting with the head in %s: %s", model.file.path.name, error)
    if file := find_draft_head(model.file.path, model.family):
        model.attach_draft_head(file)
