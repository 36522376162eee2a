"""The largest paths, and the one-screen explanation that is built on them."""

from functools import cached_property
from typing import TypedDict

from pathsum.answers.about import AboutTarget
from pathsum.answers.result import Row
from pathsum.answers.splits import SplitRow, first_position_groups, split_rows
from pathsum.linearised.cases import Case
from pathsum.linearised.units import Path
from pathsum.paths.search import Found
from pathsum.paths.sets import PathSet
from pathsum.text import plural


class NodeFacts(TypedDict):
    name: str
    position: int


class PathRow(Row):
    nodes: list[NodeFacts]
    words: str
    parts: dict[str, float]
    _item: Path


class ByToken(TypedDict):
    rows: list[SplitRow]
    groups: list[Row]


class Top(AboutTarget[PathRow]):
    def __init__(self, paths: PathSet, k: int, prove: bool | None) -> None:
        found, notes = paths.largest(k, prove), []
        if not found.finished:
            notes.append(
                f"The search reached its limit after {plural(found.opened, 'tail')}, so it may well "
                "have missed larger paths. Ask for fewer, or use another view of the MLPs."
            )
        super().__init__(paths, [path_row(paths.run.case, path) for path in found.paths], notes)
        self.matching = paths.text
        self.proven = found.proven

    @cached_property
    def matched(self) -> float:
        return float(self._paths.sums)

    @cached_property
    def count(self) -> int:
        return self._paths.count


class Explanation(Top):
    def __init__(self, paths: PathSet, k: int, prove: bool | None) -> None:
        super().__init__(paths, k, prove)
        rows = split_rows(paths, ("token",))
        self.by_token = ByToken(rows=rows, groups=first_position_groups(paths.run, rows))


def path_row(case: Case, found: Found) -> PathRow:
    visited = dict.fromkeys(node.position for node in found.path)
    return PathRow(
        found.path,
        found.value,
        nodes=[NodeFacts(name=str(unit), position=position) for unit, position in found.path],
        words=" > ".join(case.words[position] for position in visited),
        parts={str(part): value for part, value in found.parts.items()},
    )
