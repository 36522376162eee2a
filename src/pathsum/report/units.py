"""Splits by neuron or feature, and one neuron or feature on its own."""

from collections.abc import Iterator

from pathsum.answers.members import MemberSplit
from pathsum.answers.result import largest_rows
from pathsum.answers.unit import OneUnit, Shared
from pathsum.report.blocks import Block, Cell, Figure, Line, Table, heading, note
from pathsum.report.lines import (
    blocks_of,
    closing,
    label_cell,
    labelled,
    opening,
    place,
    pushed,
    totals,
    with_patterns,
)

_ROWS_SHOWN, _POSITIONS_SHOWN = 20, 16


@blocks_of.register
def _member_split(result: MemberSplit) -> Iterator[Block]:
    yield from opening(result)
    key, by_position = result.by[0], len(result.by) > 1
    title = "All paths through each neuron" if key == "neuron" else "All paths from each feature"
    title += " at each position" if by_position else ""
    yield heading(title + (f", of those that match {result.matching}" if result.matching else ""))
    shown = result.rows[: result._top or _ROWS_SHOWN]
    lines: list[list[Cell]] = []
    for row in shown:
        token = [place(result, row.position)] if by_position else []
        lines.append([row.value, row.name, *token])
    if len(shown) < len(result):
        others = sum(group.value for group in result.groups) - sum(row.value for row in shown)
        lines.append([others, f"{len(result) - len(shown):,} smaller rows"])
    headers = ["value", key, *(["token"] if by_position else [])]
    table = Table(headers, lines, totals(result, "all other paths"))
    yield labelled(with_patterns(table, shown), shown)
    if len(shown) < len(result):
        yield note("`top=` sets how many are listed.")
    if result._overlap:
        yield note(
            "A path is in the row of every neuron that it passes, so rows of different layers overlap."
        )
    yield from closing(result, explain_view=False)


@blocks_of.register
def _one_unit(result: OneUnit) -> Iterator[Block]:
    yield from opening(result)
    label = f" ({label_cell(result.label)})" if result.label else ""
    yield heading(
        f"{result.unit}{label} at each token: all paths through it, and its activation (measured)"
    )
    yield _positions(result)
    at = place(result, result.at)
    if result.fed_by:
        what = "activation" if result._kind == "neuron" else "preactivation"
        what = f"the change in its {what}" if result.contrast else f"its {what}"
        yield heading(f"What feeds it at {at}: {what}, by the head, MLP or source that writes it")
        yield _shared(result.fed_by, "writer", what)
    yield heading(f"What it feeds from {at}: its paths, by what reads it next")
    yield _shared(result.feeds, "reader", "all paths through it there")
    if result.up:
        what = "The change in what it writes" if result.contrast else "What it writes"
        yield Line(f"{what} there also goes straight to the logits.")
        yield from pushed(result.up, result.down)
    yield from closing(result, explain_view=False)


def _positions(result: OneUnit) -> Table:
    active = [r for r in result if r.activation or r.contrast_activation or r.position == result.at]
    shown = largest_rows(active, _POSITIONS_SHOWN)
    lines: list[list[Cell]] = []
    for row in shown:
        both = [row.activation, *([row.contrast_activation] if result.contrast else [])]
        lines.append([row.value, place(result, row.position), *(Figure(x, "z.3f") for x in both)])
    if len(shown) < len(active):
        others = result.value - sum(row.value for row in shown)
        lines.append([others, f"{len(active) - len(shown):,} other positions"])
    runs = ["on the prompt", "on the contrast"] if result.contrast else ["activation"]
    return Table(["value", "token", *runs], lines, [[result.value, "all positions"]])


def _shared(shared: Shared, header: str, whole: str) -> Table:
    footer: list[list[Cell]] = [[shared["rest"], "all others"]]
    if shared["constant"]:
        footer.append([shared["constant"], "its own biases"])
    lines: list[list[Cell]] = [[row.value, row.name] for row in shared["rows"]]
    return Table(["value", header], lines, [*footer, [shared["total"], whole]])
