"""A Hugging Face model folder: its settings and safetensors."""

from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path, PurePath

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, which safetensors asks for by name)
import numpy as np
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open

from ...arrays import Floats
from ...errors import ModelError
from .hf_config import BertConfig, Config, ModelType, Settings, parse_json

WEIGHT_FILES = "model*.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
Shapes = dict[str, tuple[int, ...]]  # by Hugging Face name, in NumPy order

_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


class _Index(BaseModel):
    weight_map: dict[str, str] = {}  # tensor -> file


def read_safetensors(path: Path) -> dict[str, Floats]:
    """All of a small file."""
    try:
        with safe_open(path, "np") as tensors:
            return {name: tensors.get_tensor(name).astype(np.float32) for name in tensors.keys()}  # noqa: SIM118
    except (SafetensorError, OSError, TypeError) as error:
        raise ModelError(f"cannot read {path} ({error}): download it again") from None


class Folder(ABC):
    """All but the weights, here or on the Hub."""

    path: PurePath
    shapes: Shapes

    @abstractmethod
    def read(self, name: str) -> bytes | None: ...

    def settings(self, kind: type[Settings], name: str) -> Settings:
        """A missing file has no settings."""
        text = self.read(name)
        return parse_json(kind, b"{}" if text is None else text, str(self.path / name))

    @cached_property
    def config(self) -> Config | BertConfig:
        if self.settings(ModelType, "config.json").model_type == "bert":
            return self.settings(BertConfig, "config.json")
        return self.settings(Config, "config.json")


class HfFolder(Folder):
    def __init__(self, path: Path) -> None:
        self.path = path
        if not (path / "config.json").is_file():
            raise ModelError(f"{path} has no config.json: give a .gguf file, or a Hugging Face model folder")
        types = (*_FLOAT_TYPES, "U8") if self.config.quantization_config else _FLOAT_TYPES
        self._files: dict[str, Path] = {}
        self.shapes = {}
        for file in sorted(path.glob(WEIGHT_FILES)):
            try:
                with safe_open(file, "np") as tensors:
                    for name in tensors.keys():  # noqa: SIM118  (not a dict)
                        tensor = tensors.get_slice(name)
                        if tensor.get_dtype() not in types and not name.endswith("position_ids"):  # which BERT saves
                            raise ModelError(f"{file} stores {name} as {tensor.get_dtype()}: use unquantized weights")
                        self._files[name], self.shapes[name] = file, tuple(tensor.get_shape())
            except (SafetensorError, OSError) as error:
                raise ModelError(f"cannot read {file} ({error}): download it again") from None
        if not self._files:
            raise ModelError(f"{path} has no model.safetensors: give a .gguf file, or a folder with safetensors")
        # Some tensors are optional, so the loss of the file that holds them would otherwise go unnoticed.
        for name, file in self.settings(_Index, WEIGHT_INDEX).weight_map.items():
            if name not in self._files and not (path / file).is_file():
                raise ModelError(f"{path} lacks {file}: download it again")

    def read(self, name: str) -> bytes | None:
        try:
            return Path(self.path, name).read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise ModelError(f"cannot read {self.path / name} ({error.strerror}): check its permissions") from None

    def rows(self, name: str, start: int, stop: int) -> Floats:
        # Opened for each piece, so that the mapped pages do not pile up.
        with safe_open(self._files[name], "np") as tensors:
            return tensors.get_slice(name)[start:stop].astype(np.float32)
