"""A few disjoint families of paths that add up to all of them.

A family is every path with a given tail. It divides into the families whose tails are one step
longer, and the paths that have no earlier step. Of all the members of the families on show, the
largest is shown next, and what is left of each family stays together as its others.
"""

import heapq
from dataclasses import dataclass, field
from itertools import count

import torch

from pathsum.frozen.run import FrozenRun
from pathsum.frozen.units import INPUT, PARTS, Node, Unit, spell
from pathsum.paths.tails import Level, Tail, descend, roots

MOST_FAMILIES = 200


@dataclass(eq=False)
class Family:
    """The paths that end with `tail`: one path if it has a source, and all paths if it has no tail."""

    value: float
    tail: Tail | None = None
    source: Unit | None = None
    members: list["Family"] | None = None  # the largest, once it has been opened
    size: int = 0  # how many members it has in all
    shown: list["Family"] = field(default_factory=list)

    @property
    def pattern(self) -> str:
        if self.tail is None:
            return "..."
        if self.source:
            return spell((Node(self.source, self.tail.position), *self.tail.steps))
        return f"...@{self.tail.position} > {spell(self.tail.steps)}"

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


def grow(run: FrozenRun, all_paths: float, most: int) -> Family:
    """The family of all paths, divided into at most `most` families."""
    root = Family(all_paths)
    closed = [root]
    # Families are opened in rounds, as many at once cost about the same as one.
    while closed:
        _open(run, closed, most)
        closed = [family for family in _choose(root, most) if family.members is None]
    return root


def show_more(run: FrozenRun, family: Family, more: int) -> None:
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
    return tail and (tail.steps, tail.position, member.source if member.size == 0 else None)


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


def _open(run: FrozenRun, families: list[Family], most: int) -> None:
    tails: list[Tail] = []
    owners: list[Family] = []
    for family in families:
        own = roots(run) if family.tail is None else [family.tail]
        tails += own
        owners += [family] * len(own)
    members: dict[Family, list[Family]] = {family: [] for family in families}
    from_input = run.zeros(len(tails))
    for level in descend(run, tails):
        for source in level.stage.sources:
            vectors = source.vectors(level.positions)
            if vectors is None:
                continue
            values = (level.covectors * vectors).sum(-1)
            if source.unit in PARTS:
                from_input[level.tails] += values
                continue
            for index, value in zip(level.tails, values.tolist(), strict=True):
                members[owners[index]].append(Family(value, tails[index], source.unit, []))
                owners[index].size += 1
        _add_longer(level, tails, owners, members, most)
    for tail, owner, value in zip(tails, owners, from_input.tolist(), strict=True):
        members[owner].append(Family(value, tail, INPUT, []))
        owner.size += 1
    for family, found in members.items():
        family.members = sorted(found, key=lambda member: -abs(member.value))[:most]
        if family.size == 1 and family.tail:
            family.source, family.members = INPUT, []


def _add_longer(
    level: Level,
    tails: list[Tail],
    owners: list[Family],
    members: dict[Family, list[Family]],
    most: int,
) -> None:
    for branch in level.stage.branches:
        if branch.carried:
            continue
        worth = branch.write_transposed(level.covectors, level.positions)
        weights = branch.pattern(level.positions)
        values = torch.einsum("nhr,jhr,hnj->njh", worth, branch.real_values(), weights)
        heads = len(branch.units)
        for row, index in enumerate(level.tails):
            tail = tails[index]
            first = max(0, tail.position + 1 - branch.reach)
            within = values[row, first : tail.position + 1].flatten()
            owners[index].size += len(within)
            chosen = within.abs().topk(min(most, len(within))).indices
            sources, units = first + chosen // heads, chosen % heads
            covectors = worth[row, units] * weights[units, row, sources, None]
            found = zip(
                sources.tolist(), units.tolist(), covectors, within[chosen].tolist(), strict=True
            )
            for source, head, covector, value in found:
                longer = tail.longer(branch, head, source, covector)
                members[owners[index]].append(Family(value, longer))
