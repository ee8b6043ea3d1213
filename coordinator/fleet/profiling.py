"""Profiling: has each worker measure its speed on each model, and its links to the other workers.

It goes in rounds. First the speeds, one worker of a machine at a time, or they would measure each other.
Then the links, in the ways that `link_search.py` chooses.
"""

import math
import secrets
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ...proto import worker_pb2 as pb
from ..planning.supply import Speed
from .fleet import Fleet
from .link_search import LinkSearch
from .member import Member

_RECHECK_SECONDS = 5.0  # for links that were blocked, and measurements that failed
_PATIENCE_SECONDS = 120.0


ModelsFor = Callable[[Member], Mapping[str, pb.Model]]  # those that a worker is to be measured on, by key


class _Survey(NamedTuple):
    """One that a worker has yet to answer."""

    id: int
    deadline: float
    model: str  # its key, or empty for links
    peers: Mapping[str, tuple[Member, str]]  # by name, with the way that is tried


class _Round(NamedTuple):
    was_asked_for: bool
    rechecks: bool
    troubles: list[object]  # when it began
    tried: set[tuple[Member, str]]  # with a model's key


class Profiler:
    def __init__(self, fleet: Fleet) -> None:
        self.pending: dict[Member, _Survey] = {}
        self._fleet, self._links = fleet, LinkSearch()
        self._round: _Round | None = None
        self._has_work = False
        self._recheck_at = fleet.clock.now() + _RECHECK_SECONDS

    def ask_for_round(self, rechecks: bool = False) -> None:
        self._has_work = True
        if rechecks:
            self._recheck_at = -math.inf

    def advance(self, models: ModelsFor, now: float) -> bool:
        """Sends the surveys that are due. Returns whether the fleet has now been measured, and needs a plan."""
        for member, survey in list(self.pending.items()):
            if member.is_away or now > survey.deadline:
                problem = (
                    "it is gone" if member.is_away else f"it did not finish measuring in {_PATIENCE_SECONDS:.0f} s"
                )
                self.take(member, pb.Findings(id=survey.id, problem=problem))
        while self._round or self._has_work or now >= self._recheck_at:
            if self._round is None:
                self._round = _Round(self._has_work, now >= self._recheck_at, self._troubles(), set())
                self._has_work, self._recheck_at = False, math.inf if self._round.rechecks else self._recheck_at
                self._links.start_round(set(self._fleet.members.values()))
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
            peer, way = survey.peers.get(link.target, (None, ""))
            if peer and not peer.is_away:
                self._links.take(member, peer, way, link, self._fleet.clock.now())

    def _troubles(self) -> list[object]:
        return [
            (len(member.problems), [(link.way, bool(link.problem)) for link in member.links.values()])
            for member in self._fleet.members.values()
        ]

    def _survey_speeds(self, current: _Round, models: ModelsFor, now: float) -> None:
        for member in self._fleet.present():
            for key, model in models(member).items():
                is_known = key in member.speeds or (key in member.problems and not current.rechecks)
                is_machine_busy = any(other.hello.machine == member.hello.machine for other in self.pending)
                if not (is_known or is_machine_busy or (member, key) in current.tried):
                    current.tried.add((member, key))
                    self._send(member, pb.Survey(model=model), key, {}, now)

    def _survey_links(self, current: _Round, now: float) -> None:
        members = self._fleet.present()
        for member in members:
            survey, peers = pb.Survey(), {}
            for peer in members:
                if peer is not member and (routes := self._links.next_routes(member, peer, current.rechecks, now)):
                    survey.peers[peer.name].routes.extend(routes)
                    peers[peer.name] = peer, routes[0].way
            if peers:
                self._send(member, survey, "", peers, now)

    def _send(
        self, member: Member, survey: pb.Survey, model: str, peers: Mapping[str, tuple[Member, str]], now: float
    ) -> None:
        survey.id = secrets.randbits(63)
        self.pending[member] = _Survey(survey.id, now + _PATIENCE_SECONDS, model, peers)
        member.send(pb.WorkerOrder(survey=survey))


def _record_speeds(member: Member, model: str, findings: pb.Findings) -> None:
    speeds = [Speed(*(getattr(speed, name) for name in Speed._fields)) for speed in findings.speeds]
    are_sound = all(all(speed[:2]) and all(0 <= rate < math.inf for rate in speed) for speed in speeds)
    if findings.problem or not are_sound or len(speeds) != len(member.hello.devices):
        member.problems[model] = findings.problem or "its measurements make no sense: restart it"
    else:
        member.speeds[model] = speeds
        member.stored[model] = set(findings.stored_layers)
        member.declined[model] = tuple(findings.declined_layers)
        member.problems.pop(model, None)
