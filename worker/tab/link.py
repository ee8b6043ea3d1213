"""The proxy's messages to and from its tab. `dashboard/static/join/link.js` is the other end.

A message is the length of its header, the header as JSON, and any bytes. The tab answers each request in turn, with one
message or, if it has many bytes, with several.
"""

import json
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Annotated, Any, BinaryIO, Literal, NamedTuple, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from ...engine.errors import BackendError, RequestError
from ...proto.tab_frames import LENGTH, framed

_MOST_HEADER_BYTES = 8192


def _one_line(text: str) -> str:
    return " ".join("".join(letter if letter.isprintable() else " " for letter in text).split())[:300]


_Text = Annotated[str, AfterValidator(_one_line)]


class _Header(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)


class Offer(_Header):
    """A tab's first message."""

    version: Literal[1]  # of these messages, as in link.js
    name: str = Field(max_length=80)
    gpu: _Text
    memory: int = Field(ge=1 << 20, le=1 << 40)
    binding_bytes: int = Field(ge=128 << 20)
    subgroups: bool
    f16: bool
    packed_dot: bool
    is_software: bool


class _Said(_Header):
    kind: Literal["answer", "leave"]
    problem: _Text = ""
    is_stored: bool = False
    has_more: bool = False


class Answer(NamedTuple):
    is_stored: bool
    data: bytearray


Header = TypeVar("Header", bound=_Header)


class Link:
    def __init__(self, incoming: BinaryIO, outgoing: BinaryIO) -> None:
        self._incoming, self._outgoing = incoming, outgoing
        self._sending, self._asking = threading.RLock(), threading.Lock()  # a finalizer may send at any time
        self._answers: SimpleQueue[tuple[_Said, bytearray]] = SimpleQueue()
        self._room: int | None = None  # for the bytes of the answer that is due, if one is

    def read_frame(self) -> bytes:
        """Raises EOFError once the coordinator has gone."""
        if len(prefix := self._incoming.read(LENGTH.size)) < LENGTH.size:
            raise EOFError
        return self._incoming.read(*LENGTH.unpack(prefix))

    def read_offer(self) -> Offer:
        return self._read(Offer)[0]

    def listen(self, on_leave: Callable[[], None]) -> None:
        """It ends only by raising. A tab that says more than it was asked for cannot fill this process's memory."""
        data = bytearray()
        while True:
            said, part = self._read(_Said)
            if said.kind == "leave":
                on_leave()
                continue
            if self._room is None or len(data) + len(part) > self._room:
                raise RequestError("this tab sent what it was not asked for: reload the page")
            data += part
            if not said.has_more:
                self._room = None
                self._answers.put((said, data))
                data = bytearray()

    def tell(self, kind: str, data: bytes = b"", **fields: Any) -> None:
        header = json.dumps({"kind": kind, **fields}, separators=(",", ":")).encode()
        with self._sending:
            self._outgoing.write(framed(framed(header) + data))
            self._outgoing.flush()

    def ask(self, kind: str, data: bytes = b"", answer_bytes: int = 0, **fields: Any) -> Answer:
        """It has no time limit, since the coordinator ends this process if the tab falls silent."""
        with self._asking:
            self._room = answer_bytes
            self.tell(kind, data, **fields)
            said, answer = self._answers.get()
        if said.problem:
            raise BackendError(f"the tab's GPU failed ({said.problem}): lend less memory, or use another browser")
        if len(answer) != answer_bytes:
            raise BackendError("the tab's result does not match the step: reload its page")
        return Answer(said.is_stored, answer)

    def _read(self, kind: type[Header]) -> tuple[Header, bytes]:
        message = self.read_frame()
        end = LENGTH.size + min(int.from_bytes(message[: LENGTH.size], "little"), _MOST_HEADER_BYTES)
        try:
            return kind.model_validate_json(message[LENGTH.size : end]), message[end:]
        except ValidationError as error:
            where = ".".join(map(str, error.errors()[0]["loc"])) or "message"
            raise RequestError(f"this tab's {_one_line(where)} is not understood: reload the page") from None
