"""Between the client's arguments and results, and the messages that carry them."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from ..engine import errors
from ..engine.errors import RequestError
from ..engine.images import bytes_of, is_image
from ..engine.requests.embedding import EmbedRequest, RerankRequest
from ..engine.requests.outputs import CallDelta, Piece, StageInfo, ToolCall
from ..engine.requests.request import Chat, Infill, Request
from ..engine.sampling.params import Scores
from ..proto import coordinator_pb2 as pb
from ..proto.convert import unpack_scores
from ..proto.net.channels import MAX_MESSAGE_BYTES

if TYPE_CHECKING:
    from ..engine.arrays import Floats

M = TypeVar("M", pb.GenerateRequest, pb.EmbedRequest, pb.RerankRequest)
Texts = str | Iterable[str | Sequence[int]]

_HALF_PAIR = re.compile("[\ud800-\udc7f\udd00-\udfff]")  # the surrogates between these stand for undecodable bytes
STATUS_SECONDS = 5.0
AT_ONCE = 64  # requests that generate_many keeps open: as many as a step holds


def request_message(model: str, request: Request) -> pb.GenerateRequest:
    prompt = request.prompt
    assert not isinstance(prompt, Infill)
    with _explained():
        message = pb.GenerateRequest(
            model=model,
            chat=_chat_message(prompt) if isinstance(prompt, Chat) else None,
            text=prompt if isinstance(prompt, str) else None,
            tokens=None if isinstance(prompt, Chat | str) else pb.Tokens(ids=prompt),
            sampling=pb.Sampling(**request.sampling.chosen()),
            max_tokens=request.max_tokens,
            stop=request.stop,
            ignore_end=request.ignore_end,
            grammar=request.grammar,
            json_schema=None if request.json_schema is None else json.dumps(request.json_schema),
            n=request.n,
        )
    return _sendable(message)


def embed_message(model: str, texts: Texts, dimensions: int | None, truncate: bool) -> pb.EmbedRequest:
    with _explained():
        request = EmbedRequest([texts] if isinstance(texts, str) else list(texts), dimensions)
        if any(isinstance(one, bytes | bytearray) for one in request.texts):
            raise RequestError("a text is bytes: decode it, or give a list of token ids")
        items = (pb.Text(text=one) if isinstance(one, str) else pb.Text(tokens={"ids": one}) for one in request.texts)
        return _sendable(pb.EmbedRequest(model=model, texts=items, dimensions=dimensions, truncate=truncate))


def rerank_message(model: str, query: str, documents: Iterable[str], truncate: bool) -> pb.RerankRequest:
    with _explained():
        request = RerankRequest(query, documents if isinstance(documents, str) else list(documents))
        return _sendable(pb.RerankRequest(model=model, query=query, documents=request.documents, truncate=truncate))


def vectors_of(events: Sequence[pb.EmbedEvent], texts: Texts) -> "Floats":
    import numpy as np

    vectors = np.concatenate([np.frombuffer(event.values, "<f4").reshape(-1, event.dimensions) for event in events])
    return vectors[0] if isinstance(texts, str) else vectors


def _sendable(message: M) -> M:
    """gRPC would refuse it with the status of a full queue, and it would be sent again and again."""
    if message.ByteSize() > MAX_MESSAGE_BYTES:
        raise errors.RequestError(f"the request is larger than {MAX_MESSAGE_BYTES >> 20} MiB: send less")
    return message


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise errors.RequestError("the text is not valid Unicode: send it as UTF-8") from None
    except (TypeError, ValueError) as error:
        raise errors.RequestError(f"the request is malformed ({error}): see docs/python.md") from None


def _chat_message(chat: Chat) -> pb.Chat:
    return pb.Chat(
        messages=(_turn_message(turn, f"messages[{index}]") for index, turn in enumerate(chat.messages)),
        tools_json=json.dumps(list(chat.tools)),
        tool_choice_json=json.dumps(chat.tool_choice),
        single_tool_call=not chat.parallel_tool_calls,
        template_kwargs_json=json.dumps(dict(chat.template_kwargs)),
        reasoning_effort=chat.reasoning_effort,
        thinking_budget=chat.thinking_budget,
        continue_final_message=chat.continue_final_message,
        truncate=chat.truncate,
    )


def _turn_message(message: dict[str, Any], where: str) -> pb.ChatMessage:
    plain = {key: message[key] for key in ("role", "content") if _is_plain(message.get(key))}
    more, images = {key: value for key, value in message.items() if key not in plain}, []
    if isinstance(parts := more.get("content"), list):
        images = [bytes_of(part, f"{where}.content[{index}]") for index, part in enumerate(parts) if is_image(part)]
        more["content"] = [{"type": "image"} if is_image(part) else part for part in parts]
    return pb.ChatMessage(**plain, more_json=json.dumps(more) if more else None, images=images)


def _is_plain(value: Any) -> bool:
    """Half an emoji can travel only as JSON."""
    return isinstance(value, str) and not _HALF_PAIR.search(value)


class PieceReader:
    """Turns a request's events into pieces, and adds each choice's up for its last."""

    def __init__(self) -> None:
        self._wholes: dict[int, Piece] = defaultdict(Piece)
        self._checkpoint, self._finished = "", set[int]()

    def is_complete(self, request: pb.GenerateRequest) -> bool:
        return len(self._finished) == request.n

    def resume(self, request: pb.GenerateRequest) -> None:
        """Makes the request ask only for what has not been read."""
        if not self._wholes:
            return
        if not self._checkpoint:
            raise errors.UnavailableError("the answer was cut short, and this coordinator cannot resume: upgrade it")
        request.resume.CopyFrom(pb.Resume(checkpoint=self._checkpoint, choices=map(self._received, range(request.n))))

    def read(self, event: pb.GenerateEvent) -> Piece:
        self._checkpoint = self._checkpoint or event.checkpoint
        piece = Piece(
            event.text,
            list(event.tokens),
            reasoning=event.reasoning,
            tool_calls=[ToolCall(call.id, call.name, call.arguments) for call in event.tool_calls],
            logprobs=[Scores(*unpack_scores(scores)) for scores in event.logprobs],
            index=event.index,
            call_deltas=[CallDelta(delta.id, delta.name, delta.arguments) for delta in event.call_deltas],
        )
        self._wholes[piece.index].extend(piece)
        if event.HasField("finish"):
            finish = event.finish
            self._finished.add(piece.index)
            piece.completion = self._wholes[piece.index].completed(
                prompt_tokens=list(finish.prompt_tokens),
                finish_reason=finish.reason,
                prefill_tokens_per_s=finish.prefill_tokens_per_s,
                decode_tokens_per_s=finish.decode_tokens_per_s,
                stages=[StageInfo(s.worker, s.backend, s.device, (s.first_layer, s.last_layer)) for s in finish.stages],
                cached_tokens=finish.cached_tokens,
                reasoning_tokens=finish.reasoning_tokens,
                stop_string=finish.stop_string or None,
                dropped_messages=finish.dropped_messages,
            )
        return piece

    def _received(self, index: int) -> pb.Received:
        if index in self._finished:
            return pb.Received(is_finished=True)
        whole = self._wholes[index]
        call_id = whole.call_deltas[-1].id if whole.call_deltas else ""
        return pb.Received(tokens=whole.tokens, written_bytes=whole.written_bytes, call_id=call_id)
