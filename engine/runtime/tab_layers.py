"""Which layers a browser's tab cannot hold. It has no CPU backend behind it, so it must run each one whole."""

from ..backends.webgpu.gpu import LEAST_BINDING_BYTES
from ..backends.webgpu.lowering import can_lower, largest_buffer_bytes
from ..models import Family

TAB_LABELS = {"kind": "tab"}  # for fleet rules. The tab has no say in them


def declined_layers(family: Family, binding_bytes: int = LEAST_BINDING_BYTES) -> dict[int, str]:
    """With the reason and a remedy. The first has the embedding and any image encoder, and the last the head."""
    embedding, *layers, head = family.parts(range(family.layers))
    encoders = family.projector.programs if family.projector else {}
    layers[0] = [*embedding, *(op for program in encoders for op in program.ops), *layers[0]]
    layers[-1] = [*layers[-1], *head]
    declined = {
        index: f"WebGPU lacks this model's {type(op).__name__} ops in their format: "
        "use a K or legacy quantization and an F16 cache"
        for index, ops in enumerate(layers)
        if (op := next((op for op in ops if not can_lower(op)), None))
    }
    if any(largest_buffer_bytes(program, limits) > binding_bytes for program, limits in encoders.items()):
        declined.setdefault(0, "the image encoder needs a larger buffer than the GPU binds: lower image_tokens")
    return declined
