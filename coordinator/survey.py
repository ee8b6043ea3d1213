"""Has each worker measure its speed on each model, and its links to the other workers."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import count

from ..proto import worker_pb2 as pb
from .fleet import Fleet, Member
from .planning.supply import Speed

log = logging.getLogger(__name__)

_RECHECK_SECONDS = 10.0  # for links that were blocked, and measurements that failed
_PATIENCE_SECONDS = 120.0


class Surveyor:
    def __init__(self, fleet: Fleet, models: Callable[[], Mapping[str, pb.Model]], on_done: Callable[[], None]) -> None:
        self._fleet, self._models, self._on_done = fleet, models, on_done
        self._has_work = asyncio.Event()
        self._ids = count(1)

    def wake(self) -> None:
        self._has_work.set()

    async def run(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_work.wait(), _RECHECK_SECONDS)
            is_recheck, troubles = not self._has_work.is_set(), self._troubles()
            self._has_work.clear()
            members = list(self._fleet.members.values())
            machines = {member.hello.machine for member in members}
            await asyncio.gather(*(self._measure_machine(machine, is_recheck) for machine in machines))
            await asyncio.gather(*(self._measure_links(member, members, is_recheck) for member in members))
            if not self._has_work.is_set() and (not is_recheck or troubles != self._troubles()):
                self._on_done()

    def _troubles(self) -> list[int]:
        members = self._fleet.members.values()
        return [len(member.problems) + sum(bool(link.problem) for link in member.links.values()) for member in members]

    async def _measure_machine(self, machine: str, is_recheck: bool) -> None:
        """One worker at a time, or they would measure each other."""
        for member in [member for member in self._fleet.members.values() if member.hello.machine == machine]:
            for key, model in self._models().items():
                if key in member.speeds or (key in member.problems and not is_recheck):
                    continue
                findings = await self._ask(member, pb.Survey(model=model))
                if findings.problem:
                    member.problems[key] = findings.problem
                else:
                    member.speeds[key] = [Speed(speed.single, speed.batched) for speed in findings.speeds]
                    member.problems.pop(key, None)

    async def _measure_links(self, member: Member, members: list[Member], is_recheck: bool) -> None:
        peers = {
            other.name: other
            for other in members
            if other is not member and (other not in member.links or (is_recheck and member.links[other].problem))
        }
        if not peers:
            return
        findings = await self._ask(member, pb.Survey(peers={name: peer.hello.address for name, peer in peers.items()}))
        for link in findings.links:
            peer = peers[link.target]
            if not self._fleet.has(peer):
                continue
            link.source = member.name
            if link.problem:
                link.problem = (
                    f"{member.name} at {member.hello.address} cannot reach {peer.name} at {peer.hello.address} "
                    f"({link.problem}): open that port, or set --listen and --advertise on {peer.name}"
                )
                if peer not in member.links:
                    log.warning("%s", link.problem)
            member.links[peer] = link

    async def _ask(self, member: Member, survey: pb.Survey) -> pb.Findings:
        if not self._fleet.has(member):
            return pb.Findings(problem="it left")
        survey.id = next(self._ids)
        member.awaited[survey.id] = asyncio.get_running_loop().create_future()
        member.send(pb.WorkerOrder(survey=survey))
        try:
            return await asyncio.wait_for(member.awaited[survey.id], _PATIENCE_SECONDS)
        except TimeoutError:
            return pb.Findings(problem=f"it did not finish measuring in {_PATIENCE_SECONDS:.0f} s")
        finally:
            del member.awaited[survey.id]
