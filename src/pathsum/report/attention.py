"""An attention margin by the query's writers, by the keys' writers, and by pairs of them."""

from collections.abc import Iterator
from itertools import zip_longest

from pathsum.answers.attention import AttentionMargin, Side
from pathsum.report.blocks import Block, Cell, Line, Table, heading, note
from pathsum.report.lines import blocks_of, left_out, notes_of, place, token_line, totals


@blocks_of.register
def _attention(result: AttentionMargin) -> Iterator[Block]:
    yield token_line(result.tokens)
    yield Line(
        f"{result.head} at {place(result, result.to)} gives {place(result, result.source)} a weight "
        f"of {result.weight:.3f} (measured). Before the softmax, that token's score less the "
        f"attention-weighted mean of the others' is {result.total:+.3f}. That is its margin."
    )
    yield heading(
        "The margin by which head or MLP wrote the query, and again by which wrote the keys"
    )
    columns = [_side(result.query, result._top), _side(result.key, result._top)]
    lines = [[*left, *right] for left, right in zip_longest(*columns, fillvalue=("", ""))]
    yield Table(["value", "query side", "value", "key side"], lines, [[result.total, "total"] * 2])
    yield heading("The largest pairs of a query's writer and a key's writer")
    listed: list[list[Cell]] = [[row.value, row.name] for row in result]
    yield Table(["value", "query x key"], listed, totals(result, "all other pairs"))
    yield note(
        "Values are exact, with norm divisors held as they were on this prompt. To follow a side back "
        f'to the tokens, use `explain` with `query("{result.head}")` or `key("{result.head}")`.'
    )
    yield from notes_of(result)


def _side(side: Side, top: int) -> list[list[Cell]]:
    """The largest writers, and then the bias and positional terms, however small."""
    writers = [row for row in side["rows"] if row._item.layer >= 0]
    lines: list[list[Cell]] = [[row.value, row.name] for row in writers[:top]]
    lines += left_out(writers, writers[:top], "other writers")
    return lines + [[row.value, row.name] for row in side["rows"] if row._item.layer < 0]
