"""Carry a plan's streams through the stages, forwards from the sources or back from the target.

Either way, a stage takes its streams into each branch, hands every unit's share to the stream
that the plan names, and takes the result out again. The cost is one pass for each stream.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.linearised.branches import Branch
from pathsum.linearised.stages import Source
from pathsum.model.maps import At
from pathsum.paths.plan import Leg, Plan
from pathsum.progress import track

_ROWS_AT_ONCE = 2048


class Handed(NamedTuple):
    """What a branch's units gave to some of the streams after a stage, just after the mixing."""

    streams: list[int]
    inner: Float[Tensor, "stream prompt pos unit r"]


@dataclass(frozen=True)
class Crossing:
    """The streams on each side of a stage."""

    leg: Leg
    before: Float[Tensor, "before prompt pos d"]
    after: Float[Tensor, "after prompt pos d"]
    handed: dict[Branch, Handed]


def flow(plan: Plan) -> Iterator[Crossing]:
    run = plan.run
    streams = run.zeros(len(plan.legs[0].before), len(run.cases), run.length, run.width)
    if plan.backward:
        streams[:, :, run.target.rows] = run.target.covectors
    for leg in track(plan.legs, "Summing paths"):
        crossing = _cross(plan, leg, streams)
        yield crossing
        streams = crossing.after


def final_streams(plan: Plan) -> Float[Tensor, "stream prompt pos d"]:
    """The streams of a forward plan's last leg. Every path in them matches."""
    for crossing in flow(plan):
        streams = crossing.after
    return streams


def entering(
    plan: Plan, source: Source, state: int, at: At
) -> Float[Tensor, "prompt pos d"] | None:
    """A source's vectors, at the positions where it puts the automaton in this state."""
    vectors = source.vectors(at)
    here = plan.automaton.start(source.unit)[:, at.positions] == state
    return None if vectors is None else vectors * here[..., None]


def _cross(plan: Plan, leg: Leg, streams: Float[Tensor, "before prompt pos d"]) -> Crossing:
    run = plan.run
    after = run.zeros(len(leg.after), *streams.shape[1:])
    # Streams that go on past the stage come first, in their old order.
    staying = set(leg.after)
    kept = [stream for stream, key in enumerate(leg.before) if key in staying]
    after[: len(kept)] = streams[kept]
    handed = {}
    for branch, moves in leg.moves.items():
        enter, leave = _halves(plan, branch)
        givers = sorted({giver for pairs in moves.values() for giver, _ in pairs})
        handed[branch] = _hand_over(plan, leg, branch, givers, _in_pieces(enter, streams[givers]))
        takers, inner = handed[branch]
        after.index_add_(0, run.index(takers), _in_pieces(leave, inner))
    if not plan.backward:
        for source, stream in leg.entries:
            vectors = entering(plan, source, leg.after[stream].state, run.everywhere)
            if vectors is not None:
                after[stream] += vectors
    return Crossing(leg, streams, after, handed)


def _hand_over(
    plan: Plan,
    leg: Leg,
    branch: Branch,
    givers: list[int],
    inner: Float[Tensor, "giver prompt pos unit r"],
) -> Handed:
    run, moves = plan.run, leg.moves[branch]
    takers = sorted({taker for pairs in moves.values() for _, taker in pairs})
    giver_row, taker_row = ({s: n for n, s in enumerate(streams)} for streams in (givers, takers))
    table = None if branch is leg.stage.wire else plan.automaton.table(branch.units)
    routed = run.zeros(len(takers), *inner.shape[1:])
    for numbers, pairs in moves.items():
        units = slice(numbers.start, numbers.stop)
        shares = inner[:, :, :, units][[giver_row[giver] for giver, _ in pairs]]
        if table is not None:
            # A move happens only at the positions where its step gives that change of state.
            states = run.index([(leg.before[a].state, leg.after[b].state) for a, b in pairs]).T
            start, end = states.flip(0) if plan.backward else states
            shares *= (table[..., numbers.start][start] == end[:, None, None])[..., None, None]
        onward = run.index([taker_row[taker] for _, taker in pairs])
        routed[:, :, :, units].index_add_(0, onward, shares)
    return Handed(takers, routed)


def _halves(
    plan: Plan, branch: Branch
) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]:
    """A branch cut just after its mixing, because a step's position is the one that it writes."""
    at = plan.run.everywhere
    if plan.backward:
        return (
            lambda g: branch.write_transposed(g, at),
            lambda g: branch.read_transposed(branch.mixing.transpose(g, at.prompts), at),
        )
    return (
        lambda x: branch.mixing.forward(branch.read(x, at), at.prompts),
        lambda x: branch.write(x, at),
    )


def _in_pieces(function: Callable[[Tensor], Tensor], streams: Tensor) -> Tensor:
    """An MLP is far wider inside than the stream, so many streams go through a few at a time."""
    pieces = streams.split(max(1, _ROWS_AT_ONCE // (streams.shape[1] * streams.shape[2])))
    return function(streams) if len(pieces) == 1 else torch.cat(list(map(function, pieces)))
