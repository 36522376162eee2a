"""Families of paths: those that patterns describe, and those of the tree."""

from collections.abc import Iterator

from pathsum.answers.families import NestedRow, Sums, Tree
from pathsum.report.blocks import Block, Cell, Figure, Table, heading, note
from pathsum.report.lines import blocks_of, closing, labelled, opening, totals
from pathsum.text import big_number


@blocks_of.register
def _sums(result: Sums) -> Iterator[Block]:
    yield from opening(result)
    whole = result.total - result.constant
    yield heading(
        f"The paths that match each pattern. All {big_number(result.count)} paths sum to {whole:+.3f}"
    )
    lines: list[list[Cell]] = [
        [row.value, row.name, Figure(row.share, "z.1%"), big_number(row.count)] for row in result
    ]
    footer = totals(result, None if result.rest is None else "paths in no row")
    yield labelled(Table(["value", "pattern", "share", "paths"], lines, footer), result.rows)
    if len(result) > 1:
        yield note("A path that matches several patterns is in each of their rows.")
    if result._input_has_biases:
        yield note(
            "Here input is a position's embeddings and the biases added there. In `patch` it is the "
            "embeddings alone."
        )
    yield from closing(result)


@blocks_of.register
def _tree(result: Tree) -> Iterator[Block]:
    yield from opening(result)
    yield heading(f"All paths, sorted into {len(result)} families by how they end")
    yield Table(["value", "family", "pattern"], list(_lines(result.tree, "", "")), totals(result))
    yield note("Each line is the sum of those that branch from it, which go one step further back.")
    yield from closing(result)


def _lines(row: NestedRow, lead: str, below: str) -> Iterator[list[Cell]]:
    # The pattern for a family's others repeats all of its neighbours, so it is left to the JSON.
    yield [row.value, lead + row.words, "" if row._others else row.name]
    for member in row.rows:
        last = member is row.rows[-1]
        yield from _lines(
            member, below + ("└ " if last else "├ "), below + ("  " if last else "│ ")
        )
