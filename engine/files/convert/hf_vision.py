"""SmolVLM's vision encoder and projector, as the keys and tensors of an mmproj file."""

from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field

from ...errors import ModelError
from .hf_config import SMOLVLM_TYPES, Count, ModelType, Positive, Setting
from .hf_folder import Folder
from .hf_keys import Keys, require
from .hf_tensors import Listing, Recipe, affine, check_depth, listed_recipes

_ENCODER, _PROJECTOR = "model.vision_model.", "model.connector."


class _Encoder(BaseModel):
    """The defaults are transformers' own. SmolVLM2's files rely on them."""

    hidden_size: Count = 1152
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 16
    image_size: Count = 224
    patch_size: Count = 32
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: Positive = 1e-6


class _Config(BaseModel):
    """config.json"""

    vision_config: _Encoder = _Encoder()
    scale_factor: Count = 2  # this many patches each way become one row


class _Size(BaseModel):
    longest_edge: Count


class _Preprocessor(BaseModel):
    """preprocessor_config.json"""

    image_mean: Annotated[list[Setting], Field(min_length=3, max_length=3)] = [0.5] * 3
    image_std: Annotated[list[Positive], Field(min_length=3, max_length=3)] = [0.5] * 3
    size: _Size = _Size(longest_edge=4 * 364)
    do_image_splitting: bool = True


class _Processor(BaseModel):
    """processor_config.json, where transformers 5 keeps the above"""

    image_processor: _Preprocessor | None = None


def has_vision(folder: Folder) -> bool:
    """Whether it has an encoder that can be converted."""
    return folder.settings(ModelType, "config.json").model_type in SMOLVLM_TYPES


def vision_keys(folder: Folder) -> Keys:
    config, images = folder.settings(_Config, "config.json"), _preprocessor(folder)
    encoder = config.vision_config
    require(encoder.hidden_act == "gelu_pytorch_tanh", f"the vision encoder's activation {encoder.hidden_act!r}")
    keys = {
        "projection_dim": folder.config.hidden_size,
        "image_size": encoder.image_size,
        "patch_size": encoder.patch_size,
        "embedding_length": encoder.hidden_size,
        "feed_forward_length": encoder.intermediate_size,
        "block_count": encoder.num_hidden_layers,
        "attention.head_count": encoder.num_attention_heads,
        "attention.layer_norm_epsilon": encoder.layer_norm_eps,
        "image_mean": np.array(images.image_mean, np.float32),
        "image_std": np.array(images.image_std, np.float32),
        "projector.scale_factor": config.scale_factor,
        "preproc_image_size": images.size.longest_edge if images.do_image_splitting else encoder.image_size,
    }
    kind = {"clip.has_vision_encoder": True, "clip.projector_type": "idefics3", "clip.use_gelu": True}
    return kind | {f"clip.vision.{key}": value for key, value in keys.items()}


def vision_recipes(folder: Folder) -> dict[str, Recipe]:
    config = folder.settings(_Config, "config.json")
    encoder = config.vision_config
    check_depth(encoder.num_hidden_layers, folder.shapes)
    width, inner, patch = encoder.hidden_size, encoder.intermediate_size, encoder.patch_size
    patches, joined = (encoder.image_size // patch) ** 2, width * config.scale_factor**2
    listing: Listing = {
        **affine("v.patch_embd", f"{_ENCODER}embeddings.patch_embedding", width, 3, patch, patch),
        "v.position_embd.weight": (f"{_ENCODER}embeddings.position_embedding.weight", (patches, width)),
    }
    layer = {
        "ln1": ("layer_norm1", width),
        **{f"attn_{part}": (f"self_attn.{part}_proj", width, width) for part in ("q", "k", "v", "out")},
        "ln2": ("layer_norm2", width),
        "ffn_up": ("mlp.fc1", inner, width),
        "ffn_down": ("mlp.fc2", width, inner),
    }
    for index in range(encoder.num_hidden_layers):
        for role, (origin, *shape) in layer.items():
            listing |= affine(f"v.blk.{index}.{role}", f"{_ENCODER}encoder.layers.{index}.{origin}", *shape)
    listing |= affine("v.post_ln", f"{_ENCODER}post_layernorm", width)
    listing["mm.model.fc.weight"] = f"{_PROJECTOR}modality_projection.proj.weight", (folder.config.hidden_size, joined)
    names = {name: name for name in folder.shapes if name.startswith((_ENCODER, _PROJECTOR))}
    return listed_recipes(listing, folder.shapes, names)


def _preprocessor(folder: Folder) -> _Preprocessor:
    if nested := folder.settings(_Processor, "processor_config.json").image_processor:
        return nested
    if folder.read("preprocessor_config.json") is None:
        raise ModelError(f"{folder.path} has no preprocessor_config.json: download it again")
    return folder.settings(_Preprocessor, "preprocessor_config.json")
