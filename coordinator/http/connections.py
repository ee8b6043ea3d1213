"""Drops the connection of a client that stops sending or reading, which uvicorn would keep for ever."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from .. import stalls

_SLOWEST_UPLOAD = 1000  # bytes a second, so that a trickle cannot keep a request open
_CHECKS_PER_STALL = 10


class WatchedConnection(H11Protocol):
    """Its clock runs only while it is the client's turn, and never while a request is queued or computed."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        super().connection_made(transport)
        self._unsent, self._seconds_left = 0, stalls.STALL_SECONDS
        self._check_later()

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_check.cancel()
        super().connection_lost(exc)

    def handle_websocket_upgrade(self, event: Any) -> None:
        self._next_check.cancel()  # its route has time limits of its own
        super().handle_websocket_upgrade(event)

    def data_received(self, data: bytes) -> None:
        begins_request = self.timeout_keep_alive_task is not None
        self._grant(stalls.STALL_SECONDS if begins_request else len(data) / _SLOWEST_UPLOAD)
        super().data_received(data)

    def resume_writing(self) -> None:
        self._grant(stalls.STALL_SECONDS)
        super().resume_writing()

    def _grant(self, seconds: float) -> None:
        self._seconds_left = min(self._seconds_left + seconds, stalls.STALL_SECONDS)

    def _check_later(self) -> None:
        self._next_check = self.loop.call_later(stalls.STALL_SECONDS / _CHECKS_PER_STALL, self._check)

    def _check(self) -> None:
        earlier, self._unsent = self._unsent, self.transport.get_write_buffer_size()
        cycle = self.cycle
        awaits_request = cycle is None or cycle.response_complete or (cycle.more_body and not self.flow.read_paused)
        if self._unsent < earlier or not (self._unsent or awaits_request):
            self._grant(stalls.STALL_SECONDS)
        elif self._seconds_left <= 0:
            self.transport.abort()  # `close` would wait until all is sent
            return
        else:
            self._seconds_left -= stalls.STALL_SECONDS / _CHECKS_PER_STALL
        self._check_later()
