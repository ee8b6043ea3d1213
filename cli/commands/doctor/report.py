"""What a check finds, and how that is shown."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

State = Literal["ok", "info", "skipped", "warning", "failed"]

_TOKEN = re.compile(r"ll1-(?:join|worker|key|admin)-[\w-]+|\bhf_\w{20,}")
_SHORTEST_SECRET = 6  # hiding a shorter one would garble ordinary words, and so give it away


@dataclass(frozen=True)
class Check:
    state: State
    name: str
    detail: str


class Redactor:
    """Messages quote what the user typed and what peers said, so all text passes through here."""

    def __init__(self, secrets: Iterable[str | None]) -> None:
        self._secrets = [secret.strip() for secret in secrets if secret and len(secret.strip()) >= _SHORTEST_SECRET]
        self._home = re.compile(rf"(?<![\w/]){re.escape(str(Path.home()))}\b")

    def __call__(self, check: Check) -> Check:
        return Check(check.state, self._clean(check.name), self._clean(check.detail))

    def _clean(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "(hidden)")
        text = _TOKEN.sub("(hidden)", text)
        return " ".join((self._home.sub("~", text) if Path.home().name else text).split())


def line_of(check: Check) -> str:
    state = {"info": "", "failed": "FAILED"}.get(check.state, check.state)
    return f"  {state:<8} {check.name}: {check.detail}"
