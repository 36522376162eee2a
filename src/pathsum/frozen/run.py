"""A run with its attention patterns, norm divisors and MLP gates held fixed.

What is left is a list of linear stages. Each one maps the stream x to

    x + sum of branch(x) + sum of sources

so the target is a sum over paths: start at a source, and at each stage take a branch or none.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.frozen.branches import Branch, FeedForward, Heads
from pathsum.frozen.targets import Target
from pathsum.frozen.units import BIAS, PARTS, Unit
from pathsum.model.linear import At
from pathsum.model.transformer import Trace

VIEWS = ("carry", "source", "step")


@dataclass(frozen=True, eq=False)
class Source:
    """Vectors that enter the stream from outside. None stands for zeros."""

    unit: Unit
    vectors: Callable[[At], Tensor | None]


@dataclass(frozen=True, eq=False)
class Stage:
    layer: int
    branches: tuple[Branch, ...]
    sources: tuple[Source, ...]


@dataclass(frozen=True, eq=False)
class FrozenRun:
    """The stages up to where the target is read. The first holds only the three parts of input."""

    trace: Trace
    tokens: tuple[str, ...]
    view: str
    stages: tuple[Stage, ...]
    target: Target

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def device(self) -> torch.device:
        return self.trace.weights.device

    @cached_property
    def steps(self) -> tuple[Branch, ...]:
        """The branches whose units are steps of a path."""
        return tuple(b for stage in self.stages for b in stage.branches if not b.carried)

    @cached_property
    def sources(self) -> tuple[Unit, ...]:
        return tuple(dict.fromkeys(s.unit for stage in self.stages for s in stage.sources))

    @cached_property
    def row_flops(self) -> float:
        """The arithmetic of carrying one vector through every stage."""
        return 2.0 * sum(
            branch.size + branch.reach * len(branch.units) * branch.width
            for stage in self.stages
            for branch in stage.branches
        )

    def zeros(self, *shape: int) -> Tensor:
        return self.trace.embeddings.new_zeros(shape)

    def index(self, values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)

    def aimed_at(self, target: Target) -> "FrozenRun":
        """The same run, up to a target that is read no later."""
        stages = tuple(stage for stage in self.stages if stage.layer < target.layer)
        return replace(self, stages=stages, target=target)

    def fed(self, embeddings: Float[Tensor, "pos d"]) -> "FrozenRun":
        """The same maps with these token embeddings as the only source. It has no real stream."""
        stages = [replace(stage, sources=()) for stage in self.stages[1:]]
        first = _input_stage(self.trace.embed_norm.forward(embeddings), None, None)
        return replace(self, stages=(first, *stages))


def freeze(trace: Trace, tokens: Sequence[str], view: str, target: Target) -> FrozenRun:
    weights = trace.weights
    bias = weights.embed_norm.bias
    bias = None if bias is None else bias.expand(len(tokens), -1)
    embeddings = trace.embed_norm.forward(trace.embeddings)
    first = _input_stage(embeddings, weights.embed_positions(len(tokens)), bias)
    layers = (stage for layer in range(target.layer) for stage in _stages(trace, layer, view))
    return FrozenRun(trace, tuple(tokens), view, (first, *layers), target)


def _input_stage(*parts: Float[Tensor, "pos d"] | None) -> Stage:
    return Stage(-1, (), tuple(map(_stored, PARTS, parts)))


def _stages(trace: Trace, layer: int, view: str) -> Iterator[Stage]:
    heads, mlp = Heads(trace.attention[layer], layer), trace.mlps[layer]
    attention = Stage(layer, (heads,), (Source(BIAS, heads.bias),))
    if mlp is None:
        yield attention
    elif view == "source":
        yield attention
        yield Stage(layer, (), (_stored(Unit("mlp", layer), mlp.output),))
    else:
        neurons = FeedForward(mlp, layer, carried=view == "carry")
        bias = Source(BIAS, neurons.bias)
        if trace.weights.blocks[layer].parallel:
            yield Stage(layer, (heads, neurons), (*attention.sources, bias))
        else:
            yield attention
            yield Stage(layer, (neurons,), (bias,))


def _stored(unit: Unit, vectors: Float[Tensor, "pos d"] | None) -> Source:
    return Source(unit, lambda at: None if vectors is None else vectors[at])
