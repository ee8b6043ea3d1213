"""Lets browsers' tabs join. Each gets a proxy worker in a process of its own, and this passes messages between the two.

Those are binary. The few in text are for this end: the tab's token, a ping and its answer, and a refusal.
"""

import asyncio
import json
import logging
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import suppress
from pathlib import Path

from starlette.websockets import WebSocket, WebSocketDisconnect

from ...engine.errors import AccessError, LayerlineError, OverloadedError
from ...proto.net.addresses import Address
from ...proto.net.channels import BEATS_PER_SILENCE
from ...proto.tab_frames import LENGTH, ProxySettings, framed
from ..cluster import Cluster
from ..http.proxies import is_forwarded, is_private
from ..security.access import Access

log = logging.getLogger(__name__)

SOCKET_PATH = "/join/socket"
PART_BYTES = 64 << 10  # messages cross in parts, each of which is a sign of life. Only the last part is shorter
MOST_MESSAGE_BYTES = 2 * PART_BYTES  # from a tab
MOST_TABS = 32

_TOKEN_SECONDS = 10.0
_PROXY = __name__.partition(".")[0] + ".worker.tab"


class Tabs:
    def __init__(self, cluster: Cluster, access: Access, listen: Address, cache_dir: Path | None) -> None:
        self._cluster, self._access, self._listen, self._cache_dir = cluster, access, listen, cache_dir
        self._count = 0

    async def serve(self, socket: WebSocket) -> None:
        with suppress(WebSocketDisconnect, TimeoutError, OSError):
            await socket.accept()
            try:
                token = self._admit(socket, await asyncio.wait_for(_receive(socket), _TOKEN_SECONDS))
            except LayerlineError as error:
                await socket.send_text(json.dumps({"refusal": str(error)}))
            else:
                self._count += 1
                try:
                    await self._attend(socket, token)
                finally:
                    self._count -= 1
            with suppress(RuntimeError):  # the tab has closed it already
                await socket.close()

    def _admit(self, socket: WebSocket, token: str | bytes) -> str | None:
        """A tab gets in where a worker would: with the token, or on loopback if there is none."""
        access = self._access
        if self._count >= MOST_TABS:
            raise OverloadedError(
                f"{MOST_TABS} tabs have joined, which is the most: close one, or use `layerline worker`"
            )
        if not access.uses_tls:
            if is_forwarded(socket.headers) or not is_private(socket, uses_https=False):
                raise AccessError(
                    "only the coordinator's own machine may join it: start it with `--secure` to have a token"
                )
            return None
        if not is_private(socket, access.uses_https):
            raise AccessError("a tab joins only over HTTPS: start the coordinator without `--no-https`")
        try:
            access.check_joiner(token if isinstance(token, str) else "")
        except AccessError:
            raise AccessError("the token is wrong or has been replaced: open the dashboard's link again") from None
        return str(token)

    async def _attend(self, socket: WebSocket, token: str | None) -> None:
        listen, cache_dir = self._listen, str(self._cache_dir) if self._cache_dir else None
        address = Address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listen.host, listen.host), listen.port)
        settings = ProxySettings(str(address), token, not (token or listen.is_loopback), cache_dir)
        proxy = await asyncio.create_subprocess_exec(
            sys.executable, "-P", "-m", _PROXY, stdin=PIPE, stdout=PIPE, stderr=PIPE, start_new_session=True
        )
        jobs = (
            _to_proxy(socket, proxy, settings, self._cluster.fleet.silence),
            _to_tab(socket, proxy),
            self._ping(socket),
        )
        tasks, logging_task = list(map(asyncio.create_task, jobs)), asyncio.create_task(_log_warnings(proxy))
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            with suppress(ProcessLookupError):
                proxy.kill()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, logging_task, return_exceptions=True)
            await proxy.communicate()

    async def _ping(self, socket: WebSocket) -> None:
        """A script must answer these. The browser answers WebSocket's own pings even for a tab that is frozen."""
        while True:
            await socket.send_text(json.dumps({"silence": self._cluster.fleet.silence}))
            await asyncio.sleep(self._cluster.fleet.silence / BEATS_PER_SILENCE)


async def _receive(socket: WebSocket) -> str | bytes:
    message = await socket.receive()
    if message["type"] != "websocket.receive":
        raise WebSocketDisconnect
    return message.get("bytes") or message.get("text") or ""


async def _to_proxy(socket: WebSocket, proxy: Process, settings: ProxySettings, silence: float) -> None:
    assert proxy.stdin
    proxy.stdin.write(framed(json.dumps(settings).encode()))
    while True:
        try:
            message = await asyncio.wait_for(_receive(socket), silence)
        except TimeoutError:
            log.info("A tab has fallen silent: it is frozen, asleep or cut off")
            return
        if isinstance(message, bytes):
            with suppress(ConnectionError):  # the proxy's last words have yet to reach the tab
                proxy.stdin.write(framed(message))
                await proxy.stdin.drain()


async def _to_tab(socket: WebSocket, proxy: Process) -> None:
    assert proxy.stdout
    while True:
        (size,) = LENGTH.unpack(await proxy.stdout.readexactly(LENGTH.size))
        for start in range(0, size + 1, PART_BYTES):
            await socket.send_bytes(await proxy.stdout.readexactly(min(PART_BYTES, size - start)))


async def _log_warnings(proxy: Process) -> None:
    assert proxy.stderr
    async for line in proxy.stderr:
        log.warning("A tab's worker: %s", line.decode(errors="replace").rstrip())
