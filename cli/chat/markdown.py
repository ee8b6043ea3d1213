"""Shows an answer as Markdown while it streams. Finished blocks are printed, and only the open one is redrawn."""

from typing import ClassVar

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.markdown import CodeBlock, Markdown, MarkdownElement, TableElement
from rich.segment import SegmentLines
from rich.syntax import Syntax
from rich.table import Table

from ..output import printable

# These rules would hide text, such as the `<int>` of `List<int>`.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable(["image", "reference"])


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


def _tidy(tokens: list[Token]) -> None:
    for token in tokens:
        token.content = printable(token.content)  # parsing decodes entities and percent signs
        if token.type == "softbreak":  # a poem keeps its lines
            token.type = "hardbreak"
        _tidy(token.children or [])


class MarkdownStream:
    def __init__(self) -> None:
        self._console, self._open = Console(), ""
        self._live = Live(console=self._console, transient=True, refresh_per_second=12, get_renderable=self._tail)

    def write(self, text: str) -> None:
        self._open += printable(text)
        if text:
            self._live.start()
        if "\n" in text:
            lines = self._open.split("\n")
            # The last line may yet turn out to belong to the block before it.
            starts = [token.map[0] for token in _PARSER.parse("\n".join(lines[:-1])) if token.map and not token.level]
            if len(starts) > 1:
                self._open = "\n".join(lines[starts[-1] :])
                self._console.print(_Markdown("\n".join(lines[: starts[-1]])), "")

    def close(self) -> None:
        rest, self._open = self._open, ""
        self._live.stop()
        self._console.print(_Markdown(rest))

    def _tail(self) -> SegmentLines:
        """What has scrolled off the screen could not be redrawn."""
        lines = self._console.render_lines(_Markdown(self._open), pad=False)
        return SegmentLines(lines[-max(1, self._console.height - 2) :], new_lines=True)
