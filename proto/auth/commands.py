"""Commands for users to copy. A secret goes in the environment, since every user can read a process's arguments."""

import shlex
import sys


def with_secret(variable: str, secret: str | None, *arguments: str) -> str:
    """For a POSIX shell, or on Windows for PowerShell."""
    command = shlex.join(["layerline", *arguments])
    if not secret:
        return command
    if sys.platform == "win32":
        return f"$env:{variable}='{secret}'; {command}"
    return f"{variable}={shlex.quote(secret)} {command}"


def worker_command(address: str | None, token: str | None, is_beyond_loopback: bool = False) -> str:
    """With no address, the worker finds its coordinator by the token."""
    flags = ["--coordinator", address] if address else []
    return with_secret("LAYERLINE_TOKEN", token, "worker", *flags, *["--insecure"] * (is_beyond_loopback and not token))
