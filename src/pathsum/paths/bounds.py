"""How large any one path can be, given its tail.

Let C be the sum of v v' over every beginning v that arrives at some layer and position. For a
tail with the covector g there, the squares of all its completions sum to g' C g, so none exceeds
its root. Inputs that have taken no step are left out of C, as the search values those exactly.

C follows a recursion: a head adds the sum over j of A[i, j]^2 W' C[j] W, and a carried MLP turns
C into (I + M)' C (I + M). `Moments` follows it exactly. `Probes` estimates it, from passes in
which every beginning has a random sign. Both keep one C for each state of the automaton.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from pathsum.budget import Cost
from pathsum.linear.branches import Branch
from pathsum.linear.run import LinearRun
from pathsum.linear.stages import Source, Walk
from pathsum.model.maps import At
from pathsum.model.precision import rounding_of
from pathsum.paths.automaton import Automaton
from pathsum.paths.tails import Inputs

PROBES = 3
WIDENING = 1.5

# Rounding in g' C g is of the order of eps |g|^2 trace(C). The proof allows this many times that.
_ROUNDINGS = 8
_BLOCK = 192


class Bounds(Walk[None]):
    """For the first prompt of a run."""

    proves: bool

    def __init__(self, run: LinearRun, automaton: Automaton) -> None:
        self.run, self.automaton, self.at = run, automaton, run.at()
        self.starts = run.index([automaton.starts_of(unit)[0] for unit in automaton.layerless])
        self.starts = self.starts.view(len(automaton.layerless), run.length)
        # The inputs cost a pass, so they are carried only at the rows where a matching path can start.
        self.input_starts = (self.starts < automaton.states).nonzero()
        self.inputs = Inputs(run, automaton.layerless, self.input_starts).seen
        # What each step reads. It is missing where no beginning has arrived yet.
        self.seen: dict[Branch, Callable[[], Tensor]] = {}
        self.stream: Tensor | None = None
        stages = run.live_stages
        if any(stage.steps for stage in stages):
            # No step reads what the last stage with steps adds.
            last = max(n for n, stage in enumerate(stages) if stage.steps)
            self._last = replace(stages[last], wire=None, sources=())
            self.walk([*stages[:last], self._last], "Bounding paths")
        self.stream = None

    def inputs_everywhere(self, branch: Branch | None) -> Float[Tensor, "source pos unit r"]:
        some = self.inputs[branch]()
        if len(some) == self.starts.numel():
            return some.reshape(*self.starts.shape, *some.shape[1:])
        zeros = self.run.zeros(*self.starts.shape, *some.shape[1:])
        return zeros.index_put_(tuple(self.input_starts.T), some)

    def read(self, branch: Branch) -> None:
        if self.stream is not None:
            self.seen[branch] = self._read(branch, self.stream)

    def carry(self, wire: Branch) -> None:
        if self.stream is not None:
            self._carry(wire, self.stream)

    def write(self, branch: Branch, read: None) -> None:
        if branch not in self._last.steps:
            self._step(branch, self.automaton.table(branch.units)[:, 0], self._begun())

    def enter(self, source: Source) -> None:
        if not source.layerless:
            self._enter(source, self.automaton.start(source.unit)[0], self._begun())

    @abstractmethod
    def squares(
        self, branch: Branch, g: Float[Tensor, "tail #src unit r"], wanted: Bool[Tensor, "tail src"]
    ) -> Float[Tensor, "tail state src unit"]:
        """A bound on g' C g for each unit and source position. Unwanted entries may be left 0."""

    @abstractmethod
    def _zeros(self) -> Tensor: ...

    @abstractmethod
    def _read(self, branch: Branch, stream: Tensor) -> Callable[[], Tensor]: ...

    @abstractmethod
    def _carry(self, wire: Branch, stream: Tensor) -> None: ...

    @abstractmethod
    def _step(
        self, branch: Branch, onward: Int[Tensor, "state pos unit"], stream: Tensor
    ) -> None: ...

    @abstractmethod
    def _enter(self, source: Source, states: Int[Tensor, "pos"], stream: Tensor) -> None: ...

    def _begun(self) -> Tensor:
        if self.stream is None:
            self.stream = self._zeros()
        return self.stream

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

    def __init__(self, run: LinearRun, automaton: Automaton) -> None:
        self._random = torch.Generator("cpu").manual_seed(0)
        self._lengths: dict[Branch, Float[Tensor, "state pos unit"]] = {}
        super().__init__(run, automaton)

    @staticmethod
    def cost(run: LinearRun, automaton: Automaton) -> Cost:
        starts = sum(len(run.starts(source, run.case)) for source in automaton.layerless)
        rows = PROBES * automaton.states * run.length + starts
        widths = (len(branch.units) * branch.width for branch in run.steps)
        read = sum(min(width, run.width) if run.trace.memo.lean else width for width in widths)
        return run.cost(rows, rows * (read + 16 * run.width), passes=2)

    def squares(
        self, branch: Branch, g: Float[Tensor, "tail #src unit r"], wanted: Bool[Tensor, "tail src"]
    ) -> Float[Tensor, "tail state src unit"]:
        probes = self.seen[branch]()
        squares = torch.einsum("njhr,spjhr->nspjh", g, probes).square_().mean(2)
        # Beginnings may cancel along g by chance, but seldom in every direction. So what a random
        # direction of g's length would find is added.
        squares += g.square().mean(-1)[:, None] * self._lengths[branch]
        return squares.mul_(WIDENING**2)

    def _zeros(self) -> Tensor:
        return self.run.zeros(self.automaton.states, PROBES, self.run.length, self.run.width)

    def _read(self, branch: Branch, stream: Tensor) -> Callable[[], Tensor]:
        probes = self.run.read_later(branch, stream, self.at)
        self._lengths[branch] = torch.linalg.vector_norm(probes(), dim=-1).square().mean(1)
        return probes

    def _carry(self, wire: Branch, stream: Tensor) -> None:
        stream += wire.write(wire.read(stream, self.at), self.at)

    def _step(self, branch: Branch, onward: Int[Tensor, "state pos unit"], stream: Tensor) -> None:
        signs = self._signs(len(self.starts), PROBES, 1, 1, 1)
        first = self.inputs_everywhere(branch)[:, None] * signs
        arriving = self._route(first, self.starts[:, None])
        if branch in self.seen:
            arriving += self.seen[branch]()
        # A sign where a unit reads times one where it writes gives each edge a sign of its own.
        shape = (PROBES, self.run.length, len(branch.units), 1)
        mixed = branch.mixing.forward(arriving.mul_(self._signs(*shape)), self.at.prompts)
        stream += branch.write(self._route(mixed * self._signs(*shape), onward[:, None]), self.at)

    def _enter(self, source: Source, states: Int[Tensor, "pos"], stream: Tensor) -> None:
        if source.basis:
            signs = self._signs(1, PROBES, 1, len(source.basis.numbers))
            stream += self._route(source.basis.vectors(self.at, signs), states[None, None])
        elif (vectors := source.vectors(self.at)) is not None:
            stream += self._route(vectors * self._signs(1, PROBES, 1, 1), states[None, None])

    def _signs(self, *shape: int) -> Tensor:
        signs = torch.randint(2, shape, generator=self._random, device="cpu") * 2 - 1
        return signs.to(self.run.target.covectors)


class Moments(Bounds):
    """Carries C itself, as [state, pos, d, d]."""

    proves = True

    @staticmethod
    def cost(run: LinearRun, automaton: Automaton) -> Cost:
        states, width, length = automaton.states, run.width, run.length
        read = [len(branch.units) * branch.width**2 for branch in run.steps]
        # Each branch costs two products with C, and its mixing. An MLP also costs its own matrix.
        flops = 2.0 * states * length * sum(read)
        for branch in (branch for stage in run.stages[:-1] for branch in stage.branches):
            flops += (1.3 + 2 * len(branch.units.ports)) * states * width**3
            flops += branch.size * width if branch.units.kind != "head" else 0
        numbers = states * (width**2 + sum(read) + 4 * max(read, default=0))
        return Cost(length * flops, length * numbers * run.model.weights.dtype.itemsize, run.device)

    def squares(
        self, branch: Branch, g: Float[Tensor, "tail #src unit r"], wanted: Bool[Tensor, "tail src"]
    ) -> Float[Tensor, "tail state src unit"]:
        moments, g = self.seen[branch](), g[:, 0]
        squares = self.run.zeros(len(g), *moments.shape[:3])
        by_row = wanted.T.nonzero()[:, 1].split(wanted.sum(0).tolist())
        for row, tails in enumerate(by_row):
            if len(tails):
                some = g[tails].transpose(0, 1)
                squares[tails, :, row] = (some @ moments[:, row] * some).sum(-1).permute(2, 0, 1)
        traces = moments.diagonal(dim1=-2, dim2=-1).sum(-1)
        rounding = _ROUNDINGS * rounding_of(g) * g.square().sum(-1)
        return squares.clamp_(min=0) + rounding[:, None, None] * traces

    def _zeros(self) -> Tensor:
        return self.run.zeros(
            self.automaton.states, self.run.length, self.run.width, self.run.width
        )

    def _read(self, branch: Branch, stream: Tensor) -> Callable[[], Tensor]:
        found = self.run.zeros(*stream.shape[:2], len(branch.units), branch.width, branch.width)
        identity = self._identity(self.run.width)
        for row in range(self.run.length):
            matrix = branch.reader.matrix(self._at(row), identity)
            half = (stream[:, row] @ matrix).unflatten(-1, (-1, branch.width))
            by_unit = matrix.unflatten(-1, (-1, branch.width)).permute(1, 2, 0)
            found[:, row] = by_unit @ half.transpose(1, 2)
        return lambda: found

    def _carry(self, wire: Branch, stream: Tensor) -> None:
        identity = self._identity(self.run.width)
        for row in range(self.run.length):
            matrix = wire.reader.matrix(self._at(row), identity) + identity
            stream[:, row] = _symmetric(matrix, stream[:, row] @ matrix)

    def _step(self, branch: Branch, onward: Int[Tensor, "state pos unit"], stream: Tensor) -> None:
        first = self.inputs_everywhere(branch)
        arriving = self._route(first[..., None] * first[..., None, :], self.starts)
        if branch in self.seen:
            arriving += self.seen[branch]()
        mixed = branch.mixing.moments(arriving, self.run.prompts.start or 0)
        routed = branch.merge_ports(self._route(mixed, onward), -3)
        identity = self._identity(branch.units.count * branch.width)
        for row in range(self.run.length):
            matrix = branch.writer.matrix(self._at(row), identity)
            half = (routed[:, row] @ matrix.unflatten(0, (-1, branch.width))).flatten(1, 2)
            stream[:, row] += _symmetric(matrix, half)

    def _enter(self, source: Source, states: Int[Tensor, "pos"], stream: Tensor) -> None:
        for row, state in enumerate(states.tolist()):
            if state < self.automaton.states:
                at = self._at(row)
                vectors = source.basis.apart(at) if source.basis else source.vectors(at)
                if vectors is not None:
                    stream[state, row].addmm_(vectors.T, vectors)

    def _at(self, row: int) -> At:
        return self.run.at(slice(row, row + 1))

    def _identity(self, size: int) -> Tensor:
        return self.run.zeros(size, size).fill_diagonal_(1)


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
