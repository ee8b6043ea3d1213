"""Fills a request in from its model's `defaults` in the fleet file."""

from dataclasses import replace

from ...engine.chat.prompt import THINKING_VARIABLES
from ...engine.requests.request import Chat, Request
from ..config.schema import Defaults


def with_defaults(request: Request, defaults: Defaults, own_system: str = "") -> Request:
    """`own_system` is the message that the model's store has for it."""
    if own_system and not defaults.system:
        defaults = defaults.model_copy(update={"system": own_system})
    limit = defaults.max_tokens if request.max_tokens is None else request.max_tokens
    prompt = _chat(request.prompt, defaults) if isinstance(request.prompt, Chat) else request.prompt
    return replace(request, prompt=prompt, sampling=request.sampling.with_defaults(defaults.sampling), max_tokens=limit)


def _chat(chat: Chat, defaults: Defaults) -> Chat:
    if not (defaults.system or defaults.chat_template_kwargs):
        return chat
    roles = [message.get("role") for message in chat.messages if isinstance(message, dict)]
    lacks_system = bool(defaults.system and roles) and "system" not in roles and "developer" not in roles
    asks_about_thinking = chat.reasoning_effort is not None or chat.thinking_budget is not None
    variables = {
        name: value
        for name, value in defaults.chat_template_kwargs.items()
        if not (asks_about_thinking and name in THINKING_VARIABLES)
    }
    messages = [*[{"role": "system", "content": defaults.system}] * lacks_system, *chat.messages]
    return replace(chat, messages=messages, template_kwargs={**variables, **chat.template_kwargs})
