"""A Train call, from its files to its adapter."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from ...engine.errors import LayerlineError, RequestError, UnknownModelError
from ...engine.features import NO_DRAFT, NO_PROJECTOR
from ...engine.loaded_model import LoadedModel
from ...proto.coordinator_pb2 import TrainEvent, TrainStart
from ...proto.training import GGUF_ADAPTER, pieces_of
from ..cluster import Cluster
from ..config.schema import ModelPolicy
from .job import Send, Stopped, TrainingJob
from .preparation import PreparedJob

log = logging.getLogger(__name__)


class TrainingCall:
    def __init__(self, cluster: Cluster, start: TrainStart, files: Mapping[str, bytes], send: Send) -> None:
        self.job: TrainingJob | None = None
        self._cluster, self._start, self._files, self._send = cluster, start, files, send
        self._policy: ModelPolicy | None = None
        self._is_stopping = False

    def stop(self) -> None:
        self._is_stopping = True
        if self.job:
            self.job.stop()

    async def run(self) -> None:
        cluster, start = self._cluster, self._start
        if start.serve_as:
            aliases = (alias for listed in cluster.policy.models for alias in listed.aliases)
            cluster.catalog.check_adapter_name(start.serve_as, start.replaces, aliases)
        entry = self._entry()
        try:
            prepared = await asyncio.to_thread(self._prepare, entry)
        except Stopped:
            return
        self._files = {}
        for examples in filter(None, (prepared.data, prepared.eval)):
            for line in examples.describe():
                await self._send(TrainEvent(note=line))
        job = TrainingJob(
            prepared, partial(self._policy_of, entry, prepared.model), cluster, start.save_every, self._send
        )
        self.job = cluster.training = job
        if self._is_stopping:
            job.stop()
        log.info("Training an adapter for %s, in %d steps", prepared.name, prepared.schedule.steps)
        try:
            if is_done := await job.run():
                await self._deliver(prepared, job.workers.policy)
            await job.report("done" if is_done else "stopped")
        except BaseException as error:
            is_ours = isinstance(error, LayerlineError)
            job.progress.state, job.progress.detail = (
                ("failed", str(error)) if is_ours else ("stopped", "its client has gone")
            )
            raise
        finally:
            cluster.training, cluster.last_training = None, job.progress.summary()
            log.info("Training has ended: %s", job.progress.detail or job.progress.state)

    def _entry(self) -> ModelPolicy:
        """A served model is opened again, without its adapters and other features."""
        cluster, source, given = self._cluster, self._start.model, {}
        with suppress(UnknownModelError):
            served = cluster.deployment(source)
            is_named = source in (served.name, *served.policy.aliases)  # and not merely caught by a wildcard
            if source in served.model.adapters or (is_named and served.model.own_adapter):
                raise RequestError(f"{source} is an adapter: name its model, or merge the two with `convert --lora`")
            if is_named:
                source = str(served.model.file.path)
                given = {"name": served.name, "chat_template": served.policy.chat_template}
        return ModelPolicy.model_validate({"source": source, "mmproj": NO_PROJECTOR, "draft": NO_DRAFT, **given})

    def _policy_of(self, entry: ModelPolicy, model: LoadedModel) -> ModelPolicy:
        """A model that leaves the fleet file keeps to the workers that it had."""
        self._policy = self._cluster.policy_for(entry, model) or self._policy or entry
        return self._policy

    def _prepare(self, entry: ModelPolicy) -> PreparedJob:
        def check(*progress: object) -> None:
            if self._is_stopping:
                raise Stopped

        model = self._cluster.catalog.open(entry, check)
        model.use_template(entry.chat_template)
        return PreparedJob(self._start, self._files, entry.served_name, model, check)

    async def _deliver(self, prepared: PreparedJob, policy: ModelPolicy) -> None:
        start = self._start
        files = await asyncio.to_thread(prepared.adapter_files, start.writes_peft)
        for piece in (piece for name, data in files.items() for piece in pieces_of(name, data)):
            await self._send(TrainEvent(piece=piece))
        if not start.serve_as:
            return
        files = await asyncio.to_thread(prepared.adapter_files, False) if start.writes_peft else files
        base = prepared.model.file.path
        try:
            await self._cluster.catalog.add_adapter(
                start.serve_as, base, files[GGUF_ADAPTER], prepared.model.template.source, policy.workers
            )
            note = f"The coordinator serves it as the model {start.serve_as}"
        except LayerlineError as error:
            note = f"The coordinator cannot serve it: {error}"
        await self._send(TrainEvent(note=note))
