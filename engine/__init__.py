"""The engine computes and knows no network.

from layerline.engine import Model, list_devices

print(list_devices())
with Model("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
    print(model.generate("Why is the sky blue?").text)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import LayerlineError
from .requests.outputs import Completion
from .sampling.params import Sampling

if TYPE_CHECKING:
    from .backends.detect import list_devices
    from .features import Features, Lora
    from .model import Model

__all__ = ["Completion", "Features", "LayerlineError", "Lora", "Model", "Sampling", "list_devices"]

# Imported on first use, so that clients and `--help` do not pay for NumPy.
_LAZY_MODULES = {"Model": ".model", "Features": ".features", "Lora": ".features", "list_devices": ".backends.detect"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name], __name__), name)
