"""How far a training job has got, for its client and for the fleet's status."""

from collections.abc import Sequence
from statistics import fmean

from ...engine.units import ceil_div
from ...proto.coordinator_pb2 import Loss, TrainingStageStatus, TrainingStatus
from ..clock import Clock
from .preparation import PreparedJob

_MOST_POINTS = 300


class JobProgress:
    def __init__(self, prepared: PreparedJob, clock: Clock) -> None:
        self.state, self.detail, self.recoveries = "loading", "", 0
        self.stages: Sequence[TrainingStageStatus] = ()
        self._prepared, self._checkpoint, self._clock = prepared, prepared.checkpoint, clock
        self._step_tokens = sum(prepared.data.lengths) / prepared.schedule.epoch_steps
        self._told = self._told_evals = self._counted = 0
        self._tokens, self._seconds, self._since = 0, 0.0, 0.0

    def start_timing(self) -> None:
        """Loading and evaluating do not count."""
        self._since = self._clock.now()

    def count(self, tokens: int) -> None:
        """Of a step that has just ended. The first counts only until there is another, as a GPU compiles in it."""
        if (counted := self._counted) == 1:
            self._tokens, self._seconds = 0, 0.0
        self._tokens, self._seconds = self._tokens + tokens, self._seconds + self._clock.now() - self._since
        self._counted, self._since = counted + 1, self._clock.now()

    def news(self) -> TrainingStatus:
        """With the losses since the last call."""
        losses, evals = self._checkpoint.losses, list(self._checkpoint.eval_losses.items())
        status = self._status(list(enumerate(losses[self._told :], self._told + 1)), evals[self._told_evals :])
        self._told, self._told_evals = len(losses), len(evals)
        return status

    def summary(self) -> TrainingStatus:
        """With all the losses, in few points."""
        losses, evals = self._checkpoint.losses, list(self._checkpoint.eval_losses.items())
        run = max(1, ceil_div(len(losses), _MOST_POINTS))
        means = [(min(at + run, len(losses)), fmean(losses[at : at + run])) for at in range(0, len(losses), run)]
        return self._status(means, evals[:: -max(1, ceil_div(len(evals), _MOST_POINTS))][::-1])

    def _status(self, losses: Sequence[tuple[int, float]], evals: Sequence[tuple[int, float]]) -> TrainingStatus:
        step, steps = self._checkpoint.step, self._prepared.schedule.steps
        speed = self._tokens / self._seconds if self._seconds else 0.0
        return TrainingStatus(
            model=self._prepared.name,
            state=self.state,
            detail=self.detail,
            step=step,
            steps=steps,
            losses=[Loss(step=at, loss=loss) for at, loss in losses],
            eval_losses=[Loss(step=at, loss=loss) for at, loss in evals],
            tokens_per_s=speed,
            seconds_left=(steps - step) * self._step_tokens / speed if speed and self.state == "training" else None,
            stages=self.stages,
            recoveries=self.recoveries,
            parameters=len(self._checkpoint.optimizer.parameters),
        )
