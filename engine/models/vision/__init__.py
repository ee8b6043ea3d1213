"""Image encoders, looked up by the `projector_type` of an mmproj file, or by the architecture of Ollama's file."""

from ...errors import ModelError
from ...features import NO_PROJECTOR, Features
from ...graph.tensors import Header
from .gemma4 import Gemma4Unified, Gemma4Vision
from .projector import Projector, is_encoders
from .qwen3vl import Qwen3VlMerger
from .siglip import Gemma3Vision, Idefics3

PROJECTORS: dict[str, type[Projector]] = {
    "idefics3": Idefics3,
    "gemma3": Gemma3Vision,
    "gemma4v": Gemma4Vision,
    "gemma4uv": Gemma4Unified,
    "qwen3vl_merger": Qwen3VlMerger,
}


def with_projector(model: Header, mmproj: Header) -> Header:
    """One header for both files. The mmproj's encoder takes the place of any that the model has."""
    if not any(map(is_encoders, mmproj.tensors)) or mmproj.metadata.get("general.architecture") != "clip":
        raise ModelError("the mmproj file holds no image encoder: give the one that was published with the model")
    tensors = {name: tensor for name, tensor in model.tensors.items() if not is_encoders(name)}
    tensors |= {name: tensor for name, tensor in mmproj.tensors.items() if is_encoders(name)}
    keys = {key: value for key, value in mmproj.metadata.items() if key.startswith("clip.")}
    return Header({**model.metadata, **keys}, tensors)


def load_projector(header: Header, features: Features, text_width: int) -> tuple[Projector | None, str]:
    """Or why the model cannot see. That is an error only if its user has named an mmproj file.

    `text_width` is 0 for a model that takes no images in any case.
    """
    if features.mmproj == NO_PROJECTOR:
        return None, f"its mmproj is set to {NO_PROJECTOR}"
    if not any(map(is_encoders, header.tensors)):
        return None, (
            "it has no mmproj file; `layerline pull` fetches the one that a vision model comes with, "
            "and a running coordinator must then be restarted"
        )
    try:
        if features.sinks or not text_width:
            raise ModelError("images need full attention and a model that writes text: leave mmproj or attention out")
        return _kind_of(header)(header, text_width, features.image_tokens).checked(), ""
    except ModelError as error:
        if features.mmproj:
            raise
        return None, str(error)


def _kind_of(header: Header) -> type[Projector]:
    architecture = header.value("general.architecture", str)
    suitable = {name: kind for name, kind in PROJECTORS.items() if architecture in kind.text_models}
    name = header.value("clip.vision.projector_type", str, header.value("clip.projector_type", str, ""))
    if not name and suitable:  # in Ollama's file
        name = "gemma4uv" if "v.patch_norm.1.weight" in header.tensors else next(iter(suitable))
    if name not in suitable:
        raise ModelError(
            f"an image encoder of type {name[:40] or 'unknown'} cannot be run with {architecture}: "
            "use another model, or the mmproj file that was published with this one"
        )
    return suitable[name]
