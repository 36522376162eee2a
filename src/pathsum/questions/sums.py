"""Families of paths: those that patterns describe, and those of the tree."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from jaxtyping import Float
from torch import Tensor

from pathsum.draw.blocks import Cell, Formatted, TextBlock, TextTable, heading, note
from pathsum.errors import PathsumError, check_count
from pathsum.grammar.parser import parse_unit
from pathsum.grammar.patterns import Name, Or, walk
from pathsum.linear.run import LinearRun
from pathsum.model.cases import Case
from pathsum.model.units import BIAS, INPUT
from pathsum.paths.sets import PathSet
from pathsum.paths.tree import MOST_FAMILIES, Family, grow
from pathsum.questions.about import AboutTarget
from pathsum.questions.result import Row
from pathsum.questions.table_parts import labelled
from pathsum.text import big_number, quote, signed


def sum_(paths: PathSet, *patterns: str) -> "Sums":
    """For each pattern: the exact sum of its paths, its share of all paths, and their number."""
    if not patterns:
        raise PathsumError('There is no pattern to sum. Give one, such as "... > L9H9".')
    return Sums(paths, patterns)


def tree(paths: PathSet, top: int = 20) -> "Tree":
    """All paths in at most `top` sets that do not overlap, as a tree from the target back."""
    check_count("top", top, MOST_FAMILIES)
    return Tree(paths, top)


class SumRow(Row):
    share: float | None
    count: int
    label: str | None  # of the one feature that it names, if there are dictionaries


class Sums(AboutTarget[SumRow]):
    def __init__(self, paths: PathSet, patterns: Sequence[str]) -> None:
        families = list(map(paths.matching, patterns))
        # The same as the sum of all paths, to within the error, and it costs no pass.
        whole = float(paths.run.target.totals - paths.run.target.constants)
        rows = []
        for family in families:
            value = float(family.sums)
            share = value / whole if whole else None
            label = {"label": _label(family)} if paths.run.codes else {}
            rows.append(SumRow(family.text, value, share=share, count=family.count, **label))
        super().__init__(
            paths, rows, list(dict.fromkeys(note for family in families for note in family.notes))
        )
        self._paths_listed = families
        names = (part for family in families for part in walk(family.pattern))
        self._input_has_biases = Name(INPUT.kind) in names and BIAS in paths.run.sources

    @cached_property
    def rest(self) -> float | None:
        rest = rest_of(self._paths_listed)
        return None if rest is None else float(rest)

    @cached_property
    def count(self) -> int:
        return self._paths.count

    def _blocks(self) -> Iterator[TextBlock]:
        yield from self._preamble()
        whole = signed(self.total - self.constant)
        yield heading(
            f"The paths that match each pattern. All {big_number(self.count)} paths sum to {whole}"
        )
        lines: list[list[Cell]] = [
            [row.value, row.name, Formatted(row.share, "z.1%"), big_number(row.count)]
            for row in self
        ]
        footer = self._totals(None if self.rest is None else "paths in no row")
        yield labelled(TextTable(["value", "pattern", "share", "paths"], lines, footer), self.rows)
        if len(self) > 1:
            yield note("A path that matches several patterns is in each of their rows.")
        if self._input_has_biases:
            yield note(
                "Here input is a position's embeddings and the biases added there. In `patch` it is the "
                "embeddings alone."
            )
        yield from self._closing()

    def _row_kind(self) -> str:
        return "pattern"


def _label(family: PathSet) -> str | None:
    names = {
        str(part)
        for part in walk(family.pattern)
        if isinstance(part, Name) and part.kind == "feature"
    }
    unit = parse_unit(names.pop()) if len(names) == 1 else None
    return unit and family.run.label(unit)


def rest_of(families: Sequence[PathSet]) -> Float[Tensor, "prompt"] | None:
    """The paths in none of the families. Each one fits the limits, but their union need not."""
    first, *others = families
    union = first.subset(Or(tuple(family.pattern for family in families))) if others else first
    try:
        return first.all.sums - union.sums
    except PathsumError:
        return None


class FamilyRow(Row):
    """Its name is a pattern."""

    words: str


class NestedRow(FamilyRow):
    rows: list["NestedRow"]
    _others: bool


class Tree(AboutTarget[FamilyRow]):
    def __init__(self, paths: PathSet, most: int) -> None:
        root = nested(paths.run, grow(paths.run, float(paths.sums), most), None)
        super().__init__(paths, [FamilyRow(r.name, r.value, words=r.words) for r in _leaves(root)])
        self.tree = root

    def _blocks(self) -> Iterator[TextBlock]:
        yield from self._preamble()
        yield heading(f"All paths, sorted into {len(self)} families by how they end")
        yield TextTable(
            ["value", "family", "pattern"], list(_lines(self.tree, "", "")), self._totals()
        )
        yield note(
            "Each line is the sum of those that branch from it, which go one step further back."
        )
        yield from self._closing()

    def _row_kind(self) -> str:
        return "family"


def nested(run: LinearRun, family: Family, parent: Family | None) -> NestedRow:
    rows = [nested(run, member, family) for member in family.shown]
    if family.has_others:
        pattern = family.others_pattern
        rows.append(NestedRow(pattern, family.others, words="others", rows=[], _others=True))
    words = _words(run.case, family, parent)
    if label := family.source and run.label(family.source):
        words += f": {quote(label)}"
    return NestedRow(family.pattern, family.value, words=words, rows=rows, _others=False)


def _leaves(row: NestedRow) -> Iterator[NestedRow]:
    if not row.rows:
        yield row
    for member in row.rows:
        yield from _leaves(member)


def _words(case: Case, family: Family, parent: Family | None) -> str:
    if family.tail is None or parent is None:
        return "all paths"
    token, steps = f"{case.words[family.position]} ({family.position})", family.tail.steps
    if len(steps) == (len(parent.tail.steps) if parent.tail else 0):
        origin = "the token" if family.source == INPUT else str(family.source)
        return f"straight from {origin}" + ("" if parent.tail else f" at {token}")
    way = "by way of" if parent.tail else "ending with"
    unit = steps[0].unit
    if unit.kind != "head":
        return f"{way} {unit}"
    return f"{way} {unit} {'at' if unit.port == 'Q' else 'from'} {token}"


def _lines(row: NestedRow, lead: str, below: str) -> Iterator[list[Cell]]:
    # The pattern for a family's others repeats all of its neighbours, so it is left to the JSON.
    yield [row.value, lead + row.words, "" if row._others else row.name]
    for member in row.rows:
        last = member is row.rows[-1]
        yield from _lines(
            member, below + ("└ " if last else "├ "), below + ("  " if last else "│ ")
        )
