"""The fleet as one model sees it: the workers that it may use, and what they have of it."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from ...proto import worker_pb2 as pb
from ..config.schema import ModelPolicy
from ..fleet.fleet import Fleet
from ..fleet.member import Member
from ..planning.replanning import Held
from ..planning.supply import Supply


class ModelWorkers(NamedTuple):
    fleet: Fleet
    model: pb.Model
    policy: ModelPolicy

    @property
    def are_measured(self) -> bool:
        key = self.model.key
        return all(key in one.speeds or key in one.problems for one in filter(self.includes, self.fleet.present()))

    @property
    def brought_layers(self) -> bool:
        """In memory, from an earlier coordinator."""
        holdings = (holding for member in self.fleet.present() for holding in member.hello.holdings)
        return any(holding.file_identity == self.model.file_identity for holding in holdings)

    def includes(self, member: Member) -> bool:
        return any(self.policy.may_use(name, member.hello.labels) for name in {member.name, member.hello.name})

    def supply(self, measured: bool = True) -> Supply:
        """As if no other model were loaded."""
        barred = [member.name for member in self.fleet.present() if not self.includes(member)]
        drained = tuple(
            one.name for one in self.fleet.present() if one.name in self.fleet.drained and self.includes(one)
        )
        key, own = self.model.key, filter(self.includes, self.fleet.present())
        problem = next(
            (f"worker {one.name} cannot run it: {one.problems[key]}" for one in own if key in one.problems), ""
        )
        return replace(self.fleet.supply(key, measured).barring(barred), drained=drained, problem=problem)

    def stored_layers(self) -> dict[str, Collection[int]]:
        """On each one's disk."""
        return {name: member.stored.get(self.model.key, ()) for name, member in self.fleet.members.items()}

    def holdings(self) -> list[tuple[int, Held]]:
        """The layers that they brought, each with the epoch of its pipeline."""
        return [
            (holding.epoch, Held(member.name, range(holding.first_layer, holding.last_layer + 1)))
            for member in self.fleet.present()
            for holding in member.hello.holdings
            if (holding.file_identity, holding.goal) == (self.model.file_identity, self.policy.goal)
            and self.model.key in member.speeds
        ]
