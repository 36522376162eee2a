"""The two ends of a path: tails, which lead to the target, and inputs, which have taken no step.

A tail's value is one covector at one position, so following it back costs a single row.
All of this is for the first prompt of a run.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import torch
from jaxtyping import Float, Int
from torch import Tensor

from pathsum.linear.branches import Branch, Pulled
from pathsum.linear.run import LinearRun
from pathsum.linear.stages import Source, Stage, Walk, readers_of, with_own_bias
from pathsum.model.maps import At
from pathsum.model.units import INPUT, Node, Path, Unit

_MOST_TAILS, _MOST_EXTENSIONS, _STREAMS_AT_ONCE = 512, 1 << 22, 4
_MORE_FOR_A_MEMORY = 2  # Gated DeltaNet gives a tail a whole covector for each unit and position.


@dataclass(frozen=True, eq=False, slots=True)
class Tail:
    """The last steps of a path. The first of them is a branch's unit, and it reads this `row`.

    `covector` acts on what that unit reads. With no steps, it is the target's own.
    """

    steps: tuple[Node, ...]
    row: int
    covector: Tensor
    branch: Branch | None = None
    unit: int = 0

    def longer(self, run: LinearRun, branch: Branch, unit: int, row: int, g: Tensor) -> "Tail":
        return Tail((run.node(branch.units[unit], self.row), *self.steps), row, g, branch, unit)

    def from_source(self, run: LinearRun, source: Unit) -> Path:
        return Path((run.node(source, self.row), *self.steps))


@dataclass(frozen=True)
class Level:
    """The tails that can go on at a stage, and their covectors on the stream after that stage."""

    stage: Stage
    tails: list[int]
    at: At
    covectors: Float[Tensor, "tail d"]

    def of(self, places: list[int]) -> "Level":
        """With only some of its tails."""
        assert isinstance(self.at.positions, Tensor)
        at, tails = At(self.at.prompts, self.at.positions[places]), [self.tails[n] for n in places]
        return Level(self.stage, tails, at, self.covectors[places])

    def pull(self, branch: Branch) -> Pulled:
        """The covectors on what each unit of a step reads, at each position."""
        return branch.mixing.pull(branch.write_transposed(self.covectors, self.at), self.at)

    def value_of(self, source: Source) -> Float[Tensor, "tail"] | None:
        vectors = source.vectors(self.at)
        return None if vectors is None else (self.covectors * vectors).sum(-1)

    def members_of(self, source: Source) -> Float[Tensor, "tail member"]:
        """The value of each member of a basis. Any other source is its own only member."""
        if source.basis:
            return source.basis.shares(self.covectors, self.at)
        values = self.value_of(source)
        return self.covectors[:, :0] if values is None else values[:, None]


def roots(run: LinearRun) -> list[Tail]:
    ends = zip(run.target.rows.tolist(), run.target.covectors[0], strict=True)
    return [Tail((), row, covector) for row, covector in ends]


def tails_at_once(run: LinearRun) -> int:
    """A tail is tried with every unit at every position, and an MLP may have thousands.

    In a long prompt, that may take as much room as a few streams.
    """
    widest = max((len(branch.units) for branch in run.steps), default=1)
    widest = max(
        [widest, *(len(each.units) * each.width // _MORE_FOR_A_MEMORY for each in run.recurrent)]
    )
    room = max(_MOST_EXTENSIONS // run.length, _STREAMS_AT_ONCE * run.width)
    return max(1, min(_MOST_TAILS, room // widest))


def descend(run: LinearRun, tails: Sequence[Tail]) -> Iterator[Level]:
    """Carry the tails back along the wire to the first stage, as many together as there is room for."""
    most = tails_at_once(run)
    for start in range(0, len(tails), most):
        for level in descend_together(run, tails[start : start + most]):
            yield replace(level, tails=[start + index for index in level.tails])


def descend_together(run: LinearRun, tails: Sequence[Tail]) -> Iterator[Level]:
    """A tail that is made longer at one level, and added to `tails`, is carried on with them."""
    waiting: dict[Branch | None, list[int]] = {}
    known = 0
    active: list[int] = []
    rows, g = run.index([]), run.zeros(0, run.width)

    def join(branch: Branch | None) -> tuple[list[int], Tensor, Tensor]:
        joining = [tails[index] for index in waiting[branch]]
        own_rows = run.index([tail.row for tail in joining])
        covectors = torch.stack([tail.covector for tail in joining])
        if branch:
            units = run.index([tail.unit for tail in joining])
            covectors = branch.unit_transposed(covectors, units, run.at(own_rows))
        return active + waiting[branch], torch.cat([rows, own_rows]), torch.cat([g, covectors])

    def take_in_new_tails() -> int:
        for index in range(known, len(tails)):
            waiting.setdefault(tails[index].branch, []).append(index)
        return len(tails)

    known = take_in_new_tails()
    if None in waiting:
        active, rows, g = join(None)
    for stage, readers in reversed(readers_of(run.live_stages).items()):
        if active:
            at = run.at(rows)
            yield Level(stage, active, at, g)
            known = take_in_new_tails()
            if wire := stage.wire:
                g = g + wire.read_transposed(wire.write_transposed(g, at), at)
        for branch in readers:
            if branch in waiting:
                active, rows, g = join(branch)


class Inputs(Walk[None]):
    """What each step reads of the sources with no layer that have taken no step yet.

    Each of the `starts` is one of those sources, by its number, at one row. They are in order. Under
    None is what the target reads, as one unit that is as wide as the stream.
    """

    def __init__(
        self, run: LinearRun, sources: tuple[Unit, ...], starts: Int[Tensor, "start 2"]
    ) -> None:
        self.run, self.sources, self.rows = run, sources, starts[:, 1]
        ends = starts[:, 0].bincount(minlength=len(sources)).cumsum(0).tolist()
        self.own = [slice(first, stop) for first, stop in pairwise([0, *ends])]
        self.x = run.zeros(len(starts), run.width)
        self.at = self._at(slice(0, len(starts))) if len(sources) == 1 else run.at(self.rows)
        self.seen: dict[Branch | None, Callable[[], Float[Tensor, "start unit r"]]] = {}
        # If all of the input is one stream, the biases of the wires can travel with it.
        self.with_bias = (
            with_own_bias(run.stages) - set(run.steps) if sources == (INPUT,) else set()
        )
        self.walk(run.live_stages)
        self.seen[None] = partial(self.x.unsqueeze, -2)

    def read(self, branch: Branch) -> None:
        self.seen[branch] = self.run.read_later(branch, self.x, self.at)

    def carry(self, wire: Branch) -> None:
        if wire in self.with_bias:
            self.x += wire.reader.affine(self.x, self.at)
        else:
            self.x += wire.write(wire.read(self.x, self.at), self.at)

    def write(self, branch: Branch, read: None) -> None:
        pass

    def enter(self, source: Source) -> None:
        unit = source.unit if source.unit in self.sources else INPUT
        if source.layerless and unit in self.sources and source.bias_of not in self.with_bias:
            own = self.own[self.sources.index(unit)]
            vectors = source.vectors(self.at if len(self.own) == 1 else self._at(own))
            self.x[own] += 0 if vectors is None else vectors

    def _at(self, starts: slice) -> At:
        """The rows of one source. What is worked out for every row is kept."""
        everywhere = starts.stop - starts.start == self.run.length
        return self.run.at() if everywhere else self.run.at(self.rows[starts])
