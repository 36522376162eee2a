"""One path or term, taken apart."""

from collections.abc import Iterator
from functools import cached_property
from typing import TypedDict

import torch

from pathsum.draw.blocks import Cell, Formatted, TextBlock, TextTable, heading, note
from pathsum.grammar.parser import parse
from pathsum.paths.anatomy import Route, route
from pathsum.paths.sets import PathSet
from pathsum.questions.about import AboutTarget
from pathsum.questions.result import Row, largest_rows
from pathsum.questions.story import stories_of, story_blocks
from pathsum.questions.table_parts import left_out
from pathsum.questions.token_rows import (
    TokenRow,
    centred_logits,
    pushed,
    pushes,
    tokens_of,
    up_and_down,
)
from pathsum.text import quote, signed

_OV_SOURCES = 6
_PUSHES = 8
_SOURCES_SHOWN = 24
_LONGEST_PATTERN_SHOWN = 16


def path(paths: PathSet, path: str) -> "Anatomy":
    """One route, such as "input > L0H8 > L9H9", with what each token sends along it."""
    return Anatomy(paths, route(parse(path), paths.run))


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
        at_target = run.zeros(1, run.length).index_fill_(1, run.target.rows, 1)
        weights = route.attention(at_target)[0].tolist() if route.has_weights else None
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
        self._items, self._has_weights = route.items, route.has_weights
        path = route.path if run.contrasted and self.value else None
        self._story = stories_of(run, [(path, self.value)])[0] if path else None
        self.up: list[TokenRow] = []
        self.down: list[TokenRow] = []
        self.ov = OvTable(tokens=[], rows=[])
        self._heads = sum(step.kind == "head" for step in route.steps)
        if run.reads_one_prediction:
            vector = route.vector()
            self.up, self.down = up_and_down(run, vector, _PUSHES)
            self.ov = _ov_table(route, rows, vector)

    @cached_property
    def pattern(self) -> list[list[float]] | None:
        """It has the square of the length, so it waits to be read."""
        if not self._has_weights:
            return None
        run = PathSet(self._paths.run, Route(self._paths.run, self._items).pattern).run
        every_row = run.zeros(run.length, run.length).fill_diagonal_(1)
        return Route(run, self._items).attention(every_row).tolist()

    def _blocks(self) -> Iterator[TextBlock]:
        yield from self._preamble()
        shown = largest_rows(self.rows, _SOURCES_SHOWN)
        title = f"{self.path} adds {signed(self.value, self.total)}. By the token that it starts at"
        headers = ["value", "source"]
        lines: list[list[Cell]] = [[row.value, self._at(row.position)] for row in shown]
        if self._has_weights:
            headers += ["weight", "OV"]
            for line, row in zip(lines, shown, strict=True):
                line += [Formatted(row.weight, ".3f"), row.ov]
        lines += left_out(self.rows, shown, "smaller sources")
        yield heading(title)
        yield TextTable(headers, lines, self._totals("all other paths"))
        if self._has_weights and self._heads:
            yield note(
                "Weight is the attention that the path pays to a token, and OV is what the token would "
                "add at a weight of 1. The value is their product."
            )
        if self.up:
            yield from pushed(self.up, self.down)
        if self._story:
            yield from story_blocks(self._story, "The path", self._difference)
        if self._has_weights and self._heads > 1 and len(self) > 1:
            yield from self._pattern_blocks()
        if self.ov["rows"]:
            yield heading(
                "What each source would add to some tokens' logits at a weight of 1 (the OV table)"
            )
            lines = [
                [self._at(row.position), *row.logits, tokens_of(row.up[:3])]
                for row in self.ov["rows"]
            ]
            yield TextTable(["source", *map(quote, self.ov["tokens"]), "pushes up most"], lines)
        yield from self._closing()

    def _pattern_blocks(self) -> Iterator[TextBlock]:
        length = len(self.tokens)
        if length > _LONGEST_PATTERN_SHOWN:
            yield note(
                "The JSON has these heads' combined attention from every position, under pattern."
            )
            return
        yield heading("The heads' combined attention, in per cent: the product of their patterns")
        lines: list[list[Cell]] = [
            [self._at(to), *(Formatted(100 * weight, ".0f") for weight in row[: to + 1])]
            for to, row in enumerate(self.pattern or ())
        ]
        yield TextTable(["to \\ from", *map(str, range(length))], lines)

    def _subject(self) -> Iterator[str]:
        yield from super()._subject()
        yield f"Path: {self.path}"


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
