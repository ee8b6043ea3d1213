"""Between the client's arguments and results, and the messages that carry them."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, TypedDict, Unpack

import grpc

from ..engine import errors
from ..engine.request import Completion, Piece, Sampling, StageInfo, chat_messages, check_range
from ..proto import coordinator_pb2 as pb
from ..proto.addresses import Address, AddressError
from ..proto.channels import status_of

Prompt = str | Sequence[Any]

_ERRORS = {
    grpc.StatusCode.NOT_FOUND: errors.UnknownModelError,
    grpc.StatusCode.INVALID_ARGUMENT: errors.RequestError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: errors.OverloadedError,
    grpc.StatusCode.FAILED_PRECONDITION: errors.UnavailableError,
}
_UNREACHABLE = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.UNIMPLEMENTED)


class Options(TypedDict, total=False):
    model: str  # needed only if several are served
    system: str | None
    raw: bool  # continue the text as it is, with no chat template
    max_tokens: int | None
    stop: Sequence[str]
    ignore_end: bool  # go on past end-of-turn tokens


def parse_address(text: str) -> Address:
    try:
        return Address.parse(text)
    except AddressError as error:
        raise errors.LayerlineError(str(error)) from None


def request_of(prompt: Prompt, sampling: Sampling | None, **options: Unpack[Options]) -> pb.GenerateRequest:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}; sampling settings go in Sampling(...)")
    max_tokens, stop = options.get("max_tokens"), options.get("stop", ())
    if max_tokens is not None:
        check_range("max_tokens", max_tokens, 1, 2**31 - 1)
    if isinstance(prompt, str) and not options.get("raw"):
        prompt = chat_messages(prompt, options.get("system"))
    try:
        request = pb.GenerateRequest(
            model=options.get("model"),
            sampling=pb.Sampling(**asdict(sampling)) if sampling else None,
            max_tokens=max_tokens,
            stop=[stop] if isinstance(stop, str) else stop,
            ignore_end=options.get("ignore_end"),
        )
        if isinstance(prompt, str):
            request.text = prompt
        elif prompt and isinstance(prompt[0], dict):
            request.chat.messages.extend(pb.ChatMessage(**message) for message in prompt)
        else:
            request.tokens.ids.extend(prompt)
    except UnicodeError:
        raise errors.RequestError("the text is not valid Unicode: send it as UTF-8") from None
    except (TypeError, ValueError) as error:
        raise errors.RequestError(f"the request is malformed ({error}): see docs/python.md") from None
    return request


class PieceReader:
    """Turns one answer's events into pieces, and adds them up for the last."""

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._tokens: list[int] = []

    def read(self, event: pb.GenerateEvent) -> Piece:
        text, tokens = event.text, list(event.tokens)
        self._texts.append(text)
        self._tokens += tokens
        if not event.HasField("finish"):
            return Piece(text, tokens)
        finish = event.finish
        completion = Completion(
            text="".join(self._texts),
            tokens=self._tokens,
            prompt_tokens=list(finish.prompt_tokens),
            finish_reason=finish.reason,
            prefill_tokens_per_s=finish.prefill_tokens_per_s,
            decode_tokens_per_s=finish.decode_tokens_per_s,
            stages=[StageInfo(s.worker, s.backend, s.device, (s.first_layer, s.last_layer)) for s in finish.stages],
            cached_tokens=finish.cached_tokens,
        )
        return Piece(text, tokens, completion)


def status_dict(status: pb.FleetStatus) -> dict[str, Any]:
    result = _as_dict(status)
    for model in result["models"]:
        for stage in model["stages"]:
            stage["layers"] = [stage.pop("first_layer"), stage.pop("last_layer")]
    return result


def error_of(error: grpc.RpcError, address: Address) -> errors.LayerlineError:
    code, details = status_of(error)
    if code in _UNREACHABLE:
        return errors.UnavailableError(f"no coordinator answers at {address}: start one there, or check the address")
    return _ERRORS.get(code, errors.LayerlineError)(details)


def _as_dict(message: Any) -> Any:
    """Unlike protobuf's own JSON form, this keeps 64-bit numbers as numbers."""
    if not hasattr(message, "DESCRIPTOR"):
        return message
    values = ((field, getattr(message, field.name)) for field in message.DESCRIPTOR.fields)
    return {field.name: list(map(_as_dict, value)) if field.is_repeated else _as_dict(value) for field, value in values}
