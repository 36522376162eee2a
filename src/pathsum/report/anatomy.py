"""One path or term, taken apart."""

from collections.abc import Iterator

from pathsum.answers.anatomy import Anatomy
from pathsum.answers.result import largest_rows
from pathsum.report.blocks import Block, Cell, Figure, Line, Table, heading, note
from pathsum.report.lines import blocks_of, closing, left_out, opening, place, tokens_of, totals
from pathsum.text import quote

_SOURCES_SHOWN = 24
_LONGEST_PATTERN_SHOWN = 16


@blocks_of.register
def _anatomy(result: Anatomy) -> Iterator[Block]:
    yield from opening(result)
    yield heading(f"{result.path} adds {result.value:+.3f}. By source token, weight x OV = value")
    shown = largest_rows(result.rows, _SOURCES_SHOWN)
    lines: list[list[Cell]] = [
        [row.value, place(result, row.position), Figure(row.weight, ".3f"), row.ov] for row in shown
    ]
    lines += left_out(result.rows, shown, "smaller sources")
    yield Table(["value", "source", "weight", "OV"], lines, totals(result, "all other paths"))
    if result.up:
        yield Line(f"It pushes up most: {tokens_of(result.up)}")
        yield Line(f"It pushes down most: {tokens_of(result.down)}")
    if result._heads > 1 and len(result) > 1:
        yield from _pattern(result)
    if result.ov["rows"]:
        yield heading("Its OV table: what a source adds to a token's logit, at a weight of one")
        lines = [
            [place(result, row.position), *row.logits, tokens_of(row.up[:3])]
            for row in result.ov["rows"]
        ]
        yield Table(["source", *map(quote, result.ov["tokens"]), "pushes up most"], lines)
    yield from closing(result)


def _pattern(result: Anatomy) -> Iterator[Block]:
    length = len(result.pattern)
    if length > _LONGEST_PATTERN_SHOWN:
        yield note("The weights are one row of the virtual head's pattern. The JSON has all of it.")
        return
    yield heading("The virtual head's pattern, in per cent: the product of its heads' patterns")
    lines: list[list[Cell]] = [
        [place(result, to), *(Figure(100 * weight, ".0f") for weight in row[: to + 1])]
        for to, row in enumerate(result.pattern)
    ]
    yield Table(["to \\ from", *map(str, range(length))], lines)
