"""The largest paths, and the one-screen explanation."""

from collections.abc import Iterator

from pathsum.answers.largest import Explanation, Top
from pathsum.answers.pieces import Pieces
from pathsum.linearised.units import Path
from pathsum.report.blocks import Block, Cell, Figure, Line, Table, heading, note
from pathsum.report.lines import blocks_of, closing, opening, place, token_line, totals
from pathsum.text import big_number, quote

_TOKENS_SHOWN = 5


@blocks_of.register
def _top(result: Top) -> Iterator[Block]:
    yield from opening(result)
    yield from _paths(result)
    yield from closing(result)


@blocks_of.register
def _explanation(result: Explanation) -> Iterator[Block]:
    yield from opening(result)
    yield from _sources(result)
    yield from _paths(result)
    yield from closing(result)


@blocks_of.register
def _pieces(result: Pieces) -> Iterator[Block]:
    yield token_line(result.tokens)
    lines: list[list[Cell]] = [[row.value, f"{row.position}:{quote(row.name)}"] for row in result]
    yield Table(["total", "token of the answer"], lines, [[result.total, "all of them"]])
    for row, one in zip(result, result.results, strict=True):
        yield heading(f"Token {row.position}, {quote(row.name)}")
        yield from list(blocks_of(one))[1:]


def _paths(result: Top) -> Iterator[Block]:
    among = (
        f" that match {result.matching} (in all {result.matched:+.3f})" if result.matching else ""
    )
    yield heading(f"The largest {len(result):,} of the {big_number(result.count)} paths{among}")
    # A model with no position embedding or biases would only get columns of zeros.
    parts = [part for part in ("position", "bias") if any(row.parts.get(part) for row in result)]
    parts = ["token", *parts] if parts else []
    lines: list[list[Cell]] = [
        [row.value, row.name, row.words, *(Figure(row.parts.get(p), "+z.2f") for p in parts)]
        for row in result
    ]
    yield Table(["value", "path", "tokens", *parts], lines, totals(result, "all other paths"))
    if result.rows:
        yield Line(f"The first: {_sentence(result._words, result[0]._item)}.")
    if result.proven:
        yield note("Proven: no larger path was missed.")
    else:
        yield note("That no larger path was missed is an estimate. `prove=True` proves it.")


def _sources(result: Explanation) -> Iterator[Block]:
    rows = sorted(result.by_token["rows"], key=lambda row: -abs(row.value))
    shown = rows if len(rows) <= _TOKENS_SHOWN + 1 else rows[:_TOKENS_SHOWN]
    lines: list[list[Cell]] = [[row.value, place(result, row.position)] for row in shown]
    if others := rows[len(shown) :]:
        lines.append([sum(row.value for row in others), f"the other {len(others)} tokens"])
    groups = result.by_token["groups"]
    footer: list[list[Cell]] = []
    if groups and rows[0].position == 0:
        footer = [[groups[1].value, "all but position 0, where idle heads rest"]]
    along = " along the matching paths" if result.matching else ""
    yield heading(f"What each source token adds{along}")
    yield Table(["value", "token"], lines, footer)


def _sentence(words: list[str], path: Path) -> str:
    (source, here), *steps = path
    clauses = [words[here]]
    if source.kind == "mlp":
        clauses = [f"what the MLP of layer {source.layer} wrote at {words[here]}"]
    for step, position in steps:
        unit = f"head {step.head}" if step.kind == "head" else "the MLP"
        if position == here:
            clauses.append(f"passes through {unit} of layer {step.layer},")
        else:
            clauses.append(f"is moved to {words[position]} by {unit} of layer {step.layer},")
        here = position
    ending = "and from there reaches the target" if steps else "reaches the target directly"
    return " ".join([*clauses, ending])
