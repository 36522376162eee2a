"""How large any one path can be, given its tail.

Let C be the sum of v v' over every beginning v that arrives at some layer and position. For a
tail worth g there, the squares of all its completions sum to g' C g, so none exceeds its root.
Inputs that have taken no step are left out of C, because the search values those exactly.

C follows a recursion: a head adds the sum over j of A[i, j]^2 W' C[j] W, and a carried MLP turns
C into (I + M)' C (I + M). `Moments` follows it exactly. `Probes` estimates it, from passes in
which every beginning has a random sign. Both keep one C for each state of the automaton.
"""

from abc import ABC, abstractmethod

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from pathsum.budget import Cost
from pathsum.frozen.branches import Branch
from pathsum.frozen.run import FrozenRun
from pathsum.frozen.units import PARTS
from pathsum.model.linear import EVERYWHERE
from pathsum.paths.automaton import Automaton
from pathsum.paths.tails import inputs
from pathsum.progress import track

PROBES = 3
WIDENING = 1.5

# Rounding in g' C g is of the order of eps |g|^2 trace(C). The proof allows this many times that.
_ROUNDINGS = 8
_BLOCK = 192


class Bounds(ABC):
    proves: bool

    def __init__(self, run: FrozenRun, automaton: Automaton) -> None:
        self.run, self.automaton = run, automaton
        self.inputs = inputs(run, automaton.parts)
        self.starts = run.index([automaton.start(part) for part in automaton.parts])
        # What each branch reads. It is missing where no beginning has arrived yet.
        self.read: dict[Branch, Tensor] = {}
        carried: Tensor | None = None
        for stage in track(run.stages if run.steps else (), "Bounding paths"):
            steps = [branch for branch in stage.branches if not branch.carried]
            if carried is not None:
                self.read |= {branch: self._values(branch, carried) for branch in steps}
            if run.steps[-1] in steps:
                break
            for branch in stage.branches:
                if branch.carried and carried is not None:
                    self._carry(branch, carried)
            for branch in steps:
                carried = self._zeros() if carried is None else carried
                self._step(branch, carried)
            for source in stage.sources:
                if source.unit not in PARTS and (vectors := source.vectors(EVERYWHERE)) is not None:
                    carried = self._zeros() if carried is None else carried
                    self._enter(vectors, run.index(automaton.start(source.unit)), carried)

    @abstractmethod
    def squares(
        self, branch: Branch, worth: Float[Tensor, "tail head r"], wanted: Bool[Tensor, "tail src"]
    ) -> Float[Tensor, "tail state src head"]:
        """A bound on g' C g for each head and source position. Unwanted entries may be left 0."""

    @abstractmethod
    def _zeros(self) -> Tensor: ...

    @abstractmethod
    def _values(self, branch: Branch, carried: Tensor) -> Tensor: ...

    @abstractmethod
    def _carry(self, branch: Branch, carried: Tensor) -> None: ...

    @abstractmethod
    def _step(self, branch: Branch, carried: Tensor) -> None: ...

    @abstractmethod
    def _enter(
        self, vectors: Float[Tensor, "pos d"], states: Int[Tensor, "pos"], carried: Tensor
    ) -> None: ...

    def _route(self, items: Tensor, states: Tensor) -> Tensor:
        """Add up items, along their first axis, in the live states that they are bound for."""
        if len(items) == self.automaton.states == 1 and not states.any():
            return items
        index = states.view(*states.shape, *[1] * (items.dim() - states.dim())).expand_as(items)
        routed = items.new_zeros(self.automaton.states + 1, *items.shape[1:])
        return routed.scatter_add_(0, index, items)[:-1]


class Probes(Bounds):
    """Carries [state, probe, pos, d]. The square of g . probe has the mean g' C g."""

    proves = False

    def __init__(self, run: FrozenRun, automaton: Automaton) -> None:
        self._random = torch.Generator("cpu").manual_seed(0)
        super().__init__(run, automaton)

    @staticmethod
    def cost(run: FrozenRun, automaton: Automaton) -> Cost:
        rows = (PROBES * automaton.states + len(automaton.parts)) * run.length
        weights = run.trace.weights
        numbers = rows * weights.width * (len(run.steps) + 16)
        return Cost(rows * run.row_flops, numbers * weights.dtype.itemsize, run.device)

    def squares(
        self, branch: Branch, worth: Float[Tensor, "tail head r"], wanted: Bool[Tensor, "tail src"]
    ) -> Float[Tensor, "tail state src head"]:
        probes = self.read[branch]
        squares = torch.einsum("nhr,spjhr->nspjh", worth, probes).square_().mean(2)
        # Beginnings may cancel along g by chance, but seldom in every direction. So what a random
        # direction of g's length would find is added.
        squares += worth.square().mean(-1)[:, None, None] * probes.square().sum(-1).mean(1)
        return squares * WIDENING**2

    def _zeros(self) -> Tensor:
        return self.run.zeros(self.automaton.states, PROBES, *self.run.trace.embeddings.shape)

    def _values(self, branch: Branch, carried: Tensor) -> Tensor:
        return branch.values(carried)

    def _carry(self, branch: Branch, carried: Tensor) -> None:
        carried += branch.write(branch.values(carried))

    def _step(self, branch: Branch, carried: Tensor) -> None:
        first = self.inputs[branch][:, None] * self._signs(len(self.starts), PROBES, 1, 1, 1)
        arriving = self._route(first, self.starts[:, None])
        if branch in self.read:
            arriving += self.read[branch]
        # A sign where a head reads times one where it writes gives each edge a sign of its own.
        shape = (PROBES, self.run.length, len(branch.units), 1)
        mixed = branch.mix(arriving.mul_(self._signs(*shape))) * self._signs(*shape)
        carried += branch.write(self._route(mixed, self.automaton.table(branch)[:, None]))

    def _enter(
        self, vectors: Float[Tensor, "pos d"], states: Int[Tensor, "pos"], carried: Tensor
    ) -> None:
        carried += self._route(vectors * self._signs(1, PROBES, 1, 1), states[None, None])

    def _signs(self, *shape: int) -> Tensor:
        signs = torch.randint(2, shape, generator=self._random, device="cpu") * 2 - 1
        return signs.to(self.run.trace.embeddings)


class Moments(Bounds):
    """Carries C itself, as [state, pos, d, d]."""

    proves = True

    @staticmethod
    def cost(run: FrozenRun, automaton: Automaton) -> Cost:
        weights, states = run.trace.weights, automaton.states
        width, length = weights.width, run.length
        read = [len(branch.units) * branch.width**2 for branch in run.steps]
        branches = [branch for stage in run.stages[:-1] for branch in stage.branches]
        # Each branch costs its own matrix, two products with C, and its mixing.
        flops = sum(b.size * width * (b.reach == 1) + 3.3 * states * width**3 for b in branches)
        flops += 2 * states * length * sum(read)
        numbers = states * (width**2 + sum(read) + 4 * max(read, default=0))
        return Cost(length * flops, length * numbers * weights.dtype.itemsize, run.device)

    def squares(
        self, branch: Branch, worth: Float[Tensor, "tail head r"], wanted: Bool[Tensor, "tail src"]
    ) -> Float[Tensor, "tail state src head"]:
        moments = self.read[branch]
        squares = self.run.zeros(len(worth), *moments.shape[:3])
        for position in wanted.any(0).nonzero()[:, 0].tolist():
            tails = wanted[:, position]
            g = worth[tails].transpose(0, 1)
            squares[tails, :, position] = (g @ moments[:, position] * g).sum(-1).permute(2, 0, 1)
        traces = moments.diagonal(dim1=-2, dim2=-1).sum(-1)
        rounding = _ROUNDINGS * torch.finfo(worth.dtype).eps * worth.square().sum(-1)
        return squares.clamp_(min=0) + rounding[:, None, None] * traces

    def _zeros(self) -> Tensor:
        width = self.run.trace.weights.width
        return self.run.zeros(self.automaton.states, self.run.length, width, width)

    def _values(self, branch: Branch, carried: Tensor) -> Tensor:
        found = self.run.zeros(*carried.shape[:2], len(branch.units), branch.width, branch.width)
        for position in range(self.run.length):
            matrix = branch.value_matrix(position)
            half = (carried[:, position] @ matrix.flatten(1)).unflatten(-1, matrix.shape[1:])
            found[:, position] = matrix.permute(1, 2, 0) @ half.transpose(1, 2)
        return found

    def _carry(self, branch: Branch, carried: Tensor) -> None:
        for position in range(self.run.length):
            wire = branch.value_matrix(position).squeeze(1)
            wire.diagonal().add_(1)
            carried[:, position] = _symmetric(wire, carried[:, position] @ wire)

    def _step(self, branch: Branch, carried: Tensor) -> None:
        first = self.inputs[branch]
        arriving = self._route(first[..., None] * first[..., None, :], self.starts)
        if branch in self.read:
            arriving += self.read[branch]
        mixed = torch.einsum("hij,sjhab->sihab", branch.pattern().square(), arriving)
        routed = self._route(mixed, self.automaton.table(branch))
        for position in range(self.run.length):
            matrix = branch.write_matrix(position)
            half = (routed[:, position] @ matrix).flatten(1, 2)
            carried[:, position] += _symmetric(matrix.flatten(0, 1), half)

    def _enter(
        self, vectors: Float[Tensor, "pos d"], states: Int[Tensor, "pos"], carried: Tensor
    ) -> None:
        for position, state in enumerate(states.tolist()):
            if state < self.automaton.states:
                carried[state, position].addr_(vectors[position], vectors[position])


def _symmetric(
    left: Float[Tensor, "k d"], right: Float[Tensor, "state k d"]
) -> Float[Tensor, "state d d"]:
    """left' @ right, when that is known to be symmetric: only one triangle is multiplied out."""
    width = left.shape[1]
    product = right.new_empty(len(right), width, width)
    for start in range(0, width, _BLOCK):
        stop = start + _BLOCK
        rows = left[:, start:stop].T @ right[..., :stop]
        product[:, start:stop, :stop] = rows
        product[:, :start, start:stop] = rows[..., :start].mT
    return product
