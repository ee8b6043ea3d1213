"""A fleet's status as plain data, for the client and the dashboard."""

from typing import Any

from . import coordinator_pb2 as pb


def status_dict(status: pb.FleetStatus) -> dict[str, Any]:
    result = _as_dict(status)
    for model in result["models"]:
        for stage in model["stages"]:
            stage["layers"] = [stage.pop("first_layer"), stage.pop("last_layer")]
    return result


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
