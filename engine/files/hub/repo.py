"""A repository on the Hugging Face Hub: its list of files, ranges of them, and downloads that resume."""

import hashlib
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import WeakFileLock, build_hf_headers, hf_raise_for_status  # pyright: ignore

from ...errors import ModelError
from ...progress import Progress
from ...units import format_size
from ..atomic import OWNER_ONLY
from .proxies import check_proxies
from .retries import Backoff, HubUnreachableError, TransientHubError, retry_after

T = TypeVar("T")

_TIMEOUTS: Any = (5, constants.HF_HUB_DOWNLOAD_TIMEOUT)  # seconds to connect, and to wait for the next bytes
_REQUEST_BYTES, _HASHED_BYTES = 1 << 30, 1 << 24
_SAFE_PATH = re.compile(r"(?:\w[^/\\:]*/)*\w[^/\\:]*")  # stays inside the folder that it is joined to
_SHA256 = re.compile(r"[0-9a-f]{64}")


class _Content(NamedTuple):
    size: int
    etag: str  # of a large file, its SHA-256


class Repo:
    """Pinned to the newest commit at the time it is opened, so that its files belong together."""

    def __init__(self, name: str, waits: bool = True) -> None:
        """It `waits` for a Hub that says it is busy. With no answer at all, the machine is likely to be offline."""
        self.name = name
        check_proxies()
        self.commit, self.files = self._retrying(self._listing, lambda error: waits and error.status is not None)

    def size(self, file: str) -> int:
        return self._content(file).size

    def read(self, file: str, start: int, stop: int) -> bytes:
        """`stop` must lie within the file."""
        return b"".join(self._pieces(file, start, stop))

    def is_same(self, file: str, path: Path, progress: Progress) -> bool:
        """Whether `path` has the content of `file`. The Hub names a small file by its id in Git."""
        size, etag = self._content(file)
        digest = hashlib.sha256() if _SHA256.fullmatch(etag) else hashlib.sha1(b"blob %d\0" % size)
        with suppress(OSError), path.open("rb") as local:
            while os.fstat(local.fileno()).st_size == size and (piece := local.read(_HASHED_BYTES)):
                digest.update(piece)
                if size > _HASHED_BYTES:
                    progress(f"Checking {path.name}", local.tell(), size)
        return digest.hexdigest() == etag

    def download(
        self,
        files: Sequence[str],
        folder: Path,
        progress: Progress,
        flat: bool = False,
        same: Mapping[str, Path] | None = None,
    ) -> None:
        """Fetches those that `folder` lacks. A file gets its name only once it is whole and checked.

        If `flat`, the repository's own folders are left out of the paths. `same` has older revisions' files that have
        not changed. They are linked, where the file system can do that.
        """
        paths = {file: folder / (file.rpartition("/")[2] if flat else file) for file in files}
        for file, older in (same or {}).items():
            with suppress(OSError):
                if file in paths:
                    paths[file].parent.mkdir(parents=True, exist_ok=True)
                    paths[file].hardlink_to(os.path.realpath(older))
        contents = {file: self._content(file) for file in files if not paths[file].is_file()}
        done, total = 0, sum(content.size for content in contents.values())

        def report(size: int) -> None:
            progress(f"Downloading {self.name}", done + size, total)

        try:
            for file, content in contents.items():
                path = paths[file]
                path.parent.mkdir(parents=True, exist_ok=True)
                with WeakFileLock(folder / ".download.lock"):  # another process may want the same file
                    if not path.is_file():
                        self._download(file, content, path, report)
                report(content.size)
                done += content.size
        except OSError as error:
            raise ModelError(f"cannot write in {folder} ({error.strerror}): make room, or move the cache") from None

    def _download(self, file: str, content: _Content, path: Path, report: Callable[[int], None]) -> None:
        # The Hub client's own download starts from nothing in each new process.
        partial = path.with_name(f".{path.name}.part")
        with open(partial, "a+b", opener=lambda name, flags: os.open(name, flags, OWNER_ONLY)) as out:
            with suppress(OSError):  # it may be left from before; some file systems have no modes
                partial.chmod(OWNER_ONLY)
            out.seek(0)
            digest = hashlib.file_digest(out, "sha256")
            if (needed := content.size - out.tell()) > (free := shutil.disk_usage(path.parent).free):
                raise ModelError(
                    f"{file} needs {format_size(needed)}, but {path.parent} has {format_size(free)} free: "
                    "make room, or move the cache"
                )
            for piece in self._pieces(file, out.tell(), content.size):
                out.write(piece)
                digest.update(piece)
                report(out.tell())
            is_intact = out.tell() == content.size
        if not is_intact or (_SHA256.fullmatch(content.etag) and digest.hexdigest() != content.etag):
            partial.unlink()
            raise ModelError(f"{file} of {self.name} arrived damaged: run the command again")
        partial.replace(path)

    def _listing(self) -> tuple[str, list[str]]:
        info = hub.HfApi().model_info(self.name, timeout=_TIMEOUTS)
        if not (info.sha and info.sha.isalnum()):
            raise ValueError("the answer names no commit")
        return info.sha, sorted(file.rfilename for file in info.siblings or () if _SAFE_PATH.fullmatch(file.rfilename))

    def _content(self, file: str) -> _Content:
        def ask() -> _Content:
            metadata = hub.get_hf_file_metadata(self._url(file), timeout=_TIMEOUTS)
            if metadata.size is None:
                raise ValueError(f"it gives no size for {file}")
            return _Content(metadata.size, metadata.etag or "")

        return self._retrying(ask)

    def _retrying(self, ask: Callable[[], T], is_worth_it: Callable[[TransientHubError], bool] = lambda _: True) -> T:
        backoff = Backoff()
        while True:
            try:
                with self._asking():
                    return ask()
            except TransientHubError as error:
                if not is_worth_it(error):
                    raise
                backoff.wait(error)

    def _pieces(self, file: str, start: int, stop: int) -> Iterator[bytes]:
        """Carries on after a broken connection, for as long as that brings more bytes."""
        backoff = Backoff()
        while start < stop:
            try:
                for piece in self._request(file, start, min(stop, start + _REQUEST_BYTES)):
                    start, backoff = start + len(piece), Backoff()
                    yield piece
            except TransientHubError as error:
                backoff.wait(error)

    def _request(self, file: str, start: int, stop: int) -> Iterator[bytes]:
        with self._asking():
            headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
            with hub.get_session().stream("GET", self._url(file), headers=headers, timeout=_TIMEOUTS) as response:
                hf_raise_for_status(response)
                at = start if response.status_code == 206 else 0  # a mirror may ignore the range
                for piece in response.iter_bytes():
                    if wanted := piece[max(0, start - at) : stop - at]:
                        yield wanted
                    at += len(piece)
                    if at >= stop:
                        return
            raise ValueError(f"{file} ends early")

    def _url(self, file: str) -> str:
        return hub.hf_hub_url(self.name, file, revision=self.commit)

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """Turns the Hub client's errors into ours, and keeps its advice off the terminal."""
        logger = logging.getLogger("huggingface_hub")
        level = logger.level
        logger.setLevel(logging.ERROR if level == logging.WARNING else level)
        try:
            yield
        except errors.GatedRepoError:
            raise ModelError(f"{self.name} is gated: accept its terms on huggingface.co, then set HF_TOKEN") from None
        except errors.OfflineModeIsEnabled:
            raise HubUnreachableError(f"{self.name} is not in the cache: unset HF_HUB_OFFLINE to get it") from None
        except Exception as error:  # the Hub client passes on whatever its HTTP library raises
            response = getattr(error, "response", None)
            status = getattr(response, "status_code", None)
            if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
                raise ModelError(
                    f"{self.name} is neither a file here nor a model on the Hub: "
                    "check the name, or set HF_TOKEN if it is private"
                ) from None
            reason = f"HTTP {status}" if status else str(error).strip().partition("\n")[0] or type(error).__name__
            failure = TransientHubError(self.name, reason, status, retry_after(getattr(response, "headers", {})))
            is_transient = status is None or status in (408, 429) or status >= 500
            raise (failure if is_transient else HubUnreachableError(str(failure))) from None
        finally:
            logger.setLevel(level)
