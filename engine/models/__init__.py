"""Model families, looked up by the file's `general.architecture`."""

from ..errors import ModelError
from ..tensors import Header
from .family import Family
from .llama import Llama
from .qwen import Qwen2, Qwen3

FAMILIES: dict[str, type[Family]] = {"llama": Llama, "qwen2": Qwen2, "qwen3": Qwen3}


def load_family(header: Header) -> Family:
    """Checks every tensor that the model needs, so that no kernel meets a shape it was not told of."""
    architecture = header.value("general.architecture", str)
    if architecture not in FAMILIES:
        raise ModelError(f"the architecture {architecture!r} is not supported: use a {' or '.join(FAMILIES)} model")
    family = FAMILIES[architecture](header)
    used = {tensor.name for tensor in family.program(range(family.layers)).tensors}
    # A tensor that no op reads would mean a variant of the family, and silently wrong answers.
    if unused := sorted(set(header.tensors) - used):
        raise ModelError(
            f"the model has a tensor, {unused[0]!r}, that Layerline's {architecture} does not know: use another model"
        )
    return family
