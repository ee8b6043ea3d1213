"""Measures a link, over the route that steps would take."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait

from ...proto import worker_pb2 as pb
from ...proto.coordinator_pb2 import LinkStatus
from .connections import Connection, LinkError, greet

_PINGS = 5
_LARGE_PING = bytes(256 << 10)
_FASTEST_LINK = 10e9
_GRACE_SECONDS = 0.25  # for the other routes, once one has answered
_CLEARLY_QUICKER = 0.5  # less is noise, and the receiver has named its best address first


def probe_link(connect: Callable[[pb.Route], Connection], routes: Sequence[pb.Route]) -> LinkStatus:
    """Tries all the routes at once, and measures the quickest. If none works, the problem is the first's."""
    connections: list[Connection] = []
    pool = ThreadPoolExecutor(len(routes))
    try:
        tries: list[Future[float]] = []
        for route in routes:
            connections.append(connect(route))
            tries.append(pool.submit(_first_contact, connections[-1], route))
        best = _quickest(tries)
        large = min(_round_trip(connections[best], _LARGE_PING) for _ in range(2))
        # The first pings were sent amid the other routes' handshakes.
        small = min(tries[best].result(), *(_round_trip(connections[best], b"") for _ in range(_PINGS)))
    except LinkError as error:
        return LinkStatus(target=routes[0].worker, problem=str(error))
    finally:
        pool.shutdown(wait=False)
        for connection in connections:
            connection.close()
    route, size = routes[best], len(_LARGE_PING)
    speed = size / max(large - small, size / _FASTEST_LINK)
    return LinkStatus(target=route.worker, seconds=small / 2, speed=speed, way=route.way, address=route.address)


def _first_contact(connection: Connection, route: pb.Route) -> float:
    greet(connection, route)
    return min(_round_trip(connection, b"") for _ in range(_PINGS))


def _round_trip(connection: Connection, padding: bytes) -> float:
    started = time.perf_counter()
    connection.ping(padding)
    return time.perf_counter() - started


def _quickest(tries: Sequence[Future[float]]) -> int:
    if any(not done.exception() for done in as_completed(tries)):
        wait(tries, _GRACE_SECONDS)
    seconds = {index: one.result() for index, one in enumerate(tries) if one.done() and not one.exception()}
    return next((index for index, own in seconds.items() if _CLEARLY_QUICKER * own <= min(seconds.values())), 0)
