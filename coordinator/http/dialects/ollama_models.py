"""Ollama's routes that describe the server, and list and pull its models."""

import hashlib
from contextlib import aclosing
from datetime import UTC, datetime, timedelta
from typing import Annotated

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import BeforeValidator, Field

from ....engine.errors import RequestError
from ....engine.files.sources import is_repo_name
from ....engine.units import parse_duration
from ...allowed_models import AllowedModels
from ...serving.admission import load, unload
from ...serving.deployment import Deployment
from ..auth import refusal_of_admin
from ..bodies import Body, body_of
from ..callers import models_of
from ..framing import Json
from ..model_facts import ModelFacts
from ..responses import Deferred, EventStream, json_response

router = APIRouter()

_API_VERSION = "0.12.11"  # clients choose features by Ollama's version, and this is the first with logprobs
_NEVER = "2999-01-01T00:00:00Z"


KeepAlive = Annotated[float, Field(allow_inf_nan=True), BeforeValidator(parse_duration)] | None  # in seconds


class _ShowBody(Body):
    name: str = Field(default="", max_length=1024)  # the older spelling of `model`


class _PullBody(_ShowBody):
    stream: bool = True


def keep_for(deployment: Deployment, seconds: float | None) -> None:
    """The latest request decides, as in Ollama. Only the fleet file can pin a model."""
    deployment.residency.asked_keep_alive = seconds
    deployment.touch()


def served_name(allowed: AllowedModels, name: str) -> str:
    return name if name in allowed.names() else name.removesuffix(":latest")


def load_or_unload(deployment: Deployment, keep_alive: float | None, reply: Json) -> Response:
    """With nothing to answer, that is all that a client asks for."""

    async def work(_: EventStream) -> Response:
        if keep_alive != 0:
            await load(deployment)
        elif not deployment.residency.is_pinned:
            await unload(deployment)
        return json_response(reply)

    return Deferred(work)


@router.get("/api/version")
async def version() -> Response:
    return json_response({"version": _API_VERSION})


@router.get("/api/tags")
async def tags(http: HttpRequest) -> Response:
    allowed = models_of(http)
    return json_response({"models": [_entry(allowed, name) for name in allowed.names()]})


@router.get("/api/ps")
async def loaded(http: HttpRequest) -> Response:
    allowed = models_of(http)
    names = [name for name in allowed.names() if allowed.deployment(name).state == "ready"]
    now = http.app.state.cluster.fleet.clock.now()
    entries = [_entry(allowed, name) | {"expires_at": _expiry(allowed.deployment(name), now)} for name in names]
    return json_response({"models": entries})


@router.post("/api/pull")
async def pull(http: HttpRequest) -> Response:
    allowed = models_of(http)
    body, source = await body_of(http, _PullBody, lambda body: served_name(allowed, body.model or body.name))
    is_offered = source in allowed.names() or f"{source}:latest" in allowed.names()
    if not is_offered and (refused := refusal_of_admin(http)):
        return refused
    if not (is_offered or is_repo_name(source)):
        raise RequestError(f"{source[:200]!r} is not on the Hugging Face Hub: pull hf.co/OWNER/REPO:QUANT instead")

    async def work(stream: EventStream) -> Response | None:
        name = source
        if body.stream:
            await stream.open()
        if not is_offered:
            async with aclosing(http.app.state.cluster.catalog.add(source)) as events:
                async for task, done, total, name in events:
                    if body.stream and not name:
                        sizes = {"digest": hashlib.sha256(task.encode()).hexdigest(), "total": total, "completed": done}
                        await stream.event({"status": task} | (sizes if total else {}))
        if not body.stream:
            return json_response({"status": "success", "model": name})
        await stream.event({"status": "success", "model": name})
        return None

    return Deferred(work)


@router.post("/api/show")
async def show(http: HttpRequest) -> Response:
    allowed = models_of(http)
    _, name = await body_of(http, _ShowBody, lambda body: served_name(allowed, body.model or body.name))
    deployment, entry = allowed.deployment(name), _entry(allowed, name)
    model, facts = deployment.model, ModelFacts.of(deployment)
    architecture = model.family.architecture
    info = {
        key: value
        for key, value in model.file.header.metadata.items()
        if type(value) in (int, bool, str) and key.startswith((f"{architecture}.", "general.architecture"))
    }
    # Clients size their prompts by the model's context, so this is the one that is served.
    info |= {"general.parameter_count": facts.parameters, f"{architecture}.context_length": facts.context}
    abilities = list(model.capabilities)
    if "completion" in abilities:
        more = {"tools": model.template.source, "insert": model.infill.is_supported}
        abilities += [name for name, is_there in more.items() if is_there]
        abilities += ["thinking"] * bool(model.template.format.thought)
    return json_response(
        {key: entry[key] for key in ("details", "modified_at")}
        | {"template": model.template.source, "parameters": f"num_ctx {facts.context}", "modelfile": ""}
        | {"model_info": info, "capabilities": abilities}
    )


def _expiry(deployment: Deployment, now: float) -> str:
    seconds = deployment.expires_at - now
    return (datetime.now(UTC) + timedelta(seconds=seconds)).isoformat() if seconds < 1e9 else _NEVER


def _entry(allowed: AllowedModels, name: str) -> Json:
    deployment = allowed.deployment(name)
    model, facts = deployment.model, ModelFacts.of(deployment)
    count, family = facts.parameters, model.family.architecture
    return {
        "name": name,
        "model": name,
        "modified_at": datetime.fromtimestamp(model.file.modified, UTC).isoformat(),
        "size": facts.size,
        "digest": hashlib.sha256(f"{name} {model.file.identity}".encode()).hexdigest(),
        "context_length": facts.context,
        "capabilities": model.capabilities,
        "details": {
            "format": "gguf",
            "family": family,
            "families": [family],
            "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
            "quantization_level": facts.quant,
        },
    }
