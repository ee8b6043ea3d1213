"""Has the next plan's workers fetch their weights to disk, while the present plan goes on serving."""

import asyncio
from collections.abc import Callable

from ..proto import worker_pb2 as pb
from .fleet import Fleet
from .member import Member
from .planning.continuity import Past, layouts_of
from .planning.plan import Plan
from .setbacks import Setbacks


class Prefetcher:
    def __init__(self, model: pb.Model, fleet: Fleet, setbacks: Setbacks, on_done: Callable[[], None]) -> None:
        self.busy: dict[Member, asyncio.Task[None]] = {}
        self._model, self._fleet, self._setbacks, self._on_done = model, fleet, setbacks, on_done

    def fetch_for(self, plan: Plan, past: Past) -> bool:
        """Returns whether anything is missing."""
        is_short = False
        for worker, layers in (stage for layout in layouts_of(plan) for stage in layout):
            if missing := past.missing(worker, layers):
                is_short, member = True, self._fleet.members[worker]
                if member not in self.busy:
                    self.busy[member] = asyncio.create_task(self._fetch(member, missing))
        return is_short

    async def _fetch(self, member: Member, layers: list[int]) -> None:
        findings = await member.ask(pb.Survey(model=self._model, fetch_layers=layers))
        del self.busy[member]
        if not findings.problem:
            member.stored.setdefault(self._model.key, set()).update(layers)
        elif not member.is_away:
            self._setbacks.add(member, f"worker {member.name}: {findings.problem}", in_step=False)
        self._on_done()
