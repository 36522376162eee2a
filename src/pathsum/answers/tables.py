"""Entries of a weights-only table, and the skip-trigrams of two."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from pathsum.answers.about import AboutModel
from pathsum.answers.logits import VECTORS_AT_ONCE, TokenRow, top_tokens
from pathsum.answers.result import AnyRow, Row
from pathsum.linearised.units import Unit
from pathsum.model.loading import Loaded
from pathsum.model.tokens import Vocabulary
from pathsum.text import quote
from pathsum.weights.copying import own_ranks
from pathsum.weights.low_rank import LowRank, row_blocks

_ALTERNATIVES = 4
_NEAR = 10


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


class EntryRow(Row):
    row: str
    column: str
    ids: list[int]


class Entries(AboutTable[EntryRow]):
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
