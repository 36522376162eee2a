"""Which streams a pass must carry, worked out before any arithmetic is done.

A stream is the sum of all the partial paths that share an automaton state and a label. Labels
hold whatever a split has to remember about a path, such as how many heads it has passed.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.budget import Cost
from pathsum.linear.branches import Branch
from pathsum.linear.run import LinearRun
from pathsum.linear.stages import Source, Stage
from pathsum.model.maps import At
from pathsum.model.units import Unit
from pathsum.paths.automaton import Automaton
from pathsum.progress import track

MOST_STREAMS = 20_000
_ROWS_AT_ONCE = 2048


class Label(NamedTuple):
    source: Unit | None = None
    position: int | None = None
    order: int = 0
    steps: tuple[Unit, ...] = ()
    through: Unit | None = None
    writer: Unit | None = None
    port: str = ""  # of the last head


class Key(NamedTuple):
    state: int
    label: Label


class Labelling:
    """How labels begin, and what they become at a step or on the wire. These stay empty."""

    # Unless labels tell heads apart, a range of them makes a single move. Neurons always do, and
    # labels know them by their MLP.
    by_unit = False

    def begin(self, source: Unit) -> Label:
        return Label()

    def step(self, label: Label, unit: Unit) -> Iterable[Label]:
        return (label,)

    def carry(self, label: Label, unit: Unit) -> Label:
        return label


UNLABELLED = Labelling()

# For each range of a branch's units: the streams that it takes paths from, and hands them to.
Moves = dict[range, list[tuple[int, int]]]


@dataclass(frozen=True)
class Leg:
    """One stage. Before and after are in the direction of travel."""

    stage: Stage
    before: list[Key]
    after: list[Key]
    moves: dict[Branch, Moves]
    entries: list[tuple[Source, int]]  # a source and a stream on the side where sources enter


class Plan:
    """If more than MOST_STREAMS are needed the plan stops short, and its cost is infinite."""

    def __init__(
        self,
        run: LinearRun,
        automaton: Automaton,
        labelling: Labelling = UNLABELLED,
        *,
        backward: bool = False,
    ) -> None:
        self.run, self.automaton, self.labelling, self.backward = (
            run,
            automaton,
            labelling,
            backward,
        )
        self.legs: list[Leg] = []
        useful = _useful_states(run, automaton)
        if backward:
            keys = [Key(state, Label()) for state in sorted(useful[-1])]
            route = list(zip(run.stages, useful[:-1], strict=True))[::-1]
        else:
            keys, route = [], list(zip(run.stages, useful[1:], strict=True))
        for stage, allowed in route:
            leg = self._leg(stage, keys, allowed)
            if len(leg.after) > MOST_STREAMS:
                break
            self.legs.append(leg)
            keys = leg.after

    @property
    def complete(self) -> bool:
        return len(self.legs) == len(self.run.stages)

    @property
    def cost(self) -> Cost:
        run = self.run
        if not self.complete:
            return Cost(float("inf"), float("inf"), run.device)
        rows = len(run.cases) * run.length
        weights = sum(len(leg.after) * b.size for leg in self.legs for b in leg.stage.branches)
        streams = max(max(len(leg.before), len(leg.after)) for leg in self.legs)
        ports = max((len(branch.units.ports) for branch in run.steps), default=1)
        numbers = (3 + 3 * ports) * streams * rows * run.width
        return Cost(2.0 * rows * weights, numbers * run.model.weights.dtype.itemsize, run.device)

    def _leg(self, stage: Stage, before: list[Key], allowed: set[int]) -> Leg:
        after = {key: n for n, key in enumerate(key for key in before if key.state in allowed)}
        moves: dict[Branch, Moves] = {}
        for branch in stage.branches:
            onward = self._carried if branch is stage.wire else self._stepped
            for numbers, stream, key in onward(branch, before, allowed):
                move = stream, after.setdefault(key, len(after))
                moves.setdefault(branch, defaultdict(list))[numbers].append(move)
        entries: list[tuple[Source, int]] = []
        for source in stage.sources:
            starts = self.automaton.start_states(source.unit)
            if self.backward:
                entries += [(source, n) for n, key in enumerate(before) if key.state in starts]
            else:
                label = self.labelling.begin(source.unit.merged)
                keys = [Key(state, label) for state in sorted(starts & allowed)]
                entries += [(source, after.setdefault(key, len(after))) for key in keys]
        return Leg(stage, before, list(after), moves, entries)

    def _carried(
        self, wire: Branch, before: list[Key], allowed: set[int]
    ) -> Iterator[tuple[range, int, Key]]:
        for stream, (state, label) in enumerate(before):
            if state in allowed:
                carried = self.labelling.carry(label, wire.units[0].merged)
                yield range(len(wire.units)), stream, Key(state, carried)

    def _stepped(
        self, branch: Branch, before: list[Key], allowed: set[int]
    ) -> Iterator[tuple[range, int, Key]]:
        automaton, present = self.automaton, {key.state for key in before}
        for alike, tests in automaton.alike[branch.units]:
            if self.backward:
                ahead = {state: automaton.successors(state, tests) for state in allowed}
                onward = {state: {s for s in allowed if state in ahead[s]} for state in present}
            else:
                onward = {state: automaton.successors(state, tests) & allowed for state in present}
            by_unit = self.labelling.by_unit and branch.units.kind == "head"
            for numbers in [range(n, n + 1) for n in alike] if by_unit else [alike]:
                unit = branch.units[numbers.start].merged
                for stream, key in enumerate(before):
                    for state in sorted(onward[key.state]):
                        for label in self.labelling.step(key.label, unit):
                            yield numbers, stream, Key(state, label)


def _useful_states(run: LinearRun, automaton: Automaton) -> list[set[int]]:
    """Before each stage and after the last: the states that some matching path is in."""
    reached: list[set[int]] = [set()]
    onward = []
    for stage in run.stages:
        tests = {alike.tests for branch in stage.steps for alike in automaton.alike[branch.units]}
        onward.append(
            {s: {s}.union(*(automaton.successors(s, each) for each in tests)) for s in reached[-1]}
        )
        entering = (automaton.start_states(source.unit) for source in stage.sources)
        reached.append(set[int]().union(*entering, *onward[-1].values()))
    useful = [{state for state in reached[-1] if automaton.accepts[state]}]
    for options in reversed(onward):
        useful.insert(0, {state for state, ahead in options.items() if ahead & useful[0]})
    return useful


# Carry a plan's streams through the stages, forwards from the sources or back from the target.
#
# Either way, a stage takes its streams into each branch, hands every unit's share to the stream
# that the plan names, and takes the result out again. The cost is one pass for each stream.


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
