"""Which streams a pass must carry, worked out before any arithmetic is done.

A stream is the sum of all the partial paths that share an automaton state and a label. Labels
hold whatever a split has to remember about a path, such as how many heads it has passed.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from pathsum.budget import Cost
from pathsum.frozen.run import FrozenRun, Source, Stage
from pathsum.frozen.units import Unit
from pathsum.paths.automaton import Automaton

MOST_STREAMS = 20_000


class Label(NamedTuple):
    source: Unit | None = None
    position: int | None = None
    order: int = 0
    steps: tuple[Unit, ...] = ()
    through: Unit | None = None
    writer: Unit | None = None


class Key(NamedTuple):
    state: int
    label: Label


class Move(NamedTuple):
    """One unit of a branch takes paths from a stream before the stage to a stream after it."""

    before: int
    head: int
    after: int


@dataclass(frozen=True)
class Labelling:
    """How labels begin, and what they become at a branch's unit, which may be a carried one."""

    begin: Callable[[Unit], Label] = lambda source: Label()
    advance: Callable[[Label, Unit, bool], Iterable[Label]] = lambda label, unit, carried: (label,)


UNLABELLED = Labelling()


@dataclass(frozen=True)
class Leg:
    """One stage. Before and after are in the direction of travel."""

    stage: Stage
    before: list[Key]
    after: list[Key]
    moves: list[list[Move]]  # for each branch
    entries: list[tuple[Source, int]]  # a source and a stream on the side where sources enter


@dataclass(frozen=True)
class Plan:
    run: FrozenRun
    automaton: Automaton
    backward: bool
    legs: list[Leg]

    @property
    def cost(self) -> Cost:
        run, weights = self.run, self.run.trace.weights
        if len(self.legs) < len(run.stages):
            return Cost(float("inf"), float("inf"), run.device)
        flops = sum(
            2.0 * len(leg.after) * run.length * (branch.size + branch.reach * weights.width)
            for leg in self.legs
            for branch in leg.stage.branches
        )
        vectors = max(max(len(leg.before), len(leg.after)) for leg in self.legs) * run.length
        return Cost(flops, 6 * vectors * weights.width * weights.dtype.itemsize, run.device)


def make_plan(
    run: FrozenRun, automaton: Automaton, labelling: Labelling = UNLABELLED, *, backward: bool
) -> Plan:
    """If more than MOST_STREAMS are needed the plan stops short, and its cost is infinite."""
    useful = _useful_states(run, automaton)
    keys = [Key(state, Label()) for state in sorted(useful[-1])] if backward else []
    legs = []
    for index in reversed(range(len(run.stages))) if backward else range(len(run.stages)):
        stage, allowed = run.stages[index], useful[index if backward else index + 1]
        leg = _leg(stage, keys, allowed, automaton, labelling, backward=backward)
        if len(leg.after) > MOST_STREAMS:
            break
        legs.append(leg)
        keys = leg.after
    return Plan(run, automaton, backward, legs)


def _leg(
    stage: Stage,
    before: list[Key],
    allowed: set[int],
    automaton: Automaton,
    labelling: Labelling,
    *,
    backward: bool,
) -> Leg:
    after = {key: n for n, key in enumerate(key for key in before if key.state in allowed)}
    present = {key.state for key in before}
    moves: list[list[Move]] = []
    for branch in stage.branches:
        moves.append([])
        for head, unit in enumerate(branch.units):
            if branch.carried:
                onward = {state: {state} & allowed for state in present}
            elif backward:
                ahead = {state: automaton.successors(state, unit) for state in allowed}
                onward = {state: {s for s in allowed if state in ahead[s]} for state in present}
            else:
                onward = {state: automaton.successors(state, unit) & allowed for state in present}
            moves[-1] += [
                Move(stream, head, after.setdefault(Key(state, label), len(after)))
                for stream, key in enumerate(before)
                for state in sorted(onward[key.state])
                for label in labelling.advance(key.label, unit, branch.carried)
            ]
    entries: list[tuple[Source, int]] = []
    for source in stage.sources:
        starts = set(automaton.start(source.unit))
        if backward:
            entries += [(source, n) for n, key in enumerate(before) if key.state in starts]
        else:
            keys = [Key(state, labelling.begin(source.unit)) for state in sorted(starts & allowed)]
            entries += [(source, after.setdefault(key, len(after))) for key in keys]
    return Leg(stage, before, list(after), moves, entries)


def _useful_states(run: FrozenRun, automaton: Automaton) -> list[set[int]]:
    """Before each stage and after the last: the states that some matching path is in."""
    steps = [
        [unit for branch in stage.branches if not branch.carried for unit in branch.units]
        for stage in run.stages
    ]
    reached: list[set[int]] = [set()]
    onward = []
    for stage, units in zip(run.stages, steps, strict=True):
        onward.append(
            {s: {s}.union(*(automaton.successors(s, unit) for unit in units)) for s in reached[-1]}
        )
        entering = {state for source in stage.sources for state in automaton.start(source.unit)}
        reached.append(entering.union(*onward[-1].values()) - {automaton.states})
    useful = [{state for state in reached[-1] if automaton.accepts[state]}]
    for options in reversed(onward):
        useful.insert(0, {state for state, ahead in options.items() if ahead & useful[0]})
    return useful
