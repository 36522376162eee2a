"""What an answer looks like, whatever it is shown on: lines of text and tables."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from itertools import chain
from typing import NamedTuple

from rich import box
from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from pathsum.text import digits, visible

_PROSE_WIDTH = 100
# In a file or a pipe a table is never folded, so that each row stays on one line.
_UNFOLDED = 100_000
_STYLES = {"plain": "", "heading": "bold", "note": "dim"}
# Inline, so that any number of results can share a notebook. `$` would otherwise start MathJax.
_WRAPPER = '<div class="tex2jax_ignore mathjax_ignore" style="font-variant-numeric:tabular-nums">'
_HTML_STYLES = {"plain": "", "heading": "font-weight:600;margin-top:1em", "note": "opacity:.7"}


class Line(NamedTuple):
    """Styles are plain, heading and note. A line of several pieces breaks only between them."""

    text: str | Sequence[str]
    style: str = "plain"


@dataclass(frozen=True)
class TextTable:
    """Floats are signed, with the digits of the largest. Short rows are padded. `footer` is apart."""

    headers: Sequence[str]
    rows: Sequence[Sequence["Cell"]]
    footer: Sequence[Sequence["Cell"]] = ()

    def with_column(self, header: str, cells: Sequence["Cell"]) -> "TextTable":
        """One more column, which has cells for the first rows."""
        longer = [[*row, cell] for row, cell in zip(self.rows, cells, strict=False)]
        return TextTable([*self.headers, header], [*longer, *self.rows[len(cells) :]], self.footer)

    def texts(self) -> list[list[str]]:
        """The cells of the rows, and then of the footer."""
        rows = [*self.rows, *self.footer]
        form = "+z" + digits(*(cell for row in rows for cell in row if isinstance(cell, float)))
        return [[_cell_text(cell, form) for cell in row] for row in rows]


class Formatted(NamedTuple):
    """A number in a format of its own, aligned to the right like any other."""

    value: float | int | None
    form: str

    def __str__(self) -> str:
        return "" if self.value is None else format(self.value, self.form)


class Between(NamedTuple):
    """An interval, with the digits of its table."""

    low: float
    high: float


Cell = str | float | int | Formatted | Between | None
TextBlock = Line | TextTable


def heading(text: str) -> Line:
    return Line(text, "heading")


def note(text: str) -> Line:
    return Line(text, "note")


def gap_after(block: TextBlock) -> list[Line]:
    """An empty line. A table is always followed by one."""
    return [] if isinstance(block, TextTable) else [Line("")]


def reworded(blocks: Iterable[TextBlock], reword: Callable[[str], str]) -> Iterator[TextBlock]:
    for block in blocks:
        if isinstance(block, Line) and isinstance(block.text, str):
            yield Line(reword(block.text), block.style)
        else:
            yield block


def texts_of(blocks: Iterable[TextBlock]) -> Iterator[str]:
    """Every line, piece of a line, header and cell."""
    for block in blocks:
        if isinstance(block, TextTable):
            yield from chain(block.headers, *block.texts())
        else:
            yield from [block.text] if isinstance(block.text, str) else block.text


def _cell_text(cell: Cell, form: str) -> str:
    if cell is None:
        return ""
    if isinstance(cell, Between):
        return f"{cell.low:{form}} to {cell.high:{form}}"
    return format(cell, form) if isinstance(cell, float) else str(cell)


def is_numeric(table: TextTable, column: int) -> bool:
    cells = [row[column] for row in (*table.rows, *table.footer) if column < len(row)]
    return any(isinstance(cell, float | int | Formatted) for cell in cells)


_RULES = box.Box("    \n    \n -- \n    \n -- \n    \n    \n    \n", ascii=True)


def show(blocks: Iterable[TextBlock]) -> None:
    console = Console()
    if not console.is_terminal:
        print(as_text(blocks))
        return
    for renderable in _renderables(blocks, console):
        console.print(renderable)


def as_text(blocks: Iterable[TextBlock]) -> str:
    text = io.StringIO()
    console = Console(file=text, width=_UNFOLDED, color_system=None, force_jupyter=False)
    for renderable in _renderables(blocks, console):
        console.print(renderable)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _renderables(blocks: Iterable[TextBlock], console: Console) -> Iterator[RenderableType]:
    width = min(console.width, _PROSE_WIDTH)
    after_table = False
    for index, block in enumerate(blocks):
        if index and (after_table or (isinstance(block, Line) and block.style == "heading")):
            yield Text()
        after_table = isinstance(block, TextTable)
        if isinstance(block, TextTable):
            yield _table(block)
        elif isinstance(block.text, str):
            yield from Text(visible(block.text), _STYLES[block.style]).wrap(console, width)
        else:
            yield from map(Text, _fill(block.text, width))


def _fill(pieces: Sequence[str], width: int) -> Iterator[str]:
    line = ""
    for piece in map(visible, pieces):
        if line and cell_len(line) + 2 + cell_len(piece) > width:
            yield line
            line = ""
        line = f"{line}  {piece}" if line else piece
    yield line


def _table(table: TextTable) -> Table:
    drawn = Table(box=_RULES, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    drawn.header_style = "dim"
    for column, header in enumerate(table.headers):
        numeric = is_numeric(table, column)
        justify = "right" if numeric else "left"
        drawn.add_column(Text(visible(header)), justify=justify, no_wrap=numeric, overflow="fold")  # type: ignore[arg-type]
    for index, (row, texts) in enumerate(
        zip((*table.rows, *table.footer), table.texts(), strict=True)
    ):
        drawn.add_row(*map(_cell, row, texts), end_section=index == len(table.rows) - 1)
    return drawn


def _cell(cell: Cell, text: str) -> Text:
    colour = ("blue" if cell > 0 else "red") if isinstance(cell, float) and cell else ""
    return Text(visible(text), colour)


def as_html(blocks: Iterable[TextBlock]) -> str:
    parts = (
        _html_table(block) if isinstance(block, TextTable) else _line(block) for block in blocks
    )
    return f"{_WRAPPER}{''.join(parts)}</div>"


def _line(line: Line) -> str:
    pieces = [line.text] if isinstance(line.text, str) else line.text
    return f'<p style="margin:.3em 0;{_HTML_STYLES[line.style]}">{"&ensp;".join(map(_text, pieces))}</p>'


def _html_table(table: TextTable) -> str:
    sides = ["right" if is_numeric(table, n) else "left" for n in range(len(table.headers))]

    def row(cells: Sequence[str], tag: str = "td") -> str:
        style = "padding:.1em .5em;white-space:pre-wrap;text-align:"
        pairs = zip(sides, [*cells, *[""] * len(sides)], strict=False)
        return f"<tr>{''.join(_element(tag, style + side, cell) for side, cell in pairs)}</tr>"

    rows, body = list(map(row, table.texts())), len(table.rows)
    return (
        f'<table style="border-collapse:collapse"><thead>{row(table.headers, "th")}</thead>'
        f"<tbody>{''.join(rows[:body])}</tbody>"
        f'<tfoot style="border-top:1px solid #8886">{"".join(rows[body:])}</tfoot></table>'
    )


def _element(tag: str, style: str, text: str) -> str:
    return f'<{tag} style="{style}">{_text(text)}</{tag}>'


def _text(text: str) -> str:
    # Right-to-left tokens must not reorder their neighbours.
    return f'<bdo dir="ltr">{escape(visible(text))}</bdo>'
