"""Carry streams through the stages, forwards from the sources or back from the target.

A stream is the sum of all the partial paths that share an automaton state and a label. Labels
hold whatever a split has to remember about a path, such as how many heads it has passed.

A plan works out which streams are needed before any arithmetic is done. Then, either way, a stage
takes its streams into each branch, hands every unit's share to the stream that the plan names, and
takes the result out again. The cost is one pass for each stream.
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
from pathsum.linear.stages import Source, Stage, readers_of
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
    target: int = 0


class Key(NamedTuple):
    state: int
    label: Label


class Labelling:
    """How labels begin, and what they become at a step or on the wire. These stay empty."""

    # Unless labels tell heads apart, a range of them makes a single move. Neurons always do, and
    # labels know them by their MLP.
    by_unit = False

    def begin(self, source: Unit) -> Iterable[Label]:
        return (Label(),)

    def step(self, label: Label, unit: Unit) -> Iterable[Label]:
        return (label,)

    def carry(self, label: Label, unit: Unit) -> Label:
        return label


UNLABELLED = Labelling()

# For each range of a branch's units: the streams that it takes paths from, and hands them to.
Moves = dict[range, list[tuple[int, int]]]


@dataclass(frozen=True)
class StagePlan:
    """Before and after are in the direction of travel. A branch is crossed where it delivers."""

    stage: Stage
    branches: list[Branch]
    before: list[Key]
    after: list[Key]
    moves: dict[Branch, Moves]
    entries: list[tuple[Source, int]]  # a source and a stream on the side where sources enter


class Plan:
    """If more than MOST_STREAMS are needed the plan stops short, and its cost is infinite.

    A pass back may carry several `targets` side by side, which are read at the same rows.
    """

    def __init__(
        self,
        run: LinearRun,
        automaton: Automaton,
        labelling: Labelling = UNLABELLED,
        *,
        backward: bool = False,
        targets: int = 1,
    ) -> None:
        self.run, self.automaton = run, automaton
        self.labelling, self.backward = labelling, backward
        readers, useful = readers_of(run.stages), _useful_states(run, automaton)
        writers = {stage: list(stage.steps) for stage in run.stages}
        taking, delivering = (writers, readers) if backward else (readers, writers)
        # The stage whose streams each branch takes, as they are before it.
        self.origins = {branch: stage for stage, steps in taking.items() for branch in steps}
        self.origins |= {stage.wire: stage for stage in run.stages if stage.wire}
        self.before: dict[Stage, list[Key]] = {}
        self.stages: list[StagePlan] = []
        if backward:
            keys = [
                Key(state, Label(target=n)) for state in sorted(useful[-1]) for n in range(targets)
            ]
            route = list(zip(run.stages, useful[:-1], strict=True))[::-1]
        else:
            keys, route = [], list(zip(run.stages, useful[1:], strict=True))
        for stage, allowed in route:
            self.before[stage] = keys
            planned = self._planned(stage, delivering[stage], allowed)
            if len(planned.after) > MOST_STREAMS:
                break
            self.stages.append(planned)
            keys = planned.after

    @property
    def complete(self) -> bool:
        return len(self.stages) == len(self.run.stages)

    @property
    def cost(self) -> Cost:
        run = self.run
        if not self.complete:
            return Cost(float("inf"), float("inf"), run.device)
        rows = len(run.cases) * run.length
        weights = sum(len(each.after) * b.size for each in self.stages for b in each.stage.branches)
        streams = max(max(len(each.before), len(each.after)) for each in self.stages)
        ports = max((len(branch.units.ports) for branch in run.steps), default=1)
        numbers = (3 + 3 * ports) * streams * rows * run.width
        flops = 2.0 * rows * weights + run.flops_again
        return Cost(flops, numbers * run.model.weights.dtype.itemsize, run.device)

    def _planned(self, stage: Stage, steps: list[Branch], allowed: set[int]) -> StagePlan:
        before = self.before[stage]
        after = {key: n for n, key in enumerate(key for key in before if key.state in allowed)}
        moves: dict[Branch, Moves] = {}
        branches = [*steps, stage.wire] if stage.wire else steps
        for branch in branches:
            onward = self._carried if branch is stage.wire else self._stepped
            for numbers, stream, key in onward(branch, self.before[self.origins[branch]], allowed):
                move = stream, after.setdefault(key, len(after))
                moves.setdefault(branch, defaultdict(list))[numbers].append(move)
        entries: list[tuple[Source, int]] = []
        for source in stage.sources:
            starts = self.automaton.start_states(source.unit)
            if self.backward:
                entries += [(source, n) for n, key in enumerate(before) if key.state in starts]
            else:
                labels = self.labelling.begin(source.unit.merged)
                keys = [Key(state, label) for label in labels for state in sorted(starts & allowed)]
                entries += [(source, after.setdefault(key, len(after))) for key in keys]
        return StagePlan(stage, branches, before, list(after), moves, entries)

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
    readers = enumerate(readers_of(run.stages).values())
    read_at = {branch: number for number, branches in readers for branch in branches}
    reached: list[set[int]] = [set()]
    onward: dict[Branch, dict[int, set[int]]] = {}
    for stage in run.stages:
        arriving = [automaton.start_states(source.unit) for source in stage.sources]
        for branch in stage.steps:
            tests = {alike.tests for alike in automaton.alike[branch.units]}
            onward[branch] = {
                state: set[int]().union(*(automaton.successors(state, each) for each in tests))
                for state in reached[read_at[branch]]
            }
            arriving += onward[branch].values()
        reached.append(reached[-1].union(*arriving))
    useful = [set[int]() for _ in run.stages] + [{s for s in reached[-1] if automaton.accepts[s]}]
    for number, stage in reversed(list(enumerate(run.stages))):
        later = useful[number + 1]
        useful[number] |= reached[number] & later
        for branch in stage.steps:
            useful[read_at[branch]] |= {s for s, ahead in onward[branch].items() if ahead & later}
    return useful


class Handed(NamedTuple):
    """What a branch's units gave to some of the streams after a stage, just after the mixing."""

    streams: list[int]
    inner: Float[Tensor, "stream prompt pos unit r"]


@dataclass(frozen=True)
class Crossing:
    """The streams on each side of a stage."""

    planned: StagePlan
    before: Float[Tensor, "before prompt pos d"]
    after: Float[Tensor, "after prompt pos d"]
    handed: dict[Branch, Handed]


def flow(
    plan: Plan, covectors: Float[Tensor, "target prompt read d"] | None = None
) -> Iterator[Crossing]:
    run = plan.run
    streams = run.zeros(len(plan.stages[0].before), len(run.cases), run.length, run.width)
    if plan.backward:
        streams[:, :, run.target.rows] = run.target.covectors if covectors is None else covectors
    # Streams are kept past their stage only for a branch that delivers at another.
    waiting: dict[Branch, Tensor] = {}
    for planned in track(plan.stages, "Summing paths"):
        waiting |= {branch: streams for branch, at in plan.origins.items() if at is planned.stage}
        taken = {branch: waiting.pop(branch) for branch in planned.branches}
        crossing = _cross(plan, planned, streams, taken)
        yield crossing
        streams = crossing.after


def final_streams(plan: Plan) -> Float[Tensor, "stream prompt pos d"]:
    """The streams of a forward plan's last stage. Every path in them matches."""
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


def _cross(
    plan: Plan,
    planned: StagePlan,
    streams: Float[Tensor, "before prompt pos d"],
    taken: dict[Branch, Float[Tensor, "_ prompt pos d"]],
) -> Crossing:
    run = plan.run
    after = run.zeros(len(planned.after), *streams.shape[1:])
    # Streams that go on past the stage come first, in their old order.
    staying = set(planned.after)
    kept = [stream for stream, key in enumerate(planned.before) if key in staying]
    after[: len(kept)] = streams[kept]
    handed = {}
    for branch, moves in planned.moves.items():
        enter, leave = _halves(plan, branch)
        givers = sorted({giver for pairs in moves.values() for giver, _ in pairs})
        given = _in_pieces(enter, taken[branch][givers])
        handed[branch] = _hand_over(plan, planned, branch, givers, given)
        del given
        takers, inner = handed[branch]
        after.index_add_(0, run.index(takers), _in_pieces(leave, inner))
    if not plan.backward:
        for source, stream in planned.entries:
            vectors = entering(plan, source, planned.after[stream].state, run.everywhere)
            if vectors is not None:
                after[stream] += vectors
    return Crossing(planned, streams, after, handed)


def _hand_over(
    plan: Plan,
    planned: StagePlan,
    branch: Branch,
    givers: list[int],
    inner: Float[Tensor, "giver prompt pos unit r"],
) -> Handed:
    run, moves, before = plan.run, planned.moves[branch], plan.before[plan.origins[branch]]
    takers = sorted({taker for pairs in moves.values() for _, taker in pairs})
    giver_row, taker_row = ({s: n for n, s in enumerate(streams)} for streams in (givers, takers))
    table = None if branch is planned.stage.wire else plan.automaton.table(branch.units)
    routed = run.zeros(len(takers), *inner.shape[1:])
    for numbers, pairs in moves.items():
        units = slice(numbers.start, numbers.stop)
        shares = inner[:, :, :, units][[giver_row[giver] for giver, _ in pairs]]
        if table is not None:
            # A move happens only at the positions where its step gives that change of state.
            states = run.index([(before[a].state, planned.after[b].state) for a, b in pairs]).T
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
