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
    policy = _with_models(config, [source] if source else [])
    if not policy.models:
        raise LayerlineError("there is no model to serve: give --model, or list models in --config")
    return _with_flags(policy, policy.models[:1] if source and alone else policy.models, context, chat_template)


def policy_of_models(
    config: Path | None, sources: Sequence[str], context: int | None, chat_template: Path | None
) -> Policy:
    """As `policy_for`, with any number of models, or none."""
    policy = _with_models(config, sources)
    if not policy.models and (context or chat_template):
        raise LayerlineError("--context and --chat-template are for the models that you name: name one")
    return _with_flags(policy, policy.models, context, chat_template)


def _with_models(config: Path | None, sources: Sequence[str]) -> Policy:
    policy = Policy()
    if config:
        from ...coordinator.config.load import load_policy

        policy = load_policy(config)
    first, rest = [], list(policy.models)
    for source in dict.fromkeys(sources):
        listed = [model for model in rest if model_name(source) in (model.name, model_name(model.source))]
        entry = listed[0] if listed else ModelPolicy(source=source)
        first.append(entry if entry.name == source else entry.model_copy(update={"source": source}))
        rest = [model for model in rest if model not in listed[:1]]
    return policy.model_copy(update={"models": (*first, *rest)})


def _with_flags(
    policy: Policy, models: Sequence[ModelPolicy], context: int | None, chat_template: Path | None
) -> Policy:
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
