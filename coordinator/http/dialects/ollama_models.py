"""Ollama's routes that describe the server and its models."""

import hashlib
from datetime import UTC, datetime

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

from ...cluster import Cluster
from ..bodies import Body, body_of
from ..framing import Json
from ..model_facts import ModelFacts
from ..responses import json_response

router = APIRouter()

_API_VERSION = "0.12.11"  # clients choose features by Ollama's version, and this is the first with logprobs
_NEVER = "2999-01-01T00:00:00Z"


class _ShowBody(Body):
    name: str = ""  # the older spelling of `model`


def served_name(cluster: Cluster, name: str) -> str:
    return name if name in cluster.model_names() else name.removesuffix(":latest")


@router.get("/api/version")
async def version() -> Response:
    return json_response({"version": _API_VERSION})


@router.get("/api/tags")
async def tags(http: HttpRequest) -> Response:
    cluster: Cluster = http.app.state.cluster
    return json_response({"models": [_entry(cluster, name) for name in cluster.model_names()]})


@router.get("/api/ps")
async def loaded(http: HttpRequest) -> Response:
    cluster: Cluster = http.app.state.cluster
    names = [name for name in cluster.model_names() if cluster.deployment(name).state == "ready"]
    return json_response({"models": [_entry(cluster, name) | {"expires_at": _NEVER} for name in names]})


@router.post("/api/show")
async def show(http: HttpRequest) -> Response:
    cluster: Cluster = http.app.state.cluster
    _, name = await body_of(http, _ShowBody, lambda body: served_name(cluster, body.model or body.name))
    deployment, entry = cluster.deployment(name), _entry(cluster, name)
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


def _entry(cluster: Cluster, name: str) -> Json:
    deployment = cluster.deployment(name)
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
