"""One path or term, taken apart."""

from collections.abc import Iterator

from pathsum.answers.anatomy import Anatomy
from pathsum.answers.result import largest_rows
from pathsum.report.blocks import Block, Cell, Figure, Line, Table, heading, note
from pathsum.report.lines import blocks_of, closing, left_out, opening, place, tokens_of, totals
from pathsum.report.story import story_blocks
from pathsum.text import quote

_SOURCES_SHOWN = 24
_LONGEST_PATTERN_SHOWN = 16


@blocks_of.register
def _anatomy(result: Anatomy) -> Iterator[Block]:
    yield from opening(result)
    shown = largest_rows(result.rows, _SOURCES_SHOWN)
    title, headers = f"{result.path} adds {result.value:+.3f}. By source token", ["value", "source"]
    lines: list[list[Cell]] = [[row.value, place(result, row.position)] for row in shown]
    if not result.contrast:
        title, headers = f"{title}, weight x OV = value", [*headers, "weight", "OV"]
        for line, row in zip(lines, shown, strict=True):
            line += [Figure(row.weight, ".3f"), row.ov]
    lines += left_out(result.rows, shown, "smaller sources")
    yield heading(title)
    yield Table(headers, lines, totals(result, "all other paths"))
    if result.up:
        yield Line(f"It pushes up most: {tokens_of(result.up)}")
        yield Line(f"It pushes down most: {tokens_of(result.down)}")
    if result._story:
        yield from story_blocks(result, result._story, "The path")
    if result.pattern and result._heads > 1 and len(result) > 1:
        yield from _pattern(result, result.pattern)
    if result.ov["rows"]:
        yield heading("Its OV table: what a source adds to a token's logit, at a weight of one")
        lines = [
            [place(result, row.position), *row.logits, tokens_of(row.up[:3])]
            for row in result.ov["rows"]
        ]
        yield Table(["source", *map(quote, result.ov["tokens"]), "pushes up most"], lines)
    yield from closing(result)


def _pattern(result: Anatomy, pattern: list[list[float]]) -> Iterator[Block]:
    length = len(pattern)
    if length > _LONGEST_PATTERN_SHOWN:
        yield note("The weights are one row of the virtual head's pattern. The JSON has all of it.")
        return
    yield heading("The virtual head's pattern, in per cent: the product of its heads' patterns")
    lines: list[list[Cell]] = [
        [place(result, to), *(Figure(100 * weight, ".0f") for weight in row[: to + 1])]
        for to, row in enumerate(pattern)
    ]
    yield Table(["to \\ from", *map(str, range(length))], lines)
