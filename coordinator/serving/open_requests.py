"""A model's open requests. They outlive plans: on a new pipeline, each carries on with a prefill."""

from collections.abc import Collection, Sequence

from ...engine.errors import BackendError, RequestError, UnavailableError
from ...engine.units import format_size
from ...proto.net.channels import MAX_HIDDEN_BYTES
from .blame import Blame
from .counters import Traffic
from .generation import Generation
from .outage import Outage
from .pipeline import Pipeline


class OpenRequests:
    def __init__(self) -> None:
        self.open: dict[Generation, None] = {}  # in order of arrival
        self.refusal = ""  # for all new requests
        self.outage, self.traffic = Outage(), Traffic()
        self._blame = Blame[Generation]()
        self._too_long_since: dict[Generation, float] = {}

    @property
    def unfinished(self) -> list[Generation]:
        """The other open ones only wait to be read."""
        return [generation for generation in self.open if not generation.is_over]

    def remove(self, generation: Generation) -> None:
        self.open.pop(generation, None)
        self._too_long_since.pop(generation, None)

    def take_traffic(self) -> Traffic:
        """Since the last call."""
        for generation in self.open:
            generation.count_prompt()
        return self.traffic.take()

    def dispatch(self, pipelines: Sequence[Pipeline], context: int, recovery_wait: float, now: float) -> None:
        """Gives a pipeline to each request that has none."""
        serving = [pipeline for pipeline in pipelines if pipeline.is_serving and not pipeline.is_closing]
        if serving:
            self.outage.end()
        placed = {generation for pipeline in pipelines for generation in pipeline.steps.generations.values()}
        if self._blame.is_isolating(placed) or not serving:
            return
        waiting = [g for g in self.unfinished if g not in placed and self._fits(g, context, recovery_wait, now)]
        for generation in self._blame.to_start(waiting):
            pipeline = serving[0] if len(serving) == 1 else min(serving, key=lambda one: one.burden(generation))
            pipeline.add(generation, now)

    def suspect(self, generations: Collection[Generation], weight: int, reason: str) -> bool:
        """Returns whether a request was found to be the cause, and failed."""
        if culprit := self._blame.culprit(generations, weight):
            culprit.fail(BackendError(f"this request made a stage fail again, so it is not replayed: {reason}"))
        return culprit is not None

    def fail_all(self, reason: str) -> None:
        self.outage.queues_requests = False
        for generation in self.unfinished:
            generation.fail(UnavailableError(reason))

    def _fits(self, generation: Generation, context: int, recovery_wait: float, now: float) -> bool:
        """If not, it waits: the workers that held a longer context may come back."""
        if generation.sequence.setup_bytes > MAX_HIDDEN_BYTES:  # no message could take it to the last stage
            size = format_size(MAX_HIDDEN_BYTES)
            generation.fail(RequestError(f"the tokens, grammar and logit_bias take more than {size}: send less"))
            return False
        if generation.confine(context):
            self._too_long_since.pop(generation, None)
            return True
        if now - self._too_long_since.setdefault(generation, now) >= recovery_wait:
            generation.fail(UnavailableError(f"the workers now hold only {context} tokens of context: add one"))
        return False
