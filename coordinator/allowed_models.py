"""The models as one caller sees them. Every front end finds its model here, so that a key's limit has no gaps."""

from contextlib import suppress

from ..engine.errors import UnavailableError, UnknownModelError
from ..proto import coordinator_pb2 as pb
from .cluster import Cluster
from .serving.accounting import Caller
from .serving.admission import listed_name
from .serving.deployment import Deployment


class AllowedModels:
    def __init__(self, cluster: Cluster, caller: Caller) -> None:
        self._cluster, self._only = cluster, caller.limits.models

    def names(self) -> list[str]:
        return [name for name in self._cluster.model_names() if not self._only or name in self._only]

    def deployment(self, name: str) -> Deployment:
        """To a limited key, any other model looks like one that does not exist."""
        if not self._only:
            return self._cluster.deployment(name)
        self._cluster.check_open()
        asked = name or self._default_name()
        if asked in self._only and asked in self._cluster.unopened:
            return self._cluster.deployment(asked)  # which says what is wrong with it
        with suppress(UnknownModelError, UnavailableError):
            deployment = self._cluster.deployment(asked)
            if listed_name(deployment, name) in self._only:
                return deployment
        problem = f"this key has no model {name[:200]!r}" if name else "this key has no default model"
        names = ", ".join(self.names())
        raise UnknownModelError(f"{problem}: {f'name one of {names}' if names else 'ask an admin for one'}")

    def narrowed(self, status: pb.FleetStatus) -> pb.FleetStatus:
        """A model stays in it for the sake of an adapter that is allowed."""
        if not self._only:
            return status
        status.ClearField("training")
        for index, model in reversed(list(enumerate(status.models))):
            model.adapters[:] = [name for name in model.adapters if name in self._only]
            model.is_default = model.name == self._default_name()
            if not (model.name in self._only or model.adapters):
                del status.models[index]
        return status

    def _default_name(self) -> str:
        own = [name for name in self._only if name in self._cluster.deployments or name in self._cluster.unopened]
        return self._cluster.default_name if self._cluster.default_name in own else own[0] if len(own) == 1 else ""
