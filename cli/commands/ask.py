"""`layerline ask`: one answer from a coordinator."""

from ..flags.answer import AnswerFlags
from ..flags.client import ClientFlags
from ..flags.common import (
    HistoryFlag,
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
    history: HistoryFlag = True,
) -> None:
    """Send a prompt to a coordinator."""
    from ..conversation import converse_with
    from ..standard_input import read_prompt

    converse_with(server.connect(), model, read_prompt(prompt), flags, history)
