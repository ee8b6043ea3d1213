"""What the coordinator's ports show: a certificate that renews itself, and perhaps one of the user's."""

import logging
import math
import ssl
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ...engine.errors import LayerlineError
from ...proto.auth.private_files import write_private
from .authority import Authority, Pair, read_pair

log = logging.getLogger(__name__)


class Certificates:
    """Asked at each handshake."""

    def __init__(
        self, authority: Authority, hosts: Sequence[str], supplied: tuple[Path, Path] | None, folder: Path
    ) -> None:
        self._authority, self._hosts, self._files, self._folder = authority, hosts, supplied, folder
        self._own, self._issued_at = Pair(b"", b""), -math.inf
        self._changed_at, self._supplied = self._changes(), read_pair(*supplied) if supplied else None
        self._https: tuple[Pair, ssl.SSLContext] | None = None

    def own(self) -> Pair:
        if not 0 <= time.time() - self._issued_at < self._authority.lifetime / 2:
            self._own, self._issued_at = self._authority.certify_coordinator(self._hosts), time.time()
        return self._own

    def public(self) -> list[Pair]:
        """The first is for any name; a peer that pins the CA asks for the cluster's own by its name."""
        if self._files and (changed_at := self._changes()) != self._changed_at:
            self._changed_at = changed_at
            try:
                self._supplied = read_pair(*self._files)
            except LayerlineError as error:  # perhaps only one of the two has been replaced so far
                log.warning("The earlier certificate stays: %s", error)
        return [self._supplied, self.own()] if self._supplied else [self.own()]

    def https_context(self) -> ssl.SSLContext:
        pair = self.public()[0]
        if self._https is None or self._https[0] != pair:
            context, path = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), self._folder / "https.pem"
            write_private(path, pair.key + pair.chain)  # the ssl module reads only files
            context.load_cert_chain(path)
            context.sni_callback = lambda connection, *_: setattr(connection, "context", self.https_context())
            self._https = pair, context
        return self._https[1]

    def _changes(self) -> list[int]:
        with suppress(OSError):
            return [path.stat().st_mtime_ns for path in self._files or ()]
        return []
