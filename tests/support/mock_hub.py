"""As much of the Hugging Face Hub's HTTP interface as downloading needs, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

COMMIT = "c0ffee" * 6 + "0123"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos = {}  # name -> file -> bytes
        self.commit = COMMIT
        self.token = None  # if set, every repo is gated
        self.allowance = self.per_request = 1 << 60  # bytes of files to send in all, and before each hang-up
        self.honours_ranges, self.corrupts = True, False
        self.refusals = {}  # a request's number -> (status, headers)
        self.requests = self.sent = 0
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stand_in(self, monkeypatch, home):
        """For this process, whose Hub client has read the environment already, and for those that it starts."""
        settings = {"HF_HUB_CACHE": str(home / "hub"), "HF_TOKEN_PATH": str(home / "token")}
        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in {**settings, "ENDPOINT": self.url, "HUGGINGFACE_CO_URL_TEMPLATE": template}.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        for name, value in {**settings, "HF_ENDPOINT": self.url, "no_proxy": "127.0.0.1"}.items():
            monkeypatch.setenv(name, value)
        for name in ("HF_TOKEN", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("LAYERLINE_CACHE_DIR", str(home / "cache"))

    def publish(self, name, folder):
        files = (file for file in folder.rglob("*") if file.is_file())
        self.repos[name] = {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
        return name

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if path == "/api/agent-harnesses":  # the Hub client asks once a process, in whichever test comes first
            return self._answer(404, {})
        hub.requests += 1
        if hub.requests in hub.refusals:
            return self._answer(*hub.refusals[hub.requests])
        route = re.fullmatch(r"(/api/models|/storage)?/([^/]+/[^/]+)(?:/resolve/\w+/(.+))?", path)
        if not route or route[2] not in hub.repos:
            return self._answer(404, {"X-Error-Code": "RepoNotFound"})
        area, repo, file = route.groups()
        if area == "/api/models":
            siblings = [{"rfilename": name} for name in hub.repos[repo]]
            return self._answer(200, {}, json.dumps({"id": repo, "sha": hub.commit, "siblings": siblings}).encode())
        data = hub.repos[repo][file]
        described = {
            "X-Repo-Commit": hub.commit,
            "X-Linked-Size": len(data),
            "X-Linked-Etag": hashlib.sha256(data).hexdigest(),
        }
        if area == "/storage":
            return self._send_file(data, described)
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self._answer(401, {"X-Error-Code": "GatedRepo"})
        return self._answer(302, {"Location": f"{hub.url}/storage{self.path}", **described})

    do_HEAD = do_GET

    def _send_file(self, data, headers):
        hub, wanted = self.server, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        data = data[:-1] + bytes([data[-1] ^ hub.corrupts])
        is_partial = wanted and hub.honours_ranges
        data = data[int(wanted[1]) : int(wanted[2]) + 1] if is_partial else data
        sent = data[: min(hub.per_request, hub.allowance - hub.sent)] if self.command == "GET" else b""
        hub.sent += len(sent)
        self._answer(206 if is_partial else 200, {**headers, "Content-Length": len(data)}, sent)

    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-HF-Warning": "auth; Please log in", **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
