"""Blocks as text for a terminal. Nothing in them is ever read as markup or as an escape code."""

import io
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from pathsum.report.blocks import Block, Cell, Line, Table, cell_text, is_numeric
from pathsum.text import visible

_PROSE_WIDTH = 100
# In a file or a pipe a table is never folded, so that each row stays on one line.
_UNFOLDED = 100_000
_STYLES = {"plain": "", "heading": "bold", "note": "dim"}
_RULES = box.Box("    \n    \n -- \n    \n -- \n    \n    \n    \n", ascii=True)


def show(blocks: Iterable[Block]) -> None:
    console = Console()
    if not console.is_terminal:
        print(as_text(blocks))
        return
    for renderable in _renderables(blocks, console):
        console.print(renderable)


def as_text(blocks: Iterable[Block]) -> str:
    text = io.StringIO()
    console = Console(file=text, width=_UNFOLDED, color_system=None, force_jupyter=False)
    for renderable in _renderables(blocks, console):
        console.print(renderable)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _renderables(blocks: Iterable[Block], console: Console) -> Iterator[RenderableType]:
    width = min(console.width, _PROSE_WIDTH)
    after_table = False
    for index, block in enumerate(blocks):
        if index and (after_table or (isinstance(block, Line) and block.style == "heading")):
            yield Text()
        after_table = isinstance(block, Table)
        if isinstance(block, Table):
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


def _table(table: Table) -> RichTable:
    drawn = RichTable(box=_RULES, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    drawn.header_style = "dim"
    for column, header in enumerate(table.headers):
        numeric = is_numeric(table, column)
        justify = "right" if numeric else "left"
        drawn.add_column(Text(visible(header)), justify=justify, no_wrap=numeric, overflow="fold")  # type: ignore[arg-type]
    for index, row in enumerate((*table.rows, *table.footer)):
        drawn.add_row(*map(_cell, row), end_section=index == len(table.rows) - 1)
    return drawn


def _cell(cell: Cell) -> Text:
    colour = ("blue" if cell > 0 else "red") if isinstance(cell, float) and cell else ""
    return Text(visible(cell_text(cell)), colour)
