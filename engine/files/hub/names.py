"""The ways to name a model on the Hub: `owner/repo[:QUANT]`, the same after `hf.co/`, and a page's URL."""

import os
import re
from typing import NamedTuple
from urllib.parse import parse_qs, unquote

from ...errors import ModelError
from ..gguf.offers import as_label
from ..gguf.parts import common_stem

_PLAIN = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<quant>\w[\w.-]*))?", re.ASCII)
_HOST = re.compile(r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/", re.IGNORECASE)
_PAGE = re.compile(r"/(?P<view>tree|blob|resolve)/(?P<revision>[^/]+)(?:/(?P<file>.+))?")
_NOT_OWNERS = ("datasets", "spaces", "collections", "docs", "blog", "papers")


class HubName(NamedTuple):
    repo: str
    quant: str | None


def is_repo_name(source: str) -> bool:
    """Whether it has the form of a name on the Hub, as opposed to a path. Nothing is looked up."""
    return _after_host(source) is not None or (bool(_PLAIN.fullmatch(source)) and not source.lower().endswith(".gguf"))


def repo_part(source: str) -> str:
    """`owner/repo`, of a name that may still be refused."""
    plain = _PLAIN.match(_after_host(source) or source)
    return plain["repo"] if plain else source


def parse_repo_name(source: str) -> HubName:
    """A file's or a folder's name in a URL stands for the quant."""
    rest = _after_host(source)
    path, _, query = (source if rest is None else rest).partition("#")[0].partition("?")
    path = unquote(path).rstrip("/")
    plain = _PLAIN.match(path)
    page = plain and _PAGE.fullmatch(path, plain.end())
    if not plain or not (page or plain.end() == len(path)) or (rest and path.partition("/")[0] in _NOT_OWNERS):
        raise ModelError(f"{source} names no model: give the URL of a model's page or of a GGUF file, or owner/repo")
    if page and page["revision"] != "main":
        raise ModelError(
            f"{source} names the revision {page['revision']}, and only main can be pulled: "
            "use main, or fetch the file with `hf download --revision` and give its path"
        )
    quant, file = plain["quant"], (page and page["file"]) or parse_qs(query).get("show_file_info", [""])[0]
    if file.lower().endswith(".gguf") or (file and page and page["view"] == "tree"):
        quant = file
    is_latest = rest is not None and quant == "latest"  # as Ollama says that none is named
    return HubName(plain["repo"], as_label(common_stem(quant)) if quant and not is_latest else None)


def _after_host(source: str) -> str | None:
    if host := _HOST.match(source):
        return source[host.end() :]
    mirror = os.environ.get("HF_ENDPOINT", "").rstrip("/")
    return source[len(mirror) + 1 :] if mirror and source.startswith(f"{mirror}/") else None
