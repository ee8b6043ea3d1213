"""`layerline ask`: one answer from a coordinator."""

from ..flags.answer import AnswerFlags
from ..flags.client import ClientFlags
from ..flags.common import (
    PromptArgument,
    ServedModelFlag,
    with_flag_groups,
)


@with_flag_groups
def ask(
    flags: AnswerFlags,
    server: ClientFlags,
    prompt: PromptArgument = None,
    model: ServedModelFlag = "",
) -> None:
    """Send a prompt to a coordinator."""
    from ..conversation import converse_with, read_prompt

    converse_with(server.connect(), model, read_prompt(prompt), flags)
