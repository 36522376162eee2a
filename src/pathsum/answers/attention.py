"""An attention margin by the query's writers, by the keys' writers, and by pairs of them."""

from typing import TypedDict

from pathsum.answers.about import AboutPrompt
from pathsum.answers.result import Row
from pathsum.circuits.margins import Margin
from pathsum.linearised.units import Unit
from pathsum.paths.total import check_rounding


class PairRow(Row):
    query: str
    key: str


class Side(TypedDict):
    rows: list[Row]


class AttentionMargin(AboutPrompt[PairRow]):
    def __init__(self, margin: Margin, top: int) -> None:
        queries, keys, pairs = margin.pairs()
        pairs, rows = pairs.cpu(), []
        for index in pairs.abs().flatten().topk(min(top, pairs.numel())).indices.tolist():
            row, column = divmod(index, len(keys))
            query, key, value = str(queries[row]), str(keys[column]), float(pairs[row, column])
            rows.append(PairRow(f"{query} x {key}", value, query=query, key=key))

        def side(writers: list[Unit], values: list[float]) -> Side:
            terms = [*zip(writers, values, strict=True), *margin.fixed_terms.items()]
            return Side(rows=[Row(*term) for term in sorted(terms, key=lambda t: -abs(t[1]))])

        super().__init__(margin.run, rows)
        self.head = str(margin.head)
        self.to = margin.to
        self.source = margin.source
        self.weight = margin.attention[0]
        self.total = margin.total
        if margin.capped is not None:
            self.capped = margin.capped
        self.constant = sum(margin.fixed_terms.values(), 0.0)
        self.rest = float(pairs.sum()) - sum(row.value for row in rows)
        self.error = self.total - self.constant - float(pairs.sum())
        size = pairs.abs().sum() + abs(self.constant)
        check_rounding(margin.run.model, size.new_tensor(self.error), size)
        self.query = side(queries, pairs.sum(1).tolist())
        self.key = side(keys, pairs.sum(0).tolist())
        self._top = top
