"""OpenAI's gpt-oss. Its biases and its learned attention sinks are found by their tensors."""

from ..features import Features
from ..graph.ops import Activation
from ..graph.rope import Rope
from ..graph.tensors import Header
from .transformer import Transformer


class GptOss(Transformer):
    # As OpenAI's code has it. llama.cpp rounds the ends of YaRN's ramp, whatever the file says.
    usual_rope = Rope(0, 150000.0, half_split=True, factor=32.0, yarn_context=4096, rounds_ramp=False)
    has_sliding_window = True
    local_period = 2
    activation = Activation.CLAMPED_SWIGLU
    ffn_norm = "post_attention_norm"
    other_names = (("attn_output", "attn_out"), ("sinks.weight", "sinks"), ("post_attention_norm", "ffn_norm"))

    def __init__(self, header: Header, features: Features) -> None:
        super().__init__(header, features)
        self.require(not self.find("blk.0.ffn_gate_up_exps.weight"), "its experts' gate and up rows are interleaved")
