"""One path or term, taken apart."""

from typing import TypedDict

import torch

from pathsum.answers.about import AboutTarget
from pathsum.answers.logits import TokenRow, centred_logits, pushes
from pathsum.answers.result import Row, largest_rows
from pathsum.paths.anatomy import Route
from pathsum.paths.sets import PathSet

_OV_SOURCES = 6
_PUSHES = 8


class SourceRow(Row):
    position: int
    token: str
    weight: float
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
        run, attention = paths.run, route.attention()
        weights = dict(zip(run.positions, attention[run.target.rows].sum(0).tolist(), strict=True))
        rows = [
            SourceRow(
                f"{route.source}@{position}",
                value,
                position=position,
                token=run.case.tokens[position],
                weight=weights[position],
                ov=value / weights[position] if weights[position] else None,
            )
            for position, value in route.contributions().items()
            if route.steps or weights[position]
        ]
        super().__init__(paths, rows)
        self.path = str(route.pattern)
        self.value: float = sum(row.value for row in rows)
        self.pattern: list[list[float]] = attention.tolist()
        self.up: list[TokenRow] = []
        self.down: list[TokenRow] = []
        self.ov = OvTable(tokens=[], rows=[])
        self._heads = sum(step.kind == "head" for step in route.steps)
        if run.reads_logits:
            vector = route.vector()
            self.up, down = pushes(run, torch.stack([vector, -vector]), _PUSHES)
            self.down = [TokenRow(row.name, -row.value, id=row.id) for row in down]
            self.ov = _ov_table(route, rows, vector)


def _ov_table(route: Route, rows: list[SourceRow], vector: torch.Tensor) -> OvTable:
    run, vocabulary = route.run, route.run.model.vocabulary
    # Each source takes a pass of its own, so the table has the largest only.
    sources = largest_rows([row for row in rows if row.weight], _OV_SOURCES)
    tokens = list(dict.fromkeys(run.case.ids[row.position] for row in sources))
    table = []
    for row in sources:
        column = (vector if len(rows) == 1 else route.vector(row.position))[None] / row.weight
        logits, (up,) = (
            centred_logits(run, column)[0, tokens].tolist(),
            pushes(run, column, _PUSHES),
        )
        table.append(OvRow(row.name, row.ov, position=row.position, logits=logits, up=up))
    return OvTable(tokens=list(map(vocabulary.label, tokens)), rows=table)
