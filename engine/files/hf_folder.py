"""A Hugging Face model folder: its JSON files and safetensors."""

import json
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, which safetensors asks for by name)
import numpy as np
from safetensors import SafetensorError, safe_open

from ..errors import ModelError
from ..tensors import Floats


class HfFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = self.json("config.json")
        self._files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}  # NumPy order
        for file in sorted(path.glob("model*.safetensors")):
            try:
                with safe_open(file, "np") as tensors:
                    for name in tensors.keys():  # noqa: SIM118  (not a dict)
                        self._files[name], self.shapes[name] = file, tuple(tensors.get_slice(name).get_shape())
            except (SafetensorError, OSError) as error:
                raise ModelError(f"cannot read {file} ({error}): download it again") from None
        if not self._files:
            raise ModelError(f"{path} has no model.safetensors: give a .gguf file, or a folder with safetensors")

    def json(self, name: str, required: bool = True) -> dict[str, Any]:
        path = self.path / name
        if not path.is_file():
            if required:
                raise ModelError(f"{self.path} has no {name}: give a .gguf file, or a Hugging Face model folder")
            return {}
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, OSError) as error:
            raise ModelError(f"cannot read {path} ({error}): download it again") from None
        if not isinstance(content, dict):
            raise ModelError(f"{path} is not a JSON object: download it again")
        return content

    def setting(self, key: str, default: Any = None) -> Any:
        value = self.config.get(key)
        if value is None and default is None:
            raise ModelError(f"{self.path / 'config.json'} has no {key}: download it again")
        return default if value is None else value

    def rows(self, name: str, start: int, stop: int) -> Floats:
        # Opened for each piece, so that the mapped pages do not pile up.
        with safe_open(self._files[name], "np") as tensors:
            return tensors.get_slice(name)[start:stop].astype(np.float32)
