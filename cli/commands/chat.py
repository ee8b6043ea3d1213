"""`layerline chat`: a conversation with a coordinator's model."""

from ..flags.answer import AnswerFlags
from ..flags.client import ClientFlags
from ..flags.common import (
    HistoryFlag,
    ServedModelFlag,
    with_flag_groups,
)


@with_flag_groups
def chat(flags: AnswerFlags, server: ClientFlags, model: ServedModelFlag = "", history: HistoryFlag = True) -> None:
    """Chat with a coordinator's model."""
    from ..conversation import converse_with

    converse_with(server.connect(), model, None, flags, history)
