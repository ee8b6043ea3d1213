"""The flags with which a worker finds its coordinator, and is let in."""

import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from ...engine.errors import LayerlineError
from ...proto.net.addresses import DEFAULT_COORDINATOR, Address
from .client import InsecureFlag
from .common import env_flag

_LONGEST_TOKEN_FILE = 4096


@dataclass(frozen=True)
class JoinFlags:
    coordinator: Annotated[
        str | None,
        env_flag("COORDINATOR", f"Default: the token's, if announced; or {DEFAULT_COORDINATOR}.", metavar="HOST:PORT"),
    ] = None
    token: Annotated[str | None, env_flag("TOKEN", "From the command that the coordinator prints.")] = None
    token_file: Annotated[Path | None, env_flag("TOKEN_FILE", "A file that holds the token.")] = None
    insecure: InsecureFlag = False

    def address(self) -> Address | None:
        return Address.parse(self.coordinator) if self.coordinator else None

    def read_token(self) -> str | None:
        if self.token_file is None:
            return self.token
        if self.token:
            raise LayerlineError("--token and --token-file are both set: leave one of them out")
        try:
            with self.token_file.open("rb") as file:
                text = file.read(_LONGEST_TOKEN_FILE).decode("utf-8-sig").strip()
        except OSError as error:
            raise LayerlineError(f"--token-file cannot be read ({error.strerror}): check the path") from None
        except UnicodeDecodeError:
            raise LayerlineError("--token-file is not UTF-8 text: save it as that, or set LAYERLINE_TOKEN") from None
        if not text:
            raise LayerlineError("--token-file is empty: put the token in it, from what `layerline token` prints")
        return text


def default_worker_name() -> str:
    return socket.gethostname().partition(".")[0]
