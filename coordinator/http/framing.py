"""How each API frames a stream, and words an error."""

import json
from collections.abc import Callable
from typing import Any

Json = dict[str, Any]
Encoder = Callable[[Any], str]


def compact(content: Any) -> str:
    """ASCII only, so that even a lone surrogate quoted from a request can be sent. An iterator becomes an array."""
    return json.dumps(content, separators=(",", ":"), default=list)


class Wire:
    """OpenAI's chat and completions."""

    media_type = "text/event-stream"
    keep_alive = ": keep-alive\n\n"
    ending = "data: [DONE]\n\n"

    def frame(self, event: Json, encode: Encoder = compact) -> str:
        return f"data: {encode(event)}\n\n"

    def error(self, message: str, status: int, code: str) -> Json:
        kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}


class _Unended(Wire):
    """llama-server's own routes."""

    ending = ""


class _NamedEvents(_Unended):
    def frame(self, event: Json, encode: Encoder = compact) -> str:
        return f"event: {event.get('type', 'error')}\n{super().frame(event, encode)}"


class _Anthropic(_NamedEvents):
    def error(self, message: str, status: int, code: str) -> Json:
        kinds = {401: "authentication", 403: "permission", 404: "not_found", 429: "rate_limit", 503: "overloaded"}
        kind = kinds.get(status, "invalid_request" if status < 500 else "api")
        if code == "context_length_exceeded":  # Claude Code compacts its history when it reads these words
            message = f"prompt is too long: {message}"
        return {"type": "error", "error": {"type": f"{kind}_error", "message": message}}


class _Ollama(Wire):
    media_type = "application/x-ndjson"
    keep_alive = " "  # leads the next line's JSON: clients refuse an empty line
    ending = ""

    def frame(self, event: Json, encode: Encoder = compact) -> str:
        return encode(event) + "\n"

    def error(self, message: str, status: int, code: str) -> Json:
        return {"error": message}


_BY_PATH = {
    "/v1/responses": _NamedEvents(),
    "/v1/messages": _Anthropic(),
    "/api/": _Ollama(),
    "/completion": _Unended(),
    "/infill": _Unended(),
    "": Wire(),
}


def wire_of(path: str) -> Wire:
    return next(wire for prefix, wire in _BY_PATH.items() if path.startswith(prefix))
