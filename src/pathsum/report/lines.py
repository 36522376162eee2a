"""The lines that open and close many answers."""

from collections.abc import Iterator, Sequence
from functools import singledispatch

from pathsum.answers.about import AboutModel, AboutPrompt, AboutTarget
from pathsum.answers.attention import AttentionMargin
from pathsum.answers.result import Result, Row
from pathsum.report.blocks import Block, Cell, Figure, Line, note
from pathsum.text import quote

_VIEWS = {
    "carry": "MLPs are part of the wire between heads (view carry)",
    "source": "each MLP's output is a source (view source)",
    "step": "MLPs are steps, like heads (view step)",
}


@singledispatch
def blocks_of(result: Result) -> Iterator[Block]:
    raise NotImplementedError(type(result))


def token_line(tokens: Sequence[str]) -> Line:
    return Line([f"{index}:{quote(token)}" for index, token in enumerate(tokens)])


def place(result: AboutPrompt, position: int) -> str:
    return f"{position}:{result._words[position]}"


def opening(result: AboutTarget) -> Iterator[Block]:
    yield token_line(result.tokens)
    yield Line(
        f"After {result._words[result.position]} at {result.position}, {result.model} predicts "
        f"{quote(result.prediction.name)} with probability {result.prediction.value:.3f} (measured)."
    )
    yield Line(f"Target: {result.target}.")


def closing(result: AboutTarget) -> Iterator[Block]:
    held = "attention patterns and norm divisors"
    if result._has_mlps:
        held = f"attention patterns, norm divisors and MLP gates; {_VIEWS[result.mlp]}"
    yield note(f"Path values are exact for this run. Held fixed: {held}.")
    yield from notes_of(result)


def notes_of(result: AboutModel) -> Iterator[Block]:
    return (Line(f"Note: {text}") for text in result.notes)


def totals(result: AboutTarget | AttentionMargin, rest: str | None = None) -> list[list[Cell]]:
    """The last lines of a table whose first column is the value. `rest` says what is not listed."""
    lines: list[list[Cell]] = [
        [result.constant, "constant, on no path"],
        [result.total, "total (measured)"],
        [Figure(result.error, ".0e"), "error"],
    ]
    if (capped := getattr(result, "capped", None)) is not None:
        lines[1][1] = "total, before the softcap (measured)"
        lines.append([capped, "after the softcap (measured)"])
    return lines if rest is None else [[result.rest, f"rest: {rest}"], *lines]


def left_out(rows: Sequence[Row], shown: Sequence[Row], what: str) -> list[list[Cell]]:
    """A line for the rows that are not shown, if there are any."""
    value = sum(row.value for row in rows) - sum(row.value for row in shown)
    return [[value, f"{len(rows) - len(shown):,} {what}"]] if len(shown) < len(rows) else []


def tokens_of(rows: Sequence[Row]) -> str:
    return " ".join(quote(row.name) for row in rows)
