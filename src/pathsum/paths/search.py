"""The largest paths, by a best-first search backwards from the target.

Opening a tail values exactly every path that is one step longer and starts at an input, and
bounds all the others. The search stops when no unopened tail's bound exceeds the k-th best value.
So the values are exact whatever the bounds are, and with true bounds no larger path was missed.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice, product
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from pathsum.budget import Cost, max_seconds
from pathsum.errors import PathsumError
from pathsum.linear.branches import Branch
from pathsum.linear.run import LinearRun
from pathsum.model.units import BIAS, INPUT, PARTS, POSITION, TOKEN, Path, Unit
from pathsum.paths.automaton import Automaton
from pathsum.paths.bounds import Bounds, Moments, Probes
from pathsum.paths.tails import Inputs, Level, Tail, descend, roots, tails_at_once
from pathsum.progress import track

MOST_PATHS = 100_000
_CHEAP_PROOF_FLOPS = 3e10
_MOST_FRONTIER_BYTES = 1e9
_FIRST_ROUND = 32

States = Bool[Tensor, "state"]  # those in which a beginning may meet a tail, and match


class Extension:
    """Some tails, each made longer by any unit of one branch, reading any position."""

    def __init__(
        self,
        automaton: Automaton,
        branch: Branch,
        level: Level,
        tails: list[Tail],
        states: Bool[Tensor, "tail state"],
    ) -> None:
        self.branch, self.shorter, self.run = branch, tails, automaton.run
        self.pulled = level.pull(branch)
        onward = automaton.table(branch.units)[:, 0, level.at.positions].transpose(0, 1)
        before = states.gather(1, onward.flatten(1)).view(onward.shape)
        self.states: Bool[Tensor, "tail state unit"] = functional.pad(before, (0, 0, 0, 1))


class Picks:
    """Some of an extension's tails, each given by its shorter tail, its row and its unit."""

    def __init__(
        self,
        extension: Extension,
        tails: Int[Tensor, "pick"],
        rows: Int[Tensor, "pick"],
        units: Int[Tensor, "pick"],
    ) -> None:
        self._run, self._branch, self._shorter = extension.run, extension.branch, extension.shorter
        # Under attention, picks that differ only in their row share a covector, up to a weight.
        weights, covectors = extension.pulled
        _, sources, width, _ = covectors.shape
        places, slots = ((tails * sources + rows % sources) * width + units).unique(
            return_inverse=True
        )
        own_tails, own_units = places // (sources * width), places % width
        self._covectors = covectors[own_tails, places // width % sources, own_units]
        self._states = extension.states[own_tails, :-1, own_units]
        self._places = torch.stack([tails, rows, units, slots], 1).int().cpu().numpy()
        self._weights = weights[tails, rows, units].cpu().numpy()

    @property
    def bytes(self) -> int:
        return self._covectors.nbytes + self._places.nbytes + self._weights.nbytes

    def __getitem__(self, pick: int) -> tuple[Tail, States]:
        shorter, row, unit, slot = self._places[pick].tolist()
        covector = self._covectors[slot] * float(self._weights[pick])
        tail = self._shorter[shorter].longer(self._run, self._branch, unit, row, covector)
        return tail, self._states[slot]


class _Queue(NamedTuple):
    """Picks in falling order of their bounds, of which those before `place` have been taken."""

    key: float  # minus the bound at `place`, for a heap that gives its least first
    order: int
    place: int
    picks: Picks
    bounds: NDArray[np.floating]


class Frontier:
    """The tails that a search may still open, best bound first.

    Until some good paths are known, nearly every unit at every position is a candidate, and a long
    prompt has millions. Few are ever opened. So they wait in arrays, and a `Tail` is built only
    when it is taken.
    """

    def __init__(self) -> None:
        self._queues: list[_Queue] = []
        self._order = count()

    def __bool__(self) -> bool:
        return bool(self._queues)

    @property
    def bytes(self) -> int:
        return sum(queue.picks.bytes + queue.bounds.nbytes for queue in self._queues)

    def add(
        self, extension: Extension, bounds: Float[Tensor, "tail src unit"], threshold: float
    ) -> None:
        """The extension's tails whose bounds are above the threshold."""
        above = (bounds > threshold).nonzero()
        if len(above):
            falling, order = bounds[*above.T].sort(descending=True, stable=True)
            picks, sizes = Picks(extension, *above[order].T), falling.cpu().numpy()
            heapq.heappush(
                self._queues, _Queue(-float(sizes[0]), next(self._order), 0, picks, sizes)
            )

    def prune(self, threshold: float) -> None:
        """Forget the queues that have nothing left above the threshold."""
        self._queues = [queue for queue in self._queues if -queue.key > threshold]
        heapq.heapify(self._queues)

    def best(self, threshold: float) -> Iterator[tuple[Tail, States]]:
        """Each tail that this yields has left the frontier."""
        while self._queues and -self._queues[0].key > threshold:
            queue = heapq.heappop(self._queues)
            following = queue.place + 1
            if following < len(queue.bounds):
                key = -float(queue.bounds[following])
                heapq.heappush(self._queues, queue._replace(key=key, place=following))
            yield queue.picks[queue.place]


class Found(NamedTuple):
    """`parts` divides the value between token, position and bias, if the path starts at an input."""

    path: Path
    value: float
    parts: dict[Unit, float]


@dataclass(frozen=True)
class Largest:
    """`finished` is false if the search ran out of time or room before its bounds were met."""

    paths: list[Found]
    proven: bool
    finished: bool
    opened: int


def choose_bounds(run: LinearRun, automaton: Automaton, *, prove: bool | None) -> type[Bounds]:
    """Exact moments if a proof is asked for, or is cheap and was not declined."""
    if prove and run.recurrent:
        raise PathsumError(
            f"Layer {run.recurrent[0].units.layer} has Gated DeltaNet heads, and no true bound is known "
            "for paths through those, so the search cannot be proven. Leave out `prove=True`. The "
            "values that it finds are exact either way."
        )
    cost, prove = Moments.cost(run, automaton), False if run.recurrent else prove
    if prove and not cost.fits:
        longest = run.length
        while longest and not _scaled(cost, longest / run.length).fits:
            longest -= 1
        shorter = f", or shorten the prompt to about {longest} tokens" if longest else ""
        cost.check(f"A proof on {run.length} tokens", f"Leave out `prove=True`{shorter}.")
    if prove or (prove is None and cost.flops < _CHEAP_PROOF_FLOPS and cost.fits):
        return Moments
    Probes.cost(run, automaton).check("This search", "Use a simpler pattern or a shorter prompt.")
    return Probes


def largest(run: LinearRun, bounds: Bounds, k: int) -> Largest:
    """The bounds may have been made for another target on the same stages."""
    search = _Search(run, bounds, k)
    for tails, states in track(search.rounds(), "Searching"):
        search.open(tails, states)
    finished = not search.frontier
    return Largest(search.found(), bounds.proves and finished, finished, search.opened)


def _scaled(cost: Cost, share: float) -> Cost:
    return Cost(cost.flops * share, cost.memory * share, cost.device)


class _Search:
    """Beside each tail go the automaton states in which a beginning may meet it, and match."""

    def __init__(self, run: LinearRun, bounds: Bounds, k: int) -> None:
        self.run, self.bounds, self.automaton, self.k = run, bounds, bounds.automaton, k
        self.best: list[tuple[float, int, float, Unit, Tail]] = []
        self.frontier = Frontier()
        self.opened = self.passes = 0
        self.order = count()

    @property
    def threshold(self) -> float:
        return self.best[0][0] if len(self.best) == self.k else 0.0

    def rounds(self) -> Iterator[tuple[list[Tail], Tensor]]:
        """The tails to open next. Many at once cost little more than one, which reads every weight."""
        tails, accepting = roots(self.run), self.run.index(self.automaton.accepts).bool()
        self._direct_paths(tails, accepting)
        yield tails, accepting.expand(len(tails), -1)
        most = tails_at_once(self.run)
        size = min(_FIRST_ROUND, most)
        while self.frontier and self._within_limits():
            chosen = list(islice(self.frontier.best(self.threshold), size))
            yield [tail for tail, _ in chosen], torch.stack([states for _, states in chosen])
            size = min(2 * size, most)

    def open(self, tails: list[Tail], states: Bool[Tensor, "tail state"]) -> None:
        self.opened, self.passes = self.opened + len(tails), self.passes + 1
        states = functional.pad(states, (0, 1))  # the dead state
        for level in descend(self.run, tails):
            here, own_states = [tails[index] for index in level.tails], states[level.tails]
            self._source_paths(level, here, own_states)
            for branch in level.stage.steps:
                extension = Extension(self.automaton, branch, level, here, own_states)
                self._input_paths(extension)
                if branch in self.bounds.seen:
                    self._longer_tails(extension)
        self.frontier.prune(self.threshold)

    def found(self) -> list[Found]:
        best = sorted(self.best, key=lambda entry: (-entry[0], -entry[1]))
        starts = sorted({tail.row for *_, source, tail in best if source == INPUT})
        # Taking inputs apart costs a pass, which a model with no positions or biases is spared.
        mixed = starts and any(
            source.unit in PARTS[1:] and source.vectors(self.run.at(slice(1))) is not None
            for stage in self.run.stages
            for source in stage.sources
        )
        both = list(product(range(2), starts))
        read = Inputs(self.run, (TOKEN, POSITION), self.run.index(both)).seen if mixed else {}
        found = []
        for _, _, value, source, tail in best:
            parts = {}
            if source == INPUT and mixed:
                values = (
                    read[tail.branch]()[starts.index(tail.row) :: len(starts), tail.unit]
                    @ tail.covector
                )
                token, position = values.tolist()
                parts = {TOKEN: token, POSITION: position, BIAS: value - token - position}
            elif source in (INPUT, *PARTS) and not self.run.contrasted:
                parts = dict.fromkeys(PARTS, 0.0) | {TOKEN if source == INPUT else source: value}
            found.append(Found(tail.from_source(self.run, source), value, parts))
        return found

    def _within_limits(self) -> bool:
        run = self.run
        # A tail goes back through a memory at every position, and not only at its own.
        scans = sum(2 * step.mixing.work * step.units.count * step.width for step in run.recurrent)
        seconds = run.cost(self.opened, passes=self.passes).seconds
        seconds += Cost(self.opened * run.length * scans, 0, run.device).seconds
        return seconds < max_seconds() and self.frontier.bytes < _MOST_FRONTIER_BYTES

    def _offer(self, value: float, source: Unit, tail: Tail) -> None:
        if abs(value) > self.threshold:
            place = heapq.heapreplace if len(self.best) == self.k else heapq.heappush
            place(self.best, (abs(value), -next(self.order), value, source, tail))

    def _direct_paths(self, tails: list[Tail], accepting: Bool[Tensor, "state"]) -> None:
        rows = self.run.target.rows
        inputs = self.bounds.inputs_everywhere(None)[:, rows, 0]
        values = (inputs * self.run.target.covectors).sum(-1)
        values = values * functional.pad(accepting, (0, 1))[self.bounds.starts[:, rows]]
        for part, row in zip(self.automaton.layerless, values.tolist(), strict=True):
            for tail, value in zip(tails, row, strict=True):
                self._offer(value, part, tail)

    def _source_paths(self, level: Level, tails: list[Tail], states: Tensor) -> None:
        """Paths that start at an MLP's output, a neuron or a part of a dictionary."""
        for source in (source for source in level.stage.sources if not source.layerless):
            start = self.automaton.start(source.unit)[0, level.at.positions]
            values = level.members_of(source) * states.gather(1, start[:, None])
            rows, members = self._hopeful(values).T
            units = source.members(members)
            for value, unit, row in zip(
                values[rows, members].tolist(), units, rows.tolist(), strict=True
            ):
                self._offer(value, unit, tails[row])

    def _hopeful(self, values: Tensor) -> Int[Tensor, "hopeful axis"]:
        """Where the values are that may be among the k best."""
        hopeful = (values.abs() > self.threshold).nonzero()
        return hopeful[values[*hopeful.T].abs().topk(min(self.k, len(hopeful))).indices]

    def _input_paths(self, extension: Extension) -> None:
        (parts, rows), read = self.bounds.input_starts.T, self.bounds.inputs[extension.branch]()
        values = extension.pulled.values(read, rows)
        values *= extension.states[:, self.bounds.starts[parts, rows]]
        tails, starts, units = self._hopeful(values).T
        if not len(tails):
            return
        picked = values[tails, starts, units].tolist()
        longer = Picks(extension, tails, rows[starts], units)
        for index, (value, part) in enumerate(zip(picked, parts[starts].tolist(), strict=True)):
            if abs(value) > self.threshold:
                tail, _ = longer[index]
                self._offer(value, self.automaton.layerless[part], tail)

    def _longer_tails(self, extension: Extension) -> None:
        (weights, covectors), states = extension.pulled, extension.states[:, :-1]
        squares = self.bounds.squares(extension.branch, covectors, weights.any(-1))
        limits = squares.mul_(states[:, :, None]).sum(1).sqrt_().mul_(weights).abs_()
        self.frontier.add(extension, limits, self.threshold)
