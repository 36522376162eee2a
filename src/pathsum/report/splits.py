"""Splits as rows and tables."""

from collections.abc import Iterator, Sequence
from typing import Any

from pathsum.frozen.units import INPUT, PARTS, Unit, spell
from pathsum.paths.automaton import compile_pattern
from pathsum.paths.parser import parse
from pathsum.paths.patterns import EVERYTHING, And
from pathsum.paths.splits import Cell, split
from pathsum.paths.sums import path_sum
from pathsum.report import blocks
from pathsum.report.blocks import Block, Table, heading, note
from pathsum.report.result import Result, Row
from pathsum.report.subject import Matching, Subject, totals

_WHOLE_TABLE, _CUT_TABLE = 100, 20
_TITLES = {
    "head": "the last writer (direct logit attribution)",
    "token": "the token that a path starts at",
    "source": "the kind of source",
    "order": "the number of heads on a path",
    "layer": "the last writer's layer",
    "through": "each step that a path passes through",
    "path": "term",
}
_IN_OWN_ORDER = {"token", "source", "order", "layer"}


def split_result(
    subject: Subject, keys: tuple[str, ...], matching: Matching | None, top: int | None
) -> Result:
    rows = _rows(subject, keys, matching)
    groups = first_position_groups(subject, rows) if keys == ("token",) else []
    overlap = "through" in keys
    shown = largest_rows(rows, top)

    def listed() -> float:
        if not overlap:
            return sum(row.value for row in shown)
        steps = "|".join(dict.fromkeys(row.through for row in shown))
        through = parse(f"... > ({steps}) > ..." if steps else "not ...")
        both = And((through, parse(matching.text) if matching else EVERYTHING))
        return path_sum(subject.run, compile_pattern(both, subject.run))

    def show(result: Result) -> Iterator[Block]:
        yield from subject.opening(result)
        title = "By " + " and by ".join(_TITLES[key] for key in keys)
        yield heading(title + (f", of the paths that match {matching.text}" if matching else ""))
        rest = "all other paths" if overlap or matching or len(shown) < len(rows) else None
        yield _table(subject, result, keys, rest, cut=top is None)
        if overlap:
            yield note("A path is in the row of every step that it passes, so the rows overlap.")
        if groups:
            yield note(
                f"Without position 0, where idle heads rest, the tokens add {groups[1].value:+.3f}."
            )
        yield from subject.closing(result)

    facts = subject.facts(listed, matching.notes if matching else ())
    facts |= {"by": list(keys), "matching": matching and matching.text, "groups": groups}
    return Result(shown, facts, show)


def token_rows(subject: Subject, matching: Matching | None) -> list[Row]:
    return _rows(subject, ("token",), matching)


def first_position_groups(subject: Subject, rows: Sequence[Row]) -> list[Row]:
    """Position 0 and all the others. Heads with nothing to do attend to it, so it can loom large."""
    if len(rows) < 2:
        return []
    others = f"{any_source(subject)}@1..-1"
    return [Row(rows[0].name, rows[0].value), Row(others, sum(row.value for row in rows[1:]))]


def largest_rows(rows: Sequence[Row], most: int | None) -> list[Row]:
    """The largest rows, in the order that they came in."""
    ranked = sorted(range(len(rows)), key=lambda index: -abs(rows[index].value))
    return [rows[index] for index in sorted(ranked[:most])]


def _rows(subject: Subject, keys: tuple[str, ...], matching: Matching | None) -> list[Row]:
    table = split(subject.run, keys, matching.automaton if matching else None, subject.everything)
    if set(keys) <= _IN_OWN_ORDER:
        cells = sorted(table, key=lambda cell: tuple(map(_rank, cell)))
    else:
        cells = sorted(table, key=lambda cell: -abs(table[cell]))
    rows = []
    for cell in cells:
        described = [_describe(subject, key, part) for key, part in zip(keys, cell, strict=True)]
        details = {key: value for _, more in described for key, value in more.items()}
        rows.append(Row(", ".join(name for name, _ in described), table[cell], **details))
    return rows


def _describe(subject: Subject, key: str, cell: Cell) -> tuple[str, dict[str, Any]]:
    """A cell's part of the row's name, and its details."""
    if not isinstance(cell, int):
        name = str(cell) if isinstance(cell, Unit) else spell(cell)
        return name, {key: name}
    if key == "token":
        return f"{any_source(subject)}@{cell}", {"position": cell, key: subject.run.tokens[cell]}
    if key == "order":
        return f"order {cell}", {key: cell}
    return (f"L{cell}", {key: cell}) if cell >= 0 else (str(INPUT), {key: None})


def any_source(subject: Subject) -> str:
    return str(INPUT) if subject.run.sources == PARTS else "(input|mlp)"


def _rank(cell: Cell) -> int:
    if isinstance(cell, Unit):
        return PARTS.index(cell) if cell in PARTS else len(PARTS) + cell.layer
    return cell if isinstance(cell, int) else 0


def _table(
    subject: Subject, result: Result, keys: tuple[str, ...], rest: str | None, *, cut: bool
) -> Table:
    shown = largest_rows(result.rows, _CUT_TABLE if cut and len(result) > _WHOLE_TABLE else None)
    lines: list[list[blocks.Cell]] = []
    for row in shown:
        names = zip(keys, row.name.split(", "), strict=True)
        cells = [
            f"{row.position}:{subject.word(row.position)}" if k == "token" else name
            for k, name in names
        ]
        lines.append([row.value, *cells])
    if hidden := len(result) - len(shown):
        value = sum(row.value for row in result) - sum(row.value for row in shown)
        lines.append([value, f"{hidden:,} smaller rows (see --top)"])
    return Table(["value", *keys], lines, totals(result, rest))
