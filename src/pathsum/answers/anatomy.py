"""One path or term, taken apart."""

from typing import TypedDict

import torch

from pathsum.answers.about import AboutTarget
from pathsum.answers.logits import TokenRow, centred_logits, pushes, up_and_down
from pathsum.answers.result import Row, largest_rows
from pathsum.answers.story import story_of
from pathsum.paths.anatomy import Route
from pathsum.paths.sets import PathSet

_OV_SOURCES = 6
_PUSHES = 8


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
