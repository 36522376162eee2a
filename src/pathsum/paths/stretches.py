"""What each stretch of an answer gets from each token, and by which heads.

An answer's log-probability is a sum over the positions where it is read. So a stretch's target is the
whole one's, with zeros at the others. Any number of stretches go back through the stages together.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.budget import Cost
from pathsum.linear.branches import Branch
from pathsum.linear.run import LinearRun
from pathsum.linear.stages import Source, Walk
from pathsum.linear.targets import exact
from pathsum.model.maps import At
from pathsum.model.units import LENGTH, TOKEN, Unit
from pathsum.paths.flow import Plan, flow
from pathsum.paths.sets import PathSet
from pathsum.progress import track

_ROWS_AT_ONCE = 4096


class Shares(NamedTuple):
    """`on_heads` are the covectors on what each head writes where the answer is read."""

    by_source: dict[Unit, Float[Tensor, "stretch position"]]
    on_heads: dict[Branch, Float[Tensor, "stretch read head r"]]


def cost_of_shares(run: LinearRun, stretches: int) -> Cost:
    at_once, reads = _at_once(run), len(run.target.rows)
    on_heads = stretches * reads * sum(step.units.count * step.width for step in run.steps)
    working = 12 * min(stretches, at_once) * run.length * run.width
    return run.cost(stretches * run.length, on_heads + working, passes=-(-stretches // at_once))


def shares_of(paths: PathSet, stretches: Sequence[range]) -> Shares:
    """Each stretch numbers some of the target's rows. `length` is left out, as it costs a pass."""
    step = _at_once(paths.run)
    groups = [stretches[n : n + step] for n in range(0, len(stretches), step)]
    found = [_back_from(paths, some) for some in track(groups, "Following the answer back")]
    return Shares(
        {unit: torch.cat([each.by_source[unit] for each in found]) for unit in found[0].by_source},
        {step: torch.cat([each.on_heads[step] for each in found]) for step in found[0].on_heads},
    )


def _at_once(run: LinearRun) -> int:
    return max(1, _ROWS_AT_ONCE // run.length)


def _back_from(paths: PathSet, stretches: Sequence[range]) -> Shares:
    run, target = paths.run, paths.run.target
    within = run.index([[n in own for n in range(len(target.rows))] for own in stretches])
    plan = Plan(run, paths.automaton, backward=True, targets=len(stretches))
    sums: dict[Unit, Tensor] = defaultdict(lambda: run.zeros(len(stretches), run.length))
    on_heads = {}
    for crossing in flow(plan, target.covectors * within[:, None, :, None]):
        for source in crossing.planned.stage.sources:
            if source.unit != LENGTH and (vectors := source.vectors(run.everywhere)) is not None:
                sums[source.unit] += (crossing.before * vectors).sum(-1)[:, 0]
        for step in crossing.planned.stage.steps:
            # Every port of a head has the same covector.
            g = step.write_transposed(crossing.before[:, :, target.rows], run.read)
            on_heads[step] = g[:, 0, :, : step.units.count].clone()
    return Shares({unit: run.alignment.by_position(exact(x)) for unit, x in sums.items()}, on_heads)


def read_straight_from(
    run: LinearRun, pieces: Sequence[range], on_heads: Mapping[Branch, Tensor]
) -> dict[Unit, Float[Tensor, "stretch piece"]]:
    """For each head: the paths that start in a piece, and that it takes from there to the answer.

    Until then they stay at the piece's positions, so only those rows are carried.
    """
    if not pieces or not on_heads:
        return {}
    walk = _WithinPieces(run, pieces, on_heads)
    walk.walk(run.stages, "Finding each source's heads")
    heads = [step.units[n].whole for step in walk.found for n in range(step.units.count)]
    found: dict[Unit, Tensor] = {}
    for head, values in zip(heads, exact(torch.cat(list(walk.found.values()))), strict=True):
        found[head] = values + found.get(head, 0)  # Its ports may be in two steps.
    return found


class _WithinPieces(Walk[Tensor]):
    def __init__(
        self, run: LinearRun, pieces: Sequence[range], on_heads: Mapping[Branch, Tensor]
    ) -> None:
        first = run.alignment.first
        self.run, self.on_heads = run, on_heads
        self.rows = [run.index([position - first for position in piece]) for piece in pieces]
        self.at = run.at(torch.cat(self.rows))
        self.stream = run.zeros(sum(map(len, pieces)), run.width)
        self.found: dict[Branch, Float[Tensor, "head stretch piece"]] = {}

    def read(self, branch: Branch) -> Float[Tensor, "row unit r"]:
        return branch.read(self.stream, self.at)

    def carry(self, wire: Branch) -> None:
        self.stream = self.stream + wire.write(self.read(wire), self.at)

    def write(self, branch: Branch, read: Tensor) -> None:
        run, staying, leaving = self.run, [], []
        alone = run.zeros(run.length, *read.shape[1:])
        for rows, own in zip(self.rows, read.split(list(map(len, self.rows))), strict=True):
            alone[rows] = own
            at: At = run.at(torch.cat([rows, run.target.rows]))
            mixed = branch.mixing.forward_at(alone, at)
            alone[rows] = 0
            staying.append(mixed[: len(rows)])
            at_the_answer = branch.merge_ports(mixed[len(rows) :], -2)
            leaving.append(torch.einsum("ihr,sihr->hs", at_the_answer, self.on_heads[branch]))
        self.found[branch] = torch.stack(leaving, -1)
        self.stream = self.stream + branch.write(torch.cat(staying), self.at)

    def enter(self, source: Source) -> None:
        if source.unit == TOKEN and (vectors := source.vectors(self.at)) is not None:
            self.stream = self.stream + vectors
