"""A run as a list of linear stages. Each one maps the stream x to

    x + wire(x) + sum of step(x) + sum of sources

so a target is a sum over paths: start at a source, and at each stage take a step or none. The wire
is an MLP that is no step: a path's value includes every way through it or past it. It may also be what
an edit or a layer's scale takes out of the stream. A stage's steps may read x as it entered an earlier
stage, as heads do that share an earlier layer's keys and values.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import Generic, NamedTuple, TypeVar

from jaxtyping import Float, Int
from torch import Tensor

from pathsum.linear.branches import Basis, Branch, InPlace
from pathsum.model.attention import AttentionTrace, softmax_trace
from pathsum.model.cases import Case
from pathsum.model.forward import CompoundTrace, MlpTrace
from pathsum.model.linear import FrozenNorm
from pathsum.model.maps import EVERYWHERE, Added, At, Chain, Map
from pathsum.model.mixer import MixerTrace
from pathsum.model.runs import Pair, Run
from pathsum.model.transformer import Compound
from pathsum.model.units import Unit, Units
from pathsum.progress import track

Read = TypeVar("Read")


class Phase(IntEnum):
    """Within a layer. Only a dictionary of the stream makes a stage at ENTERING or MIDDLE."""

    EDITED = -1  # by an edit of the stream itself
    ENTERING = 0
    HEADS = 1  # and the MLP too, in a parallel block
    LENT = 2  # the same heads' keys and values, if those read an earlier layer's stream
    MIDDLE = 3
    MLP = 4
    SCALED = 5  # by a number that multiplies the whole stream


class Moment(NamedTuple):
    layer: int
    phase: Phase


@dataclass(frozen=True, eq=False)
class Source:
    """Vectors that enter the stream from outside. None stands for zeros.

    A source with a basis is a range of neurons, features or heads, and its unit is the first of them.
    """

    unit: Unit
    vectors: Callable[[At], Tensor | None]
    basis: Basis | None = None
    beside: str = ""  # "head" or "mlp", if it is part of what that sublayer adds
    bias_of: Branch | None = None  # an MLP, if it is the offset of that branch's reader

    @classmethod
    def of(cls, unit: Unit, vectors: Float[Tensor, "prompt pos d"] | None) -> "Source":
        return cls(unit, lambda at: None if vectors is None else vectors[at])

    @classmethod
    def deferred(cls, unit: Unit, find: Callable[[], Float[Tensor, "prompt pos d"]]) -> "Source":
        """For vectors that are costly, and that many questions never read."""
        found = cache(find)
        return cls(unit, lambda at: found()[at])

    @classmethod
    def of_basis(cls, first: Unit, basis: Basis) -> "Source":
        return cls(first, basis.vectors, basis)

    def members(self, columns: Int[Tensor, "some"]) -> list[Unit]:
        """The units in some columns of its basis. With no basis, its own unit is in column 0."""
        if self.basis is None:
            return [self.unit] * len(columns)
        kind, layer, _, port = self.unit
        return [Unit(kind, layer, number, port) for number in self.basis.numbers[columns].tolist()]

    @property
    def layerless(self) -> bool:
        """A source with no layer is all that enters under its name before a path's first step."""
        return self.unit.layer < 0


@dataclass(frozen=True, eq=False)
class Stage:
    layer: int
    steps: tuple[Branch, ...] = ()
    wire: Branch | None = None
    sources: tuple[Source, ...] = ()
    phase: Phase = Phase.HEADS
    reads_at: Moment | None = None  # the stage whose stream its steps read, if that is not its own

    @property
    def moment(self) -> Moment:
        return Moment(self.layer, self.phase)

    @property
    def restarts(self) -> bool:
        """Whether its sources are the whole stream, so that no path comes from before it."""
        return self.phase in (Phase.ENTERING, Phase.MIDDLE)

    @property
    def acts_on_stream(self) -> bool:
        """Whether its wire is no sublayer, and so is on the way of even a direct path."""
        return self.wire is not None and self.wire.units.kind == "stream"

    @property
    def branches(self) -> tuple[Branch, ...]:
        return (*self.steps, self.wire) if self.wire else self.steps

    def is_stepped(self, source: Source) -> bool:
        """Whether a source is a change in the weights of one of its steps, and so takes that step."""
        owner = source.unit.owner
        return owner is not None and any(b.units[0].sublayer == owner.sublayer for b in self.steps)

    def read_by(self, branch: Branch) -> Moment:
        """The stage whose stream one of its branches reads."""
        return self.reads_at if self.reads_at and branch in self.steps else self.moment


def readers_of(stages: Sequence[Stage]) -> dict[Stage, list[Branch]]:
    """The steps that read the stream as it enters each stage."""
    readers: dict[Stage, list[Branch]] = {stage: [] for stage in stages}
    by_moment = {stage.moment: stage for stage in stages}
    for stage in stages:
        readers[by_moment[stage.reads_at] if stage.reads_at else stage] += stage.steps
    return readers


def with_own_bias(stages: Iterable[Stage]) -> set[Branch]:
    """The MLPs whose bias enters beside them. Applied with it, they cost a third less than apart."""
    return {
        branch
        for stage in stages
        for branch in stage.branches
        if any(source.bias_of is branch for source in stage.sources)
    }


class Measured(NamedTuple):
    """What all paths together bring to a branch's units, before and after the mixing.

    The forward pass has left these behind, so they cost no pass of their own.
    """

    read: Callable[[At], Tensor]
    mixed: Callable[[At], Tensor]

    @classmethod
    def by_maps(cls, branch: Branch, stream: Callable[[], Tensor]) -> "Measured":
        """For a sublayer in which the runs differ by more than paths bring. It costs that sublayer."""
        return cls.by_mixing(branch, lambda: branch.read(stream(), EVERYWHERE))

    @classmethod
    def by_mixing(cls, branch: Branch, find: Callable[[], Tensor]) -> "Measured":
        read = cache(find)
        mixed = cache(lambda: branch.mixing.forward(read(), slice(None)))
        return cls(lambda at: read()[at], lambda at: mixed()[at])


class Linearised(NamedTuple):
    """A sublayer, as a branch and what enters the stream beside it."""

    branch: Branch
    sources: tuple[Source, ...]
    measured: Measured


class Rules(ABC):
    """One way to make a run, or the difference between two, linear."""

    def __init__(self, runs: Run | Pair) -> None:
        self.runs, self.trace, self.alignment = runs, runs.trace, runs.alignment
        self.positions = runs.alignment.positions

    @abstractmethod
    def explained(self, x: Float[Tensor, "*runs prompt pos n"]) -> Float[Tensor, "prompt _ n"]:
        """What the paths add up to, for any vectors in the trace."""

    @abstractmethod
    def norm(self, norm: FrozenNorm) -> Map: ...

    @abstractmethod
    def port(self, layer: int, port: str) -> Map:
        """From the normed stream to what every head has at a port."""

    @abstractmethod
    def activations(self, layer: int) -> Map:
        """From the normed stream to an MLP's neurons."""

    @abstractmethod
    def offset(self, affine: Map, at: At) -> Tensor | None:
        """What a map's biases add to what is explained. None stands for zeros."""

    @abstractmethod
    def biases(self, writer: Map) -> tuple[Source, ...]:
        """The same as a source, for a map that ends in the stream."""

    @abstractmethod
    def inputs(self) -> tuple[Source, ...]: ...

    @abstractmethod
    def heads(self, layer: int) -> Linearised:
        """With all of their ports, even if some of those read another stream."""

    @abstractmethod
    def neurons_of(
        self, trace: MlpTrace, per_layer: Tensor | None
    ) -> tuple[Map, dict[Unit, Tensor]]:
        """`whole_mlp` between the norms, for one that is not compound."""

    @abstractmethod
    def mlp(self, layer: int) -> Linearised: ...

    def starts(self, source: Unit, case: Case) -> Collection[int]:
        """The positions at which paths may start from a source."""
        return self.positions

    def mixer(self, layer: int) -> MixerTrace:
        """What a layer's heads are made linear from."""
        return self.trace.mixers[layer]

    def attention(self, layer: int) -> AttentionTrace:
        self.trace.weights.attention(layer)  # refuses a layer that has none
        return softmax_trace(self.mixer(layer))

    def whole_mlp(
        self, trace: MlpTrace, per_layer: Float[Tensor, "prompt pos n"] | None = None
    ) -> tuple[Map, dict[Unit, Tensor]]:
        """Its map, and what it adds besides, by source. Some of that is for this per-layer embedding."""
        weights = trace.weights.neurons
        if isinstance(weights, Compound) and isinstance(trace.neurons, CompoundTrace):
            (first, sources), (second, more) = (self.whole_mlp(x, per_layer) for x in trace.neurons)
            inner: Map = Added(first, second, weights.in_turn)
            if weights.in_turn:
                sources = {unit: x + second.forward(x) for unit, x in sources.items()}
            sources |= more
        else:
            inner, sources = self.neurons_of(trace, per_layer)
        out_norm = self.norm(trace.out_norm)
        whole = Chain(self.norm(trace.norm), inner, out_norm)
        return whole, {unit: out_norm.forward(x) for unit, x in sources.items()}

    def per_layer(self, layer: int) -> Float[Tensor, "prompt pos n"] | None:
        """What is explained of the embedding that a layer's MLP gets. Paths start there too."""
        given = self.trace.start.per_layer
        return None if given is None else self.explained(given[..., layer, :])

    def writer(self, part: Unit) -> Map:
        """From a part of a sublayer, with its units side by side, to the stream."""
        maps = self.trace.writer(part)
        return Chain(*(self.norm(each) if isinstance(each, FrozenNorm) else each for each in maps))

    def neurons(self, layer: int) -> Float[Tensor, "prompt pos neuron"]:
        """What is explained of an MLP's activations."""
        return self.explained(self.trace.neurons(layer).activations())

    def mlp_as_source(self, layer: int) -> tuple[Source, ...]:
        return (Source.of(Unit("mlp", layer), self.explained(self.trace.mlps[layer].output)),)

    def on_stream(self, layer: int, added: Map) -> Branch:
        """A wire that is no sublayer."""
        rows, width = InPlace(len(self.positions)), self.trace.weights.width
        return Branch(Units("stream", layer), width, added, rows, Chain())

    def entering(self, layer: int) -> tuple[Stage, ...]:
        """Any change to the stream itself, as it enters a layer or the final norm."""
        return ()


class Walk(ABC, Generic[Read]):
    """Carries something forwards through the stages: vectors, their moments, or counts of paths."""

    def walk(self, stages: Sequence[Stage], doing: str | None = None) -> None:
        """A walk that may be long says what it is `doing`."""
        readers, read = readers_of(stages), dict[Branch, Read]()
        for stage in track(stages, doing) if doing else stages:
            # In a parallel block, neither branch sees what the other writes.
            read |= {branch: self.read(branch) for branch in readers[stage]}
            if stage.wire:
                self.carry(stage.wire)
            for branch in stage.steps:
                self.write(branch, read.pop(branch))
            for source in stage.sources:
                self.enter(source)

    @abstractmethod
    def read(self, branch: Branch) -> Read: ...

    @abstractmethod
    def carry(self, wire: Branch) -> None: ...

    @abstractmethod
    def write(self, branch: Branch, read: Read) -> None: ...

    @abstractmethod
    def enter(self, source: Source) -> None: ...
