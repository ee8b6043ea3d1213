"""The files of a training job on this machine: what it reads, its checkpoint and its adapter."""

import os
import shutil
from collections import deque
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from ....engine.errors import LayerlineError, ModelError
from ....engine.files.atomic import replacing
from ....engine.files.gguf.file import GgufFile
from ....engine.training.records import MAX_DATA_BYTES, read_records
from ....proto.training import GGUF_ADAPTER, PEFT_FILES


def read_data(path: Path) -> bytes:
    """Checked already, so that a bad line shows before a model is downloaded."""
    data = _read(path, MAX_DATA_BYTES + 1)
    deque(read_records(path.name, data), maxlen=0)
    return data


def read_template(path: Path | None) -> str:
    try:
        return _read(path).decode("utf-8-sig").replace("\r\n", "\n") if path else ""
    except UnicodeError:
        raise LayerlineError(f"cannot read the chat template {path}: give a Jinja file in UTF-8") from None


class AdapterOutput:
    def __init__(self, path: Path, replaces: bool, resumes: bool) -> None:
        """Raises now for whatever would keep the result from being written at the end."""
        self.path = path = Path(os.path.abspath(os.path.expanduser(path)))
        self.is_peft, self._replaces = path.suffix.lower() != ".gguf", replaces
        self.name = path.name if self.is_peft else path.stem
        self.checkpoint = path.parent / f"{path.name}.checkpoint"
        if path.suffix.lower() in (".safetensors", ".bin", ".pt", ".json") or not self.name:
            raise LayerlineError(f"{path} is neither a GGUF file nor a folder: name ADAPTER.gguf, or a folder for PEFT")
        if self._is_taken(path):
            if not self._is_adapter():
                raise LayerlineError(f"{path} exists, and is not an adapter: choose another --output")
            if not replaces:
                raise LayerlineError(f"{path} exists: choose another --output, or add --force to replace it")
        if self.checkpoint.is_dir():
            raise LayerlineError(f"{self.checkpoint} is a folder, where the checkpoint goes: choose another --output")
        if os.path.lexists(self.checkpoint) and not (resumes or replaces):
            raise LayerlineError(f"{self.checkpoint} exists: add --resume to go on from it, or --force to start afresh")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=path.parent, prefix=f"{self.checkpoint.name}.0123456789.part.lock").close()
        except OSError as error:
            raise LayerlineError(f"cannot write {path} ({error.strerror}): choose another --output") from None

    def read_checkpoint(self) -> bytes:
        if not os.path.lexists(self.checkpoint):
            raise LayerlineError(f"there is no {self.checkpoint}: leave --resume out to start afresh")
        return _read(self.checkpoint)

    def write_checkpoint(self, data: bytes) -> None:
        _write(self.checkpoint, data)

    def write_adapter(self, files: Mapping[str, bytes]) -> Path:
        """If something has taken the name meanwhile, the adapter gets a number."""
        path, suffix = self.path, "" if self.is_peft else self.path.suffix
        if self._is_taken(path) and not (self._replaces and self._is_adapter()):
            names = (path.with_name(f"{self.name}-{number}{suffix}") for number in count(2))
            path = next(name for name in names if not os.path.lexists(name))
        if not self.is_peft:
            _write(path, files[GGUF_ADAPTER])
        else:
            _write_folder(path, {name: files[name] for name in PEFT_FILES})
        self.checkpoint.unlink(missing_ok=True)
        return path

    def _is_taken(self, path: Path) -> bool:
        return os.path.lexists(path) and not (self.is_peft and path.is_dir() and not any(path.iterdir()))

    def _is_adapter(self) -> bool:
        if self.is_peft:
            return (self.path / PEFT_FILES[-1]).is_file()
        try:
            return GgufFile(self.path).header.metadata.get("general.type") == "adapter"
        except ModelError:
            return False


def _read(path: Path, most: int = -1) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return file.read(most)
    except OSError as error:
        raise LayerlineError(f"cannot read {path} ({error.strerror}): check the path") from None


def _write(path: Path, data: bytes) -> None:
    with replacing(path) as scratch, scratch.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """A new folder appears whole. In one that exists, only these files are replaced, once both have been written."""
    try:
        with TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
            for name, data in files.items():
                _write(Path(scratch, folder.name, name), data)
            for name in files if folder.exists() else [""]:
                shutil.move(Path(scratch, folder.name, name), folder / name)
    except OSError as error:
        raise LayerlineError(f"cannot write {folder} ({error.strerror}): make room, or choose another place") from None
