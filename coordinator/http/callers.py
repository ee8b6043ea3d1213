"""Who sent a request, as the guard has found, and the models that they may use."""

from starlette.requests import Request

from ..allowed_models import AllowedModels
from ..serving.accounting import Caller


def caller_of(request: Request) -> Caller:
    return request.scope["caller"]


def models_of(request: Request) -> AllowedModels:
    return AllowedModels(request.app.state.cluster, caller_of(request))
