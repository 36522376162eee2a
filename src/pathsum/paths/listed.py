"""The values of some paths that are given by name, in one pass back from the target.

A name is a pattern with one unit in each place, such as "input@subject > L9H9@-1". Names that end
alike share their tails.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise

import torch

from pathsum.errors import PathsumError
from pathsum.grammar.parser import parse
from pathsum.grammar.patterns import InOrder, Name, Placed, name_of
from pathsum.linear.branches import Branch
from pathsum.linear.run import LinearRun
from pathsum.linear.stages import Source
from pathsum.model.cases import Case, Where
from pathsum.paths.meaning import can_read
from pathsum.paths.sets import PathSet
from pathsum.paths.tails import Level, Tail, descend_together, roots

# A source and its steps, or the last few of those.
Nodes = tuple[tuple[Name, Where], ...]


def values_of(paths: PathSet, names: Sequence[str]) -> list[float]:
    """What `sum` gives for each in one prompt. It is zero if the prompt lacks one of its positions."""
    run, values = paths.run, dict.fromkeys(names, 0.0)
    units = {name_of(u) for b in run.steps if b.units.kind != "neuron" for u in b.units}
    sources = {s.unit.kind for stage in run.stages for s in stage.sources if not s.unit.owner}
    followed = {}
    for name in names:
        nodes = _nodes(name)
        if nodes is not None and not all(_rows(run, where) for _, where in nodes):
            continue
        if nodes and {step for step, _ in nodes[1:]} <= units and _is_source(nodes[0][0], sources):
            followed[nodes] = name
        else:  # It names more detail than the run has, or a change in weights.
            values[name] = float(paths.subset(parse(name)).sums)
    for nodes, value in _follow(run, list(followed)):
        values[followed[nodes]] += value
    return list(values.values())


def can_stand(name: str, case: Case) -> bool:
    """Whether a prompt has a path's positions, in order."""
    places = [_positions(case, where) for _, where in _nodes(name) or ()]
    ends = all(places) and not places[-1].isdisjoint(case.reads)
    return ends and all(can_read(case, later, earlier) for earlier, later in pairwise(places))


def _is_source(name: Name, kinds: set[str]) -> bool:
    return name.kind != "weights" and (name.kind in kinds or name.kind == "input")


def is_path(name: str) -> bool:
    return _nodes(name) is not None


@lru_cache(1024)
def _nodes(name: str) -> Nodes | None:
    pattern = parse(name)
    items = pattern.items if isinstance(pattern, InOrder) else [pattern]
    nodes = [
        (i.inner, i.where) for i in items if isinstance(i, Placed) and isinstance(i.inner, Name)
    ]
    return tuple(nodes) if len(nodes) == len(items) else None


def _positions(case: Case, where: Where) -> frozenset[int]:
    try:
        return case.positions(where)
    except PathsumError:
        return frozenset()


def _rows(run: LinearRun, where: Where) -> list[int]:
    positions = _positions(run.case, where)
    return [row for row, position in enumerate(run.positions) if position in positions]


def _follow(run: LinearRun, wanted: Sequence[Nodes]) -> Iterator[tuple[Nodes, float]]:
    """Each path's value, in pieces. The tails of a name's last steps stand where the one before does."""
    rows = {where: _rows(run, where) for nodes in wanted for _, where in nodes}
    endings = dict.fromkeys(nodes[n:] for nodes in wanted for n in range(len(nodes)))
    before: dict[Nodes, list[Nodes]] = defaultdict(list)
    for ending in endings:
        before[ending[1:]].append(ending)
    tails = roots(run)
    own: dict[Nodes, list[int]] = {(): list(range(len(tails)))}

    def reaching(ending: Nodes, level: Level) -> Level:
        """The tails that go on from its first node."""
        numbers = {n for n in own.get(ending[1:], ()) if tails[n].row in rows[ending[0][1]]}
        return level.of([place for place, n in enumerate(level.tails) if n in numbers])

    steps = defaultdict(list)
    for ending in endings:
        if ending in before:
            steps[ending[0][0]].append(ending)
    for level in descend_together(run, tails):
        for source in level.stage.sources:
            for nodes, columns in _starting_at(source, wanted):
                if columns and (some := reaching(nodes, level)).tails:
                    values = some.members_of(source)
                    yield nodes, float(values[:, columns].sum()) if values.numel() else 0.0
        for branch in level.stage.steps:
            for number, unit in enumerate(branch.units if branch.units.kind != "neuron" else ()):
                for ending in steps.get(name_of(unit), ()):
                    if (some := reaching(ending, level)).tails:
                        read = {row for each in before[ending] for row in rows[each[0][1]]}
                        own[ending] = list(range(len(tails), len(tails) + len(read)))
                        tails += _longer(some, branch, number, sorted(read))


def _starting_at(source: Source, wanted: Sequence[Nodes]) -> Iterator[tuple[Nodes, list[int]]]:
    """The paths that may start there, each with the members that it names. Those may be thousands."""
    if own := [nodes for nodes in wanted if nodes[0][0].kind in (source.unit.kind, "input")]:
        members = source.members(torch.arange(len(source.basis.numbers) if source.basis else 1))
        for nodes in own:
            yield nodes, [n for n, unit in enumerate(members) if nodes[0][0].covers(unit)]


def _longer(level: Level, branch: Branch, unit: int, rows: list[int]) -> list[Tail]:
    """One for each row that is read, from all of the level's tails together."""
    tails = torch.arange(len(level.tails), device=level.covectors.device)[:, None]
    pulled = level.pull(branch).on(tails, tails.new_tensor(rows), unit).sum(0)
    return [Tail((), row, g, branch, unit) for row, g in zip(rows, pulled, strict=True)]
