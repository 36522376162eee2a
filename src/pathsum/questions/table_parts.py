"""The columns and the last lines that many results' tables share."""

from collections.abc import Sequence

from pathsum.draw.blocks import Cell, Formatted, TextTable
from pathsum.questions.result import Row
from pathsum.text import quote

CONSTANT, ERROR = "constant: biases on no path", "error in adding up"
DIFFERENCE = "total: the difference (measured)"
_LABEL, _LEAST_SHOWN = 60, 5e-4


def own_change(constant: float) -> list[list[Cell]]:
    """In a contrast, only a target inside a sublayer that differs between the runs has a constant."""
    shows = abs(constant) >= _LEAST_SHOWN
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
    total: float, constant: float, error: float, capped: float | None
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


def interval_text(interval: Sequence[float] | None) -> str:
    return "" if interval is None else "{:+.3f} to {:+.3f}".format(*interval)
