"""What an answer looks like, whatever it is shown on: lines of text and tables."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Line(NamedTuple):
    """Styles are plain, heading and note. A line of several pieces breaks only between them."""

    text: str | Sequence[str]
    style: str = "plain"


@dataclass(frozen=True)
class Table:
    """Floats are shown signed, to three places. Short rows are padded, and `footer` is set apart."""

    headers: Sequence[str]
    rows: Sequence[Sequence["Cell"]]
    footer: Sequence[Sequence["Cell"]] = ()

    def with_column(self, header: str, cells: Sequence["Cell"]) -> "Table":
        """One more column, which has cells for the first rows."""
        longer = [[*row, cell] for row, cell in zip(self.rows, cells, strict=False)]
        return Table([*self.headers, header], [*longer, *self.rows[len(cells) :]], self.footer)


class Figure(NamedTuple):
    """A number in a format of its own, aligned to the right like any other."""

    value: float | int | None
    form: str

    def __str__(self) -> str:
        return "" if self.value is None else format(self.value, self.form)


Cell = str | float | int | Figure | None
Block = Line | Table


def heading(text: str) -> Line:
    return Line(text, "heading")


def note(text: str) -> Line:
    return Line(text, "note")


def reworded(blocks: Iterable[Block], reword: Callable[[str], str]) -> Iterator[Block]:
    for block in blocks:
        if isinstance(block, Line) and isinstance(block.text, str):
            yield Line(reword(block.text), block.style)
        else:
            yield block


def cell_text(cell: Cell) -> str:
    if cell is None:
        return ""
    return f"{cell:+z.3f}" if isinstance(cell, float) else str(cell)


def is_numeric(table: Table, column: int) -> bool:
    cells = [row[column] for row in (*table.rows, *table.footer) if column < len(row)]
    return any(isinstance(cell, float | int | Figure) for cell in cells)
