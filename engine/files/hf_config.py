"""What conversion reads from a Hugging Face model's JSON settings, checked."""

from typing import Annotated, Any, Self, TypeVar

from pydantic import AliasChoices, BaseModel, Field, ValidationError, model_validator

from ..errors import ModelError

Count = Annotated[int, Field(gt=0, lt=2**31, strict=True)]
Positive = Annotated[float, Field(gt=0, lt=1e38)]  # fits a float32
Settings = TypeVar("Settings", bound=BaseModel)

ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}  # by model_type
# Conversion does not carry these over, so any other value would give wrong numbers in silence.
_USUAL_ROPE = {
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    "partial_rotary_factor": 1,
    "attention_factor": None,
    "mscale_all_dim": 0,
}


class Rope(BaseModel):
    rope_type: str = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: Positive | None = None
    original_max_position_embeddings: Count | None = None
    factor: Positive = 1.0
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


class Config(BaseModel):
    """config.json"""

    model_type: str
    num_hidden_layers: Count
    hidden_size: Count
    intermediate_size: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: str = "silu"
    rms_norm_eps: Positive
    max_position_embeddings: Count
    use_sliding_window: bool = True
    sliding_window: Count | None = None
    rope_theta: Positive = 10000.0
    rope_parameters: Rope | None = None  # as transformers 5 writes it
    rope_scaling: Rope | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_supported(cls, given: Any) -> Any:
        """Comes first, because another kind of model has other keys."""
        if not isinstance(given, dict):
            return given
        if isinstance(kind := given.get("model_type"), str) and kind not in ARCHITECTURES:
            raise ModelError(
                f"the architecture {kind!r} cannot be converted: use a GGUF file, or one of {', '.join(ARCHITECTURES)}"
            )
        if "quantization_config" in given:
            raise ModelError("the model is already quantized: convert the original weights, or use a GGUF file")
        return {key: value for key, value in given.items() if value is not None}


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


def parse_json(kind: type[Settings], text: bytes, name: str) -> Settings:
    try:
        return kind.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"{step}: " for step in first["loc"][:2])
        raise ModelError(f"{name} is malformed ({place}{first['msg']}): correct it, or download it again") from None
