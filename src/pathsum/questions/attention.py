"""An attention margin by the query's writers, by the keys' writers, and by pairs of them."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import TypedDict

from pathsum.asking import arguments
from pathsum.draw.blocks import Cell, Line, TextBlock, TextTable, heading, note
from pathsum.errors import PathsumError, check_count
from pathsum.linear.margins import Margin, MarginChange, strongest_source
from pathsum.linear.run import LinearRun
from pathsum.model.units import Unit
from pathsum.paths.sets import PathSet
from pathsum.paths.total import check_rounding
from pathsum.questions.about import AboutPrompt
from pathsum.questions.result import Row, by_size
from pathsum.questions.table_parts import left_out, total_lines
from pathsum.questions.words import need_frozen, need_no_dictionary, position_of, target_words
from pathsum.text import signed, unsigned


def attention(
    paths: PathSet,
    head: str,
    *,
    to: int | str | None = None,
    source: int | str | None = None,
    top: int = 8,
) -> "AttentionMargin":
    """Why a head at position `to` looked at position `source`.

    What is explained is the margin: how far that score is above the others in its row. It is
    divided among what wrote to the query, what wrote to the keys, and pairs of the two.

    Give each position as a number or a token. By default `to` is where the target is read, and
    `source` is where the head looks most from there, other than BOS.
    """
    check_count("top", top, 100_000)
    need_frozen(
        paths.run, "`attention`", "`query` and `key` explain the change in a head's attention."
    )
    need_no_dictionary(paths.run, "`attention`", "`query` and `key` start at its features.")
    return AttentionMargin(margin_of(paths.run, head, to, source), top)


def margin_of(run: LinearRun, name: str, to: int | str | None, source: int | str | None) -> Margin:
    unit = arguments.head(run.model, name)
    if unit.layer > run.target.layer:
        raise PathsumError(f"{unit} comes after {target_words(run)}. Ask about an earlier head.")
    to = position_of(run) if to is None else arguments.position(run.case, to)
    if source is None:
        source = strongest_source(run, unit, to)
    kind = MarginChange if run.contrasted else Margin
    return kind(run, unit, to, arguments.position(run.case, source))


class PairRow(Row):
    query: str
    key: str


class WriterRow(Row):
    _item: Unit


class Side(TypedDict):
    rows: list[WriterRow]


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
            return Side(rows=by_size(WriterRow(*term) for term in terms))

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
        self._top, self._capped = top, margin.capped

    def _blocks(self) -> Iterator[TextBlock]:
        yield Line(
            f"{self.head} at {self._at(self.to)} gives {self._at(self.source)} a weight "
            f"of {unsigned(self.weight)} (measured). Before the softmax, that token's score less the "
            f"attention-weighted mean of the others' is {signed(self.total)}. That is its margin."
        )
        yield heading(
            "The margin by which head or MLP wrote the query, and again by which wrote the keys"
        )
        columns = [_side(self.query, self._top), _side(self.key, self._top)]
        lines = [[*left, *right] for left, right in zip_longest(*columns, fillvalue=("", ""))]
        yield TextTable(
            ["value", "query side", "value", "key side"], lines, [[self.total, "total"] * 2]
        )
        yield heading("The largest pairs of a query's writer and a key's writer")
        listed: list[list[Cell]] = [[row.value, row.name] for row in self]
        footer = total_lines(self.total, self.constant, self.error, self._capped)
        footer.insert(0, [self.rest, "rest: all other pairs"])
        yield TextTable(["value", "query x key"], listed, footer)
        yield note(
            "Values are exact, with norm divisors held as they were on this prompt. To follow a "
            "side back "
            f'to the tokens, use `explain` with `query("{self.head}")` or `key("{self.head}")`.'
        )
        yield from self._note_lines()

    def _subject(self) -> Iterator[str]:
        yield from super()._subject()
        looks = f"{self.head} at {self._at(self.to)} prefers {self._at(self.source)}"
        yield f"Target: how far {looks} to the other tokens (its margin): {signed(self.total)}"


def _side(side: Side, top: int) -> list[list[Cell]]:
    """The largest writers, and then the bias and positional terms, however small."""
    writers = [row for row in side["rows"] if row._item.layer >= 0]
    lines: list[list[Cell]] = [[row.value, row.name] for row in writers[:top]]
    lines += left_out(writers, writers[:top], "other writers")
    return lines + [[row.value, row.name] for row in side["rows"] if row._item.layer < 0]
