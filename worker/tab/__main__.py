"""Runs a tab's proxy on standard input and output. Its warnings go to the coordinator's log."""

import json
import logging
import os
import threading
from collections.abc import Callable
from typing import NoReturn

from ...engine.errors import LayerlineError
from ...proto.tab_frames import ProxySettings
from .link import Link


def main() -> None:
    # Private descriptors: no library's print can then get among the frames, and on Windows a read blocks no DLL.
    link = Link(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    logging.basicConfig(format="%(message)s", level=logging.WARNING)
    _end_after(link, lambda: _serve(link))


def _serve(link: Link) -> None:
    settings, offer = ProxySettings(*json.loads(link.read_frame())), link.read_offer()
    from .proxy import TabWorker

    worker = TabWorker(settings, link, offer)

    def leave() -> None:
        if not worker.leave():
            _end(link, "")

    threading.Thread(target=_end_after, args=(link, lambda: link.listen(leave)), name="tab", daemon=True).start()
    worker.run()


def _end_after(link: Link, work: Callable[[], None]) -> NoReturn:
    try:
        work()
        _end(link, "")
    except LayerlineError as error:
        _end(link, str(error))
    except (EOFError, BrokenPipeError):
        os._exit(0)


def _end(link: Link, problem: str) -> NoReturn:
    """The tab is not to come back by itself."""
    if problem:
        logging.warning("%s", problem)
    link.tell("end", problem=problem)
    os._exit(0)


main()
