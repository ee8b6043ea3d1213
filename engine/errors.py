"""Errors that a user can act on. Each message is one line that names the cause and the remedy."""

from collections.abc import Sequence

STOPPING = "the coordinator is stopping"  # clients know by these words that it is worth waiting for


class LayerlineError(Exception):
    """Shown to the user as it is, with no traceback."""

    code = "INTERNAL"  # the gRPC status that carries it to a client


class ModelError(LayerlineError):
    """The model cannot be found, read or run."""


class BackendError(LayerlineError):
    """A backend is unavailable, or failed."""


class NumericError(BackendError):
    """A step gave values that are not numbers."""

    def __init__(self, sequences: Sequence[int] = ()) -> None:
        super().__init__("the model gave values that are not numbers: check the file, or try another backend")
        self.sequences = sequences


class AccessError(LayerlineError):
    """A key, token or certificate is missing or wrong."""

    code = "UNAUTHENTICATED"


class RequestError(LayerlineError):
    """The request is at fault: sending it again will not help."""

    code = "INVALID_ARGUMENT"


class PromptTooLongError(RequestError):
    """The prompt leaves no room in the context for an answer."""

    code = "OUT_OF_RANGE"


class UnknownModelError(RequestError):
    """No model of that name is served."""

    code = "NOT_FOUND"


class CancelledByAdminError(RequestError):
    """An admin has ended the request."""

    code = "PERMISSION_DENIED"  # CANCELLED would look like a broken connection, after which clients resume


class UnavailableError(LayerlineError):
    """The cluster cannot serve now: sending the request again later may help."""

    code = "FAILED_PRECONDITION"  # UNAVAILABLE means that the coordinator cannot be reached


class OverloadedError(UnavailableError):
    """The queue is full."""

    code = "RESOURCE_EXHAUSTED"


def error_class(code: str) -> type[LayerlineError]:
    kinds = AccessError, RequestError, PromptTooLongError, UnknownModelError, UnavailableError, OverloadedError
    return next((kind for kind in (*kinds, CancelledByAdminError) if kind.code == code), LayerlineError)


def internal_problem(error: BaseException) -> str:
    """How a bug is worded for users."""
    return f"an internal error, {error!r}: please report it"
