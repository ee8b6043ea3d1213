"""Combines --config with the flags that name a model."""

from pathlib import Path

from ..coordinator.policy import ModelPolicy, Policy
from ..engine.errors import LayerlineError
from ..engine.files.sources import model_name


def policy_for(
    config: Path | None, source: str | None, context: int | None, chat_template: Path | None = None, alone: bool = False
) -> Policy:
    """A model that the file lists too keeps its settings. With `alone`, the file's other models are left out."""
    policy = Policy()
    if config:
        from ..coordinator.policy_file import load_policy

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
    if context:
        if any(model.cache_tokens and model.cache_tokens < context for model in models):
            raise LayerlineError("--context is more than the policy's cache_tokens: lower it, or raise cache_tokens")
        models = [model.model_copy(update={"context": context}) for model in models]
    if chat_template:
        models = [model.model_copy(update={"chat_template": chat_template}) for model in models]
    return policy.model_copy(update={"models": tuple(models)})
