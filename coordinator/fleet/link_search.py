"""Finds a way for each link: each of the receiver's addresses, then the other direction, then the relay."""

import logging
from collections.abc import Collection
from typing import NamedTuple

from ...proto import worker_pb2 as pb
from ...proto.coordinator_pb2 import LinkStatus
from ...proto.net.ways import DIRECT, RELAYED, REVERSED, WAYS
from .member import Member

log = logging.getLogger(__name__)

# A link that is not direct is tried again after a pause that doubles. It starts short if the link has been better.
_SHORTEST_PAUSE, _USUAL_PAUSE, _LONGEST_PAUSE = 5.0, 60.0, 600.0
_HOW = {REVERSED: "the other end dials", RELAYED: "steps go through the coordinator"}

Pair = tuple[Member, Member]  # the sender, and the receiver


class _Retry(NamedTuple):
    at: float
    pause: float


class LinkSearch:
    """All links try one way, and then those that are left try the next. So it is known by then who can dial whom."""

    def __init__(self) -> None:
        self._untried: dict[Pair, list[str]] = {}  # the ways that are left in this round
        self._first_problems: dict[Pair, str] = {}
        self._retries: dict[Pair, _Retry] = {}

    def start_round(self, members: Collection[Member]) -> None:
        self._untried, self._first_problems = {}, {}
        self._retries = {pair: retry for pair, retry in self._retries.items() if all(one in members for one in pair)}
        for member in members:
            member.doubted.intersection_update(members)

    def next_routes(self, member: Member, peer: Member, rechecks: bool, now: float) -> list[pb.Route]:
        """What `member` is to try now, if anything."""
        pair = member, peer
        if pair not in self._untried:
            self._untried[pair] = self._ways_to_try(member, peer, rechecks, now)
        while self._untried[pair]:
            way, back = self._untried[pair].pop(0), peer.links.get(member)
            if way == DIRECT:
                return [member.route(peer, way, address) for address in peer.addresses]
            if way == RELAYED:
                return [member.route(peer, way)]
            if back and back.way == DIRECT and not back.problem and (peer, member) not in self._first_problems:
                return [member.route(peer, way, back.address)]
        return []

    def take(self, member: Member, peer: Member, way: str, found: LinkStatus, now: float) -> None:
        pair, old = (member, peer), member.links.get(peer)
        if found.problem:
            why = self._first_problems.setdefault(pair, found.problem)
            if way == RELAYED and old is None:  # where it has worked, a pipeline that uses it says so
                member.links[peer] = member.cannot_reach(peer, f"{why}, and no relay either")
                log.warning("%s", member.links[peer].problem)
            return
        self._untried[pair], found.source, found.way = [], member.name, way
        member.links[peer] = found
        if way == (old.way if old else DIRECT):
            return
        if way == DIRECT:
            log.info("%s now reaches %s directly, at %s", member.name, peer.name, found.address)
            return
        why = self._first_problems.get(pair, "")
        log.info("%s cannot dial %s at %s (%s), so %s", member.name, peer.name, peer.hello.address, why, _HOW[way])
        pause = _SHORTEST_PAUSE if old else _USUAL_PAUSE
        self._retries[pair] = _Retry(now + pause, pause)

    def _ways_to_try(self, member: Member, peer: Member, rechecks: bool, now: float) -> list[str]:
        link, retry = member.links.get(peer), self._retries.get((member, peer))
        if link is None or (rechecks and (link.problem or peer in member.doubted)):
            member.doubted.discard(peer)
            return list(WAYS)
        if not (rechecks and retry and now >= retry.at):
            return []
        pause = min(2 * retry.pause, _LONGEST_PAUSE)
        self._retries[member, peer] = _Retry(now + pause, pause)
        return list(WAYS[: WAYS.index(link.way)])
