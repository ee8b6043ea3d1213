"""The flags that stand for a model's keys in the fleet file."""

from dataclasses import dataclass
from typing import Annotated

from typer import Option


@dataclass(frozen=True)
class CacheFlags:
    """Each is a key of a model in the fleet YAML, and outranks it."""

    kv_quant: Annotated[str | None, Option(help="Compress the cache: q8_0, q4_0, turbo:2, turbo:3 or turbo:4.")] = None
    attention: Annotated[str | None, Option(help="sinks:64,4096 streams without end, in fixed memory.")] = None
    expert_cache: Annotated[
        str | None, Option(metavar="SIZE", help="Of experts in each stage; the rest stay on disk.")
    ] = None
    lora: Annotated[list[str] | None, Option(metavar="PATH[:SCALE]", help="A GGUF adapter, or a PEFT folder.")] = None


@dataclass(frozen=True)
class FeatureFlags(CacheFlags):
    kv_offload: Annotated[str | None, Option(metavar="SIZE", help="Host memory in each stage, for cached pages.")] = (
        None
    )
    draft: Annotated[
        str | None,
        Option(metavar="auto|none|ngram|MODEL", help="Where draft tokens come from. Default: auto, but none in bench."),
    ] = None
    draft_backend: Annotated[str | None, Option(help="For a draft model. Default: the best.")] = None
    mmproj: Annotated[
        str | None, Option(metavar="FILE|none", help="The image encoder. Default: the one that comes with the model.")
    ] = None
    image_tokens: Annotated[
        int | None, Option(min=1, help="The most that one image takes, if the encoder takes any size.")
    ] = None
