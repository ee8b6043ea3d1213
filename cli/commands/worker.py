"""`layerline worker`: lends this machine to a coordinator."""

import _thread
import logging
import os
import signal
import sys
import threading
from contextlib import ExitStack
from typing import Annotated

from typer import Option

from ...engine.errors import BackendError
from ..flags.common import env_flag, with_flag_groups
from ..flags.join import JoinFlags
from ..flags.worker import WorkerFlags
from ..output import start_logging


@with_flag_groups
def worker(
    joining: JoinFlags,
    flags: WorkerFlags,
    listen: Annotated[
        str | None, env_flag("LISTEN", "For other workers. Default: any port.", metavar="HOST:PORT")
    ] = None,
    supervised: Annotated[bool, Option("--supervised", hidden=True)] = False,
    ends_with_input: Annotated[bool, Option("--ends-with-input", hidden=True)] = False,
) -> None:
    """Lend this machine to a coordinator."""
    if supervised or ends_with_input:
        threading.Thread(target=_exit_with_parent, args=[_take_input()], daemon=True).start()
    from ...worker.agent import Worker

    start_logging(logging.WARNING if supervised else logging.INFO)
    if supervised:  # its failures reach the parent through the coordinator
        logging.getLogger("layerline.worker.execution.runner").setLevel(logging.CRITICAL)
    agent, health = Worker(flags.settings(joining, listen)), flags.health_address()

    def stop(*_: object) -> None:
        if not agent.leave():
            sys.exit(0)
        timer = threading.Timer(flags.drain_timeout, _thread.interrupt_main, [signal.SIGTERM])
        timer.daemon = True
        timer.start()

    signal.signal(signal.SIGTERM, stop)
    try:
        with ExitStack() as servers:
            if health:
                from ...proto.health import serving_health

                servers.enter_context(serving_health(health, agent.has_joined))
            agent.run()
    except BackendError:
        if supervised:  # the parent has heard the reason from the coordinator, and prints it once
            sys.exit(1)
        raise


def _take_input() -> int:
    """Moves standard input to a private descriptor. On Windows, a read that blocks it keeps any DLL from loading."""
    pipe = os.dup(0)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    return pipe


def _exit_with_parent(pipe: int) -> None:
    while os.read(pipe, 1024):
        pass
    os._exit(0)
