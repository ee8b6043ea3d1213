"""A chat's conversation, and the commands that change it."""

import os
import re
import sys
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from typing import TextIO

from ...client import Client
from ...engine.errors import LayerlineError, RequestError
from ...engine.requests.request import Message, Options, with_images
from ..flags.answer import AnswerFlags
from ..output import note, print_table
from ..standard_input import NOT_TEXT, piped_text
from .answer import answer
from .served import chat_models, model_called, prepare_model
from .transcript import save_transcript

COMMANDS = {
    "/model [NAME]": "Lists the models, or changes to one by its name or number",
    "/system [TEXT]": "Shows or sets the system message; none removes it",
    "/save FILE": "Writes the conversation as Markdown, or JSON for FILE.json",
    "/clear": "Forgets the conversation",
    "/markdown": "Shows answers as plain text, or as Markdown again",
    "/help": "Shows this",
    "/bye": "Leaves, as /exit and Ctrl-D do",
}
_NAMES = [usage.split()[0] for usage in COMMANDS]
_LEAVING = ("/bye", "/exit", "/quit")
_COMMAND = re.compile(r"(/[\w?-]*)(?:\s+(.*))?", re.DOTALL)  # which a path such as /etc/hosts is not
_GREETING = "Type a message. /help lists commands, Ctrl-C stops an answer, /bye leaves."
_KEYS = 'Alt-Enter breaks a line, and so does Enter after an opening """.\nStart with // to send a / first.'


class Chat:
    def __init__(self, client: Client, model: str, flags: AnswerFlags) -> None:
        self._client, self._model, self._flags = client, model, flags
        self._system, self._messages = flags.system, list[Message]()
        self._saved: set[Path] = set()
        self._is_typed = sys.stdin.isatty()
        self._renders = _is_screen(sys.stdout) and flags.grammar is None and flags.json_schema is None

    def run(self, keeps_history: bool) -> None:
        read = self._reader(keeps_history)
        note(_GREETING)
        while (text := self._next(read)).strip().lower() not in _LEAVING:
            try:
                self._take(text)
            except (KeyboardInterrupt, LayerlineError) as error:
                if not self._is_typed:  # the lines that follow would be answered without this one
                    raise
                note(f"error: {error}" if isinstance(error, LayerlineError) else "")

    def _reader(self, keeps_history: bool) -> Callable[[], str]:
        if not self._is_typed:
            piped_text()
        elif _is_screen(sys.stdout) or _is_screen(sys.stderr):
            from .editor import line_editor

            return line_editor(_NAMES, keeps_history)
        return lambda: input("> " if self._is_typed else "").strip()

    def _next(self, read: Callable[[], str]) -> str:
        try:
            text = read()
            text.encode()  # the editor passes bytes that it cannot decode on as surrogates
        except EOFError:
            note("")
            return "/bye"
        except UnicodeError:
            if not self._is_typed:
                raise RequestError(NOT_TEXT) from None
            note("error: that line is not in the terminal's encoding: type it again")
        except KeyboardInterrupt:
            if not self._is_typed:
                raise
            note("/bye or Ctrl-D leaves.")
        else:
            return text.rstrip().lstrip("\n") if "\n" in text else text.strip()  # code keeps its first indent
        return ""

    def _take(self, text: str) -> None:
        command = _COMMAND.fullmatch(text)
        if command and ("\n" not in text or command[1] == "/system"):
            self._obey(command[1].lower(), command[2] or "")
        elif text:
            self._turn(
                text[1:] if text.startswith("//") and _COMMAND.fullmatch(text[1:]) and text[2:3].strip() else text
            )

    def _obey(self, command: str, argument: str) -> None:
        if command == "/model":
            self._switch(argument)
        elif command == "/system":
            if argument:
                self._system = None if argument.lower() == "none" else argument
            note("There is no system message." if self._system is None else f"System message: {self._system}")
        elif command == "/save":
            self._save(argument)
        elif command in ("/help", "/?"):
            print_table(list(COMMANDS.items()), sys.stderr, indent="  ")
            note(_KEYS)
        elif command not in (*_NAMES, *_LEAVING):
            close = get_close_matches(command, _NAMES, n=1)
            remedy = f"did you mean {close[0]}?" if close else "/help lists them, and // sends a / to the model"
            raise LayerlineError(f"{command} is not a command: {remedy}")
        elif argument:
            raise LayerlineError(f"{command} takes nothing after it: type it alone")
        elif command == "/clear":
            self._messages = []
        elif command == "/markdown":
            self._renders = not self._renders and _is_screen(sys.stdout)
            note(f"Answers are shown as {'Markdown' if self._renders else 'plain text'}.")

    def _switch(self, choice: str) -> None:
        models = self._client.status()["models"]
        if not choice:
            current = model_called(models, self._model)
            list_models(chat_models(models), self._model or (current["name"] if current else ""))
            return
        name = chosen_model(chat_models(models), choice)
        prepare_model(self._client, name, bool(self._flags.image))
        self._model = name
        note(f"The conversation goes on with {name}.")

    def _save(self, name: str) -> None:
        if not name:
            raise LayerlineError("/save needs a file: try /save chat.md")
        path = Path(os.path.expanduser(name.strip("\"'")))
        system = [] if self._system is None else [{"role": "system", "content": self._system}]
        save_transcript(path, self._model, [*system, *self._messages], may_replace=path in self._saved)
        self._saved.add(path)
        note(f"Saved {len(self._messages)} messages in {path}.")

    def _turn(self, text: str) -> None:
        asked, said = [*self._messages, {"role": "user", "content": text}], list[str]()
        if not self._messages and (images := self._flags.options.get("images")):  # they stay in the first message
            asked = with_images(asked, images)
        options = self._flags.options | Options(system=self._system, truncate=True, images=())
        try:
            completion = answer(self._client, self._model, asked, self._flags, options, said, self._renders)
            if completion and completion.dropped_messages:
                note(f"[the context is full: the oldest {completion.dropped_messages} messages were dropped]")
                del asked[: completion.dropped_messages]
        except KeyboardInterrupt:
            if not self._is_typed:
                raise
        except RequestError as error:
            raise (RequestError(f"{error} (/clear starts afresh)") if self._is_typed else error) from None
        self._messages = [*asked, {"role": "assistant", "content": "".join(said)}]


def list_models(states: dict[str, str], current: str = "") -> None:
    rows = [(f"{'*' if name == current else ' '} {n}", name, states[name]) for n, name in enumerate(states, 1)]
    print_table(rows, sys.stderr)


def chosen_model(states: dict[str, str], choice: str) -> str:
    spellings = {str(number): name for number, name in enumerate(states, 1)}
    spellings |= {name.lower().removesuffix(ending): name for ending in (":latest", "") for name in states}
    if name := choice if choice in states else spellings.get(choice.lower()):
        return name
    raise LayerlineError(f"no model that writes text is called {choice}: use one of {', '.join(states)}")


def pick_model(states: dict[str, str]) -> str:
    """Asks on the terminal, unless there is nothing to choose."""
    if len(states) < 2:
        return next(iter(states), "")
    list_models(states)
    while True:
        print("Which model? ", end="", file=sys.stderr, flush=True)
        try:
            if choice := input().strip():
                return chosen_model(states, choice)
        except (LayerlineError, UnicodeError) as error:
            note(f"error: {error}")
        except EOFError:
            raise LayerlineError("no model was chosen: name one with --model") from None


def _is_screen(stream: TextIO | None) -> bool:
    return bool(stream and stream.isatty()) and os.environ.get("TERM") != "dumb"
