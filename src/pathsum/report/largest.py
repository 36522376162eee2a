"""The largest paths, and the one-screen explanation that is built on them."""

from collections.abc import Iterator
from typing import Any

from pathsum.frozen.units import Node, spell
from pathsum.paths.bounds import Moments
from pathsum.paths.search import Found, choose_bounds, largest
from pathsum.paths.sums import path_sum
from pathsum.report.blocks import Block, Cell, Figure, Line, Table, heading, note
from pathsum.report.result import Result, Row
from pathsum.report.splits import first_position_groups, token_rows
from pathsum.report.subject import Matching, Subject, totals
from pathsum.text import big_number, plural

_TOKENS_SHOWN = 5


def top(subject: Subject, k: int, prove: bool | None, matching: Matching | None) -> Result:
    rows, facts = _search(subject, k, prove, matching)

    def show(result: Result) -> Iterator[Block]:
        yield from subject.opening(result)
        yield from _paths(subject, result)
        yield from subject.closing(result)

    return Result(rows, facts, show)


def explain(subject: Subject, k: int, prove: bool | None, matching: Matching | None) -> Result:
    rows, facts = _search(subject, k, prove, matching)
    sources = token_rows(subject, matching)
    facts["by_token"] = {"rows": sources, "groups": first_position_groups(subject, sources)}

    def show(result: Result) -> Iterator[Block]:
        yield from subject.opening(result)
        yield from _sources(subject, result)
        yield from _paths(subject, result)
        yield from subject.closing(result)

    return Result(rows, facts, show)


def path_row(subject: Subject, found: Found) -> Row:
    return Row(
        spell(found.path),
        found.value,
        nodes=[{"name": str(unit), "position": position} for unit, position in found.path],
        words=path_words(subject, found.path),
        parts={str(part): value for part, value in found.parts.items()},
    )


def path_words(subject: Subject, path: tuple[Node, ...]) -> str:
    """The tokens that a path visits."""
    return " > ".join(map(subject.word, dict.fromkeys(node.position for node in path)))


def _search(
    subject: Subject, k: int, prove: bool | None, matching: Matching | None
) -> tuple[list[Row], dict[str, Any]]:
    run, automaton = subject.run, matching.automaton if matching else subject.everything
    text = matching.text if matching else None
    proved = prove is None and (text, Moments) in subject.bounds
    kind = Moments if proved else choose_bounds(run, automaton, prove=prove)
    if (text, kind) not in subject.bounds:
        subject.bounds.clear()
        subject.bounds[text, kind] = kind(run, automaton)
    found = largest(run, subject.bounds[text, kind], k)
    rows = [path_row(subject, path) for path in found.paths]
    notes = list(matching.notes if matching else ())
    if not found.finished:
        notes.append(
            f"The search reached its limit after {plural(found.opened, 'tail')}, so it may well "
            "have missed larger paths. Ask for fewer, or use another --mlp view."
        )
    return rows, {
        **subject.facts(lambda: sum(row.value for row in rows), notes),
        "matching": text,
        "matched": lambda: path_sum(run, automaton) if matching else subject.all_paths,
        "count": lambda: matching.count if matching else subject.path_count,
        "proven": found.proven,
    }


def _paths(subject: Subject, result: Result) -> Iterator[Block]:
    among = f" that match {result.matching}" if result.matching else ""
    if result.matching:
        among += f" (in all {result.matched:+.3f})"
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
        yield Line(f"The first: {_sentence(subject, result[0].nodes)}.")
    if result.proven:
        yield note("Proven: no larger path was missed.")
    else:
        yield note("That no larger path was missed is an estimate. --prove proves it.")


def _sources(subject: Subject, result: Result) -> Iterator[Block]:
    rows = sorted(result.by_token["rows"], key=lambda row: -abs(row.value))
    shown = rows if len(rows) <= _TOKENS_SHOWN + 1 else rows[:_TOKENS_SHOWN]
    lines: list[list[Cell]] = [[r.value, f"{r.position}:{subject.word(r.position)}"] for r in shown]
    if others := rows[len(shown) :]:
        lines.append([sum(row.value for row in others), f"the other {len(others)} tokens"])
    groups = result.by_token["groups"]
    footer: list[list[Cell]] = []
    if groups and rows[0].position == 0:
        footer = [[groups[1].value, "all but position 0, where idle heads rest"]]
    yield heading(
        "What each source token adds" + " along the matching paths" * bool(result.matching)
    )
    yield Table(["value", "token"], lines, footer)


def _sentence(subject: Subject, nodes: list[dict[str, Any]]) -> str:
    source, *steps = nodes
    clauses = [subject.word(source["position"])]
    if source["name"].startswith("M"):
        clauses[0] = f"what the MLP of layer {source['name'][1:]} wrote at {clauses[0]}"
    here = source["position"]
    for step in steps:
        layer, _, head = step["name"][1:].partition("H")
        unit = f"head {head} of layer {layer}" if head else f"the MLP of layer {layer}"
        moved = f"is moved to {subject.word(step['position'])} by {unit}"
        clauses.append((f"passes through {unit}" if step["position"] == here else moved) + ",")
        here = step["position"]
    ending = "and from there reaches the target" if steps else "reaches the target directly"
    return " ".join([*clauses, ending])
