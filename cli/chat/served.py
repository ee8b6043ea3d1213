"""Which of a coordinator's models to talk to, and waiting for it."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from ...client import Client
from ...engine.errors import RequestError, UnavailableError
from ..output import note

QUIET_SECONDS = 2.0  # a wait shorter than this needs no explanation
_POLL_SECONDS = 0.02

ModelStatus = dict[str, Any]


def model_called(models: Sequence[ModelStatus], name: str) -> ModelStatus | None:
    """With no name, the only one or the default. The coordinator itself answers for an alias, or a wrong name."""
    if not name:
        return models[0] if len(models) == 1 else next((model for model in models if model.get("is_default")), None)
    spellings = (name, f"{name}:latest")
    return next((model for one in spellings for model in models if one in (model["name"], *model["adapters"])), None)


def chat_models(models: Sequence[ModelStatus]) -> dict[str, str]:
    """The state of each name that may write text. A model that has not been opened has no capabilities yet."""
    writers = (model for model in models if "completion" in (model["capabilities"] or ["completion"]))
    return {name: model["state"] for model in writers for name in (model["name"], *model["adapters"])}


def wait_until_ready(client: Client, name: str, check: Callable[[], bool]) -> None:
    """Returns early if the model is unknown or unloaded, or `check` says that waiting for workers is pointless."""
    last_said, said = time.monotonic(), ""
    while True:
        status = client.status()
        model = model_called(status["models"], name)
        if model is None or model["ready"]:
            return
        if model["state"] == "unloaded":
            note(f"{model['name']} will be loaded for the first answer, which takes longer.")
            return
        if model["state"] == "failed":
            raise UnavailableError(model["detail"])
        is_measuring = any(worker["state"] == "measuring" for worker in status["workers"])
        if not check() and model["state"] == "waiting" and not is_measuring:
            return
        progress = "; ".join(f"{w['name']}: {w['detail']}" for w in status["workers"] if w["state"] == "loading")
        if progress not in ("", said) and time.monotonic() - last_said > QUIET_SECONDS:
            last_said, said = time.monotonic(), progress
            note(progress)
        time.sleep(_POLL_SECONDS)


def prepare_model(client: Client, name: str, has_images: bool) -> None:
    """Waits for it, and refuses one that cannot do the job, before anything is typed."""
    deadline = time.monotonic() + QUIET_SECONDS  # workers started a moment ago are still on their way
    wait_until_ready(client, name, lambda: time.monotonic() < deadline)
    if (model := model_called(client.status()["models"], name)) and model["capabilities"]:
        require_abilities(model["name"], model["capabilities"], has_images)


def require_abilities(name: str, capabilities: Sequence[str], has_images: bool = False) -> None:
    """Before anything is loaded, or typed."""
    if "completion" not in capabilities:
        work, route = ("scores documents", "rerank") if "rerank" in capabilities else ("gives embeddings", "embeddings")
        raise RequestError(
            f"{name} {work}, and writes no text: choose another model, or use a coordinator's /v1/{route}"
        )
    if has_images and "vision" not in capabilities:
        raise RequestError(f"{name} reads text only: leave --image out, or use a model with an image encoder (mmproj)")
