"""Errors that a user can act on. Each message is one line that names the cause and the remedy."""


class LayerlineError(Exception):
    """Shown to the user as it is, with no traceback."""


class ModelError(LayerlineError):
    """The model cannot be found, read or run."""


class BackendError(LayerlineError):
    """A backend is unavailable, or failed."""


class RequestError(LayerlineError):
    """The request is at fault: sending it again will not help."""


class PromptTooLongError(RequestError):
    """The prompt leaves no room in the context for an answer."""


class UnknownModelError(RequestError):
    """No model of that name is served."""


class UnavailableError(LayerlineError):
    """The cluster cannot serve now: sending the request again later may help."""


class OverloadedError(UnavailableError):
    """The queue is full."""
