"""What the page asks for. All but its files pass the same guard as the API."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response

from ...engine.errors import STOPPING, AccessError
from ...proto.auth.commands import worker_command
from ...proto.convert import as_dicts, status_dict
from ...proto.net.addresses import Address
from ..cluster import Cluster
from ..http.callers import caller_of, models_of
from ..http.proxies import is_private
from ..http.responses import json_response, refusal
from ..security.access import Access
from ..security.gate import secret_in
from ..telemetry.status import fleet_status
from ..telemetry.usage import key_statuses, request_statuses
from . import actions
from .benchmarks import results_folder, saved_results
from .files import PUBLIC_FILES, serve_file
from .history import History
from .join_link import join_link
from .tabs import SOCKET_PATH, Tabs

_PRIVATE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


class Dashboard:
    def __init__(
        self,
        cluster: Cluster,
        history: History,
        access: Access,
        listen: Address,
        cache_dir: Path | None = None,
        http: Address | None = None,
    ) -> None:
        self._cluster, self._history, self._access = cluster, history, access
        self._listen, self._joined_at = listen, str(listen.shareable())
        self._open_to_tabs = http if access.uses_tls and access.uses_https else None
        self._results = results_folder(cache_dir)
        self.router = APIRouter()
        for path in PUBLIC_FILES:
            self.router.add_api_route(path, serve_file, methods=["GET", "HEAD"])
        self.router.add_api_route("/dashboard/state", self._state)
        self.router.add_api_route("/dashboard/benchmarks", self._benchmarks)
        self.router.add_api_route("/dashboard/worker-command", self._worker_command)
        self.router.add_api_route("/dashboard/join-link", self._join_link)
        self.router.add_api_websocket_route(SOCKET_PATH, Tabs(cluster, access, listen, cache_dir).serve)
        self.router.add_api_route("/dashboard/usage", self._usage)
        self.router.include_router(actions.router)

    async def _state(self, request: Request, cursor: str = "") -> Response:
        joining = {
            "command": self._command("TOKEN"),
            "needs_token": self._access.uses_tls,
            "may_show_token": is_private(request, self._access.uses_https),
            "is_local": self._listen.is_loopback,
        }
        caller, is_stopping = caller_of(request), self._cluster.unreadiness() == STOPPING
        status, history = self._status(request, is_stopping), self._history.since(cursor)
        state = {
            "time": time.time(),
            "status": status,
            "featured": [model["name"] for model in status["models"] if _is_featured(model)],
            "joining": joining,
            "is_stopping": is_stopping,
            "is_admin": caller.is_admin,
            "allowed_models": caller.limits.models or None,
        }
        if only := caller.limits.models:
            samples = [one | {"models": _within(one["models"], only)} for one in history["samples"]]
            history |= {"samples": samples, "events": []}  # events name every model
        return json_response(state | history, headers=_PRIVATE)

    async def _usage(self, request: Request) -> Response:
        caller = caller_of(request)
        keys, requests = key_statuses(self._access, caller), request_statuses(self._access, caller)
        usage = {"keys": as_dicts(keys), "requests": as_dicts(requests), "sees_all": caller.sees_usage}
        return json_response(usage, headers=_PRIVATE)

    async def _benchmarks(self) -> Response:
        return json_response(await asyncio.to_thread(saved_results, self._results), headers=_PRIVATE)

    async def _worker_command(self, request: Request) -> Response:
        return self._with_token(request, lambda token: {"command": self._command(token)})

    async def _join_link(self, request: Request, page: str = "") -> Response:
        return self._with_token(request, partial(join_link, page, self._open_to_tabs))

    def _with_token(self, request: Request, content: Callable[[str], dict[str, str]]) -> Response:
        """An API key does not grant joining, so the token takes the admin key, even where HTTP asks for no key."""
        token = ""
        if self._access.uses_tls:
            if not is_private(request, self._access.uses_https):
                message = "the token would cross the network unencrypted: use HTTPS, or run `layerline token`"
                return refusal(request.scope, message, 403, "forbidden")
            try:
                self._access.check_admin(secret_in(request.headers.items()))
            except AccessError:
                message = "this needs the admin key: `layerline keys --admin` prints it on the coordinator"
                return refusal(request.scope, message, 403, "forbidden")
            token = self._access.keyring.vault.current.join_token
        return json_response(content(token), headers=_PRIVATE)

    def _status(self, request: Request, is_stopping: bool) -> dict[str, Any]:
        """As `layerline status --json` has it, with how busy each stage is."""
        status = status_dict(models_of(request).narrowed(fleet_status(self._cluster)))
        for model in status["models"]:
            pipelines = deployment.pipelines if (deployment := self._cluster.deployments.get(model["name"])) else []
            shares = (share for pipeline in pipelines for share in self._history.busy_shares(pipeline))
            for stage, share in zip(model["stages"], shares, strict=True):
                stage["busy_share"] = share
            if is_stopping and model["ready"]:
                model["state"], model["ready"] = "stopping", False
        return status

    def _command(self, token: str) -> str:
        return worker_command(self._joined_at, token if self._access.uses_tls else None, not self._listen.is_loopback)


def _is_featured(model: dict[str, Any]) -> bool:
    """Whether the Cluster page has a panel for it. Dozens may be on offer, and all wait while there is no worker."""
    is_missed = model["origin"] == "listed" and model["state"] != "unloaded"
    return bool(model["stages"] or model["active_requests"] or model["state"] == "loading" or is_missed)


def _within(by_model: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in by_model.items() if name in names}
