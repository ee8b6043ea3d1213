"""One answer, or a chat, in the terminal."""

import sys

from ..client import Client
from ..engine.errors import LayerlineError, RequestError
from .chat.answer import answer
from .chat.served import chat_models, model_called, prepare_model, wait_until_ready
from .chat.session import Chat, pick_model
from .flags.answer import AnswerFlags

__all__ = ["converse", "converse_with", "wait_until_ready"]


def converse_with(client: Client, model: str, prompt: str | None, flags: AnswerFlags, keeps_history: bool) -> None:
    with client:
        if not model and prompt is None and not flags.raw and sys.stdin and sys.stdin.isatty():
            models = client.status()["models"]
            model = "" if model_called(models, "") else pick_model(chat_models(models))
        prepare_model(client, model, bool(flags.image))
        converse(client, model, prompt, flags, keeps_history)


def converse(client: Client, model: str, prompt: str | None, flags: AnswerFlags, keeps_history: bool = False) -> None:
    if prompt is not None:
        answer(client, model, prompt, flags, flags.options, [])
    elif flags.raw:
        raise LayerlineError("a chat needs the chat template: leave --raw out, or give a prompt")
    elif not sys.stdin:
        raise RequestError("standard input is closed: chat on a terminal, or pipe in a message a line")
    else:
        Chat(client, model, flags).run(keeps_history)
