"""Has the next plan's workers fetch their weights to disk, while the present plan goes on serving."""

import secrets

from ...proto import worker_pb2 as pb
from ..fleet.member import Member


class Prefetcher:
    def __init__(self, model: pb.Model) -> None:
        self.busy: dict[Member, pb.Survey] = {}
        self._model = model

    def fetch(self, member: Member, layers: list[int]) -> None:
        if member not in self.busy:
            self.busy[member] = pb.Survey(id=secrets.randbits(63), model=self._model, fetch_layers=layers)
            member.send(pb.WorkerOrder(survey=self.busy[member]))

    def take(self, member: Member, findings: pb.Findings) -> bool:
        """Returns whether these are the findings of a fetch."""
        if member not in self.busy or self.busy[member].id != findings.id:
            return False
        layers = self.busy.pop(member).fetch_layers
        if not findings.problem:
            member.stored.setdefault(self._model.key, set()).update(layers)
        return True

    def forget_absent(self) -> bool:
        """Returns whether any of the workers that were fetching has gone."""
        count, self.busy = len(self.busy), {member: asked for member, asked in self.busy.items() if not member.is_away}
        return len(self.busy) < count
