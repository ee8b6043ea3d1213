"""A model's open requests. They outlive plans: on a new pipeline, each carries on with a prefill."""

from collections.abc import Collection, Sequence

from ...engine.errors import BackendError, PromptTooLongError, RequestError, UnavailableError
from ...engine.units import format_size
from ...proto.net.channels import MAX_HIDDEN_BYTES
from .blame import Blame
from .counters import Traffic
from .outage import Outage
from .pipeline import Pipeline
from .served import ServedSequence


class OpenRequests:
    def __init__(self) -> None:
        self.open: dict[ServedSequence, None] = {}  # in order of arrival
        self.held: set[ServedSequence] = set()  # those that wait for the model's next turn
        self.longest_prompt = 0  # ever
        self.pooling = 0  # requests for embeddings or scores, each of which keeps some of its texts open
        self.refusal = ""  # for all new requests
        self.outage, self.traffic = Outage(), Traffic()
        self._blame = Blame[ServedSequence]()
        self._too_long_since: dict[ServedSequence, float] = {}

    @property
    def unfinished(self) -> list[ServedSequence]:
        """The other open ones only wait to be read."""
        return [served for served in self.open if not served.is_over]

    @property
    def has_begun(self) -> bool:
        """Some are past waiting for a turn."""
        return any(served not in self.held for served in self.unfinished)

    def add(self, sequences: Sequence[ServedSequence], are_held: bool) -> None:
        self.open.update(dict.fromkeys(sequences))
        self.held.update(sequences if are_held else ())
        self.longest_prompt = max([self.longest_prompt, *(len(served.sequence.tokens) for served in sequences)])

    def remove(self, served: ServedSequence) -> None:
        self.held.discard(served)
        self.open.pop(served, None)
        self._too_long_since.pop(served, None)

    def take_traffic(self) -> Traffic:
        """Since the last call."""
        for served in self.open:
            served.count_prompt()
        return self.traffic.take()

    def dispatch(self, pipelines: Sequence[Pipeline], context: int, recovery_wait: float, now: float) -> None:
        """Gives a pipeline to each request that has none."""
        serving = [pipeline for pipeline in pipelines if pipeline.is_serving and not pipeline.is_closing]
        if serving:
            self.outage.end()
        placed = {served for pipeline in pipelines for served in pipeline.steps.served.values()}
        if self._blame.is_isolating(placed) or not serving:
            return
        unplaced = (served for served in self.unfinished if served not in placed and served not in self.held)
        waiting = [served for served in unplaced if self._fits(served, context, recovery_wait, now)]
        for served in self._blame.to_start(waiting):
            pipeline = serving[0] if len(serving) == 1 else min(serving, key=lambda one: one.burden(served))
            pipeline.add(served, now)
        for pipeline in serving if waiting else ():
            pipeline.steps.send_steps()

    def suspect(self, sequences: Collection[ServedSequence], weight: int, reason: str) -> bool:
        """Returns whether a request was found to be the cause, and failed."""
        if culprit := self._blame.culprit(sequences, weight):
            culprit.fail(BackendError(f"this request made a stage fail again, so it is not replayed: {reason}"))
        return culprit is not None

    def fail_all(self, reason: str) -> None:
        self.outage.queues_requests = False
        for served in self.unfinished:
            served.fail(UnavailableError(reason))

    def _fits(self, served: ServedSequence, context: int, recovery_wait: float, now: float) -> bool:
        """If not, it waits: the workers that held a longer context may come back."""
        if served.sequence.setup_bytes > MAX_HIDDEN_BYTES:  # no message could take it to the last stage
            size = format_size(MAX_HIDDEN_BYTES)
            served.fail(RequestError(f"the tokens, grammar and logit_bias take more than {size}: send less"))
            return False
        if served.confine(context):
            self._too_long_since.pop(served, None)
            return True
        if not served.stages:  # it has never run: it was let in on an estimate, before the model was loaded
            problem = f"the prompt has {served.prompt_length} tokens, but the context holds {context} with the answer"
            served.fail(PromptTooLongError(f"{problem}: shorten the prompt or raise the context"))
        elif now - self._too_long_since.setdefault(served, now) >= recovery_wait:
            served.fail(UnavailableError(f"the workers now hold only {context} tokens of context: add one"))
        return False
