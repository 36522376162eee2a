"""The columns and the last lines that many results' tables share."""

from collections.abc import Sequence

from pathsum.draw.blocks import Between, Cell, Formatted, TextTable
from pathsum.questions.result import Row
from pathsum.text import digits, quote, shows_beside, signed

CONSTANT, ERROR = "constant: biases on no path", "error in adding up"
DIFFERENCE = "total: the difference (measured)"
_LABEL = 60


def target_cell(value: float, metric: str) -> Cell:
    """A measured target. A probability has digits of its own, so that it never reads as zero."""
    return Formatted(value, f"+z{digits(value)}") if metric == "prob" else value


def target_texts(values: Sequence[float], metric: str) -> list[str]:
    """The same, for a sentence."""
    return [signed(value, *(() if metric == "prob" else values)) for value in values]


def own_change(constant: float, total: float) -> list[list[Cell]]:
    """In a contrast, only a target inside a sublayer that differs between the runs has a constant."""
    shows = shows_beside(constant, total)
    return [[constant, "constant: from a change in the target's own sublayer"]] if shows else []


def labelled(table: TextTable, rows: Sequence[Row]) -> TextTable:
    """With a column for the labels of features, if any of its first rows has one."""
    if not any(row.get("label") for row in rows):
        return table
    return table.with_column("label", [label_cell(row.get("label")) for row in rows])


def with_patterns(table: TextTable, rows: Sequence[Row]) -> TextTable:
    """With a column for the patterns of its first rows, unless their names are those patterns."""
    if all(row["pattern"] == row.name for row in rows):
        return table
    return table.with_column("pattern that sums to it", [row["pattern"] for row in rows])


def label_cell(label: str | None) -> str:
    return "" if label is None else quote(label if len(label) <= _LABEL else f"{label[:_LABEL]}…")


def total_lines(
    total: Cell, constant: float, error: float, capped: float | None
) -> list[list[Cell]]:
    """`capped` is the total after a softcap, if there is one."""
    lines: list[list[Cell]] = [
        [constant, CONSTANT],
        [total, "total (measured)" if capped is None else "total, before the softcap (measured)"],
        [Formatted(error, ".0e"), ERROR],
    ]
    return lines if capped is None else [*lines, [capped, "after the softcap (measured)"]]


def left_out(rows: Sequence[Row], shown: Sequence[Row], what: str) -> list[list[Cell]]:
    """A line for the rows that are not shown, if there are any."""
    value = sum(row.value for row in rows) - sum(row.value for row in shown)
    return [[value, f"{len(rows) - len(shown):,} {what}"]] if len(shown) < len(rows) else []


def interval_text(interval: Sequence[float] | None) -> Cell:
    return None if interval is None else Between(*interval)
