"""The secrets that a coordinator keeps on disk. Coordinators that share the folder share them.

Only those that commands show or use again are kept as they are. The others are kept as SHA-256 digests: a key is 128
random bits, so a slow hash would add nothing.
"""

import hashlib
import hmac
import re
import secrets
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from filelock import FileLock
from pydantic import BaseModel, Field, TypeAdapter

from ...engine.errors import LayerlineError, RequestError
from ...proto.auth.private_files import DEFAULT_KEY, SECRETS_FILE, write_private
from ...proto.auth.tokens import Token
from ..serving.accounting import KeyLimits

_MAX_WORKERS = 4096  # remembered; one that is forgotten must show the token again
_KEY_NAME = re.compile(r"\w[\w.@-]{0,79}")


class _Worker(BaseModel):
    name: str
    key_digest: str


class _Common(BaseModel):
    join_token: str
    admin_key: str
    api_keys: dict[str, str] = Field(default_factory=dict)  # by name
    removed_keys: list[str] = Field(default_factory=list)  # digests of keys that were given with --api-key
    revoked: dict[str, float] = Field(default_factory=dict)  # identity -> when its last certificate expires


class _Secrets(_Common):
    """Its `api_keys` has only the default one, which commands on this machine read."""

    version: Literal[3] = 3
    key_digests: dict[str, str] = Field(default_factory=dict)  # of every key that was made here, by name
    limits: dict[str, KeyLimits] = Field(default_factory=dict)  # by digest, since a given key's name is its position
    workers: dict[str, _Worker] = Field(default_factory=dict)  # by identity

    def keep_key(self, name: str, key: str) -> None:
        self.key_digests[name] = digest_of(key)
        if name == DEFAULT_KEY:
            self.api_keys[name] = key


class _PlainWorker(BaseModel):
    name: str
    key: str


class _PlainSecrets(_Common):
    """The earlier versions, which hold every key as it is."""

    version: Literal[1, 2] = 1
    workers: dict[str, _PlainWorker] = Field(default_factory=dict)

    def migrated(self) -> _Secrets:
        kept = _Secrets.model_validate(self.model_dump(exclude={"version", "api_keys", "workers"}))
        for name, key in self.api_keys.items():
            kept.keep_key(name, key)
        for identity, worker in self.workers.items():
            kept.workers[identity] = _Worker(name=worker.name, key_digest=digest_of(worker.key))
        return kept


_ANY_VERSION = TypeAdapter[_Secrets | _PlainSecrets](
    Annotated[_Secrets | _PlainSecrets, Field(discriminator="version")]
)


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
        self._given = {f"given:{number}": digest_of(key) for number, key in enumerate(own, 1)}  # no name has a colon
        self._read_at: tuple[int, int] | None = None
        self._secrets, self._is_outdated = _Secrets(join_token="", admin_key=""), False
        with self._editing() as kept:
            if pin not in kept.admin_key:  # the first start, or another CA, which no earlier secret pins
                kept.join_token, kept.admin_key = str(Token.new("join", pin)), str(Token.new("admin", pin))
                kept.api_keys, kept.key_digests, kept.workers = {}, {}, {}
            if not (given_keys or kept.key_digests):
                kept.keep_key(DEFAULT_KEY, str(Token.new("key", pin)))

    @property
    def current(self) -> _Secrets:
        with suppress(LayerlineError):
            self._refresh()
        return self._secrets

    def key_digests(self) -> dict[str, str]:
        """Of every API key that is in force, by name."""
        return self._in_force(self.current)

    def worker_with(self, key: str) -> str | None:
        """Its identity."""
        digest = digest_of(key)
        return next((identity for identity, w in self.current.workers.items() if w.key_digest == digest), None)

    def add_worker(self, name: str) -> tuple[str, str]:
        """Its identity and its key."""
        identity, key = secrets.token_hex(16), str(Token.new("worker", self._pin))
        with self._editing() as kept:
            kept.workers[identity] = _Worker(name=name, key_digest=digest_of(key))
            if len(kept.workers) > _MAX_WORKERS:  # a tab enrols anew at each return, which must not push others out
                ((commonest, _),) = Counter(worker.name for worker in kept.workers.values()).most_common(1)
                del kept.workers[next(one for one, worker in kept.workers.items() if worker.name == commonest)]
        return identity, key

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

    def add_key(self, name: str, limits: Mapping[str, Any] | None = None) -> str:
        if not _KEY_NAME.fullmatch(name):
            raise RequestError("give the key a name of letters, digits, '.', '-', '@' and '_'")
        key = str(Token.new("key", self._pin))
        with self._editing() as kept:
            if name in kept.key_digests:
                raise RequestError(f"there is a key called {name} already: remove it first, or choose another name")
            kept.keep_key(name, key)
            if limits:
                kept.limits[digest_of(key)] = KeyLimits(**limits)
        return key

    def change_key(self, name: str, limits: Mapping[str, Any]) -> None:
        """Its other limits stay."""
        with self._editing() as kept:
            digest = self._digest_named(kept, name)
            kept.limits[digest] = KeyLimits(**{**kept.limits.get(digest, KeyLimits()).model_dump(), **limits})

    def remove_key(self, name: str) -> None:
        with self._editing() as kept:
            digest = self._digest_named(kept, name)
            kept.removed_keys += [digest] * (name in self._given)
            kept.key_digests.pop(name, None)
            kept.api_keys.pop(name, None)
            kept.limits.pop(digest, None)

    def _in_force(self, kept: _Secrets) -> dict[str, str]:
        return kept.key_digests | {name: one for name, one in self._given.items() if one not in kept.removed_keys}

    def _digest_named(self, kept: _Secrets, name: str) -> str:
        if digest := self._in_force(kept).get(name):
            return digest
        raise RequestError(f"there is no key called {name[:80]!r}: see `layerline keys`")

    @contextmanager
    def _editing(self) -> Iterator[_Secrets]:
        try:
            with FileLock(self._path.with_suffix(".lock"), mode=0o600):
                self._refresh()
                edited = self._secrets.model_copy(deep=True)
                yield edited
                # A migration is this one atomic write. It leaves no copy, which would hold the plain keys.
                if edited != self._secrets or self._is_outdated or not self._path.exists():
                    write_private(self._path, edited.model_dump_json(indent=1).encode())
                    write_private(self._path.with_name("join-token"), f"{edited.join_token}\n".encode())
                self._secrets, self._is_outdated = edited, False
        except OSError as error:
            raise LayerlineError(f"cannot write {self._path} ({error.strerror}): set --state-dir") from None

    def _refresh(self) -> None:
        try:
            status = self._path.stat()
            if (status.st_ino, status.st_mtime_ns) != self._read_at:
                stored = _ANY_VERSION.validate_json(self._path.read_bytes())
                self._secrets = stored.migrated() if isinstance(stored, _PlainSecrets) else stored
                self._is_outdated = stored is not self._secrets
                self._read_at = status.st_ino, status.st_mtime_ns
        except FileNotFoundError:
            pass
        except (OSError, ValueError):  # the error would quote secrets
            raise LayerlineError(
                f"{self._path} is unreadable, or from a newer release: restore it, or delete it to get new secrets"
            ) from None
