"""The line editor of a chat on a terminal. Pasted text arrives bracketed, so its line breaks send nothing."""

from collections.abc import Callable, Sequence

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from .history import StoredHistory

_QUOTES = '"""'


def line_editor(commands: Sequence[str], keeps_history: bool) -> Callable[[], str]:
    """The result reads one message. It raises as `input` does."""
    keys = KeyBindings()

    @keys.add("enter")
    def _send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.text.startswith(_QUOTES) and buffer.text.count(_QUOTES) == 1:
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def _break_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    session = PromptSession[str](
        "> ",
        multiline=True,
        prompt_continuation=". ",
        key_bindings=keys,
        history=StoredHistory() if keeps_history else InMemoryHistory(),
        completer=WordCompleter(list(commands), sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        enable_suspend=True,
        output=create_output(always_prefer_tty=True),  # standard error, if the answers go to a file
    )
    return lambda: _unquoted(session.prompt())


def _unquoted(text: str) -> str:
    is_quoted = text.startswith(_QUOTES) and text.rstrip().endswith(_QUOTES) and text.count(_QUOTES) == 2
    return text.rstrip()[len(_QUOTES) : -len(_QUOTES)] if is_quoted else text
