"""The page's files. Only those listed at start-up are served, so no request ever names a path on disk."""

from functools import cache
from hashlib import sha256
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response

_FOLDER = Path(__file__).parent / "static"
# Not from `mimetypes`, which on Windows trusts a registry that often has scripts down as plain text.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; "
    "trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",  # an upgrade must not leave a browser with a mix of old and new scripts
}

PUBLIC_FILES = {"/": _FOLDER / "index.html", "/join": _FOLDER / "join.html"} | {
    f"/dashboard/{path.relative_to(_FOLDER).as_posix()}": path
    for path in _FOLDER.rglob("*")
    if path.suffix in _MEDIA_TYPES.keys() - {".html"}
}


async def serve_file(request: Request) -> Response:
    path = PUBLIC_FILES[request.scope["path"]]
    content, tag = _read(path)
    if request.headers.get("if-none-match") == tag:
        return Response(None, 304, _HEADERS | {"ETag": tag})
    return Response(content, 200, _HEADERS | {"ETag": tag}, _MEDIA_TYPES[path.suffix])


@cache
def _read(path: Path) -> tuple[bytes, str]:
    content = path.read_bytes()
    return content, f'"{sha256(content).hexdigest()[:32]}"'
