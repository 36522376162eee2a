"""Entries of a weights-only table, and the skip-trigrams of two."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from pathsum.draw.blocks import Cell, Formatted, TextBlock, TextTable, heading, note
from pathsum.model.loading import Loaded
from pathsum.model.tokens import Vocabulary
from pathsum.model.units import Unit
from pathsum.questions.about import VECTORS_AT_ONCE, AboutModel, TokenRow, tokens_of, top_tokens
from pathsum.questions.result import AnyRow, Row
from pathsum.text import quote
from pathsum.weights.low_rank import LowRank, row_blocks
from pathsum.weights.scores import own_ranks

_ALTERNATIVES = 4
_NEAR = 10
_AXES = {"bigram": ("current", "next"), "ov": ("source", "output"), "qk": ("query", "key")}
_EMBEDDINGS = {
    "plain": "A token is its plain embedding",
    "effective": "A token is what layer 0 makes of it when it attends only to itself: its "
    "effective embedding",
}


class TableChoice(NamedTuple):
    """Which table is read, and how."""

    model: Loaded
    kind: str
    heads: list[Unit]
    embedding: str
    divisors: bool
    distance: int | None
    notes: list[str]


class AboutTable(AboutModel[AnyRow]):
    def __init__(self, choice: TableChoice, rows: Iterable[AnyRow]) -> None:
        super().__init__(choice.model, rows, choice.notes)
        self.kind = choice.kind
        self.heads = list(map(str, choice.heads))
        self.embedding = choice.embedding
        self.divisors = choice.divisors
        self.distance = choice.distance

    def _title(self) -> str:
        heads = self.heads
        if self.kind == "qk":
            way = f", with keys by way of {' > '.join(heads[:-1])}" if heads[:-1] else ""
            return f"the QK table of {heads[-1]}{way}"
        return f"the OV table of {' > '.join(heads)}" if heads else "the bigram table"

    def _closing(self) -> Iterator[TextBlock]:
        divisors = "Norm divisors are left out"
        if self.divisors:
            divisors = "Only the first norm divides, by each token's own divisor"
        distance = "" if self.distance is None else f" The key is {self.distance} before the query."
        yield note(
            f"Exact, from the weights alone. {_EMBEDDINGS[self.embedding]}. {divisors}. Biases and "
            f"learned positions are left out.{distance}"
        )
        yield from self._note_lines()


class EntryRow(Row):
    row: str
    column: str
    ids: list[int]


class TableEntries(AboutTable[EntryRow]):
    def __init__(
        self,
        choice: TableChoice,
        table: LowRank,
        row: int | None,
        column: int | None,
        top: int,
        *,
        smallest: bool,
    ) -> None:
        sign, listed = -1 if smallest else 1, []
        kept = LowRank(
            sign * (table.left if row is None else table.left[row, None]),
            table.right if column is None else table.right[:, column, None],
        )
        for value, i, j in zip(*(found.tolist() for found in kept.largest(top)), strict=True):
            ids = [i if row is None else row, j if column is None else column]
            first, second = map(choice.model.vocabulary.label, ids)
            name = f"{quote(first)} -> {quote(second)}"
            listed.append(EntryRow(name, sign * value, row=first, column=second, ids=ids))
        super().__init__(choice, listed)
        self._single, self._smallest = None not in (row, column), smallest

    def _blocks(self) -> Iterator[TextBlock]:
        extremes = "The smallest entries" if self._smallest else "The largest entries"
        yield heading(f"{'An entry' if self._single else extremes} of {self._title()}")
        lines: list[list[Cell]] = [[r.value, quote(r.row), quote(r.column)] for r in self]
        yield TextTable(["value", *_AXES[self.kind]], lines)
        yield from self._closing()

    def _measure(self) -> str:
        return "entry"


class OwnEntries(AboutTable[Row]):
    def __init__(self, choice: TableChoice, table: LowRank) -> None:
        ranks, last = own_ranks(table), table.shape[1] - 1
        places = {
            "the largest": ranks == 0,
            f"among the {_NEAR} largest": ranks < _NEAR,
            f"among the {_NEAR} smallest": ranks > last - _NEAR,
            "the smallest": ranks == last,
        }
        shares = {name: int(found.sum()) / len(ranks) for name, found in places.items()}
        super().__init__(choice, [Row(name, share) for name, share in shares.items()])

    def _blocks(self) -> Iterator[TextBlock]:
        yield heading(f"Where a token's own entry stands in its row of {self._title()}")
        yield TextTable(
            ["tokens", "own entry"], [[Formatted(row.value, ".2%"), row.name] for row in self]
        )
        yield from self._closing()

    def _measure(self) -> str:
        return "share of tokens"


class TrigramRow(Row):
    source: str
    queries: list[TokenRow]
    outputs: list[TokenRow]
    forced: list[Row]


class Trigrams(AboutTable[TrigramRow]):
    def __init__(
        self, choice: TableChoice, qk: LowRank, ov: LowRank, source: int | None, top: int
    ) -> None:
        vocabulary = choice.model.vocabulary
        # A softmax ignores a shift, so each query's scores are taken against a key that all have.
        resting = qk.right.mean(1) if vocabulary.bos is None else qk.right[:, vocabulary.bos]
        drawn = LowRank((qk.right - resting[:, None]).T, qk.left.T)
        if source is None:
            best_qk, best_ov = (
                torch.cat([block.amax(1) for _, block in row_blocks(table, "Ranking sources")])
                for table in (drawn, ov)
            )
            sources = (best_qk.clamp(min=0) * best_ov).topk(min(top, len(best_qk))).indices.tolist()
        else:
            sources = [source]
        labels = map(vocabulary.label, sources)
        queries, outputs = (_best_columns(vocabulary, table, sources) for table in (drawn, ov))
        super().__init__(choice, map(_trigram, labels, queries, outputs))
        self._has_bos = vocabulary.bos is not None

    def _blocks(self) -> Iterator[TextBlock]:
        yield heading(
            f"Skip-trigrams of {' > '.join(self.heads)}: at B it looks back at A, and predicts C"
        )
        lines: list[list[Cell]] = []
        for row in self:
            tokens = quote(row.source), tokens_of(row.queries), tokens_of(row.outputs)
            lines.append([row.queries[0].value, row.outputs[0].value, *tokens])
        yield TextTable(["QK", "OV", "source A", "queries B", "outputs C"], lines)
        yield heading("Combinations that follow from those, wanted or not")
        yield TextTable(
            ["QK x OV", "skip-trigram"], [[r.value, r.name] for row in self for r in row.forced]
        )
        yield note(
            f"QK is how much B prefers A to {'BOS' if self._has_bos else 'the mean key'}, and OV "
            "is how much A raises C. Rows are ranked by their product. What a head moves does not "
            "depend on the query, so any B in a row goes with any C in it."
        )
        yield from self._closing()

    def _measure(self) -> str:
        return "QK entry times OV entry"


def _best_columns(vocabulary: Vocabulary, table: LowRank, rows: list[int]) -> list[list[TokenRow]]:
    found = []
    for some in table.left[rows].split(VECTORS_AT_ONCE):
        found += top_tokens(vocabulary, some @ table.right, _ALTERNATIVES)
    return found


def _trigram(token: str, queries: list[TokenRow], outputs: list[TokenRow]) -> TrigramRow:
    def trigram(query: Row, output: Row) -> Row:
        name = f"{quote(token)} ... {quote(query.name)} -> {quote(output.name)}"
        return Row(name, query.value * output.value)

    best = trigram(queries[0], outputs[0])
    forced = []
    if len(queries) > 1:
        forced = [trigram(queries[0], outputs[1]), trigram(queries[1], outputs[0])]
    details = {"queries": queries, "outputs": outputs, "forced": forced}
    return TrigramRow(best.name, best.value, source=token, **details)
