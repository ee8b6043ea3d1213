"""Applies the fleet file whenever it changes."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

from ..engine.errors import LayerlineError, internal_problem
from ..engine.stored_model import StoredModel
from .cluster import Cluster
from .policy import ModelPolicy, Policy

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5


async def watch_policy(
    cluster: Cluster,
    path: Path,
    load: Callable[[], Policy],
    open_model: Callable[[ModelPolicy], StoredModel],
    applied: bytes | None = None,
) -> None:
    """A change counts once the file has stayed the same for a poll, so that a half-written one is never read.

    `applied` is the content from which the cluster was started, perhaps a long download ago.
    """
    applied = seen = applied or content_of(path)
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        seen, before = content_of(path), seen
        if seen != before or seen == applied:
            continue
        applied = seen
        try:
            policy = await asyncio.to_thread(load)
            models = [_in_use(cluster, entry) or await asyncio.to_thread(open_model, entry) for entry in policy.models]
            await cluster.change_policy(policy, models)
            log.info("Applied the changes in %s", path)
        except LayerlineError as error:
            cluster.policy_problem = str(error)
            log.error("The earlier policy stays: %s", error)
        except Exception as error:  # later edits must still count
            cluster.policy_problem = internal_problem(error)
            log.exception("Could not apply the changes in %s", path)


def _in_use(cluster: Cluster, entry: ModelPolicy) -> StoredModel | None:
    old = cluster.deployments.get(entry.served_name)
    is_same = old and (old.policy.source, old.policy.chat_template) == (entry.source, entry.chat_template)
    return old.model if old and is_same and old.model.features == entry.features else None


def content_of(path: Path) -> bytes | None:
    try:
        return path.read_bytes() if path.is_file() else None  # a pipe can be read only once
    except OSError:
        return None
