"""Profiling: has each worker measure its speed on each model, and its links to the other workers.

It goes in rounds. First the speeds, one worker of a machine at a time, or they would measure each other.
Then the links.
"""

import logging
import math
import secrets
from collections.abc import Mapping
from typing import NamedTuple

from ...proto import worker_pb2 as pb
from ..planning.supply import Speed
from .fleet import Fleet
from .member import Member

log = logging.getLogger(__name__)

_RECHECK_SECONDS = 5.0  # for links that were blocked, and measurements that failed
_PATIENCE_SECONDS = 120.0


class _Survey(NamedTuple):
    """One that a worker has yet to answer."""

    id: int
    deadline: float
    model: str  # its key, or empty for links
    peers: Mapping[str, Member]


class _Round(NamedTuple):
    was_asked_for: bool
    rechecks: bool
    troubles: list[int]  # when it began
    tried: set[tuple[Member, str]]  # with a model's key, or an empty one for links


class Profiler:
    def __init__(self, fleet: Fleet) -> None:
        self.pending: dict[Member, _Survey] = {}
        self._fleet = fleet
        self._round: _Round | None = None
        self._has_work = False
        self._recheck_at = fleet.clock.now() + _RECHECK_SECONDS

    def ask_for_round(self, rechecks: bool = False) -> None:
        self._has_work = True
        if rechecks:
            self._recheck_at = -math.inf

    def advance(self, models: Mapping[str, pb.Model], now: float) -> bool:
        """Sends the surveys that are due. Returns whether the fleet has now been measured, and needs a plan."""
        for member, survey in list(self.pending.items()):
            if member.is_away or now > survey.deadline:
                problem = "it left" if member.is_away else f"it did not finish measuring in {_PATIENCE_SECONDS:.0f} s"
                self.take(member, pb.Findings(id=survey.id, problem=problem))
        while self._round or self._has_work or now >= self._recheck_at:
            if self._round is None:
                self._round = _Round(self._has_work, now >= self._recheck_at, self._troubles(), set())
                self._has_work, self._recheck_at = False, math.inf if self._round.rechecks else self._recheck_at
            self._survey_speeds(self._round, models, now)
            if not self.pending:
                self._survey_links(self._round, now)
            if self.pending:
                return False
            ended, self._round = self._round, None
            self._recheck_at = min(self._recheck_at, now + _RECHECK_SECONDS)
            if not self._has_work and (ended.was_asked_for or ended.troubles != self._troubles()):
                return True
        return False

    def take(self, member: Member, findings: pb.Findings) -> None:
        if member not in self.pending or self.pending[member].id != findings.id:
            return
        survey = self.pending.pop(member)
        if survey.model:
            _record_speeds(member, survey.model, findings)
        for link in findings.links:
            peer = survey.peers.get(link.target)
            if peer is None or peer.is_away:
                continue
            link.source = member.name
            if link.problem and peer not in member.links:
                log.warning("%s", member.cannot_reach(peer, link.problem).problem)
            member.links[peer] = member.cannot_reach(peer, link.problem) if link.problem else link

    def _troubles(self) -> list[int]:
        members = self._fleet.members.values()
        return [len(member.problems) + sum(bool(link.problem) for link in member.links.values()) for member in members]

    def _survey_speeds(self, current: _Round, models: Mapping[str, pb.Model], now: float) -> None:
        for member in self._fleet.present():
            for key, model in models.items():
                is_known = key in member.speeds or (key in member.problems and not current.rechecks)
                is_machine_busy = any(other.hello.machine == member.hello.machine for other in self.pending)
                if not (is_known or is_machine_busy or (member, key) in current.tried):
                    self._send(current, member, pb.Survey(model=model), key, {}, now)

    def _survey_links(self, current: _Round, now: float) -> None:
        members = self._fleet.present()
        for member in (member for member in members if (member, "") not in current.tried):
            peers = {
                other.name: other
                for other in members
                if other is not member
                and (other not in member.links or (current.rechecks and member.links[other].problem))
            }
            if peers:
                addresses = {name: peer.hello.address for name, peer in peers.items()}
                self._send(current, member, pb.Survey(peers=addresses), "", peers, now)

    def _send(
        self, current: _Round, member: Member, survey: pb.Survey, model: str, peers: Mapping[str, Member], now: float
    ) -> None:
        survey.id = secrets.randbits(63)
        current.tried.add((member, model))
        self.pending[member] = _Survey(survey.id, now + _PATIENCE_SECONDS, model, peers)
        member.send(pb.WorkerOrder(survey=survey))


def _record_speeds(member: Member, model: str, findings: pb.Findings) -> None:
    rates = [rate for speed in findings.speeds for rate in (speed.single, speed.batched) if 0 < rate < math.inf]
    if findings.problem or len(rates) != 2 * len(member.hello.devices):
        member.problems[model] = findings.problem or "its measurements make no sense: restart it"
    else:
        member.speeds[model] = [Speed(speed.single, speed.batched) for speed in findings.speeds]
        member.stored[model] = set(findings.stored_layers)
        member.problems.pop(model, None)
