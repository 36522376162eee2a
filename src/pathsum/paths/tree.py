"""A few disjoint families of paths that add up to all of them.

A family is every path with a given tail. It divides into the families whose tails are one step
longer, and the paths that have no earlier step. Of all the members of the families on show, the
largest is shown next, and what is left of each family stays together as its others.
"""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

import torch
from torch import Tensor

from pathsum.linear.run import LinearRun
from pathsum.linear.stages import Source
from pathsum.model.units import Node, Path, Unit
from pathsum.paths.tails import Level, Tail, descend, roots

MOST_FAMILIES = 200


@dataclass(eq=False)
class Family:
    """The paths that end with `tail`: one path if it has a source, and all paths if it has no tail."""

    value: float
    tail: Tail | None = None
    position: int = 0  # that the tail reads
    source: Unit | None = None
    members: list["Family"] | None = None  # the largest, once it has been opened
    size: int = 0  # how many members it has in all
    shown: list["Family"] = field(default_factory=list)

    @property
    def pattern(self) -> str:
        if self.tail is None:
            return "..."
        if self.source:
            return str(Path((Node(self.source, self.position), *self.tail.steps)))
        return f"...@{self.position} > {Path(self.tail.steps)}"

    @property
    def has_others(self) -> bool:
        return 0 < len(self.shown) < self.size

    @property
    def others(self) -> float:
        return self.value - sum(member.value for member in self.shown)

    @property
    def others_pattern(self) -> str:
        shown = " or ".join(member.pattern for member in self.shown)
        return f"not ({shown})" if self.tail is None else f"{self.pattern} and not ({shown})"


def grow(run: LinearRun, all_paths: float, most: int) -> Family:
    """The family of all paths, divided into at most `most` families."""
    root = Family(all_paths)
    closed = [root]
    # Families are opened in rounds, as many at once cost about the same as one.
    while closed:
        _open(run, closed, most)
        closed = [family for family in _choose(root, most) if family.members is None]
    return root


def show_more(run: LinearRun, family: Family, more: int) -> None:
    """Show that many more of a family's members."""
    wanted = len(family.shown) + more
    if family.source is None and len(family.members or ()) < min(wanted, family.size or wanted):
        family.size = 0
        _open(run, [family], wanted)
    known = set(map(_key, family.shown))
    family.shown += [m for m in family.members or () if _key(m) not in known][:more]


def _key(member: Family) -> object:
    """The same before and after a member is opened and found to be one path."""
    tail = member.tail
    return tail and (tail.steps, tail.row, member.source if member.size == 0 else None)


def _choose(root: Family, most: int) -> list[Family]:
    """Show the largest known members until there are `most` rows. Returns the families shown."""
    order = count()
    candidates: list[tuple[float, int, Family, Family]] = []
    shown: list[Family] = []

    def show(family: Family) -> None:
        family.shown = []
        shown.append(family)
        for member in family.members or ():
            heapq.heappush(candidates, (-abs(member.value), next(order), family, member))

    show(root)
    rows = 1
    while candidates:
        _, _, family, member = heapq.heappop(candidates)
        # A family's last member takes the place of its others.
        extra = len(family.shown) + 1 < family.size
        if rows + extra <= most:
            rows += extra
            family.shown.append(member)
            show(member)
    return shown


def _open(run: LinearRun, families: list[Family], most: int) -> None:
    tails: list[Tail] = []
    owners: list[Family] = []
    for family in families:
        own = roots(run) if family.tail is None else [family.tail]
        tails += own
        owners += [family] * len(own)
    members: dict[Family, list[Family]] = {family: [] for family in families}
    from_sources: dict[Unit, Tensor] = {}
    for level in descend(run, tails):
        for source in level.stage.sources:
            if source.basis:
                for index, size, found in _from_basis(run, level, source, tails, most):
                    owners[index].size += size
                    members[owners[index]] += found
            elif (values := level.value_of(source)) is not None:
                unit = run.whole(source.unit)
                # A tail that the source does not reach keeps a NaN.
                sums = from_sources.setdefault(unit, run.zeros(len(tails)) + torch.nan)
                sums[level.tails] = sums[level.tails].nan_to_num() + values
        for index, size, found in _longer(run, level, tails, most):
            owners[index].size += size
            members[owners[index]] += found
    for unit, sums in from_sources.items():
        for tail, owner, value in zip(tails, owners, sums.tolist(), strict=True):
            position = run.positions[tail.row]
            if not math.isnan(value) and position in run.starts(unit, run.case):
                members[owner].append(Family(value, tail, position, unit, []))
                owner.size += 1
    for family, found in members.items():
        family.members = sorted(found, key=lambda member: -abs(member.value))[:most]
        if family.size == 1 and family.tail and found[0].source:
            family.source, family.members = found[0].source, []


def _from_basis(
    run: LinearRun, level: Level, source: Source, tails: list[Tail], most: int
) -> Iterator[tuple[int, int, list[Family]]]:
    """For each tail: how many active members of a basis it reads straight, and the largest."""
    for index, values in zip(level.tails, level.members_of(source), strict=True):
        tail, size = tails[index], int(values.count_nonzero())
        chosen = values.abs().topk(min(most, size)).indices
        found = zip(values[chosen].tolist(), source.members(chosen), strict=True)
        position = run.positions[tail.row]
        yield index, size, [Family(value, tail, position, unit, []) for value, unit in found]


def _longer(
    run: LinearRun, level: Level, tails: list[Tail], most: int
) -> Iterator[tuple[int, int, list[Family]]]:
    """For each tail and step: how many families are one step longer, and the largest of them."""
    for branch in level.stage.steps:
        pulled = level.pull(branch)
        values = pulled.values(run.measured[branch].read(run.at()))
        reaches = run.index(branch.mixing.reaches).repeat_interleave(branch.units.count)
        for n, index in enumerate(level.tails):
            tail = tails[index]
            back = run.distances(slice(tail.row, tail.row + 1)).T
            rows, units = ((back >= 0) & (back < reaches)).nonzero().T
            chosen = values[n, rows, units].abs().topk(min(most, len(rows))).indices
            size, rows, units = len(rows), rows[chosen], units[chosen]
            covectors = pulled.on(n, rows, units)
            found = zip(
                values[n, rows, units].tolist(),
                units.tolist(),
                rows.tolist(),
                covectors,
                strict=True,
            )
            families = [
                Family(value, tail.longer(run, branch, unit, row, g), run.positions[row])
                for value, unit, row, g in found
            ]
            yield index, size, families
