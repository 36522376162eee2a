"""Patches and circuits."""

from collections.abc import Iterator

from pathsum.answers.experiments import AboutExperiment, FoundCircuit, LocatedRow, Patches
from pathsum.answers.result import largest_rows
from pathsum.report.blocks import Block, Cell, Figure, Line, Table, heading, note
from pathsum.report.lines import blocks_of, notes_of, token_line
from pathsum.report.runs import first_row, skipped_lines, target_of
from pathsum.text import plural, quote

_WITH = {"zero": "zeros", "mean": "their means", "contrast": "their values on the contrast"}
_PATCHES_SHOWN, _CIRCUIT_SHOWN = 20, 15


@blocks_of.register
def _patches(result: Patches) -> Iterator[Block]:
    yield from _opening(result)
    total = result.total
    yield heading(
        f"What is left of {total:+.3f} when these are replaced by {_WITH[result.ablation]}"
    )
    shown = largest_rows(result.rows, _PATCHES_SHOWN if result._ranked else None)
    lines: list[list[Cell]] = []
    for row in shown:
        direct = None if row.direct is None else total + row.direct
        lines.append([row.name, direct, total + row.frozen, row.after, row.value])
    yield Table(["site", "direct", "frozen", "measured", "measured change"], lines)
    if len(shown) < len(result):
        yield note(f"These are the largest of {len(result):,}. The JSON has them all.")
    yield note(
        "Direct takes off only what goes straight to the logit. Frozen follows every path, with "
        "attention patterns, norm divisors and MLP gates held; both are exact sums. Measured is "
        "the real model, which is free to make up for the loss."
    )
    yield from skipped_lines(result.skipped)
    yield from notes_of(result)


@blocks_of.register
def _circuit(result: FoundCircuit) -> Iterator[Block]:
    yield from _opening(result)
    heads, mlps = ([row for row in rows if row.in_circuit] for rows in (result.rows, result.mlps))
    yield heading(
        f"A circuit of {plural(len(result.edges), 'edge')}, between {plural(len(heads), 'head')} "
        f"and {plural(len(mlps), 'MLP')}"
    )
    faithfulness = "undefined" if result.faithfulness is None else f"{result.faithfulness:.1%}"
    yield Line(
        f"Its faithfulness is {faithfulness} (measured), with other edges at {_WITH[result.ablation]}."
    )
    lines: list[list[Cell]] = [
        [result.total, "the whole model (measured)"],
        [result.kept, "the circuit (measured)"],
        [result.empty, "no edges (measured)"],
        [result.path_sum, "the sum of the circuit's own paths, with the constant (exact)"],
    ]
    yield Table(["target", "with"], lines)
    yield heading("Its strongest heads (estimated)")
    lines, edges = [], [edge._item for edge in result.edges]
    for head in heads[:_CIRCUIT_SHOWN]:
        feeds = [str(receiver) for sender, receiver in edges if sender == head._item][:4]
        lines.append(
            [Figure(head.value, ".3f"), head.effect, head.name, _at(head), " ".join(feeds)]
        )
    yield Table(["strength", "effect", "head", "at", "feeds"], lines)
    yield heading("Its strongest edges (estimated)")
    lines = [[edge.value, edge.name, _at(edge)] for edge in result.edges[:_CIRCUIT_SHOWN]]
    yield Table(["effect", "edge", "at"], lines)
    yield note(
        "Effects pass through softmaxes, so they are estimates. A head's strength is the root sum of "
        "squares of its outgoing edges, and its effect is their sum. The JSON has every head and edge."
    )
    yield from skipped_lines(result.skipped)
    yield from notes_of(result)


def _opening(result: AboutExperiment) -> Iterator[Block]:
    if result.prompts > 1:
        yield from first_row(result.model, result.prompts, result.first)
    else:
        yield token_line(result.tokens)
        yield Line(f"{result.model}. Target: {target_of(result.first)}.")


def _at(row: LocatedRow) -> str:
    return str(row.position) if row.token is None else f"{row.position}:{quote(row.token)}"
