"""Entries of a weights-only table, and skip-trigrams."""

from collections.abc import Iterator

from pathsum.answers.tables import AboutTable, Entries, OwnEntries, Trigrams
from pathsum.report.blocks import Block, Cell, Figure, Table, heading, note
from pathsum.report.lines import blocks_of, notes_of, tokens_of
from pathsum.text import quote

_AXES = {"bigram": ("current", "next"), "ov": ("source", "output"), "qk": ("query", "key")}
_EMBEDDINGS = {
    "plain": "A token is its plain embedding",
    "effective": "A token is what layer 0 makes of it when it attends only to itself: its "
    "effective embedding",
}


@blocks_of.register
def _entries(result: Entries) -> Iterator[Block]:
    extremes = "The smallest entries" if result._smallest else "The largest entries"
    yield heading(f"{'An entry' if result._single else extremes} of {_title(result)}")
    lines: list[list[Cell]] = [[r.value, quote(r.row), quote(r.column)] for r in result]
    yield Table(["value", *_AXES[result.kind]], lines)
    yield from _closing(result)


@blocks_of.register
def _own(result: OwnEntries) -> Iterator[Block]:
    yield heading(f"Where a token's own entry stands in its row of {_title(result)}")
    yield Table(["tokens", "own entry"], [[Figure(row.value, ".2%"), row.name] for row in result])
    yield from _closing(result)


@blocks_of.register
def _trigrams(result: Trigrams) -> Iterator[Block]:
    yield heading(
        f"Skip-trigrams of {' > '.join(result.heads)}: at B it looks back at A, and predicts C"
    )
    lines: list[list[Cell]] = []
    for row in result:
        tokens = quote(row.source), tokens_of(row.queries), tokens_of(row.outputs)
        lines.append([row.queries[0].value, row.outputs[0].value, *tokens])
    yield Table(["QK", "OV", "source A", "queries B", "outputs C"], lines)
    yield heading("Combinations that follow from those, wanted or not")
    yield Table(
        ["QK x OV", "skip-trigram"], [[r.value, r.name] for row in result for r in row.forced]
    )
    yield note(
        f"QK is how much B prefers A to {'BOS' if result._has_bos else 'the mean key'}, and OV is how "
        "much A raises C. Rows are ranked by their product. What a head moves does not depend on the "
        "query, so any B in a row goes with any C in it."
    )
    yield from _closing(result)


def _title(result: AboutTable) -> str:
    heads = result.heads
    if result.kind == "qk":
        way = f", with keys by way of {' > '.join(heads[:-1])}" if heads[:-1] else ""
        return f"the QK table of {heads[-1]}{way}"
    return f"the OV table of {' > '.join(heads)}" if heads else "the bigram table"


def _closing(result: AboutTable) -> Iterator[Block]:
    divisors = "Norm divisors are left out"
    if result.divisors:
        divisors = "Only the first norm divides, by each token's own divisor"
    distance = "" if result.distance is None else f" The key is {result.distance} before the query."
    yield note(
        f"Exact, from the weights alone. {_EMBEDDINGS[result.embedding]}. {divisors}. Biases and "
        f"learned positions are left out.{distance}"
    )
    yield from notes_of(result)
