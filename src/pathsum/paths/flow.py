"""Carry a plan's streams through the frozen stages, forwards from the sources or back from the target.

Either way, a stage takes its streams into each branch, hands every head's share to the stream
that the plan names, and takes the result out again. The cost is one pass for each stream.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from pathsum.frozen.branches import Branch
from pathsum.frozen.run import Source
from pathsum.model.linear import EVERYWHERE
from pathsum.paths.plan import Leg, Move, Plan
from pathsum.progress import track

_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class Crossing:
    """The streams on each side of a stage.

    `handed` holds, for each branch, what its heads gave to the streams that it lists.
    """

    leg: Leg
    before: Float[Tensor, "before pos d"]
    after: Float[Tensor, "after pos d"]
    handed: list[tuple[Branch, list[int], Tensor]]


def flow(plan: Plan) -> Iterator[Crossing]:
    run = plan.run
    streams = run.zeros(len(plan.legs[0].before), run.length, run.trace.weights.width)
    if plan.backward:
        streams[:, run.target.positions] = run.target.covectors
    for leg in track(plan.legs, "Summing paths"):
        crossing = _cross(plan, leg, streams)
        yield crossing
        streams = crossing.after


def final_streams(plan: Plan) -> Float[Tensor, "stream pos d"]:
    """The streams of a forward plan's last leg. Every path in them matches."""
    for crossing in flow(plan):
        streams = crossing.after
    return streams


def entering(plan: Plan, source: Source, state: int) -> Float[Tensor, "pos d"] | None:
    """A source's vectors, at the positions where it puts the automaton in this state."""
    vectors = source.vectors(EVERYWHERE)
    here = plan.run.index(plan.automaton.start(source.unit)) == state
    return None if vectors is None else vectors * here[:, None]


def _cross(plan: Plan, leg: Leg, streams: Float[Tensor, "before pos d"]) -> Crossing:
    run = plan.run
    after = run.zeros(len(leg.after), *streams.shape[1:])
    # Streams that go on past the stage come first, in their old order.
    staying = set(leg.after)
    kept = [stream for stream, key in enumerate(leg.before) if key in staying]
    after[: len(kept)] = streams[kept]
    handed = []
    for branch, moves in zip(leg.stage.branches, leg.moves, strict=True):
        if not moves:
            continue
        enter, leave = _halves(branch, backward=plan.backward)
        before, heads, onward = run.index(moves).T
        givers, before = before.unique(return_inverse=True)
        takers, onward = onward.unique(return_inverse=True)
        inner = _in_pieces(enter, streams[givers]).transpose(1, 2)
        shares = inner[before, heads] * allowed_positions(plan, leg, branch, moves)[..., None]
        routed = run.zeros(len(takers) * len(branch.units), *inner.shape[2:])
        routed.index_add_(0, onward * len(branch.units) + heads, shares)
        routed = routed.unflatten(0, (len(takers), -1)).transpose(1, 2)
        after.index_add_(0, takers, _in_pieces(leave, routed))
        handed.append((branch, takers.tolist(), routed))
    if not plan.backward:
        for source, stream in leg.entries:
            if (vectors := entering(plan, source, leg.after[stream].state)) is not None:
                after[stream] += vectors
    return Crossing(leg, streams, after, handed)


def allowed_positions(
    plan: Plan, leg: Leg, branch: Branch, moves: list[Move]
) -> Bool[Tensor, "move pos"]:
    """Where each move happens: the positions at which its step gives that change of state."""
    if branch.carried:
        return plan.run.zeros(len(moves), plan.run.length) == 0
    states = [(leg.before[m.before].state, m.head, leg.after[m.after].state) for m in moves]
    start, heads, end = plan.run.index(states).T
    if plan.backward:
        start, end = end, start
    return plan.automaton.table(branch)[start, :, heads] == end[:, None]


def _halves(
    branch: Branch, *, backward: bool
) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]:
    """A branch cut just after its mixing, because a step's position is the one that it writes."""
    if backward:
        return branch.write_transposed, lambda g: branch.values_transposed(branch.mix_transposed(g))
    return lambda x: branch.mix(branch.values(x)), branch.write


def _in_pieces(function: Callable[[Tensor], Tensor], streams: Tensor) -> Tensor:
    """An MLP is far wider inside than the stream, so many streams go through a few at a time."""
    pieces = streams.split(max(1, _ROWS_AT_ONCE // streams.shape[1]))
    return function(streams) if len(pieces) == 1 else torch.cat(list(map(function, pieces)))
