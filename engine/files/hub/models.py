"""The model that `owner/repo[:QUANT]` names: GGUF files to use as they are, or safetensors to convert."""

import json
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path, PurePosixPath

from huggingface_hub import constants, try_to_load_from_cache

from ...errors import ModelError
from ...graph.tensors import Header
from ...progress import Progress
from ..atomic import replacing
from ..convert.hf_bert import pooling_files
from ..convert.hf_config import BertConfig
from ..convert.hf_folder import WEIGHT_FILES, WEIGHT_INDEX, Folder, Shapes
from ..convert.quants import writable_quants
from ..gguf.offers import choose_quant, quants_on_offer
from ..gguf.parser import TruncatedHeaderError, parse_gguf
from ..gguf.parts import joined_header, part_names
from ..projectors import choose_projector, may_see
from .repo import Repo
from .retries import HubUnreachableError

_SMALL_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "generation_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    WEIGHT_INDEX,
)
_BERT_FILES = ("vocab.txt", "modules.json", "sentence_bert_config.json")
_FIRST_READ_BYTES = 1 << 18
_MAX_HEADER_BYTES = 256 << 20


class RemoteFolder(Folder):
    """A repository's small files and the shapes of its tensors, read as those of a folder are."""

    def __init__(self, repo: Repo) -> None:
        self._repo, self.path, self._read = repo, PurePosixPath(repo.name), dict[str, bytes]()
        files = _safetensors_files(repo)
        _ = self.config  # which refuses most models, with one request
        self.shapes = {name: shape for file in files for name, shape in _shapes(repo, file).items()}

    def read(self, name: str) -> bytes | None:
        repo = self._repo
        if name in repo.files and name not in self._read:
            self._read[name] = repo.read(name, 0, min(repo.size(name), _MAX_HEADER_BYTES))
        return self._read.get(name)


def choose_gguf(repo: Repo, quant: str | None) -> tuple[str, list[str]] | None:
    """A label and its files, or None where the repository's safetensors are to be converted instead."""
    offers = quants_on_offer(repo.files)
    if label := choose_quant(offers, quant):
        return label, offers[label]
    convertible = list(writable_quants()) if _weight_files(repo) else []
    if convertible and (quant is None or quant.upper() in convertible):
        return None
    if not offers and not convertible:
        raise ModelError(f"{repo.name} has neither GGUF files nor safetensors weights: name a repository that has")
    problem = f"has no {quant}" if quant else "has several models"
    raise ModelError(
        f"{repo.name} {problem}: use {repo.name}:QUANT with one of {', '.join(dict.fromkeys([*offers, *convertible]))}"
    )


def gguf_header(repo: Repo, files: list[str]) -> Header:
    first = _part_header(repo, files[0])
    names = part_names(files[0], first)
    if missing := sorted(set(names) - set(files)):
        raise ModelError(f"{repo.name} lacks {missing[0]}: use another quant or repository")
    return joined_header({name: first if name == files[0] else _part_header(repo, name) for name in names})


def _part_header(repo: Repo, file: str) -> Header:
    """Only parsing tells where a header ends, so this reads twice as much until it has enough."""
    data, limit = b"", min(repo.size(file), _MAX_HEADER_BYTES)
    while True:
        data += repo.read(file, len(data), min(limit, max(_FIRST_READ_BYTES, 2 * len(data))))
        try:
            return parse_gguf(data, f"{repo.name}/{file}").header
        except TruncatedHeaderError:
            if len(data) == limit:
                raise


def choose_remote_projector(repo: Repo, model: str, header: Header) -> tuple[str, Header] | None:
    """The repository's mmproj file for one of its GGUF models, with its header."""

    @cache
    def header_of(file: str) -> Header | None:
        try:
            return _part_header(repo, file)
        except HubUnreachableError:
            raise
        except ModelError:
            return None

    file = choose_projector(model, header, repo.files, header_of) if may_see(header) else None
    return (file, found) if file and (found := header_of(file)) else None


def download_projector(repo: Repo, model: Path, header: Header, progress: Progress) -> None:
    """Puts it beside `model`, wherever the repository has it."""
    if chosen := choose_remote_projector(repo, model.name, header):
        path = model.with_name(PurePosixPath(chosen[0]).name)
        with suppress(OSError):
            if path.stat().st_size != repo.size(chosen[0]):  # it has been cut short
                path.unlink()
        repo.download([chosen[0]], model.parent, progress, flat=True)


def _shapes(repo: Repo, file: str) -> Shapes:
    """A safetensors file starts with the length of a JSON header, and then that header."""
    length = int.from_bytes(repo.read(file, 0, 8), "little")
    try:
        entries = json.loads(repo.read(file, 8, 8 + length) if length < _MAX_HEADER_BYTES else b"")
        return {name: tuple(map(int, entries[name]["shape"])) for name in entries if name != "__metadata__"}
    except (ValueError, TypeError, LookupError):
        raise ModelError(f"{repo.name}/{file} is not a safetensors file: use another repository") from None


def download_safetensors(repo: Repo, remote: RemoteFolder, progress: Progress) -> Path:
    """Into the Hugging Face cache, as its client lays it out where there are no links, so other tools share them."""
    root = Path(constants.HF_HUB_CACHE) / f"models--{repo.name.replace('/', '--')}"
    folder, newest = root / "snapshots" / repo.commit, root / "refs" / "main"
    small = [*_SMALL_FILES, *([*_BERT_FILES, *pooling_files(remote)] if isinstance(remote.config, BertConfig) else [])]
    files = [*(file for file in small if file in repo.files), *_safetensors_files(repo)]
    old = cached_safetensors(repo.name)
    held = {file: old / file for file in files if not (folder / file).is_file()} if old else {}
    same = {file: path for file, path in held.items() if repo.is_same(file, path, progress)}
    repo.download(files, folder, progress, same=same)
    if cached_safetensors(repo.name) != folder:
        with suppress(ModelError), replacing(newest) as scratch:  # a read-only cache that is complete will do
            scratch.write_text(repo.commit)
    return folder


def cached_safetensors(repo_name: str) -> Path | None:
    config = try_to_load_from_cache(repo_name, "config.json")
    if not isinstance(config, str) or not any((folder := Path(config).parent).glob(WEIGHT_FILES)):
        return None
    # transformers fetches an embedding model without the file that says how it pools.
    lacks_pooling = b'"BertModel"' in Path(config).read_bytes() and not (folder / "modules.json").exists()
    return None if lacks_pooling else folder


def _weight_files(repo: Repo) -> list[str]:
    return [file for file in repo.files if "/" not in file and fnmatchcase(file, WEIGHT_FILES)]


def _safetensors_files(repo: Repo) -> list[str]:
    if "config.json" not in repo.files:
        raise ModelError(f"{repo.name} has no config.json: name a repository with GGUF files or a whole model")
    return _weight_files(repo)
