"""The secrets that users copy. Each also names the cluster's CA, so that its holder can tell who gets to see it."""

import re
import secrets
from typing import Literal, NamedTuple, cast

Role = Literal["join", "worker", "key", "admin"]

PIN = re.compile(r"[0-9a-f]{32}")  # the start of the SHA-256 of the CA's certificate
_TOKEN = re.compile(rf"ll1-(join|worker|key|admin)-({PIN.pattern})-([0-9a-f]{{32}})")


class Token(NamedTuple):
    role: Role
    pin: str
    secret: str

    @classmethod
    def new(cls, role: Role, pin: str) -> "Token":
        return cls(role, pin, secrets.token_hex(16))

    @classmethod
    def parse(cls, text: str) -> "Token | None":
        match = _TOKEN.fullmatch(text.strip())
        return cls(cast(Role, match[1]), match[2], match[3]) if match else None

    def __str__(self) -> str:
        return f"ll1-{self.role}-{self.pin}-{self.secret}"


def bearer(secret: object) -> tuple[tuple[str, str], ...]:
    """A call's metadata."""
    return (("authorization", f"Bearer {secret}"),) if secret else ()


def can_be_sent(secret: str) -> bool:
    return re.fullmatch(r"[!-~]{1,512}", secret) is not None
