"""Splits, and the split into terms."""

from collections.abc import Iterator

from pathsum.answers.result import largest_rows
from pathsum.answers.splits import Split
from pathsum.answers.terms import NOT_TOKENS, Terms
from pathsum.linearised.units import BIAS
from pathsum.report.blocks import Block, Cell, Table, heading, note
from pathsum.report.lines import (
    blocks_of,
    closing,
    left_out,
    opening,
    place,
    tokens_of,
    totals,
    with_patterns,
)

_WHOLE_TABLE, _ROWS_SHOWN, _TERMS_SHOWN = 100, 20, 40
_MORE = "`top=` sets how many are listed."
_WITH_PORT = ", and whether it enters by the query, a key or a value"
_TITLES = {
    "head": "the last head or MLP on a path (direct logit attribution)",
    "token": "the token that a path starts at",
    "source": "what a path starts from",
    "order": "the number of heads on a path",
    "layer": "the layer of the last head or MLP on a path",
    "through": "each step that a path passes through",
    "path": "the steps of a path, at any positions",
    "port": "how a path enters its last head: by the query, a key or a value",
}
# A split by any other key is the same whether or not MLPs are steps.
_BY_STEPS = {"order", "through", "path", "port"}


@blocks_of.register
def _split(result: Split) -> Iterator[Block]:
    yield from opening(result)
    among = f", of the paths that match {result.matching}" if result.matching else ""
    owned = "port" in result.by and ("through" in result.by or "head" in result.by)
    keys = [key for key in result.by if key != "port" or not owned]
    title = " and by ".join(_TITLES[key] for key in keys) + (_WITH_PORT if owned else "")
    yield heading(f"By {title}{among}")
    cut = result._top is None and len(result) > _WHOLE_TABLE
    shown = largest_rows(result.rows, _ROWS_SHOWN if cut else None)
    lines: list[list[Cell]] = []
    for row in shown:
        names = zip(keys, row._item.names(), strict=True)
        cells = [place(result, row.position) if key == "token" else name for key, name in names]
        lines.append([row.value, *cells])
    lines += left_out(result.rows, shown, "smaller rows")
    yield with_patterns(Table(["value", *keys], lines, _totals(result)), shown)
    if cut:
        yield note(_MORE)
    if "through" in result.by:
        yield note("A path is in the row of every step that it passes, so the rows overlap.")
    if result.groups:
        others = result.groups[1].value
        yield note(f"Without position 0, where idle heads look, the tokens add {others:+.3f}.")
    yield from closing(result, explain_view=not _BY_STEPS.isdisjoint(result.by))


@blocks_of.register
def _terms(result: Terms) -> Iterator[Block]:
    yield from opening(result)
    among = f", of those that match {result.matching}" if result.matching else ""
    yield heading(f"Terms: the paths that take the same steps, added up over all positions{among}")
    cut = result._top is None and len(result) > _WHOLE_TABLE
    shown = largest_rows(result.rows, _TERMS_SHOWN if cut else None)
    lines: list[list[Cell]] = [[row.value, row.name, tokens_of(row.up)] for row in shown]
    lines += left_out(result.rows, shown, "smaller terms")
    yield with_patterns(Table(["value", "term", "pushes up most"], lines, _totals(result)), shown)
    if cut:
        yield note(_MORE)
    yield heading("By group")
    # Tables made from folded weights count the constant among the biases.
    biases = [("biases", row.value) for row in result if row._item[0] == BIAS]
    biases += [(group.name, group.value) for group in result.groups if group.name == NOT_TOKENS]
    yield Table(
        ["value", "group", "terms"],
        [[group.value, group.name, group.terms] for group in result.groups],
        [[value + result.constant, f"{what}, with the constant"] for what, value in biases],
    )
    yield from closing(result)


def _totals(result: Split | Terms) -> list[list[Cell]]:
    return totals(result, None if result._whole else "all other paths")
