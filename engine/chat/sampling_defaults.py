"""The sampling settings that a model's file recommends, in its `general.sampling.*` keys."""

from contextlib import suppress

from ..errors import ModelError, RequestError
from ..graph.tensors import Header
from ..sampling.params import WHOLE_CONTEXT, Sampling

_KEYS = {  # by the field of `Sampling`. The keys for XTC, Mirostat and the samplers' order have no counterpart here.
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repeat_penalty": "general.sampling.penalty_repeat",
    "repeat_window": "general.sampling.penalty_last_n",
}
_NO_LIMIT = {"top_k": 0, "repeat_window": WHOLE_CONTEXT}  # the whole numbers, and what -1 stands for in each


def sampling_defaults(header: Header) -> dict[str, float]:
    """By field. A value of the wrong type, or one that no request could set, is left out."""
    defaults: dict[str, float] = {}
    for name, key in _KEYS.items():
        with suppress(ModelError, RequestError):
            if name in _NO_LIMIT:
                value = _NO_LIMIT[name] if (count := header.value(key, int)) == -1 else count
            else:
                value = float(f"{header.value(key, float):.7g}")  # 0.6, not the F32 that is nearest to it
            if not isinstance(value, bool):
                Sampling.of(**{name: value})
                defaults[name] = value
    return defaults
