"""One path, or one term, taken apart by source token: weight x value = contribution.

The weight is an entry of the product of its heads' attention patterns. The value is what the
source would add if that weight were one: an entry of the OV table, with this run's norms and MLPs.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from pathsum.errors import PathsumError
from pathsum.grammar.patterns import InOrder, Name, Pattern, Placed
from pathsum.linear.attention import HeldPattern
from pathsum.linear.branches import Basis, Branch
from pathsum.linear.run import LinearRun
from pathsum.linear.stages import Source, Walk
from pathsum.model.units import EDIT, INPUT, PARTS, REMAINDERS, Node, Path, Unit
from pathsum.paths import meaning
from pathsum.paths.sets import PathSet
from pathsum.paths.splits import by_source_position


@dataclass(frozen=True)
class Route:
    """A source and then single steps, each of which may be kept to some positions."""

    run: LinearRun
    items: tuple[Pattern, ...]

    @property
    def pattern(self) -> Pattern:
        return InOrder(self.items) if len(self.items) > 1 else self.items[0]

    @property
    def source(self) -> Name:
        return _name(self.items[0])

    @property
    def steps(self) -> list[Unit]:
        return [_only_step(item, self.run) for item in self.items[1:]]

    @property
    def path(self) -> Path | None:
        """The one path that it spells, if it gives every position and every port."""
        nodes = []
        for item in self.items:
            name, positions = _name(item), list(self._at(item))
            units = _covered(item, self.run) or list(filter(name.covers, self.run.sources))
            several = name.kind in ("neuron", "feature") and str(name) != str(units[0])
            if several or len(units) != 1 or len(positions) != 1:
                return None
            nodes.append(Node(units[0], positions[0]))
        return Path(nodes)

    @property
    def has_weights(self) -> bool:
        """A query or a key has no weight of its own to set apart, and nor has a Gated DeltaNet head."""
        recurrent = any(unit in step.units for unit in self.steps for step in self.run.recurrent)
        return not (self.run.contrasted or recurrent)

    def attention(self, to: Float[Tensor, "some pos"]) -> Float[Tensor, "some pos"]:
        """In a frozen run, some mixtures of the rows of the product of the steps' patterns."""
        run, weights = self.run, to.T
        for item, unit in reversed(list(zip(self.items[1:], self.steps, strict=True))):
            weights = weights * self._mask(item)[:, None]
            if unit.kind == "head":
                trace = run.trace.attention(unit.layer)
                for_every_head = weights[:, None].expand(-1, trace.weights.heads, -1)
                weights = HeldPattern(trace).transpose(for_every_head, run.at().prompts)[
                    :, unit.number
                ]
        return (weights * self._mask(self.items[0])[:, None]).T

    def contributions(self) -> dict[int, float]:
        """What the route adds to the target from each source position that it may start at."""
        table, allowed = (
            by_source_position(PathSet(self.run, self.pattern)),
            self._at(self.items[0]),
        )
        return {position: value for position, value in table.items() if position in allowed}

    def vector(self, source: int | None = None) -> Float[Tensor, "d"]:
        """What it adds to the stream where the target is read: in all, or from one position."""
        first = self.items[0] if source is None else Placed(self.items[0], (source, source))
        stream = PathSet(self.run, InOrder((first, *self.items[1:]))).stream()
        return stream[0, self.run.target.rows].sum(0)

    def _at(self, item: Pattern) -> Collection[int]:
        return (
            self.run.case.positions(item.where) if isinstance(item, Placed) else self.run.positions
        )

    def _mask(self, item: Pattern) -> Float[Tensor, "pos"]:
        allowed = self._at(item)
        return self.run.zeros(0).new_tensor([j in allowed for j in self.run.positions])


def route(pattern: Pattern, run: LinearRun) -> Route:
    """The route that a pattern spells. If it names no source, that is `input`, or else `feature`."""
    run = PathSet(run, pattern).run
    items = pattern.items if isinstance(pattern, InOrder) else (pattern,)
    if not any(map(_name(items[0]).covers, [*run.sources, *REMAINDERS])):
        first = Name("feature" if run.stages[0].restarts else (EDIT if run.edit else INPUT).kind)
        items = (first, *items)
    found = Route(run, items)
    for fault in meaning.faults(found.pattern, run):
        raise PathsumError(fault)
    for item in items[1:]:
        _only_step(item, run)
    return found


def _covered(item: Pattern, run: LinearRun) -> list[Unit]:
    return meaning.covered_steps(_name(item), run)


def _only_step(item: Pattern, run: LinearRun) -> Unit:
    """A head with no port stands for all of them."""
    units = {unit.whole for unit in _covered(item, run)}
    if len(units) != 1:
        raise _not_one(item)
    return units.pop()


def _name(item: Pattern) -> Name:
    name = item.inner if isinstance(item, Placed) else item
    if not isinstance(name, Name):
        raise _not_one(item)
    return name


def _not_one(item: Pattern) -> PathsumError:
    return PathsumError(
        f"{item} is not one source or step. `path` takes a single route, such as "
        '"input > L0H8 > L9H9"; `sum` takes families, and so does `split` with `matching=`.'
    )


class PathVectors(Walk[Tensor]):
    """One row for each path: its vector, and its weight, the product of the attention on its way.

    That is NaN in a contrast, and through Gated DeltaNet.
    """

    def __init__(self, run: LinearRun, paths: Sequence[Path]) -> None:
        self.run, self.paths = run, paths
        self.vectors: Float[Tensor, "path d"] = run.zeros(len(paths), run.width)
        self.weights: Float[Tensor, "path"] = run.zeros(len(paths)) + 1
        self._rows = run.index([run.positions.index(path[0].position) for path in paths])
        self._ahead = [list(path[1:]) for path in paths]
        self.walk(run.stages)

    def read(self, branch: Branch) -> Tensor:
        taking = self._taking(branch)
        if not taking:
            return self.vectors[:0]
        return branch.read(self.vectors[taking], self.run.at(self._rows[taking]))

    def carry(self, wire: Branch) -> None:
        at = self.run.at(self._rows)
        self.vectors += wire.write(wire.read(self.vectors, at), at)

    def write(self, branch: Branch, read: Tensor) -> None:
        if not len(read):
            return
        run, taking = self.run, self._taking(branch)
        steps = [self._ahead[n].pop(0) for n in taking]
        units = run.index([branch.units.index(step.unit) for step in steps])
        sources, own = self._rows[taking], run.index(range(len(taking)))
        rows = run.index([run.positions.index(step.position) for step in steps])
        alone = run.zeros(len(taking), run.length, *read.shape[1:])
        alone[own, sources, units] = read[own, units]
        mixed = branch.mixing.forward(alone, run.at().prompts)[own, rows]
        if branch in run.recurrent or run.contrasted:
            self.weights[taking] = math.nan
        else:
            self.weights[taking] *= branch.mixing.pull(read, run.at(rows)).weights[
                own, sources, units
            ]
        self.vectors[taking], self._rows[taking] = branch.write(mixed, run.at(rows)), rows

    def enter(self, source: Source) -> None:
        if source.basis:
            self._enter_members(source, source.basis)
            return
        names = (source.unit, INPUT) if source.unit in PARTS else (source.unit,)
        starting = [
            n
            for n, path in enumerate(self.paths)
            if path[0].unit in names and len(self._ahead[n]) == len(path) - 1
        ]
        if starting and (vectors := source.vectors(self.run.at(self._rows[starting]))) is not None:
            self.vectors[starting] += vectors

    def _enter_members(self, source: Source, basis: Basis) -> None:
        for n, ((unit, _), *_) in enumerate(self.paths):
            alike = unit._replace(number=source.unit.number) == source.unit
            if alike and source.unit.number <= unit.number < basis.stop:
                member = basis.within(unit.number, unit.number + 1)
                self.vectors[n] += member.vectors(self.run.at(self._rows[n : n + 1]))[0]

    def _taking(self, branch: Branch) -> list[int]:
        return [n for n, ahead in enumerate(self._ahead) if ahead and ahead[0].unit in branch.units]
