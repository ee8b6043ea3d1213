"""Has each worker measure its speed on each model, and its links to the other workers."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from ..proto import worker_pb2 as pb
from .fleet import Fleet
from .member import Member
from .planning.supply import Speed

log = logging.getLogger(__name__)

_RECHECK_SECONDS = 5.0  # for links that were blocked, and measurements that failed
_PATIENCE_SECONDS = 120.0


class Surveyor:
    def __init__(self, fleet: Fleet, models: Callable[[], Mapping[str, pb.Model]], on_done: Callable[[], None]) -> None:
        self._fleet, self._models, self._on_done = fleet, models, on_done
        self._has_work = asyncio.Event()
        self._recheck_at = time.monotonic() + _RECHECK_SECONDS

    def wake(self, rechecks: bool = False) -> None:
        if rechecks:
            self._recheck_at = 0.0
        self._has_work.set()

    async def run(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_work.wait(), max(0.01, self._recheck_at - time.monotonic()))
            was_woken, troubles = self._has_work.is_set(), self._troubles()
            if is_recheck := time.monotonic() >= self._recheck_at:
                self._recheck_at = math.inf
            self._has_work.clear()
            members = self._fleet.present()
            machines = {member.hello.machine for member in members}
            await asyncio.gather(*(self._measure_machine(machine, is_recheck) for machine in machines))
            await asyncio.gather(*(self._measure_links(member, members, is_recheck) for member in members))
            self._recheck_at = min(self._recheck_at, time.monotonic() + _RECHECK_SECONDS)
            if not self._has_work.is_set() and (was_woken or troubles != self._troubles()):
                self._on_done()

    def _troubles(self) -> list[int]:
        members = self._fleet.members.values()
        return [len(member.problems) + sum(bool(link.problem) for link in member.links.values()) for member in members]

    async def _measure_machine(self, machine: str, is_recheck: bool) -> None:
        """One worker at a time, or they would measure each other."""
        for member in [member for member in self._fleet.present() if member.hello.machine == machine]:
            for key, model in self._models().items():
                if key in member.speeds or (key in member.problems and not is_recheck):
                    continue
                findings = await member.ask(pb.Survey(model=model), _PATIENCE_SECONDS)
                rates = [
                    rate for speed in findings.speeds for rate in (speed.single, speed.batched) if 0 < rate < math.inf
                ]
                if findings.problem or len(rates) != 2 * len(member.hello.devices):
                    member.problems[key] = findings.problem or "its measurements make no sense: upgrade it"
                else:
                    member.speeds[key] = [Speed(speed.single, speed.batched) for speed in findings.speeds]
                    member.stored[key] = set(findings.stored_layers)
                    member.problems.pop(key, None)

    async def _measure_links(self, member: Member, members: list[Member], is_recheck: bool) -> None:
        peers = {
            other.name: other
            for other in members
            if other is not member and (other not in member.links or (is_recheck and member.links[other].problem))
        }
        if not peers:
            return
        addresses = {name: peer.hello.address for name, peer in peers.items()}
        for link in (await member.ask(pb.Survey(peers=addresses), _PATIENCE_SECONDS)).links:
            peer = peers.get(link.target)
            if peer is None or peer.is_away:
                continue
            link.source = member.name
            if link.problem and peer not in member.links:
                log.warning("%s", member.cannot_reach(peer, link.problem).problem)
            member.links[peer] = member.cannot_reach(peer, link.problem) if link.problem else link
