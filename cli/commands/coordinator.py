"""`layerline coordinator`: serves models on the workers that join."""

from functools import partial
from typing import Annotated

from ..flags.common import env_flag, with_flag_groups
from ..flags.coordinator import CoordinatorFlags
from ..flags.security import SecurityFlags


@with_flag_groups
def coordinator(
    flags: CoordinatorFlags,
    security: SecurityFlags,
    model: Annotated[
        str | None, env_flag("MODEL", "A GGUF file, a Hugging Face folder, or owner/repo[:QUANT].")
    ] = None,
    http: Annotated[str | None, env_flag("HTTP", "Serve the API and dashboard here.", metavar="HOST:PORT")] = None,
) -> None:
    """Split models over the workers that join, and answer clients."""
    from ..coordinating import coordinate
    from ..flags.policy import policy_for

    coordinate(flags, security, http, partial(policy_for, flags.config, model, flags.context, flags.chat_template))
