"""Model families, looked up by the file's `general.architecture`."""

from ..errors import ModelError
from ..features import Features
from ..graph.tensors import Header
from .bitnet import BitNet, BitNet158
from .family import Family
from .gemma3 import Gemma3
from .llama import Llama
from .qwen import Qwen2, Qwen3
from .qwen35 import Qwen35

FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3moe": Qwen3,
    "qwen35": Qwen35,
    "qwen35moe": Qwen35,
    "gemma3": Gemma3,
    "bitnet": BitNet,
    "bitnet-b1.58": BitNet158,
    "bitnet-25": BitNet158,
}


def load_family(header: Header, features: Features | None = None) -> Family:
    """Checks every tensor that the model needs, so that no kernel meets a shape it was not told of."""
    architecture = header.value("general.architecture", str)
    if architecture not in FAMILIES:
        raise ModelError(f"the architecture {architecture!r} is not supported: use one of {', '.join(FAMILIES)}")
    family = FAMILIES[architecture](header, features or Features())
    family.require_neutral(family.neutral_keys())
    used = {tensor.name for tensor in family.program(range(family.layers)).tensors}
    # A tensor that no op reads would mean a variant of the family, and silently wrong answers.
    if unused := sorted(name for name in set(header.tensors) - used if not family.skips(name)):
        raise ModelError(
            f"the model has a tensor, {unused[0]!r}, that Layerline's {architecture} does not know: use another model"
        )
    return family
