"""One path or term, taken apart."""

from collections.abc import Iterator

from pathsum.answers.anatomy import Anatomy
from pathsum.answers.result import largest_rows
from pathsum.report.blocks import Block, Cell, Figure, Table, heading, note
from pathsum.report.lines import (
    blocks_of,
    closing,
    left_out,
    opening,
    place,
    pushed,
    tokens_of,
    totals,
)
from pathsum.report.story import story_blocks
from pathsum.text import quote

_SOURCES_SHOWN = 24
_LONGEST_PATTERN_SHOWN = 16


@blocks_of.register
def _anatomy(result: Anatomy) -> Iterator[Block]:
    yield from opening(result)
    shown = largest_rows(result.rows, _SOURCES_SHOWN)
    title = f"{result.path} adds {result.value:+.3f}. By the token that it starts at"
    headers = ["value", "source"]
    lines: list[list[Cell]] = [[row.value, place(result, row.position)] for row in shown]
    if not result.contrast:
        headers += ["weight", "OV"]
        for line, row in zip(lines, shown, strict=True):
            line += [Figure(row.weight, ".3f"), row.ov]
    lines += left_out(result.rows, shown, "smaller sources")
    yield heading(title)
    yield Table(headers, lines, totals(result, "all other paths"))
    if not result.contrast and result._heads:
        yield note(
            "Weight is the attention that the path pays to a token, and OV is what the token would "
            "add at a weight of 1. The value is their product."
        )
    if result.up:
        yield from pushed(result.up, result.down)
    if result._story:
        yield from story_blocks(result, result._story, "The path")
    if result.pattern and result._heads > 1 and len(result) > 1:
        yield from _pattern(result, result.pattern)
    if result.ov["rows"]:
        yield heading(
            "What each source would add to some tokens' logits at a weight of 1 (the OV table)"
        )
        lines = [
            [place(result, row.position), *row.logits, tokens_of(row.up[:3])]
            for row in result.ov["rows"]
        ]
        yield Table(["source", *map(quote, result.ov["tokens"]), "pushes up most"], lines)
    yield from closing(result)


def _pattern(result: Anatomy, pattern: list[list[float]]) -> Iterator[Block]:
    length = len(pattern)
    if length > _LONGEST_PATTERN_SHOWN:
        yield note(
            "The JSON has these heads' combined attention from every position, under pattern."
        )
        return
    yield heading("The heads' combined attention, in per cent: the product of their patterns")
    lines: list[list[Cell]] = [
        [place(result, to), *(Figure(100 * weight, ".0f") for weight in row[: to + 1])]
        for to, row in enumerate(pattern)
    ]
    yield Table(["to \\ from", *map(str, range(length))], lines)
