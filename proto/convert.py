"""Between messages and plain data: a fleet's status, records with the same field names, and log-probabilities."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from google.protobuf.message import Message

from . import coordinator_pb2 as pb
from .coordinator_pb2 import Scores


def status_dict(status: pb.FleetStatus) -> dict[str, Any]:
    result = _as_dict(status)
    for model in result["models"]:
        for stage in model["stages"]:
            stage["layers"] = [stage.pop("first_layer"), stage.pop("last_layer")]
    return result


def as_dicts(messages: Iterable[Message]) -> list[dict[str, Any]]:
    return list(map(_as_dict, messages))


def _as_dict(message: Any) -> Any:
    """Unlike protobuf's own JSON form, this keeps 64-bit numbers as numbers."""
    if not hasattr(message, "DESCRIPTOR"):
        return message
    return {field.name: _value_of(field, message) for field in message.DESCRIPTOR.fields}


def _value_of(field: Any, message: Any) -> Any:
    value = getattr(message, field.name)
    if field.is_repeated:
        return list(map(_as_dict, value))
    return None if field.has_presence and not message.HasField(field.name) else _as_dict(value)


def set_fields(message: Message) -> dict[str, Any]:
    """Only what the sender has set, so that a record's own defaults fill the rest."""
    return {field.name: dict(value) if isinstance(value, Mapping) else value for field, value in message.ListFields()}


def pack_scores(logprob: float, top: Sequence[tuple[int, float]]) -> Scores:
    return Scores(logprob=logprob, top_tokens=[token for token, _ in top], top_logprobs=[value for _, value in top])


def unpack_scores(scores: Scores) -> tuple[float, list[tuple[int, float]]]:
    return scores.logprob, list(zip(scores.top_tokens, scores.top_logprobs, strict=True))
