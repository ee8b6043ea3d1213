"""How the coordinator and a tab's proxy worker frame what they pass over their pipes.

A frame is a length and so many bytes. The first tells the proxy its `ProxySettings`. Every other is one message to or
from the tab, which the coordinator passes on unread: see `worker/tab/link.py`.
"""

import struct
from typing import NamedTuple

LENGTH = struct.Struct("<I")


class ProxySettings(NamedTuple):
    coordinator: str
    token: str | None
    insecure: bool
    cache_dir: str | None


def framed(message: bytes) -> bytes:
    return LENGTH.pack(len(message)) + message
