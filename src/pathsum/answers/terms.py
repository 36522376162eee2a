"""The split by path: every term, with the tokens that it pushes up, and the terms' groups."""

from collections import defaultdict

import torch

from pathsum.answers.about import AboutTarget
from pathsum.answers.logits import TokenRow, pushes
from pathsum.answers.result import Row, largest_rows
from pathsum.answers.row_patterns import RowPatterns
from pathsum.linearised.units import BIAS, POSITION, TOKEN, Term
from pathsum.paths.sets import PathSet
from pathsum.paths.terms import terms

NOT_TOKENS = "positions and biases"

_PUSHES = 4


class TermRow(Row):
    group: str
    up: list[TokenRow]
    pattern: str  # What `sum` takes to give this row's value.
    _item: Term


class TermGroup(Row):
    terms: int


class Terms(AboutTarget[TermRow]):
    def __init__(self, paths: PathSet, top: int | None) -> None:
        run, found, patterns = paths.run, terms(paths), RowPatterns(paths)
        ordered = sorted(found, key=_rank)
        vectors = torch.cat([run.target.covectors[:0], *(found[term] for term in ordered)])
        values = (vectors * run.target.covectors).sum((1, 2)).tolist()
        rows = [
            TermRow(term, value, group=_group(term), up=up, pattern=patterns.of_term(term))
            for term, value, up in zip(
                ordered, values, pushes(run, vectors[:, 0], _PUSHES), strict=True
            )
        ]
        grouped = defaultdict(list)
        for row in rows:
            grouped[row.group].append(row.value)
        super().__init__(paths, largest_rows(rows, top))
        self.by = ["path"]
        self.matching = paths.text
        self.groups = [
            TermGroup(name, sum(each), terms=len(each)) for name, each in grouped.items()
        ]
        self._top = top
        self._whole = len(self.rows) == len(rows) and not paths.text


def _rank(term: Term) -> tuple[object, ...]:
    kind = {TOKEN: 0, POSITION: 2, BIAS: 3}.get(term[0], 1)
    return kind, len(term), [(unit.depth, unit.number) for unit in term]


def _group(term: Term) -> str:
    source, *steps = term
    if source in (POSITION, BIAS):
        return NOT_TOKENS
    if source != TOKEN:
        return "from MLPs" if source.kind == "mlp" else f"from {source}"
    if any(step.kind == "mlp" for step in steps):
        return "through MLPs"
    if len(steps) > 1:
        return "virtual heads" if len(steps) == 2 else f"virtual heads of order {len(steps)}"
    return f"layer-{steps[0].layer} heads" if steps else "direct path"
