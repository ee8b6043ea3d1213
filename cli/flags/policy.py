"""Combines --config with the flags that name a model."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import ValidationError

from ...coordinator.config.schema import ModelPolicy, Policy
from ...engine.errors import LayerlineError
from ...engine.files.sources import model_name
from .features import CacheFlags


def policy_for(
    config: Path | None, source: str | None, context: int | None, chat_template: Path | None = None, alone: bool = False
) -> Policy:
    """A model that the file lists too keeps its settings. With `alone`, the file's other models are left out."""
    policy = Policy()
    if config:
        from ...coordinator.config.load import load_policy

        policy = load_policy(config)
    models = list(policy.models)
    if source:
        listed = [model for model in models if model_name(source) in (model.name, model_name(model.source))]
        entry = listed[0] if listed else ModelPolicy(source=source)
        if entry.name != source:
            entry = entry.model_copy(update={"source": source})
        models = [entry] if alone else [entry, *(model for model in models if model not in listed[:1])]
    if not models:
        raise LayerlineError("there is no model to serve: give --model, or list models in --config")
    if context and any(model.cache_tokens and model.cache_tokens < context for model in models):
        raise LayerlineError("--context is more than the policy's cache_tokens: lower it, or raise cache_tokens")
    return _overridden(policy, models, {"context": context, "chat_template": chat_template})


def with_features(policy: Policy, flags: CacheFlags) -> Policy:
    """For a policy of one model."""
    return _overridden(policy, policy.models[:1], vars(flags))


def _overridden(policy: Policy, models: Sequence[ModelPolicy], flags: Mapping[str, object]) -> Policy:
    """The result is checked as if the fleet file had said it all."""
    given = {name: value for name, value in flags.items() if value}
    try:
        entries = [ModelPolicy.model_validate(model.model_dump(round_trip=True) | given) for model in models]
        return Policy.model_validate(dict(policy) | {"models": tuple(entries)})
    except ValidationError as error:
        first = error.errors()[0]
        flag = "".join(f"--{str(key).replace('_', '-')}: " for key in first["loc"][:1])
        raise LayerlineError(flag + first["msg"].removeprefix("Value error, ")) from None
