"""A model whose draft head is often right, although its weights are random."""

from dataclasses import replace

import numpy as np
from layerline.engine.files.synthetic.model import write_synthetic
from layerline.engine.graph.formats import F32

from conftest import TINY_HYBRID

from .changed_files import rewritten

LAYERS = 16


def write_predictable(folder, is_beside):
    """Its layers add little, so a token depends mostly on the one before. The head passes that one's embedding on."""

    def change(metadata, arrays):
        for name, values in arrays.items():
            values *= 0.002 if name.endswith(("attn_output.weight", "ssm_out.weight", "ffn_down.weight")) else 1
            values[:] = 1 if name.endswith(("output_norm.weight", "enorm.weight", "head_norm.weight")) else values
        arrays["output.weight"] *= 8
        arrays[f"blk.{LAYERS}.nextn.eh_proj.weight"][:] = np.eye(TINY_HYBRID.width, 2 * TINY_HYBRID.width)

    def keeping(is_heads):
        def keep(metadata, arrays):
            for name in [name for name in arrays if name.startswith(f"blk.{LAYERS}.") != is_heads]:
                del arrays[name]

        return keep

    write_synthetic(folder / "random.gguf", replace(TINY_HYBRID, layers=LAYERS, draft_blocks=1), F32)
    whole = rewritten(folder / "random.gguf", folder / "whole.gguf", change)
    if not is_beside:
        return whole
    rewritten(whole, folder / "mtp-model.gguf", keeping(True))
    return rewritten(whole, folder / "model.gguf", keeping(False))
