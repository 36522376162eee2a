"""A run is some weights on some tokens, under any edits. A contrast is of a pair of runs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from pathsum.errors import PathsumError
from pathsum.model.cases import Case
from pathsum.model.forward import Hooks, Trace, forward, record
from pathsum.model.linear import Linear
from pathsum.model.loading import Loaded
from pathsum.model.units import Unit


@dataclass(frozen=True)
class Alignment:
    """The positions at which runs are explained. Each is one *row* of a linear run's stream.

    Two runs meet position by position. They are the same before the `first`, which has row 0.
    """

    first: int
    length: int

    @property
    def positions(self) -> Sequence[int]:
        return range(self.first, self.length)

    @property
    def index(self) -> slice:
        """Takes the rows from an axis of positions."""
        return slice(self.first, self.length)

    def by_position(self, x: Float[Tensor, "*shape"], axis: int = -1) -> Tensor:
        """With positions in place of an axis of rows. One that has no row gets zeros."""
        return functional.pad(x.movedim(axis, -1), (self.first, 0)).movedim(-1, axis)

    def row(self, unit: Unit, position: int) -> int:
        """Of a unit that is to be explained."""
        if position < self.first:
            raise PathsumError(
                f"Position {position} is before the first changed token, so {unit} is the same there "
                f"in both runs. Pick position {self.first} or later."
            )
        return position - self.first


@dataclass(frozen=True, eq=False)
class Run:
    """A batch of cases, which have one length and one order of their tokens."""

    model: Loaded
    cases: Sequence[Case]
    edits: Hooks = field(default_factory=Hooks)

    @property
    def length(self) -> int:
        return len(self.cases[0].ids)

    @property
    def device(self) -> torch.device:
        return self.model.weights.device

    @property
    def alignment(self) -> Alignment:
        return Alignment(0, self.length)

    @property
    def embeddings(self) -> Float[Tensor, "prompt pos d"]:
        return self.model.embed([case.ids for case in self.cases])

    @cached_property
    def trace(self) -> Trace:
        trace = record(self.model.weights, self.embeddings, self.cases[0].parents, self.edits)
        return _finite(self.model, trace)

    def on_contrasts(self) -> "Run":
        cases = [replace(case, ids=case.contrast or case.ids) for case in self.cases]
        return replace(self, cases=cases)

    def edited(self, edits: Hooks) -> "Run":
        return replace(self, edits=edits)

    def output_from(
        self, plain: "Run", hold: Collection[str] = (), first_layer: int = -1
    ) -> Float[Tensor, "*experiment prompt pos d"]:
        """Only the final normed stream, which is quicker than a trace.

        The same tokens' `plain` run gives all before `first_layer`, and whatever `hold` names.
        """
        x = plain.trace.stream(first_layer)
        return forward(self.model.weights, x, self.edits, plain.trace, hold, first_layer)


@dataclass(frozen=True, eq=False)
class Pair:
    """Two runs that differ in their tokens. Their trace has both along its first axis."""

    first: Run
    second: Run

    @cached_property
    def alignment(self) -> Alignment:
        changed = (
            position
            for own, other in zip(self.first.cases, self.second.cases, strict=True)
            for position in replace(own, contrast=other.ids).changed
        )
        return Alignment(min([self.first.cases[0].position, *changed]), self.first.length)

    @cached_property
    def trace(self) -> Trace:
        """From one pass, in which the tokens that both begin with meet each weight only once."""
        model, parents = self.first.model, self.first.cases[0].parents
        both = torch.stack([self.first.embeddings, self.second.embeddings])
        return _finite(model, record(model.weights, both, parents, _Sharing(self.alignment.first)))


class _Sharing(Hooks):
    def __init__(self, shared: int) -> None:
        self.shared = shared

    def product(self, linear: Linear, x: Float[Tensor, "2 prompt pos m"]) -> Tensor:
        if not self.shared:
            return linear.affine(x)
        length, shared = x.shape[-2], self.shared
        rows = linear.affine(torch.cat([x[0], x[1, :, shared:]], -2))
        first, second = rows[:, :length], rows[:, length:]
        both = first.new_empty(2, *first.shape)
        both[0], both[1, :, :shared], both[1, :, shared:] = first, first[:, :shared], second
        return both


def _finite(model: Loaded, trace: Trace) -> Trace:
    # The mean column stands for the unembedding. Its bias may be minus infinity, to rule a token out.
    parts, bias = [trace.end.output, model.weights.mean_unembed], model.weights.unembed.bias
    finite = trace.end.input.isfinite().all() and all(part.isfinite().all() for part in parts)
    if not finite or (bias is not None and bias.isnan().any()):
        raise PathsumError(f"{model.name} gives numbers that are not finite. Check its weights.")
    return trace
