"""Entries of a weights-only table, and the skip-trigrams of two."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pathsum.model.tokens import Vocabulary
from pathsum.report.blocks import Block, Cell, Figure, Table, heading, note
from pathsum.report.result import Result, Row
from pathsum.report.subject import notes_of, tokens_of
from pathsum.text import quote
from pathsum.weights.copying import own_ranks
from pathsum.weights.low_rank import LowRank, row_blocks

_AXES = {"bigram": ("current", "next"), "ov": ("source", "output"), "qk": ("query", "key")}
_EMBEDDINGS = {
    "plain": "Tokens enter by their plain embedding",
    "effective": "Tokens enter by their effective embedding: after layer 0, attending to themselves",
}
_ALTERNATIVES = 4
_NEAR = 10


@dataclass(frozen=True)
class TableReader:
    """Which table is read, and how. `facts` has its kind, heads, embedding, divisors and distance."""

    vocabulary: Vocabulary
    facts: Mapping[str, Any]

    def entries(
        self, table: LowRank, row: int | None, column: int | None, top: int, *, smallest: bool
    ) -> Result:
        sign = -1 if smallest else 1
        kept = LowRank(
            sign * (table.left if row is None else table.left[row, None]),
            table.right if column is None else table.right[:, column, None],
        )
        values, rows, columns = (found.tolist() for found in kept.largest(top))
        label, listed = self.vocabulary.label, []
        for value, i, j in zip(values, rows, columns, strict=True):
            ids = [i if row is None else row, j if column is None else column]
            first, second = map(label, ids)
            name = f"{quote(first)} -> {quote(second)}"
            listed.append(Row(name, sign * value, row=first, column=second, ids=ids))

        def show(result: Result) -> Iterator[Block]:
            which = "An entry" if None not in (row, column) else "The largest entries"
            yield heading(
                f"{which.replace('largest', 'smallest') if smallest else which} of {self._title}"
            )
            lines: list[list[Cell]] = [[r.value, quote(r.row), quote(r.column)] for r in result]
            yield Table(["value", *_AXES[self.facts["kind"]]], lines)
            yield from self._closing(result)

        return Result(listed, self.facts, show)

    def own(self, table: LowRank) -> Result:
        ranks, last = own_ranks(table), table.shape[1] - 1
        places = {
            "the largest": ranks == 0,
            f"among the {_NEAR} largest": ranks < _NEAR,
            f"among the {_NEAR} smallest": ranks > last - _NEAR,
            "the smallest": ranks == last,
        }
        rows = [Row(name, int(found.sum()) / len(ranks)) for name, found in places.items()]

        def show(result: Result) -> Iterator[Block]:
            yield heading(f"Where a token's own entry stands in its row of {self._title}")
            lines: list[list[Cell]] = [[Figure(row.value, ".2%"), row.name] for row in result]
            yield Table(["tokens", "own entry"], lines)
            yield from self._closing(result)

        return Result(rows, self.facts, show)

    def trigrams(self, qk: LowRank, ov: LowRank, source: int | None, top: int) -> Result:
        # A softmax ignores a shift, so each query's scores are taken against a key that all have.
        bos = self.vocabulary.bos
        resting = qk.right.mean(1) if bos is None else qk.right[:, bos]
        drawn = LowRank((qk.right - resting[:, None]).T, qk.left.T)
        sources = [source]
        if source is None:
            best_qk, best_ov = (
                torch.cat([block.amax(1) for _, block in row_blocks(table, "Ranking sources")])
                for table in (drawn, ov)
            )
            sources = (best_qk.clamp(min=0) * best_ov).topk(min(top, len(best_qk))).indices.tolist()
        rows = [self._trigram(drawn, ov, token) for token in sources if token is not None]
        against = "the mean key" if bos is None else "BOS"

        def show(result: Result) -> Iterator[Block]:
            yield heading(f"Skip-trigrams A ... B -> C of {' > '.join(result.heads)}")
            lines: list[list[Cell]] = [
                [
                    r.queries[0].value,
                    r.outputs[0].value,
                    quote(r.source),
                    *map(tokens_of, (r.queries, r.outputs)),
                ]
                for r in result
            ]
            yield Table(["QK", "OV", "source A", "queries B", "outputs C"], lines)
            yield heading("Combinations that the factored form forces, wanted or not")
            crossed: list[list[Cell]] = [[row.value, row.name] for r in result for row in r.forced]
            yield Table(["QK x OV", "skip-trigram"], crossed)
            yield note(
                f"QK is the score against {against}, and sources are ranked by QK x OV. What a head "
                "moves does not depend on the query, so any B above goes with any C beside it."
            )
            yield from self._closing(result)

        return Result(rows, self.facts, show)

    def _trigram(self, drawn: LowRank, ov: LowRank, source: int) -> Row:
        queries, outputs = self._best(drawn.row(source)), self._best(ov.row(source))
        token = self.vocabulary.label(source)

        def trigram(query: Row, output: Row) -> Row:
            name = f"{quote(token)} ... {quote(query.name)} -> {quote(output.name)}"
            return Row(name, query.value * output.value)

        best = trigram(queries[0], outputs[0])
        forced = list(map(trigram, queries[:2], outputs[1::-1])) if len(queries) > 1 else []
        return Row(
            best.name, best.value, source=token, queries=queries, outputs=outputs, forced=forced
        )

    def _best(self, entries: Tensor) -> list[Row]:
        values, ids = entries.topk(min(_ALTERNATIVES, len(entries)))
        pairs = zip(ids.tolist(), values.tolist(), strict=True)
        return [Row(self.vocabulary.label(token), value, id=token) for token, value in pairs]

    @property
    def _title(self) -> str:
        kind, heads = self.facts["kind"], self.facts["heads"]
        if kind == "qk":
            way = f", with keys by way of {' > '.join(heads[:-1])}" if heads[:-1] else ""
            return f"the QK table of {heads[-1]}{way}"
        return f"the OV table of {' > '.join(heads)}" if heads else "the bigram table"

    def _closing(self, result: Result) -> Iterator[Block]:
        divisors = "Norm divisors are left out"
        if result.divisors:
            divisors = (
                "The first norm divides each token by its own divisor, and later ones by none"
            )
        apart = result.distance
        distance = "" if apart is None else f" The key is {apart} before the query."
        yield note(
            f"Exact, from the weights alone. {_EMBEDDINGS[result.embedding]}. {divisors}. Biases and "
            f"learned positions are left out.{distance}"
        )
        yield from notes_of(result)
