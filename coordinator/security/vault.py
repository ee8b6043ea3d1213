"""The secrets that a coordinator keeps on disk. Coordinators that share the folder share them."""

import hashlib
import hmac
import json
import re
import secrets
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import BaseModel, Field

from ...engine.errors import LayerlineError, RequestError
from ...proto.auth.private_files import DEFAULT_KEY, SECRETS_FILE, write_private
from ...proto.auth.tokens import Token

_MAX_WORKERS = 4096  # remembered; the oldest must then show the token again
_KEY_NAME = re.compile(r"\w[\w.@-]{0,79}")


class _Worker(BaseModel):
    name: str
    key: str


class _Secrets(BaseModel):
    version: Literal[1, 2] = 1  # 2 once there are `removed_keys`, which a release that knows only 1 would let in
    join_token: str
    admin_key: str
    api_keys: dict[str, str] = Field(default_factory=dict)  # by name
    removed_keys: list[str] = Field(default_factory=list)  # digests of keys that were given with --api-key
    workers: dict[str, _Worker] = Field(default_factory=dict)  # by identity
    revoked: dict[str, float] = Field(default_factory=dict)  # identity -> when its last certificate expires


def is_among(given: str, valid: Collection[str]) -> bool:
    """In a time that does not tell how much of a secret was right."""
    return sum(hmac.compare_digest(given.encode(errors="replace"), secret.encode()) for secret in valid) > 0


def digest_of(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


class Vault:
    def __init__(self, folder: Path, pin: str, given_keys: Sequence[str] = ()) -> None:
        """`given_keys` are the user's own, and are not stored. With none of them, there is at least one API key."""
        self._path, self._pin = folder / SECRETS_FILE, pin
        # A secret that this cluster made counts only while it is stored, even if the shell still exports it.
        own = (key for key in dict.fromkeys(given_keys) if not ((token := Token.parse(key)) and token.pin == pin))
        self._given = {f"given:{number}": key for number, key in enumerate(own, 1)}  # `add_key` allows no colon
        self._read_at: tuple[int, int] | None = None
        self._secrets = _Secrets(join_token="", admin_key="")
        with self._editing() as kept:
            if pin not in kept.admin_key:  # the first start, or another CA, which no earlier secret pins
                kept.join_token, kept.admin_key = str(Token.new("join", pin)), str(Token.new("admin", pin))
                kept.api_keys, kept.workers = {}, {}
            if not (given_keys or kept.api_keys):
                kept.api_keys[DEFAULT_KEY] = str(Token.new("key", pin))

    @property
    def current(self) -> _Secrets:
        with suppress(LayerlineError):
            self._refresh()
        return self._secrets

    def api_keys(self) -> dict[str, str]:
        """Every one that is in force, by name."""
        kept = self.current
        return kept.api_keys | {n: key for n, key in self._given.items() if digest_of(key) not in kept.removed_keys}

    def worker_with(self, key: str) -> str | None:
        """Its identity."""
        return next((identity for identity, w in self.current.workers.items() if is_among(key, [w.key])), None)

    def add_worker(self, name: str) -> str:
        identity = secrets.token_hex(16)
        with self._editing() as kept:
            kept.workers[identity] = _Worker(name=name, key=str(Token.new("worker", self._pin)))
            kept.workers = dict(list(kept.workers.items())[-_MAX_WORKERS:])
        return identity

    def revoke(self, identities: Collection[str], lifetime: float) -> None:
        with self._editing() as kept:
            kept.workers = {identity: w for identity, w in kept.workers.items() if identity not in identities}
            kept.revoked = {identity: end for identity, end in kept.revoked.items() if end > time.time()}
            kept.revoked |= dict.fromkeys(identities, time.time() + lifetime)
            kept.join_token = str(Token.new("join", self._pin))

    def rotate_token(self) -> None:
        with self._editing() as kept:
            kept.join_token = str(Token.new("join", self._pin))

    def rotate_admin_key(self) -> str:
        with self._editing() as kept:
            kept.admin_key = str(Token.new("admin", self._pin))
        return kept.admin_key

    def add_key(self, name: str) -> str:
        if not _KEY_NAME.fullmatch(name):
            raise RequestError("give the key a name of letters, digits, '.', '-', '@' and '_'")
        with self._editing() as kept:
            if name in kept.api_keys:
                raise RequestError(f"there is a key called {name} already: remove it first, or choose another name")
            kept.api_keys[name] = str(Token.new("key", self._pin))
        return kept.api_keys[name]

    def remove_key(self, name: str) -> None:
        with self._editing() as kept:
            if name in self._given and (digest := digest_of(self._given[name])) not in kept.removed_keys:
                kept.version, kept.removed_keys = 2, [*kept.removed_keys, digest]
            elif kept.api_keys.pop(name, None) is None:
                raise RequestError(f"there is no key called {name[:80]!r}: see `layerline keys`")

    @contextmanager
    def _editing(self) -> Iterator[_Secrets]:
        try:
            with FileLock(self._path.with_suffix(".lock"), mode=0o600):
                self._refresh()
                edited = self._secrets.model_copy(deep=True)
                yield edited
                if edited != self._secrets or not self._path.exists():
                    write_private(self._path, edited.model_dump_json(indent=1).encode())
                    write_private(self._path.with_name("join-token"), f"{edited.join_token}\n".encode())
                self._secrets = edited
        except OSError as error:
            raise LayerlineError(f"cannot write {self._path} ({error.strerror}): set --state-dir") from None

    def _refresh(self) -> None:
        try:
            status = self._path.stat()
            if (status.st_ino, status.st_mtime_ns) != self._read_at:
                self._secrets = _Secrets.model_validate(json.loads(self._path.read_bytes()))
                self._read_at = status.st_ino, status.st_mtime_ns
        except FileNotFoundError:
            pass
        except (OSError, ValueError):  # the error would quote secrets
            raise LayerlineError(
                f"{self._path} is unreadable, or from a newer release: restore it, or delete it to get new secrets"
            ) from None
