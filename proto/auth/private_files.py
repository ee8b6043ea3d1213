"""Files that only their owner may read."""

import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from .tokens import Token

COORDINATOR_FOLDER, SECRETS_FILE = "coordinator-v1", "secrets.json"
DEFAULT_KEY, ADMIN_KEY = "default", "(admin)"


def default_state_dir() -> Path:
    if chosen := os.environ.get("LAYERLINE_STATE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "layerline"


def own_secrets(state_dir: Path | None = None) -> dict[str, Token]:
    """The default and the admin key of this user's coordinator on this machine, if there is one, by name."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RuntimeError):
        kept = json.loads(((state_dir or default_state_dir()) / COORDINATOR_FOLDER / SECRETS_FILE).read_bytes())
        keys = {**kept["api_keys"], ADMIN_KEY: kept["admin_key"]}
        return {name: token for name, key in keys.items() if (token := Token.parse(key))}
    return {}


def write_private(path: Path, data: bytes) -> None:
    """All or nothing, even if the power fails."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".part")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)
