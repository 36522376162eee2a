"""One path, or one term, taken apart by source token: weight x value = contribution.

The weight is an entry of the product of its heads' attention patterns. The value is what the
source would add if that weight were one: an entry of the OV table, with this run's norms and MLPs.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.errors import PathsumError
from pathsum.frozen.run import FrozenRun
from pathsum.frozen.units import INPUT, Unit
from pathsum.paths import meaning
from pathsum.paths.automaton import compile_pattern
from pathsum.paths.flow import final_streams
from pathsum.paths.patterns import Chain, Name, Pattern, Placed
from pathsum.paths.plan import make_plan
from pathsum.paths.splits import split


@dataclass(frozen=True)
class Route:
    """A source and then single steps, each of which may be kept to some positions."""

    run: FrozenRun
    items: tuple[Pattern, ...]

    @property
    def pattern(self) -> Pattern:
        return Chain(self.items) if len(self.items) > 1 else self.items[0]

    @property
    def source(self) -> Name:
        return _name(self.items[0])

    @property
    def steps(self) -> list[Unit]:
        return [_only_step(item, self.run) for item in self.items[1:]]

    def attention(self) -> Float[Tensor, "pos pos"]:
        """The product of the steps' patterns, from each source position to each destination."""
        branches = {unit: branch for branch in self.run.steps for unit in branch.units}
        product = torch.diag(self._mask(self.items[0]))
        for item, unit in zip(self.items[1:], self.steps, strict=True):
            pattern = branches[unit].pattern()[branches[unit].units.index(unit)]
            product = self._mask(item)[:, None] * pattern @ product
        return product

    def contributions(self) -> dict[int, float]:
        """What the route adds to the target from each source position that it may start at."""
        automaton = compile_pattern(self.pattern, self.run)
        table = split(self.run, ("token",), automaton, automaton)
        starts = self._mask(self.items[0]).nonzero()[:, 0].tolist()
        return {position: table[position,] for position in starts if (position,) in table}

    def vector(self, source: int | None = None) -> Float[Tensor, "d"]:
        """What it adds to the stream where the target is read: in all, or from one position."""
        first = self.items[0] if source is None else Placed(self.items[0], (source, source))
        automaton = compile_pattern(Chain((first, *self.items[1:])), self.run)
        streams = final_streams(make_plan(self.run, automaton, backward=False))
        return streams[:, self.run.target.positions].sum((0, 1))

    def _mask(self, item: Pattern) -> Float[Tensor, "pos"]:
        mask = self.run.zeros(self.run.length)
        placed = isinstance(item, Placed) and meaning.positions(item.where, self.run.tokens)
        mask[sorted(placed) if placed else slice(None)] = 1
        return mask


def route(pattern: Pattern, run: FrozenRun) -> Route:
    """The route that a pattern spells. If it names no source, that is `input`."""
    meaning.check(pattern, run)
    items = pattern.items if isinstance(pattern, Chain) else (pattern,)
    if not any(map(_name(items[0]).covers, run.sources)):
        items = (Name(INPUT.kind), *items)
    found = Route(run, items)
    for fault in meaning.faults(found.pattern, run):
        raise PathsumError(fault)
    for item in items[1:]:
        _only_step(item, run)
    return found


def _only_step(item: Pattern, run: FrozenRun) -> Unit:
    units = [unit for branch in run.steps for unit in branch.units if _name(item).covers(unit)]
    if len(units) != 1:
        raise _not_one(item)
    return units[0]


def _name(item: Pattern) -> Name:
    name = item.inner if isinstance(item, Placed) else item
    if not isinstance(name, Name):
        raise _not_one(item)
    return name


def _not_one(item: Pattern) -> PathsumError:
    return PathsumError(
        f"{item} is not one source or step. `path` takes a single route, such as "
        '"input > L0H8 > L9H9"; `sum` and `split --matching` take families.'
    )
