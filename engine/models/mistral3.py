"""Ministral 3 and Devstral 2: Llama, with queries that grow with the position."""

from dataclasses import replace

from ..errors import ModelError
from ..features import Features
from ..graph.rope import yarn_magnitude
from ..graph.tensors import Header
from .llama import Llama
from .unsupported import Neutral, without

_YARN_SLOPE, _TEMPERATURE = "rope.scaling.yarn_log_multiplier", "attention.temperature_scale"


class Mistral3(Llama):
    def __init__(self, header: Header, features: Features) -> None:
        super().__init__(header, features)
        if self.rope.yarn_context:
            divisor = yarn_magnitude(self.rope.factor, 0.1 * self.positive_or(_YARN_SLOPE, 0.0))
            self.rope = replace(self.rope, attention_factor=self.rope.attention_factor / divisor)
        if temperature := self.positive_or(_TEMPERATURE, 0.0):
            original = self.count("rope.scaling.original_context_length", self.trained_context)
            if self.sinks and self.sinks.last_place >= original:
                raise ModelError(f"the sinks and window exceed this model's original context: use {original} or less")
            if not self.sinks:  # with them, no query counts as later than that
                self.rope = replace(self.rope, temperature=temperature, original_context=original)

    def neutral_keys(self) -> Neutral:
        return {**without(super().neutral_keys(), _YARN_SLOPE, _TEMPERATURE), "rope.scaling.mscale": (1,)}
