"""The largest paths, and the one-screen explanation that is built on them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import TypedDict

import torch

from pathsum.answers.about import AboutTarget
from pathsum.answers.result import Row
from pathsum.answers.splits import SplitRow, first_position_groups, split_rows
from pathsum.answers.story import story_of
from pathsum.linearised.run import LinearRun
from pathsum.linearised.units import Node, Path
from pathsum.paths.search import Found
from pathsum.paths.sets import PathSet
from pathsum.paths.through import through_each_step
from pathsum.text import plural

_FEWEST_STEPS = 20
_ROUNDINGS = 64


class NodeFacts(TypedDict):
    name: str
    position: int


class PathRow(Row):
    nodes: list[NodeFacts]
    words: str
    parts: dict[str, float]
    label: str | None  # of the feature that it starts at, if there are dictionaries
    _item: Path


class ByToken(TypedDict):
    rows: list[SplitRow]
    groups: list[Row]


class StepRow(Row):
    """All the paths through one step, at one position."""

    port: str | None
    position: int
    _item: Node


class Ending(TypedDict):
    """The paths that end at some keys: their sum, and the largest."""

    value: float
    rows: list[PathRow]


class Top(AboutTarget[PathRow]):
    def __init__(self, paths: PathSet, k: int, prove: bool | None) -> None:
        found, notes = paths.largest(k, prove), []
        if not found.finished:
            notes.append(
                f"The search reached its limit after following {plural(found.opened, 'lead')}, so it "
                "may well have missed larger paths. Ask for fewer, or change `mlp=`."
            )
        super().__init__(paths, [path_row(paths.run, path) for path in found.paths], notes)
        self.matching = paths.text
        self.proven = found.proven
        self._some_mlps_are_steps = paths.run.case.view == "carry" and paths.run.has_mlp_steps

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
        self._story = None
        if paths.run.contrasted:
            self.steps = _largest_steps(paths, max(k, _FEWEST_STEPS))
            of_several_steps = [row for row in self.rows if len(row._item) > 2]
            if self.rows:
                told = (of_several_steps or self.rows)[0]
                self._story = story_of(paths.run, told._item, told.value)
        attending = paths.run.target.attending
        if attending and attending.head.port == "K":
            self.attended, self.rivals = _by_key(paths, attending.source, k, prove)


def _largest_steps(paths: PathSet, most: int) -> list[StepRow]:
    rows = []
    for branch, by_prompt in through_each_step(paths):
        values = by_prompt[0].cpu()
        for index in values.abs().flatten().topk(min(most, values.numel())).indices.tolist():
            row, number = divmod(index, len(branch.units))
            node = paths.run.node(branch.units[number], row)
            details = {"port": node.unit.port or None, "position": node.position}
            rows.append(StepRow(node, float(values[row, number]), **details))
    rows.sort(key=lambda row: -abs(row.value))
    # A step that carries nothing may still come out as the rounding of larger ones.
    rounding = _ROUNDINGS * torch.finfo(paths.run.model.weights.dtype).eps
    return [row for row in rows[:most] if abs(row.value) > rounding * abs(rows[0].value)]


def _by_key(paths: PathSet, source: int, k: int, prove: bool | None) -> Iterator[Ending]:
    """A margin's paths that end at the key attended to, and those that end at its rivals."""
    run, target = paths.run, paths.run.target
    sums = (paths.stream()[0, target.rows] * target.covectors[0]).sum(-1)
    attended = target.rows + run.positions.start == source
    for keys in (attended, ~attended):
        narrowed = replace(target, rows=target.rows[keys], covectors=target.covectors[:, keys])
        found = []
        if keys.any():
            found = paths.on(run.aimed_at(narrowed)).subset(paths.pattern).largest(k, prove).paths
        yield Ending(value=float(sums[keys].sum()), rows=[path_row(run, p) for p in found])


def path_row(run: LinearRun, found: Found) -> PathRow:
    case = run.case
    label = {"label": run.label(found.path[0].unit)} if run.codes else {}
    visited = dict.fromkeys(node.position for node in found.path)
    return PathRow(
        found.path,
        found.value,
        nodes=[NodeFacts(name=str(unit), position=position) for unit, position in found.path],
        words=" > ".join(case.words[position] for position in visited),
        parts={str(part): value for part, value in found.parts.items()},
        **label,
    )
