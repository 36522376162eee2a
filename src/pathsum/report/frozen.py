"""Experiments on the frozen run: another token, and only some paths kept."""

from collections.abc import Iterator, Sequence

from pathsum.answers.importance import Importance
from pathsum.answers.swap import Swap, SwapRow
from pathsum.report.blocks import Block, Cell, Figure, Table, heading, note
from pathsum.report.lines import ERROR, HELD, blocks_of, notes_of, opening, place, token_line
from pathsum.text import quote

_COLUMNS_SHOWN = 8
_GAPS = {
    "patterns": "attention patterns",
    "divisors": "norm divisors",
    "gates": "MLP gates",
    "mlp_outputs": "MLP outputs, which are held as they start paths",
}


@blocks_of.register
def _swap(result: Swap) -> Iterator[Block]:
    def likeliest(run: str) -> str:
        return "  ".join(f"{quote(row.name)} {row.value:.3f}" for row in result.predictions[run])

    yield from opening(result)
    swapped = result.swapped
    yield heading(
        f"{quote(swapped['old'])} at {swapped['position']} becomes {quote(swapped['new'])}"
    )
    lines: list[list[Cell]] = [
        ["before", result.total, likeliest("before")],
        ["frozen (exact)", result.frozen, likeliest("frozen")],
        ["real (measured)", result.real, likeliest("real")],
    ]
    yield Table(["run", "target", "likeliest tokens"], lines)
    yield heading("Why real and frozen differ: what the real model computes afresh (measured)")
    lines = [[value, _GAPS[kind]] for kind, value in result.gap.items()]
    yield Table(["value", "from"], lines, [[result.real - result.frozen, "real less frozen"]])
    yield heading("The paths that change most in the frozen run (the search may have missed some)")
    yield _comparison("path", result.by_path["rows"])
    yield heading("The heads and MLPs whose direct effect on the target changes most")
    yield _comparison("writer", result.rows[: result._top])
    if result.attention:
        yield heading(
            f"Where the heads that change most look from position {result.position} (measured)"
        )
        yield _attention(result)
    yield note(
        f"Frozen has the new token, but the old prompt's {HELD}. Each one's part of the gap "
        "is what it adds when it is let go, averaged over every order of letting the three go."
    )
    yield from notes_of(result)


@blocks_of.register
def _importance(result: Importance) -> Iterator[Block]:
    yield token_line(result.tokens)
    yield heading(
        f"{result.model}: the mean loss on each next token, with only some paths kept (nats, exact)"
    )
    lines: list[list[Cell]] = [[Figure(result.baseline, ".3f"), "no paths"]]
    lines += [[Figure(row.value, ".3f"), row.name, row.gain] for row in result]
    footer: list[list[Cell]] = [
        [Figure(result.total, ".3f"), "the real model (measured)"],
        [Figure(result.error, ".0e"), ERROR],
    ]
    yield Table(["loss", "paths kept", "gain"], lines, footer)
    over = "keeping no paths"
    if result._by_order:
        over = "the line above, and a path's order is its number of heads"
    yield note(
        f"Gain is the loss saved over {over}. The {HELD} are held as in the whole model, so they "
        "still reflect what the dropped paths carried."
    )
    yield from notes_of(result)


def _comparison(what: str, rows: Sequence[SwapRow]) -> Table:
    lines: list[list[Cell]] = [[row.name, row.value, row.frozen, row.real] for row in rows]
    return Table([what, "before", "frozen", "real"], lines)


def _attention(result: Swap) -> Table:
    rows = []
    for head in result.attention:
        rows += [(head["name"], "before", head["before"]), (head["name"], "real", head["real"])]
    strongest = [max(column) for column in zip(*(weights for *_, weights in rows), strict=True)]
    swapped = result.swapped["position"]
    ranked = sorted(range(len(strongest)), key=lambda j: (j != swapped, -strongest[j]))
    columns = sorted(ranked[:_COLUMNS_SHOWN])
    lines: list[list[Cell]] = [
        [name, run, *(Figure(weights[j], ".3f") for j in columns)] for name, run, weights in rows
    ]
    return Table(["head", "run", *(place(result, j) for j in columns)], lines)
