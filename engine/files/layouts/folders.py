"""Stores that keep GGUF files under their publishers' names: LM Studio's, llama.cpp's and Hugging Face's.

LM Studio      OWNER/REPO/FILE
Hugging Face   models--OWNER--REPO/snapshots/COMMIT/FILE, with the newest commit in refs/main
llama.cpp      the same, or in its older cache OWNER_REPO_FILE beside manifest=OWNER=REPO=TAG.json
"""

import json
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ..gguf.names import may_be_model
from ..gguf.offers import quants_on_offer
from ..gguf.parts import common_stem, named_parts
from .found import (
    HUGGING_FACE,
    LLAMA_CPP,
    LM_STUDIO,
    FoundModel,
    file_status,
    files_under,
    folder_from,
    home,
    model_size,
    names_in,
    read_note,
    read_object,
    user_cache,
)

_MANIFEST = re.compile(r"manifest=([^=]+)=([^=]+)=[^=]+\.json")


def whole_models(folder: Path, files: Iterable[str]) -> dict[str, int]:
    """The first part of each model among `files` that has all its parts, with their size."""
    names = {file for file in files if may_be_model(file.rpartition("/")[2])}
    whole = (parts for file in sorted(names) if (parts := named_parts(file))[0] == file and names.issuperset(parts))
    sizes = {parts[0]: model_size([folder / part for part in parts]) for parts in whole}
    return {first: size for first, size in sizes.items() if size}


def lm_studio_models() -> Iterator[FoundModel]:
    pointer = read_note(home() / ".lmstudio-home-pointer").strip()
    with suppress(ValueError):
        pointer = json.loads(pointer) if pointer.startswith('"') else pointer
    homes = [*map(Path, filter(os.path.isabs, [pointer])), home() / ".lmstudio", home() / ".cache" / "lm-studio"]
    moved = [read_object(folder / "settings.json").get("downloadsFolder") for folder in homes]
    roots = [Path(folder) for folder in moved if isinstance(folder, str) and os.path.isabs(folder)]
    for root in dict.fromkeys([*roots, *(folder / "models" for folder in homes)]):
        for owner in names_in(root):
            for repo in names_in(root / owner):
                yield from _repo_models(LM_STUDIO, f"{owner}/{repo}", root / owner / repo)


def hugging_face_models() -> Iterator[FoundModel]:
    chosen = folder_from("HF_HUB_CACHE") or folder_from("HUGGINGFACE_HUB_CACHE")
    return _snapshot_models(HUGGING_FACE, chosen or (folder_from("HF_HOME") or user_cache() / "huggingface") / "hub")


def llama_cpp_models() -> Iterator[FoundModel]:
    caches = {"darwin": home() / "Library" / "Caches", "win32": folder_from("LOCALAPPDATA")}
    root = folder_from("LLAMA_CACHE") or (caches.get(sys.platform) or user_cache()) / "llama.cpp"
    yield from _snapshot_models(LLAMA_CPP, root)
    yield from _flat_models(root)


def manifest_projector(model: Path) -> Path | None:
    """The mmproj file that llama.cpp downloaded with a file in its older cache."""
    return _flat_projectors(model.parent).get(model.name)


def _repo_models(store: str, repo: str, folder: Path) -> Iterator[FoundModel]:
    sizes = whole_models(folder, files_under(folder, depth=3))
    for label, (first, *_) in quants_on_offer(sizes).items():
        yield FoundModel(f"{repo}:{label}", folder / first, None, sizes[first], store, False, repo=repo)


def _snapshot_models(store: str, root: Path) -> Iterator[FoundModel]:
    """Of a model that is there in several revisions, the newest."""
    for name in (name for name in names_in(root) if name.startswith("models--")):
        repo, snapshots = name.removeprefix("models--").replace("--", "/"), root / name / "snapshots"
        main = read_note(root / name / "refs" / "main").strip()
        commits = sorted((commit == main, _modified(snapshots / commit), commit) for commit in names_in(snapshots))
        found = {one.name: one for *_, commit in commits for one in _repo_models(store, repo, snapshots / commit)}
        yield from found.values()


def _modified(folder: Path) -> float:
    with suppress(OSError):
        return folder.stat().st_mtime
    return 0


def _flat_models(root: Path) -> Iterator[FoundModel]:
    """Only a manifest tells where the repository's name ends in a file's."""
    names, projectors = names_in(root), _flat_projectors(root)
    repos = {f"{match[1]}_{match[2]}_": f"{match[1]}/{match[2]}" for match in map(_MANIFEST.fullmatch, names) if match}
    sizes, by_prefix = whole_models(root, names), defaultdict(list)
    for file in sizes:
        prefix = max(filter(file.startswith, repos), key=len, default="")
        by_prefix[prefix].append(file.removeprefix(prefix))
    for prefix, files in by_prefix.items():
        repo = repos.get(prefix, "")
        named = {f"{repo}:{label}": prefix + parts[0] for label, parts in quants_on_offer(files).items()}
        for name, file in (named if repo else {common_stem(file): file for file in files}).items():
            yield FoundModel(name, root / file, projectors.get(file), sizes[file], LLAMA_CPP, False, repo=repo)


def _flat_projectors(root: Path) -> dict[str, Path]:
    """By the name of the model's file."""
    projectors = {}
    for match in filter(None, map(_MANIFEST.fullmatch, names_in(root))):
        manifest = read_object(root / match[0])
        with suppress(KeyError, TypeError):
            model, projector = (
                re.sub(r"[/\\]", "_", f"{match[1]}_{match[2]}_{manifest[key]['rfilename']}")
                for key in ("ggufFile", "mmprojFile")
            )
            if file_status(root / projector):
                projectors[model] = root / projector
    return projectors
