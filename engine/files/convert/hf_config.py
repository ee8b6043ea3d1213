"""What conversion reads from a Hugging Face model's JSON settings, checked."""

import codecs
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AliasChoices, BaseModel, Field, ValidationError, model_validator

from ...errors import ModelError

Count = Annotated[int, Field(gt=0, lt=2**31, strict=True)]
Positive = Annotated[float, Field(gt=0, lt=1e38)]  # fits a float32
Setting = Annotated[float, Field(ge=0, lt=1e38)]
Settings = TypeVar("Settings", bound=BaseModel)

ARCHITECTURES = {  # by model_type
    "llama": "llama",
    "mistral": "llama",
    "mixtral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
    "bitnet": "bitnet",
}
SMOLVLM_TYPES = ("idefics3", "smolvlm")  # whose vision encoder is converted too
_SMOLVLM_TEXT_DEFAULTS = {"model_type": "llama", "num_attention_heads": 32, "rms_norm_eps": 1e-6}
_WITH_VISION = ("gemma3", "qwen3_5", "qwen3_5_moe")  # their text model is described under text_config
_QWEN35_DEFAULTS = {"partial_rotary_factor": 0.25, "head_dim": 256, "global_period": 4}
# What transformers assumes where a file is silent, as Gemma's own files are.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma3_text": {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "hidden_act": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "sliding_window": 4096,
        "global_period": 6,
    },
    "qwen3_moe": {"norm_topk_prob": False},
    "mixtral": {"rope_theta": 1e6},
    "bitnet": {"hidden_act": "relu2", "rope_theta": 5e5},
    "qwen3_5_text": _QWEN35_DEFAULTS,
    "qwen3_5_moe_text": _QWEN35_DEFAULTS,
}
# Conversion does not carry these over, so any other value would give wrong numbers in silence.
_USUAL_ROPE = {
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    "attention_factor": None,
    "extrapolation_factor": 1,
    "mscale_all_dim": 0,
}


class Rope(BaseModel):
    rope_type: str = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: Positive | None = None
    partial_rotary_factor: Positive | None = None
    original_max_position_embeddings: Count | None = None
    factor: Positive = 1.0
    attn_factor: Positive | None = None  # multiplies YaRN's magnitude
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0

    @model_validator(mode="before")
    @classmethod
    def _has_no_variant(cls, given: Any) -> Any:
        for key, usual in _USUAL_ROPE.items():
            if isinstance(given, dict) and given.get(key) not in (None, usual):
                raise ModelError(f"the RoPE setting {key} = {given[key]!r} is not supported: use another model")
        return given

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.rope_type in ("linear", "yarn", "llama3") and "factor" not in self.model_fields_set:
            raise ValueError("the scaling has no factor")
        if self.low_freq_factor >= self.high_freq_factor:
            raise ValueError("low_freq_factor is not below high_freq_factor")
        return self


class Ternary(BaseModel):
    """How a BitNet model's weights are stored: as they were trained (online), or packed four to a byte."""

    quantization_mode: Literal["online", "offline"] = "offline"
    linear_class: Literal["bitlinear", "autobitlinear"] = "bitlinear"
    use_rms_norm: Literal[False] = False
    modules_to_not_convert: list[Literal["lm_head"]] | None = None


def _any_of(*names: str, default: Any = None) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


class Config(BaseModel):
    """config.json, or its part on the text model"""

    model_type: str
    num_hidden_layers: Count
    hidden_size: Count
    intermediate_size: Count = Field(validation_alias=AliasChoices("intermediate_size", "moe_intermediate_size"))
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: str = _any_of("hidden_activation", "hidden_act", default="silu")
    rms_norm_eps: Positive
    max_position_embeddings: Count
    use_sliding_window: bool = True
    sliding_window: Count | None = None
    layer_types: list[str] | None = None
    global_period: Count = _any_of("sliding_window_pattern", "full_attention_interval", "global_period", default=1)
    rope_theta: Positive = 10000.0
    partial_rotary_factor: Positive = 1.0
    rope_parameters: Rope | None = None  # as transformers 5 writes it
    rope_scaling: Rope | None = None
    quantization_config: Ternary | None = None
    is_causal: Literal[True] = True
    # Experts
    num_experts: Count | None = _any_of("num_experts", "num_local_experts")
    num_experts_per_tok: Count = 2
    moe_intermediate_size: Count | None = None
    shared_expert_intermediate_size: Count | None = None
    norm_topk_prob: bool = True
    # Gemma
    local_rope: Rope | None = None
    rope_local_base_freq: Positive = 10000.0
    query_pre_attn_scalar: Positive | None = None
    final_logit_softcapping: Positive | None = None
    attn_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] = False
    # DeltaNet
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    linear_key_head_dim: Count = 128
    linear_conv_kernel_dim: Count = 4

    @model_validator(mode="before")
    @classmethod
    def _is_supported(cls, given: Any) -> Any:
        """Comes first, because another kind of model has other keys."""
        if not isinstance(given, dict):
            return given
        kind, quantization = given.get("model_type"), given.get("quantization_config")
        is_ternary = kind == "bitnet" and isinstance(quantization, dict) and quantization.get("quant_method") == kind
        if kind in _WITH_VISION and isinstance(given.get("text_config"), dict):
            kind = f"{kind}_text"
            given = given["text_config"] | {"model_type": kind}
        if kind in SMOLVLM_TYPES and isinstance(given.get("text_config"), dict):
            given = _SMOLVLM_TEXT_DEFAULTS | given["text_config"]
            if (kind := given["model_type"]) != "llama":
                raise ModelError(f"SmolVLM with a {kind!r} text model is not supported: use one that has a Llama")
        elif isinstance(kind, str) and kind not in (*ARCHITECTURES, *SMOLVLM_TYPES):
            known = ", ".join([*ARCHITECTURES, "bert", *SMOLVLM_TYPES])
            raise ModelError(f"the architecture {kind!r} cannot be converted: use a GGUF file, or one of {known}")
        elif kind in SMOLVLM_TYPES:
            raise ValueError("it has no text_config")
        if quantization is not None and not is_ternary:
            raise ModelError("the model is already quantized: convert the original weights, or use a GGUF file")
        if isinstance(ropes := given.get("rope_parameters"), dict) and "full_attention" in ropes:  # one per layer type
            given = given | {"rope_parameters": ropes["full_attention"], "local_rope": ropes.get("sliding_attention")}
        return _DEFAULTS.get(str(kind), {}) | {key: value for key, value in given.items() if value is not None}

    @property
    def architecture(self) -> str:
        name = ARCHITECTURES[self.model_type]
        return "bitnet-b1.58" if name == "bitnet" and self.hidden_act == "relu2" else name

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> Rope:
        """With nothing left unset."""
        given = self.rope_parameters or self.rope_scaling or Rope.model_validate({})
        usual = {
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor,
            "original_max_position_embeddings": self.max_position_embeddings,
        }
        return given.model_copy(update={key: getattr(given, key) or value for key, value in usual.items()})


class BertConfig(BaseModel):
    """config.json. The defaults are transformers' own."""

    architectures: list[str] | None = None
    vocab_size: Count = 30522
    num_hidden_layers: Count = 12
    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_attention_heads: Count = 12
    hidden_act: str = "gelu"
    layer_norm_eps: Positive = 1e-12
    max_position_embeddings: Count = 512
    type_vocab_size: Count = 2
    position_embedding_type: str = "absolute"
    is_decoder: bool = False
    id2label: dict[str, str] = {}
    quantization_config: None = None


class ModelType(BaseModel):
    """As much of config.json as says how to read the rest."""

    model_type: str


class AddedToken(BaseModel):
    content: str
    special: bool = False


class NamedTemplate(BaseModel):
    name: str
    template: str


class TokenizerConfig(BaseModel):
    """tokenizer_config.json"""

    add_bos_token: bool | None = None
    bos_token: str | AddedToken | None = None
    eos_token: str | AddedToken | None = None
    added_tokens_decoder: dict[int, AddedToken] = {}
    chat_template: str | list[NamedTemplate] | None = None


class GenerationConfig(BaseModel):
    """generation_config.json"""

    eos_token_id: int | list[int] | None = None
    temperature: Setting | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    top_p: Setting | None = None
    min_p: Setting | None = None
    repetition_penalty: Setting | None = None

    def sampling_keys(self) -> dict[str, float]:
        keys = {
            "temp": self.temperature,
            "top_k": self.top_k and max(self.top_k, 0),
            "top_p": self.top_p,
            "min_p": self.min_p,
            "penalty_repeat": self.repetition_penalty,
        }
        return {f"general.sampling.{key}": value for key, value in keys.items() if value is not None}


def parse_json(kind: type[Settings], text: bytes, name: str) -> Settings:
    try:
        return kind.model_validate_json(text.removeprefix(codecs.BOM_UTF8))
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"{step}: " for step in first["loc"][:2])
        raise ModelError(f"{name} is malformed ({place}{first['msg']}): correct it, or download it again") from None
