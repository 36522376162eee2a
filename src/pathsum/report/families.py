"""Families of paths: those that patterns describe, and those of the tree."""

from collections.abc import Iterator, Sequence

from pathsum.errors import PathsumError
from pathsum.frozen.units import INPUT
from pathsum.paths.automaton import compile_pattern
from pathsum.paths.parser import parse
from pathsum.paths.patterns import Or
from pathsum.paths.sums import path_sum
from pathsum.paths.tree import Family, grow
from pathsum.report.blocks import Block, Cell, Figure, Table, heading, note
from pathsum.report.result import Result, Row
from pathsum.report.subject import Matching, Subject, totals
from pathsum.text import big_number


def sum_result(subject: Subject, patterns: Sequence[Matching]) -> Result:
    run = subject.run
    # The same as the sum of all paths, to within the error, and it costs no pass.
    whole = run.target.total - run.target.constant
    rows = []
    for pattern in patterns:
        value = path_sum(run, pattern.automaton)
        share = value / whole if whole else None
        rows.append(Row(pattern.text, value, share=share, count=pattern.count))

    def matched() -> float:
        if len(rows) == 1:
            return rows[0].value
        either = Or(tuple(parse(pattern.text) for pattern in patterns))
        return path_sum(run, compile_pattern(either, run))

    def show(result: Result) -> Iterator[Block]:
        yield from subject.opening(result)
        yield heading(f"Families of paths. All {big_number(result.count)} sum to {whole:+.3f}")
        lines: list[list[Cell]] = [
            [row.value, row.name, Figure(row.share, "z.1%"), big_number(row.count)] for row in rows
        ]
        footer = totals(result, None if result.rest is None else "paths in no row")
        yield Table(["value", "pattern", "share", "paths"], lines, footer)
        if len(rows) > 1:
            yield note("A path that matches several patterns is in each of their rows.")
        yield from subject.closing(result)

    facts = subject.facts(matched, [text for pattern in patterns for text in pattern.notes])
    exact_rest = facts["rest"]

    def rest() -> float | None:
        try:
            return exact_rest()
        except PathsumError:  # Each pattern fits the limits, but their union need not.
            return None

    return Result(rows, facts | {"rest": rest, "count": lambda: subject.path_count}, show)


def tree_result(subject: Subject, most: int) -> Result:
    root = nested(subject, grow(subject.run, subject.all_paths, most), None)
    rows = [row for _, row in _flat(root, "", "") if not row.rows]

    def show(result: Result) -> Iterator[Block]:
        yield from subject.opening(result)
        yield heading(f"All paths as {len(rows)} disjoint families, read back from the target")
        lines: list[list[Cell]] = [
            [row.value, branches + row.words, _short(row)] for branches, row in _flat(root, "", "")
        ]
        yield Table(["value", "family", "pattern"], lines, totals(result))
        yield note("Each line is the sum of those that branch from it.")
        yield from subject.closing(result)

    facts = subject.facts(lambda: sum(row.value for row in rows))
    leaves = [Row(row.name, row.value, words=row.words) for row in rows]
    return Result(leaves, facts | {"tree": root}, show)


def nested(subject: Subject, family: Family, parent: Family | None) -> Row:
    members = [nested(subject, member, family) for member in family.shown]
    if family.has_others:
        members.append(Row(family.others_pattern, family.others, words="others", rows=[]))
    return Row(family.pattern, family.value, words=_words(subject, family, parent), rows=members)


def _words(subject: Subject, family: Family, parent: Family | None) -> str:
    if family.tail is None or parent is None:
        return "all paths"
    token = f"{subject.word(family.tail.position)} ({family.tail.position})"
    steps = family.tail.steps
    if len(steps) == (len(parent.tail.steps) if parent.tail else 0):
        origin = "the token" if family.source == INPUT else str(family.source)
        return f"straight from {origin}" + ("" if parent.tail else f" at {token}")
    way = "by way of" if parent.tail else "through"
    return f"{way} {steps[0].unit}" + (f" from {token}" if steps[0].unit.kind == "head" else "")


def _flat(row: Row, lead: str, below: str) -> Iterator[tuple[str, Row]]:
    yield lead, row
    for member in row.rows:
        last = member is row.rows[-1]
        yield from _flat(member, below + ("└ " if last else "├ "), below + ("  " if last else "│ "))


def _short(row: Row) -> str:
    """The pattern for a family's others repeats all of its neighbours, so it is left to the JSON."""
    return "" if row.words == "others" else row.name
