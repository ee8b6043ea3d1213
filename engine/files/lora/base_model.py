"""What an adapter records of the model that it was trained on."""

from collections.abc import Mapping
from pathlib import Path

import xxhash
from ml_dtypes import bfloat16

from ...errors import ModelError
from ...graph.tensors import TensorSource, read_floats
from ...models import Family

NAME_KEY, FINGERPRINT_KEY = "general.base_model.0.name", "layerline.base_model.fingerprint"
_VERSION = "1:"


def fingerprint(family: Family, weights: TensorSource) -> str:
    """A digest of the first norm of each layer. Quantizing leaves those alone, and a full fine-tune does not."""
    digest = xxhash.xxh3_64()
    for norm in filter(None, (family.find(f"blk.{index}.attn_norm.weight") for index in range(family.layers))):
        digest.update(read_floats(weights, norm).astype(bfloat16).tobytes())
    return _VERSION + digest.hexdigest()


def check_base(path: Path, recorded: Mapping[str, object], family: Family, weights: TensorSource | None) -> None:
    """Other tools' adapters have no fingerprint, and only their shapes can be checked."""
    mark = str(recorded.get(FINGERPRINT_KEY, ""))
    if weights and mark.startswith(_VERSION) and mark != fingerprint(family, weights):
        own = family.header.metadata.get("general.name", "this model")
        raise ModelError(
            f"{path} was trained on {str(recorded.get(NAME_KEY))[:200]}, whose weights are not those of "
            f"{str(own)[:200]}: use that model, in any quantization"
        )
