"""The flags that `coordinator` and `serve` share."""

from dataclasses import dataclass
from typing import Annotated

from ...proto.net.addresses import DEFAULT_COORDINATOR
from .common import CacheDirFlag, ChatTemplateFlag, ConfigFlag, ContextFlag, DrainTimeoutFlag, env_flag


@dataclass(frozen=True)
class CoordinatorFlags:
    config: ConfigFlag = None
    listen: Annotated[str, env_flag("LISTEN", "For clients and workers.", metavar="HOST:PORT")] = DEFAULT_COORDINATOR
    control_port: Annotated[
        int, env_flag("CONTROL_PORT", "The workers' second port; 0 picks one.", min=0, max=65535)
    ] = 0
    announce: Annotated[
        bool, env_flag("ANNOUNCE", "Let workers on the LAN find it with the token alone.", "--announce")
    ] = False
    context: ContextFlag = None
    chat_template: ChatTemplateFlag = None
    cache_dir: CacheDirFlag = None
    silence: Annotated[
        float, env_flag("SILENCE", "Seconds after which a silent worker counts as away.", min=0.5, max=3600)
    ] = 5
    drain_timeout: DrainTimeoutFlag = 60
