"""The tails that a search may still open, best bound first.

Until some good paths are known, nearly every unit at every position is a candidate, and a long prompt
has millions. Few are ever opened. So they wait in arrays, and a `Tail` is built only when it is taken.
"""

import heapq
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from pathsum.linearised.branches import Branch
from pathsum.paths.automaton import Automaton
from pathsum.paths.tails import Level, Tail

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
        self.weights, self.covectors = level.pull(branch)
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
        # Picks that differ only in their row share a covector, up to a weight.
        width = len(extension.branch.units)
        pairs, slots = (tails * width + units).unique(return_inverse=True)
        self._covectors = extension.covectors[pairs // width, pairs % width]
        self._states = extension.states[pairs // width, :-1, pairs % width]
        self._places = torch.stack([tails, rows, units, slots], 1).int().cpu().numpy()
        self._weights = extension.weights[tails, rows, units].cpu().numpy()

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
