"""Keeps a cluster in step with its fleet file, and with its models' files."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ..engine.errors import LayerlineError, internal_problem
from ..engine.files.sources import is_repo_name
from ..engine.loaded_model import LoadedModel
from .cluster import Cluster
from .config.schema import ModelPolicy, Policy
from .serving.deployment import Deployment

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_RETRY_SECONDS, _HUB_RETRY_SECONDS = 2.0, 60.0  # for a model that could not be opened

Opener = Callable[[ModelPolicy], LoadedModel]
Opened = LoadedModel | LayerlineError


class _Trial(NamedTuple):
    """What to go back to, if an edit turns out to stop a model."""

    policy: Policy
    models: list[Opened]
    served: list[str]


def open_models(entries: Sequence[ModelPolicy], open_model: Opener) -> list[Opened]:
    """A model that cannot be opened keeps no other from being served. Raises if there is none to serve."""
    models = [_attempt(open_model, entry) for entry in entries]
    problems = [model for model in models if isinstance(model, LayerlineError)]
    if problems and len(problems) == len(models):
        raise problems[0]
    return models


class PolicyWatcher:
    def __init__(
        self, cluster: Cluster, path: Path | None, load: Callable[[], Policy], open_model: Opener, applied: bytes | None
    ) -> None:
        """`applied` is the content from which the cluster was started, perhaps a long download ago."""
        self._cluster, self._path, self._load, self._open = cluster, path, load, open_model
        self._applied = self._seen = applied or content_of(path)
        self._trial: _Trial | None = None
        self._was_stuck = False
        self._refused_with: set[str] | None = None  # the workers that could not carry the latest edit out
        self._retry_at: dict[str, float] = {}  # by model
        self._logged: dict[str, str] = {}  # likewise

    async def run(self) -> None:
        while True:
            self._log_unopened()
            await asyncio.sleep(_POLL_SECONDS)
            try:
                await self._follow_edits()
                await self._judge_edit()
                await self._follow_files()
            except LayerlineError as error:
                self._refuse(str(error))
            except Exception as error:  # later edits must still count
                self._cluster.policy_problem = internal_problem(error)
                log.exception("Could not apply the changes in %s", self._path)

    async def _follow_edits(self) -> None:
        """An edit counts once the file has stayed the same for a poll, so that a half-written one is never read."""
        cluster, before, self._seen = self._cluster, self._seen, content_of(self._path)
        has_newcomer = self._refused_with is not None and not self._refused_with.issuperset(cluster.fleet.members)
        if self._seen != before or (self._seen == self._applied and not has_newcomer):
            return
        self._applied, self._refused_with = self._seen, None
        policy = await asyncio.to_thread(self._load)
        models = await asyncio.to_thread(
            open_models, policy.models, lambda entry: self._in_use(entry) or self._open(entry)
        )
        for entry, model in zip(policy.models, models, strict=True):
            if isinstance(model, LayerlineError) and entry.served_name in cluster.deployments:
                raise model
        served = [name for name, deployment in cluster.deployments.items() if deployment.state == "ready"]
        earlier = self._trial or _Trial(cluster.policy, cluster.listed_models, served)
        self._refused_with = set(cluster.fleet.members)
        await self._change_policy(policy, models)
        self._trial, self._was_stuck, self._refused_with = earlier, False, None
        log.info("Applied the changes in %s", self._path)

    async def _judge_edit(self) -> None:
        """Takes an edit back if a model that was being served is left with no plan."""
        cluster, trial = self._cluster, self._trial
        if trial is None:
            return
        # A change of `workers` is never taken back: that would put a private model where it must not be.
        before, after = ({one.served_name: one.workers for one in p.models} for p in (trial.policy, cluster.policy))
        unchanged = (name for name in trial.served if before.get(name) == after.get(name))
        kept = [cluster.deployments[name] for name in unchanged if name in cluster.deployments]
        stuck = next((deployment for deployment in kept if deployment.state in ("waiting", "failed")), None)
        is_anyone_away = any(member.is_away for member in cluster.fleet.members.values())
        if all(deployment.state in ("ready", "unloaded") for deployment in kept):
            self._trial = None
        elif stuck and self._was_stuck and not is_anyone_away:
            self._trial, self._refused_with = None, {*cluster.fleet.members, *cluster.fleet.refused}
            problem = f"the edit stopped {stuck.name}: {stuck.problem}"
            entries = (
                one.model_copy(update={"workers": (before | after)[one.served_name]}) for one in trial.policy.models
            )
            await self._change_policy(trial.policy.model_copy(update={"models": tuple(entries)}), trial.models)
            self._refuse(problem)
        self._was_stuck = stuck is not None

    async def _follow_files(self) -> None:
        """Takes up a model that has appeared, or has been written over by another."""
        cluster = self._cluster
        for index, entry in enumerate(cluster.policy.models):
            name, deployment = entry.served_name, cluster.deployments.get(entry.served_name)
            if time.monotonic() < self._retry_at.get(name, 0) or (deployment and await _is_current(deployment)):
                continue
            model = await asyncio.to_thread(_attempt, self._open, entry)
            self._retry_at[name] = time.monotonic() + (
                _HUB_RETRY_SECONDS if is_repo_name(entry.source) else _RETRY_SECONDS
            )
            try:
                if isinstance(model, LayerlineError):
                    raise model
                await asyncio.sleep(_POLL_SECONDS)
                if not model.file.has_changed():  # or it is still being written
                    models, problem = cluster.listed_models, cluster.policy_problem
                    await self._change_policy(cluster.policy, [*models[:index], model, *models[index + 1 :]])
                    cluster.policy_problem = problem
                    log.info("Opened %s from %s", name, model.file.path)
            except LayerlineError as error:
                if name in cluster.unopened:
                    cluster.unopened[name] = error

    async def _change_policy(self, policy: Policy, models: Sequence[Opened]) -> None:
        self._cluster.change_policy(policy, models)
        while self._cluster.is_retiring:
            await asyncio.sleep(_POLL_SECONDS / 5)

    def _in_use(self, entry: ModelPolicy) -> LoadedModel | None:
        old = self._cluster.deployments.get(entry.served_name)
        is_same = old and (old.policy.source, old.policy.chat_template) == (entry.source, entry.chat_template)
        return old.model if old and is_same and old.policy.features == entry.features else None

    def _refuse(self, problem: str) -> None:
        self._cluster.policy_problem = problem
        log.error("The earlier policy stays: %s", problem)

    def _log_unopened(self) -> None:
        problems = {name: str(error) for name, error in self._cluster.unopened.items()}
        for name, problem in problems.items() - self._logged.items():
            log.error("%s will be served once it can be opened: %s", name, problem)
        self._logged = problems


async def _is_current(deployment: Deployment) -> bool:
    """A file that a rename has replaced can still be read, so a loaded model keeps it."""
    tensors = deployment.tensors
    return await tensors.is_intact() and (deployment.residency.is_resident or tensors.is_at_its_path())


def _attempt(open_model: Opener, entry: ModelPolicy) -> Opened:
    try:
        return open_model(entry)
    except LayerlineError as error:
        return error


def content_of(path: Path | None) -> bytes | None:
    try:
        return path.read_bytes() if path and path.is_file() else None  # a pipe can be read only once
    except OSError:
        return None
