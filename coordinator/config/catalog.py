"""The models that are offered beside the fleet file's: those that an admin has added, and those found on disk."""

import asyncio
import logging
import os
import secrets
import shutil
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from ...engine.errors import LayerlineError, RequestError
from ...engine.files.layouts.found import file_status
from ...engine.files.runnable import check_tokenizer
from ...engine.files.stores import find_models, find_named, stored_defaults
from ...engine.loaded_model import LoadedModel
from ...engine.progress import Progress, no_progress
from ...proto.auth.private_files import write_private
from .load import open_model
from .schema import Match, ModelPolicy

log = logging.getLogger(__name__)

ADDED_FILE = "added-models.json"
_TRAINED_FOLDER, _ADAPTER_FILE, _TEMPLATE_FILE = "trained", "adapter.gguf", "chat-template.jinja"
_KEEP_ALIVE = "30m"  # long enough for an agent's pauses, and the GPU is free again by the evening
_SCAN_SECONDS, _PROGRESS_SECONDS = 5.0, 0.25

Origin = Literal["added", "found"]


class Listing(BaseModel, frozen=True):
    name: str
    path: str
    source: str = ""  # as the admin gave it. Ollama's clients go on to ask for the model by this
    aliases: tuple[str, ...] = ()
    defaults: tuple[tuple[str, float | str], ...] = ()  # those that its store has
    trained: str = ""  # our folder, with the adapter that all its requests get and the chat template of the training
    workers: tuple[str, ...] = ()  # of a trained one: its model's, each as JSON, in case that leaves the fleet file


class _AddedFile(BaseModel):
    version: Literal[1] = 1
    models: list[Listing] = []


class Offer(NamedTuple):
    entry: ModelPolicy
    model: LoadedModel
    origin: Origin


class AddProgress(NamedTuple):
    task: str = ""
    done: int = 0
    total: int = 0
    name: str = ""  # once it is offered


class _Cancelled(Exception):
    pass


def found_listings(cache_dir: Path | None) -> list[Listing]:
    """Ollama's models may share a file, and differ in their system message or sampling. Each is then one of its own."""
    listings = []
    for found in find_models(cache_dir):
        names: dict[tuple[tuple[str, float | str], ...], list[str]] = {}
        for one in filter(None, [found, *(find_named(alias, cache_dir) for alias in found.aliases)]):
            names.setdefault(tuple(one.defaults.items()), []).append(one.name)
        listings += [
            Listing(name=name, path=str(found.path), aliases=tuple(aliases), defaults=defaults)
            for defaults, (name, *aliases) in names.items()
        ]
    return listings


class Catalog:
    def __init__(
        self, file: Path | None = None, cache_dir: Path | None = None, find: Callable[[], Sequence[Listing]] = list
    ) -> None:
        """Without a `file`, what is added lasts only for this run."""
        self.offers: list[Offer] = []  # the added ones first. No two share a name
        self.on_change: Callable[[], None] = lambda: None
        self.listed: Callable[[], Mapping[str, str]] = dict  # the fleet file's names, each with its file's real path
        self._file, self._cache_dir, self._find = file, cache_dir, find
        self._added = _read(file)
        self._opened: dict[Listing, tuple[object, LoadedModel | str]] = {}  # with the state of the file at the time
        self._refreshing = asyncio.Lock()

    @property
    def unopened(self) -> dict[str, str]:
        """Why added models are not offered, by name."""
        outcomes = ((one.name, self._opened[one][1]) for one in self._added if one in self._opened)
        return {name: outcome for name, outcome in outcomes if isinstance(outcome, str)}

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(_SCAN_SECONDS)
            try:
                await self.refresh()
            except Exception:  # the next scan must still come
                log.exception("Could not look for models")

    async def refresh(self) -> None:
        async with self._refreshing:
            offers = await asyncio.to_thread(self._scan)
            if offers != self.offers:
                self.offers = offers
                self.on_change()

    async def add(self, source: str, name: str = "") -> AsyncGenerator[AddProgress]:
        """Closing it stops the download, which can be resumed."""
        if not source.strip() or not f"{source}{name}".isprintable():
            raise RequestError("the model's source is empty, or has control characters: give one such as owner/repo")
        entry, latest, is_wanted = ModelPolicy(source=source, name=name), AddProgress("looking for the model"), True

        def report(task: str, done: int, total: int) -> None:
            nonlocal latest
            latest = AddProgress(task, done, total)
            if not is_wanted:
                raise _Cancelled

        def fetch() -> LoadedModel | None:
            with suppress(_Cancelled):
                model = self.open(entry, report)
                check_tokenizer(model.file.header)
                return model
            return None

        fetching = asyncio.create_task(asyncio.to_thread(fetch))
        try:
            while not fetching.done():
                yield latest
                await asyncio.wait([fetching], timeout=_PROGRESS_SECONDS)
        finally:
            is_wanted = False
            fetching.cancel()
        if model := fetching.result():
            path, defaults = model.file.path.absolute(), stored_defaults(source, model.file.path, self._cache_dir)
            listing = Listing(name=entry.served_name, path=str(path), source=source, defaults=tuple(defaults.items()))
            yield AddProgress(name=await self._list(listing, may_rename=not name))

    def open(self, entry: ModelPolicy, progress: Progress = no_progress) -> LoadedModel:
        return open_model(entry, self._cache_dir, progress)

    def check_adapter_name(self, name: str, replaces: bool, aliases: Iterable[str] = ()) -> None:
        """`aliases` are those of the fleet file."""
        trained = {one.name for one in self._added if one.trained}
        others = {*self.listed(), *aliases, *(one.name for one in self._added)}
        others.update(name for one in self.offers for name in (one.entry.served_name, *one.entry.aliases))
        if not name.isprintable() or name in others - trained:
            raise RequestError(
                f"the adapter cannot be served as {name[:200]!r}: choose another --output, or add --no-serve"
            )
        if name in trained and not replaces:
            raise RequestError(
                f"an adapter called {name} is served already: add --force to replace it, or choose another --output"
            )

    async def add_adapter(
        self, name: str, model: Path, adapter: bytes, chat_template: str, workers: Sequence[Match]
    ) -> None:
        """Offers the model with a trained adapter, of which it keeps a copy."""
        self.check_adapter_name(name, replaces=True)
        if not self._file:
            raise LayerlineError("it has no state folder: set --state-dir")
        folder = self._file.parent.absolute() / _TRAINED_FOLDER / secrets.token_hex(8)
        try:
            for file, data in ((_ADAPTER_FILE, adapter), (_TEMPLATE_FILE, chat_template.encode())):
                await asyncio.to_thread(write_private, folder / file, data)
        except OSError as error:
            raise LayerlineError(f"cannot write {folder} ({error.strerror}): set --state-dir") from None
        listing = Listing(
            name=name,
            path=str(model.absolute()),
            trained=str(folder),
            workers=tuple(match.model_dump_json() for match in workers),
        )
        self._save([*(one for one in self._added if one.name != name), listing])
        await self.refresh()
        if problem := self.unopened.get(name):
            raise LayerlineError(problem)

    async def remove(self, name: str) -> None:
        if all(one.name != name for one in self._added):
            raise RequestError(
                f"{name[:200]!r} was not added by an admin: take it out of the fleet file, or remove its file"
            )
        self._save([one for one in self._added if one.name != name])
        await self.refresh()

    async def _list(self, listing: Listing, may_rename: bool) -> str:
        """Another quantization of the same repository takes its tag into its name."""
        listed, path = self.listed(), os.path.realpath(listing.path)
        if served := next((name for name in listed if listed[name] == path), None):
            return served
        rest = [one for one in self._added if one.trained or os.path.realpath(one.path) != path]
        taken = {*listed, *(one.name for one in rest)}
        if listing.name in taken and may_rename and ":" in (tail := listing.source.rpartition("/")[2]):
            listing = listing.model_copy(update={"name": tail})
        if listing.name in taken:
            raise RequestError(f"another model is called {listing.name}: give this one a name, or remove the other")
        self._save([*rest, listing])
        await self.refresh()
        return listing.name

    def _save(self, added: list[Listing]) -> None:
        try:
            if self._file:
                write_private(self._file, _AddedFile(models=added).model_dump_json(indent=1).encode())
        except OSError as error:
            raise LayerlineError(f"cannot write {self._file} ({error.strerror}): set --state-dir") from None
        for folder in {one.trained for one in self._added} - {"", *(one.trained for one in added)}:
            shutil.rmtree(folder, ignore_errors=True)
        self._added = added

    def _scan(self) -> list[Offer]:
        listings: dict[Listing, Origin] = dict.fromkeys(self._added, "added")
        listings |= {one: "found" for one in self._find() if one not in listings}
        opened, offers, taken = {}, list[Offer](), set[str]()
        for listing, origin in listings.items():
            marks = {listing.name, f"{os.path.realpath(listing.path)} {listing.defaults} {listing.trained}"}
            if not marks & taken:
                opened[listing] = self._open(listing)
                if isinstance(model := opened[listing][1], LoadedModel):
                    offers.append(Offer(_entry(listing), model, origin))
                    taken |= marks
        self._opened = opened
        return offers

    def _open(self, listing: Listing) -> tuple[object, LoadedModel | str]:
        """The model, or why there is none. A file is tried again only when it has changed."""
        state = (status.st_size, status.st_mtime_ns) if (status := file_status(Path(listing.path))) else None
        earlier = self._opened.get(listing)
        if (
            earlier
            and earlier[0] == state
            and not (isinstance(earlier[1], LoadedModel) and earlier[1].file.has_changed())
        ):
            return earlier
        try:
            model = self.open(entry := _entry(listing))
            check_tokenizer(model.file.header)
            if listing.trained:
                model.adapters, model.own_adapter = [], 1
                model.use_template(entry.chat_template)
            return state, model
        except (LayerlineError, ValidationError) as error:
            log.info("%s is not offered: %s", listing.name, error)
            return state, str(error)


def _entry(listing: Listing) -> ModelPolicy:
    names = {listing.name, listing.source, *listing.aliases}
    aliases = (names | {name.removesuffix(":latest") for name in names}) - {"", listing.name}
    settings = {"source": listing.path, "name": listing.name, "aliases": sorted(aliases)}
    if listing.trained:
        settings["lora"] = {"path": Path(listing.trained, _ADAPTER_FILE)}
        settings["chat_template"] = Path(listing.trained, _TEMPLATE_FILE)
        settings["workers"] = list(map(Match.model_validate_json, listing.workers))
    return ModelPolicy.model_validate(
        settings | {"preload": False, "keep_alive": _KEEP_ALIVE, "defaults": dict(listing.defaults)}
    )


def _read(file: Path | None) -> list[Listing]:
    try:
        return _AddedFile.model_validate_json(file.read_bytes()).models if file else []
    except (FileNotFoundError, NotADirectoryError, PermissionError):  # a coordinator may run with no state folder
        return []
    except (OSError, ValidationError):
        raise LayerlineError(f"{file} is damaged, or from a later release: restore it, or delete it") from None
