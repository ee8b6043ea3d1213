"""Shows an answer as Markdown while it streams. Finished blocks are printed, and only the open one is redrawn."""

import time
from itertools import dropwhile
from typing import ClassVar

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.markdown import CodeBlock, Markdown, MarkdownElement, TableElement
from rich.segment import Segment, SegmentLines
from rich.syntax import Syntax
from rich.table import Table

from ..output import printable

# These rules would hide text, such as the `<int>` of `List<int>`.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable(["image", "reference"])
_REDRAW_SECONDS = 0.05


class _Code(CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """With no margin or padding, so that it can be copied."""
        code = str(self.text).rstrip()
        text = Syntax(code, self.lexer_name, theme="ansi_dark").highlight(code)
        text.rstrip()
        text.no_wrap, text.overflow, text.justify = False, "fold", "default"
        yield text


class _Table(TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in table.columns if isinstance(table, Table) else ():
                column.overflow = "fold"  # and not an ellipsis
            yield table


class _Markdown(Markdown):
    elements: ClassVar[dict[str, type[MarkdownElement]]] = Markdown.elements | {
        "fence": _Code,
        "code_block": _Code,
        "table_open": _Table,
    }

    def __init__(self, text: str) -> None:
        super().__init__("", hyperlinks=False)  # so a link shows where it leads
        self.parsed = _PARSER.parse(text)
        _tidy(self.parsed)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """Rich puts an empty line before a list, even at the start."""
        return dropwhile(lambda part: part == Segment.line(), super().__rich_console__(console, options))


def _tidy(tokens: list[Token]) -> None:
    for token in tokens:
        token.content = printable(token.content)  # parsing decodes entities and percent signs
        if token.type == "softbreak":  # a poem keeps its lines
            token.type = "hardbreak"
        _tidy(token.children or [])


class MarkdownStream:
    def __init__(self) -> None:
        self._console, self._open = Console(), ""
        # Redrawing from a thread would race with printing, and misplace lines.
        self._live = Live(console=self._console, transient=True, auto_refresh=False)
        self._redraw_at = 0.0

    def write(self, text: str) -> None:
        self._open += printable(text)
        if not text:
            return
        self._live.start()
        if "\n" in text:
            lines = self._open.split("\n")
            # The last line may yet turn out to belong to the block before it.
            starts = [token.map[0] for token in _PARSER.parse("\n".join(lines[:-1])) if token.map and not token.level]
            if len(starts) > 1:
                self._open = "\n".join(lines[starts[-1] :])
                self._redraw()
                self._console.print(_Markdown("\n".join(lines[: starts[-1]])), "")
        if time.monotonic() >= self._redraw_at:
            self._redraw()

    def close(self) -> None:
        self._live.stop()
        self._console.print(_Markdown(self._open))

    def _redraw(self) -> None:
        """Only the block's end, since what has scrolled off the screen could not be erased."""
        lines = self._console.render_lines(_Markdown(self._open), pad=False)
        shown = lines[-max(1, self._console.height - 2) :] or [[]]
        self._live.update(SegmentLines(shown, new_lines=True), refresh=True)
        self._redraw_at = time.monotonic() + _REDRAW_SECONDS
