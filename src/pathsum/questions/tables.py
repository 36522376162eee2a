"""Entries of a weights-only table, and the skip-trigrams of two."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from pathsum.asking import arguments
from pathsum.draw.blocks import Cell, Formatted, TextBlock, TextTable, heading, note
from pathsum.errors import PathsumError, check_choice, check_count
from pathsum.model.loading import Loaded
from pathsum.model.tokens import Vocabulary
from pathsum.model.units import Unit
from pathsum.questions.about import AboutModel
from pathsum.questions.result import AnyRow, Row
from pathsum.questions.token_rows import VECTORS_AT_ONCE, TokenRow, tokens_of, top_tokens
from pathsum.text import quote
from pathsum.weights.low_rank import LowRank, row_blocks
from pathsum.weights.scores import own_ranks
from pathsum.weights.tables import EMBEDDINGS, Tables, default_embedding

_ALTERNATIVES = 4
_NEAR = 10
_AXES = {"bigram": ("current", "next"), "ov": ("source", "output"), "qk": ("query", "key")}
_EMBEDDINGS = {
    "plain": "A token is its plain embedding",
    "effective": "A token is what layer 0 makes of it when it attends only to itself: its "
    "effective embedding",
}

_TABLES = ("bigram", "ov", "qk", "trigram")
# Every token's embedding is costly, and serves each table of a model for as long as that lives.
_KEPT: WeakKeyDictionary[Loaded, Tables] = WeakKeyDictionary()


def matrix(
    model: Loaded,
    kind: str,
    *heads: str,
    embedding: str | None = None,
    divisors: bool = True,
    distance: int | None = None,
) -> LowRank:
    """A table from tokens to tokens, as two factors.

    Args:
        kind: "bigram" (current token to next), "ov" (source to output) or "qk" (query to key).
        heads: Earliest first. Several make a virtual head's OV table, or the last head's QK
            table with keys that arrive by way of the others.
        embedding: "plain", or "effective" (after layer 0). By default it is effective if the
            model has MLPs and the token is read after layer 0.
        divisors: Divide each token as the first norm to read it would divide it alone.
        distance: Under rotary, how far the key is before the query. The default is 1.
    """
    check_choice("table", kind, _TABLES[:3])
    units = _heads(model, kind, heads, embedding)
    if kind == "qk":
        turn = _distance(model, units[-1], distance) or 0
        return _tables_of(model).qk(units, embedding, divisors=divisors, distance=turn)
    if distance is not None:
        raise PathsumError("Only a QK table depends on distance. Leave it out.")
    if kind == "ov":
        return _tables_of(model).ov(units, embedding, divisors=divisors)
    return _tables_of(model).bigram(embedding, divisors=divisors)


def table(
    model: Loaded,
    kind: str,
    *heads: str,
    row: str | int | None = None,
    column: str | int | None = None,
    top: int = 20,
    smallest: bool = False,
    own: bool = False,
    embedding: str | None = None,
    divisors: bool = True,
    distance: int | None = None,
) -> "TableEntries | OwnEntries | Trigrams":
    """The largest entries of a `matrix`: in all of it, or in one token's row or column.

    The kind "trigram" gives a head's skip-trigrams, of the source `row` or of the strongest
    sources. `own` says instead where each token's own entry ranks in its row.
    """
    check_choice("table", kind, _TABLES)
    check_count("top", top, 100_000)
    units = _heads(model, kind, heads, embedding)
    (i, notes), (j, more) = (arguments.one_token(model, token) for token in (row, column))
    not_for_trigrams = own or smallest or column is not None
    if (own and (row, column) != (None, None)) or (kind == "trigram" and not_for_trigrams):
        raise PathsumError("`own` takes no row or column, and a trigram table takes only a row.")
    layer = _layer_read(model, units[0]) if units else len(model.weights.blocks)
    read_as = embedding or default_embedding(model.weights, layer)
    if (
        kind == "qk"
        and not embedding
        and default_embedding(model.weights, units[-1].layer) != read_as
    ):
        notes = [
            *notes,
            "The query is read after layer 0, so its token has the effective embedding.",
        ]
    turned = _distance(model, units[-1], distance) if kind in ("qk", "trigram") else None
    choice = TableChoice(model, kind, units, read_as, divisors, turned, notes + more)
    matrix_of = partial(matrix, model, embedding=embedding, divisors=divisors)
    if kind == "trigram":
        qk, ov = matrix_of("qk", *heads, distance=distance), matrix_of("ov", *heads)
        return Trigrams(choice, qk, ov, i, min(top, 1000))
    whole = matrix_of(kind, *heads, distance=distance)
    if own:
        return OwnEntries(choice, whole)
    return TableEntries(choice, whole, i, j, top, smallest=smallest)


def _heads(model: Loaded, kind: str, heads: tuple[str, ...], embedding: str | None) -> list[Unit]:
    if embedding is not None:
        check_choice("embedding", embedding, EMBEDDINGS)
    units = [unit for text in heads for unit in arguments.heads(model, text)]
    least, most = {"bigram": (0, 0), "trigram": (1, 1)}.get(kind, (1, len(units)))
    if not least <= len(units) <= most:
        wanted = {"bigram": "no head", "trigram": "one head"}.get(kind, "one head or more")
        raise PathsumError(f"The {kind} table takes {wanted}, but {len(units)} were given.")
    for earlier, later in pairwise(units):
        if earlier.layer >= later.layer:
            raise PathsumError(f"{later} cannot read {earlier}. Give heads from earlier to later.")
        if earlier.layer >= (lender := _layer_read(model, later)):
            raise PathsumError(
                f"{later} cannot read {earlier}, as it takes its keys and values from layer {lender}. "
                "Give a head before that layer."
            )
    return units


def _layer_read(model: Loaded, head: Unit) -> int:
    return model.weights.attention(head.layer).layer_read(head.layer, "V")


def _distance(model: Loaded, head: Unit, distance: int | None) -> int | None:
    weights = model.weights
    if weights.attention(head.layer).rotary:
        distance = 1 if distance is None else distance
        check_count("distance", distance, weights.context - 1, least=0)
    elif distance is not None:
        raise PathsumError(f"{head} has no rotary positions, so its QK table takes no distance.")
    return distance


def _tables_of(model: Loaded) -> Tables:
    if model not in _KEPT:
        _KEPT[model] = Tables(model.weights, model.vocabulary.size)
    return _KEPT[model]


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
