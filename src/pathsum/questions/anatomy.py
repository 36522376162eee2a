"""One path or term, taken apart."""

from collections.abc import Iterator
from typing import TypedDict

import torch

from pathsum.draw.blocks import Block, Cell, Figure, Table, heading, note
from pathsum.paths.anatomy import Route
from pathsum.paths.sets import PathSet
from pathsum.questions.about import (
    AboutTarget,
    TokenRow,
    blocks_of,
    centred_logits,
    closing,
    left_out,
    opening,
    place,
    pushed,
    pushes,
    tokens_of,
    totals,
    up_and_down,
)
from pathsum.questions.result import Row, largest_rows
from pathsum.questions.story import story_blocks, story_of
from pathsum.text import quote

_OV_SOURCES = 6
_PUSHES = 8
_SOURCES_SHOWN = 24
_LONGEST_PATTERN_SHOWN = 16


class SourceRow(Row):
    position: int
    token: str
    weight: float | None
    ov: float | None


class OvRow(Row):
    position: int
    logits: list[float]
    up: list[TokenRow]


class OvTable(TypedDict):
    tokens: list[str]
    rows: list[OvRow]


class Anatomy(AboutTarget[SourceRow]):
    def __init__(self, paths: PathSet, route: Route) -> None:
        run = route.run
        # In a contrast, a query or a key has no weight of its own to set apart.
        attention = None if run.contrasted else route.attention()
        weights = None if attention is None else attention[run.target.rows].sum(0).tolist()
        read = {run.positions[row] for row in run.target.rows.tolist()}
        rows = []
        for position, value in route.contributions().items():
            weight = None if weights is None else weights[position]
            if route.steps or position in read:
                details = {"weight": weight, "ov": value / weight if weight else None}
                name, token = f"{route.source}@{position}", run.case.tokens[position]
                rows.append(SourceRow(name, value, position=position, token=token, **details))
        super().__init__(paths, rows)
        self.path = str(route.pattern)
        self.value: float = sum(row.value for row in rows)
        self.pattern: list[list[float]] | None = None if attention is None else attention.tolist()
        path = route.path if run.contrasted and self.value else None
        self._story = story_of(run, path, self.value) if path else None
        self.up: list[TokenRow] = []
        self.down: list[TokenRow] = []
        self.ov = OvTable(tokens=[], rows=[])
        self._heads = sum(step.kind == "head" for step in route.steps)
        if run.reads_one_prediction:
            vector = route.vector()
            self.up, self.down = up_and_down(run, vector, _PUSHES)
            self.ov = _ov_table(route, rows, vector)


def _ov_table(route: Route, rows: list[SourceRow], vector: torch.Tensor) -> OvTable:
    run, vocabulary = route.run, route.run.model.vocabulary
    # Each source takes a pass of its own, so the table has the largest only.
    sources = largest_rows([row for row in rows if row.weight], _OV_SOURCES)
    tokens = list(dict.fromkeys(run.case.ids[row.position] for row in sources))
    table = []
    for row in sources:
        added = vector if len(rows) == 1 else route.vector(row.position)
        column = added[None] / (row.weight or 1)
        logits = centred_logits(run, column)[0, tokens].tolist()
        (up,) = pushes(run, column, _PUSHES)
        table.append(OvRow(row.name, row.ov, position=row.position, logits=logits, up=up))
    return OvTable(tokens=list(map(vocabulary.label, tokens)), rows=table)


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
