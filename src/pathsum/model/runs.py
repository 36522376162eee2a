"""A run is some weights on some tokens, under any edits. A contrast is of a pair of runs."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from pathsum.errors import PathsumError
from pathsum.model.attention import AttentionTrace, PortTrace
from pathsum.model.cases import Case
from pathsum.model.comparing import mean_norm
from pathsum.model.forward import EndTrace, Hooks, MlpTrace, Trace, forward, record
from pathsum.model.linear import FrozenNorm, Linear
from pathsum.model.loading import Loaded
from pathsum.model.mlp import Experts, ExpertsTrace, Neurons, NeuronsTrace, Routed
from pathsum.model.positions import Order
from pathsum.model.transformer import Mlp, Transformer
from pathsum.model.units import Unit


@dataclass(frozen=True)
class Alignment:
    """The positions at which runs are explained. Each is one *row* of a linear run's stream.

    Two runs are the same before the `first` of `every` position, and that one has row 0.
    """

    first: int
    every: Sequence[int]

    @property
    def positions(self) -> Sequence[int]:
        return self.every[self.first :]

    @property
    def index(self) -> slice:
        """Takes the rows from an axis of positions."""
        return slice(self.first, len(self.every))

    def by_position(self, x: Float[Tensor, "*shape"], axis: int = -1) -> Tensor:
        """With positions in place of an axis of rows. One that has no row gets zeros."""
        return functional.pad(x.movedim(axis, -1), (self.first, 0)).movedim(-1, axis)

    def row(self, unit: Unit, position: int) -> int:
        """Of a unit that is to be explained."""
        if position < self.first:
            raise PathsumError(
                f"Position {position} is before the first change, so {unit} is the same there in "
                f"both runs. Pick position {self.first} or later."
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
        return Alignment(0, range(self.length))

    @cached_property
    def order(self) -> Order:
        return self.cases[0].order(self.model.weights.context)

    @property
    def embeddings(self) -> Float[Tensor, "prompt pos d"]:
        return self.model.embed([case.ids for case in self.cases])

    @cached_property
    def trace(self) -> Trace:
        return finite(
            self.model, record(self.model.weights, self.embeddings, self.order, self.edits)
        )

    def measure(self, read: Callable[[Trace], Tensor]) -> Tensor:
        return read(self.trace)

    def filled(self) -> "Run":
        """On the slots that it shares with its contrasts."""
        return replace(self, cases=[replace(case, ids=case.filled) for case in self.cases])

    def on_contrasts(self) -> "Run":
        """On the other tokens, or else with the other weights."""
        cases = [replace(case, ids=case.contrast or case.ids) for case in self.cases]
        return replace(self, model=self.model.other or self.model, cases=cases)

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
    """Two runs, whose `trace` has both along its first axis.

    If they differ in more than their tokens, each has its own trace among the `sides`. The weights in
    the common one are then the mean of the two, and it is only for taking secants.
    """

    trace: Trace
    alignment: Alignment
    sides: tuple[Trace, ...] = ()

    @classmethod
    def of_tokens(cls, run: Run) -> "Pair":
        """From one pass, in which the tokens that both begin with meet each weight only once."""
        weights, case, both = run.model.weights, run.cases[0], (run.filled(), run.on_contrasts())
        first = min(case.position, *(each.first_change for each in run.cases))
        if case.slots and not weights.begins_alike(*(side.order.longest for side in both)):
            first = 0
        embeddings = torch.stack([side.embeddings for side in both])
        order = Order.of_both(*(side.order for side in both))
        trace = record(weights, embeddings, order, _Sharing(first))
        return cls(finite(run.model, trace), Alignment(first, case.every_position))

    @classmethod
    def of_traces(cls, weights: Transformer, own: Trace, other: Trace, first: int = 0) -> "Pair":
        mixers = tuple(
            _heads(replace(own.attention(n), weights=weights.attention(n)), other.attention(n))
            for n in range(len(own.mixers))
        )
        mlps = {
            layer: _mlp(block.mlp, own.mlps[layer], other.mlps[layer])
            for layer, block in enumerate(weights.blocks)
            if block.mlp
        }
        start, end = _end(own.start, other.start), _end(own.end, other.end)
        trace = Trace(weights, own.order, start, mixers, mlps, end)
        return cls(trace, Alignment(first, range(own.order.length)), (own, other))

    def measure(self, read: Callable[[Trace], Tensor]) -> Float[Tensor, "2 ..."]:
        """Anything that is worked out from a trace, for both runs."""
        return torch.stack(list(map(read, self.sides))) if self.sides else read(self.trace)


def _both(a: Tensor, b: Tensor) -> Tensor:
    return a.expand(2, *a.shape) if a is b else torch.stack([a, b])


def _both_if_any(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return None if a is None or b is None else _both(a, b)


def _norm(a: FrozenNorm, b: FrozenNorm, read: Tensor | None = None) -> FrozenNorm:
    """`read` is its input in both runs, if that is at hand."""
    x = _both_if_any(a.input, b.input) if read is None or a.input is None else read
    return FrozenNorm(mean_norm(a.norm, b.norm), _both_if_any(a.divisor, b.divisor), x)


def _end(a: EndTrace, b: EndTrace) -> EndTrace:
    x = _both(a.input, b.input)
    return EndTrace(x, _norm(a.norm, b.norm, x), _both(a.output, b.output))


def _heads(a: AttentionTrace, b: AttentionTrace) -> AttentionTrace:
    ports = {
        port: PortTrace(_norm(own.norm, other.norm), _both_if_any(own.unclamped, other.unclamped))
        for (port, own), other in zip(a.ports.items(), b.ports.values(), strict=True)
    }
    x = _both(a.stream, b.stream)
    return replace(
        a,
        stream=x,
        norm=_norm(a.norm, b.norm, x),
        ports=ports,
        queries=_both(a.queries, b.queries),
        keys=_both(a.keys, b.keys),
        values=_both(a.values, b.values),
        mixed=_both(a.mixed, b.mixed),
        out_norm=_norm(a.out_norm, b.out_norm),
    )


def _mlp(weights: Mlp, a: MlpTrace, b: MlpTrace) -> MlpTrace:
    neurons: NeuronsTrace | ExpertsTrace
    match weights.neurons, a.neurons, b.neurons:
        case Experts() as experts, ExpertsTrace() as own, ExpertsTrace() as other:
            sent, shares = _both(own.sent, other.sent), _both(own.shares, other.shares)
            neurons = ExpertsTrace(Routed(experts, []), sent, shares)
        case Neurons() as plain, NeuronsTrace() as one, NeuronsTrace() as another:
            inputs = tuple(map(_both, one.preactivations, another.preactivations))
            neurons = NeuronsTrace(plain, inputs, _norm(one.inner_norm, another.inner_norm))
    x, out_norm = _both(a.stream, b.stream), _norm(a.out_norm, b.out_norm)
    return MlpTrace(
        weights, x, _norm(a.norm, b.norm, x), neurons, out_norm, _both(a.output, b.output)
    )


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


def finite(model: Loaded, trace: Trace) -> Trace:
    # The mean column stands for the unembedding. Its bias may be minus infinity, to rule a token out.
    parts, bias = [trace.end.output, model.weights.mean_unembed], model.weights.unembed.bias
    finite = trace.end.input.isfinite().all() and all(part.isfinite().all() for part in parts)
    if not finite or (bias is not None and bias.isnan().any()):
        raise PathsumError(f"{model.name} gives numbers that are not finite. Check its weights.")
    return trace
