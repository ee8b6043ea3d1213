"""Writes a trained adapter, as llama.cpp's GGUF file or as PEFT's folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save

from ...arrays import Floats
from ...graph.formats import F32
from ...graph.tensors import Tensor
from ...models import Family
from ..convert.hf_tensors import in_gguf_order
from ..gguf.writing import fill_gguf
from . import peft_layout
from .base_model import FINGERPRINT_KEY, NAME_KEY


class TrainedAdapter(NamedTuple):
    family: Family
    matrices: Mapping[str, tuple[Floats, Floats]]  # by weight: A, [rank, inputs], and B, [outputs, rank]
    alpha: float
    base_name: str
    base_fingerprint: str

    @property
    def _base(self) -> dict[str, str]:
        return {NAME_KEY: self.base_name, FINGERPRINT_KEY: self.base_fingerprint}

    def write_gguf(self, path: Path) -> None:
        arrays = {
            f"{name}.lora_{half}": one
            for name, pair in self.matrices.items()
            for half, one in zip("ab", pair, strict=True)
        }
        metadata = {"general.architecture": self.family.architecture, "general.type": "adapter", "adapter.type": "lora"}
        metadata |= {"adapter.lora.alpha": float(self.alpha), "general.base_model.count": 1, **self._base}
        tensors = [Tensor(name, F32, array.shape[::-1]) for name, array in arrays.items()]
        fill_gguf(path, metadata, tensors, lambda tensor: [arrays[tensor.name]], lambda done, total: None)

    def write_peft(self, folder: Path) -> None:
        config, arrays, modules = peft_layout.config_of(self.family), {}, list[str]()
        for name, (a, b) in self.matrices.items():
            modules.append(module := peft_layout.module_of(self.family, name))
            if ".ssm_out." in name:  # conversion reorders its inputs, and the outputs of the rest
                a = a[
                    :, np.argsort(in_gguf_order(config, name, module, np.arange(a.shape[1], dtype=np.float32)[None])[0])
                ]
            else:
                b = b[
                    np.argsort(in_gguf_order(config, name, module, np.arange(len(b), dtype=np.float32)[:, None])[:, 0])
                ]
            for half, matrix in (("A", a), ("B", b)):
                arrays[f"{peft_layout.PREFIX}{module}.lora_{half}.weight"] = np.ascontiguousarray(matrix)
        settings = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": self.base_name,
            "r": len(next(iter(self.matrices.values()))[0]),
            "lora_alpha": self.alpha,
            "target_modules": sorted({module.split(".", 3)[3] for module in modules}),
        }
        (folder / peft_layout.CONFIG_FILE).write_text(json.dumps(settings, indent=2) + "\n")
        (folder / peft_layout.WEIGHTS_FILE).write_bytes(save(arrays, {"format": "pt", **self._base}))
