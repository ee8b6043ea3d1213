"""Finds the mmproj file that holds a model's vision encoder. Another model's would give wrong answers in silence."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePath

from ..errors import ModelError
from ..graph.tensors import Header
from ..models.vision import PROJECTORS, is_encoders
from .gguf.file import GgufFile
from .gguf.names import may_be_model, may_be_projector, without_quants
from .gguf.parts import common_stem
from .layouts.folders import manifest_projector
from .layouts.ollama import blob_projector

PROJECTOR_ARCHITECTURE = "clip"
_TEXT_ARCHITECTURES = {name: kind.text_models for name, kind in PROJECTORS.items()}
_PREFERRED_FORMATS = ("F16", "BF16", "F32", "Q8_0")
_NO_NAME = re.compile(r"MMPROJ|GGML|GGUF|HF|I1|IMATRIX|MODELS?|MERGED|ORIGINAL|OUTPUT|SOURCE|SRC|TEMP|TMP|UNSLOTH")
_MAX_LINKS = 8


def is_projector(header: Header) -> bool:
    return _text(header, "general.architecture") == PROJECTOR_ARCHITECTURE


def refuse_projector(header: Header, name: str = "the file") -> None:
    if is_projector(header):
        raise ModelError(f"{name} is an mmproj file, which only encodes a model's images: name the model's own file")


def may_see(model: Header) -> bool:
    """Whether some models of its architecture have an encoder that can run."""
    return any(_text(model, "general.architecture") in names for names in _TEXT_ARCHITECTURES.values())


def projector_type(projector: Header) -> str:
    """A file that also encodes audio has a key for each."""
    return _text(projector, "clip.vision.projector_type") or _text(projector, "clip.projector_type")


def suits(projector: Header, model: Header) -> bool:
    """Whether it is of the right kind and width. It may still be another model's."""
    architecture = _text(model, "general.architecture")
    return (
        projector.metadata.get("clip.has_vision_encoder") is True
        and architecture in _TEXT_ARCHITECTURES.get(projector_type(projector), ())
        and type(width := projector.metadata.get("clip.vision.projection_dim")) is int
        and width == model.value(f"{architecture}.embedding_length", int, 0)
    )


def projector_path(model: Path) -> Path:
    """Where a conversion puts it."""
    return model.with_name(f"mmproj-{model.name}")


def find_projector(model: Path, header: Header, skipped: list[str] | None = None) -> Path | None:
    """Asks the model's store, then looks beside the model, or any part of it. It uses no network.

    `skipped` gets the error of each mmproj file that cannot be read. Clients may see those, so they name no folder.
    """

    def header_of(file: str) -> Header | None:
        try:
            return GgufFile(Path(file)).header
        except ModelError as error:
            if skipped is not None:
                skipped.append(str(error).replace(file, PurePath(file).name))
            return None

    for path in _aliases(model) if may_see(header) else ():
        named = blob_projector(path) or manifest_projector(path)
        if named and (its := header_of(str(named))) and is_projector(its) and any(map(is_encoders, its.tensors)):
            return named
        # Publishers give each large quant a folder, and leave the encoder above them.
        is_nested = path.parent.name and not without_quants(path.parent.name)
        files = [file for folder in path.parents[: 2 if is_nested else 1] for file in _files_in(folder)]
        if chosen := choose_projector(str(path), header, files, header_of):
            return Path(chosen)
    return None


def why_skipped(skipped: Sequence[str]) -> str:
    return f"an mmproj file beside it cannot be used, since {skipped[0]}"


def choose_projector(
    model: str, header: Header, files: Sequence[str], header_of: Callable[[str], Header | None]
) -> str | None:
    """Of the `files` of one folder or repository. `header_of` gives None for a broken one."""
    headers = {file: header_of(file) for file in files if may_be_projector(PurePath(file).name)}
    suited = {file: one for file, one in headers.items() if one and suits(one, header)}
    own, names = _file_name(model), _names(model, header)
    chosen = [file for file in suited if own and _file_name(file) == own]
    chosen = chosen or [
        file
        for file, one in suited.items()
        if _names(file, one) & names or (_is_twin(file, model) and _stated_names(one) == _stated_names(header))
    ]
    is_alone = all(_file_name(file) == own for file in files if may_be_model(PurePath(file).name))
    if not chosen and is_alone and len({frozenset(_names(*candidate)) for candidate in suited.items()}) == 1:
        chosen = list(suited)
    formats = ("F32", *_PREFERRED_FORMATS) if _main_format(header) == "F32" else _PREFERRED_FORMATS

    def rank(file: str) -> tuple[int, bool, str]:
        return (*formats, fmt := _main_format(suited[file])).index(fmt), not _is_twin(file, model), file

    return min(chosen, key=rank, default=None)


def _is_twin(projector: str, model: str) -> bool:
    return PurePath(projector).name == projector_path(Path(model)).name


def _text(header: Header, key: str) -> str:
    return value if isinstance(value := header.metadata.get(key), str) else ""


def _bare(name: str) -> str:
    """What is left to tell models apart, without case, punctuation, quants and words that any file may have."""
    return "".join(word for word in re.findall(r"[^\W_]+", without_quants(name)) if not _NO_NAME.fullmatch(word))


def _file_name(file: str) -> str:
    return _bare(common_stem(PurePath(file).name))


def _stated_names(header: Header) -> set[str]:
    """The base name alone is not one: sizes and fine-tunes share it, and some of them are equally wide."""
    parts = [_text(header, f"general.{key}") for key in ("basename", "size_label", "finetune", "version")]
    return {_bare(_text(header, "general.name")), _bare(" ".join(parts)) if all(map(_bare, parts[:2])) else ""} - {""}


def _names(file: str, header: Header) -> set[str]:
    return {_file_name(file), *_stated_names(header)} - {""}


def _main_format(header: Header) -> str:
    """That of most of its layers' matrices. Small tensors are F32 in any file."""
    counts = Counter(
        tensor.format.name for name, tensor in header.tensors.items() if len(tensor.shape) == 2 and "embd" not in name
    )
    return counts.most_common(1)[0][0] if counts else "F32"


def _aliases(model: Path) -> Iterator[Path]:
    """The path, then what each link leads to. In the Hugging Face cache only links have names, and files are blobs."""
    path = model.absolute()
    for _ in range(_MAX_LINKS):
        yield path
        try:
            path = path.parent / path.readlink()
        except OSError:
            break
    if path.parent.name == "blobs":
        blob = os.path.realpath(path)
        with suppress(OSError):
            links = sorted(Path(blob).parents[1].glob("snapshots/**/*.gguf"))
            yield from (link for link in links if os.path.realpath(link) == blob)


def _files_in(folder: Path) -> list[str]:
    try:
        names = [name for name in os.listdir(folder) if name.lower().endswith(".gguf") and not name.startswith(".")]
    except OSError:
        return []
    return [str(folder / name) for name in names if os.path.isfile(folder / name)]
