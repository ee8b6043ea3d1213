"""GGUF keys that change a model's maths in a way that no family implements. Each must be absent or neutral.

A key that only restates a tensor's shape is not listed, since every shape is checked and an unread tensor is an error.
"""

from collections.abc import Mapping

Neutral = Mapping[str, tuple[float | str, ...]]  # the values of each key that change nothing

_OFF, _UNSCALED = (0,), (0, 1)  # llama.cpp writes 0 for a scale that is not set


def without(keys: Neutral, *obeyed: str) -> Neutral:
    return {key: values for key, values in keys.items() if key not in obeyed}


FOR_ALL: Neutral = {
    "attention.max_alibi_bias": _OFF,
    "attention.clamp_kqv": _OFF,
    "attention.qk_clip": _OFF,
    "attention.output_scale": _UNSCALED,
    "attention.value_scale": _UNSCALED,
    "attention.temperature_scale": _OFF,
    "attention.shared_kv_layers": _OFF,
    "attention.rope_pattern": (True,),
    "attn_logit_softcapping": _OFF,
    "final_logit_sigmoid_capping": _OFF,
    "embedding_scale": _UNSCALED,
    "residual_scale": _UNSCALED,
    "swiglu_clamp": _OFF,
    "use_parallel_residual": (False,),
    "swin_norm": (False,),
    "rescale_every_n_layers": _OFF,
    "num_loops": _UNSCALED,
    "loop.count": _UNSCALED,
    "rope.scaling.alpha": _UNSCALED,
}

FOR_EXPERTS: Neutral = {
    "router_logit_softcapping": _OFF,
    "swiglu_clamp_exp": _OFF,
    "swiglu_clamp_shexp": _OFF,
}

FOR_CLAMPED_SILU: Neutral = {"swiglu_clamp_exp": (10,), "swiglu_clamp_shexp": (10,)}

FOR_PLAIN_GATING: Neutral = {
    "expert_gating_func": (0, 1, 3),  # unset, or a softmax before or after the choice, which come to the same
    "expert_weights_scale": _UNSCALED,
    "expert_weights_norm": (True,),
    "expert_group_count": _UNSCALED,
}

FOR_YARN: Neutral = {
    "rope.scaling.yarn_ext_factor": (1, -1),
    "rope.scaling.yarn_log_multiplier": _OFF,
}
