"""A run is some weights on some tokens, under any edits. A contrast is of a pair of runs."""

import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from pathsum.errors import PathsumError
from pathsum.model.attention import AttentionTrace, softmax_trace
from pathsum.model.cases import BLANK, Case, Noise
from pathsum.model.comparing import mean_norm
from pathsum.model.deltanet import deltanet_trace
from pathsum.model.forward import CompoundTrace, EndTrace, Hooks, MlpTrace, Trace, forward
from pathsum.model.linear import FrozenNorm, Linear
from pathsum.model.loading import Loaded
from pathsum.model.memory import ByLayer, Memo, is_lean
from pathsum.model.mixer import GateTrace, MixerTrace, PortTrace
from pathsum.model.mlp import Experts, ExpertsTrace, Neurons, NeuronsTrace, Routed
from pathsum.model.positions import Order
from pathsum.model.recording import record
from pathsum.model.transformer import Compound, Mlp, Transformer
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
    """A batch of cases, padded to the longest."""

    model: Loaded
    cases: Sequence[Case]
    lean: bool = False

    @classmethod
    def of(cls, model: Loaded, cases: Sequence[Case], runs: int) -> "Run":
        """It is lean if there is no room for so many `runs` like it at once."""
        tokens = runs * len(cases) * max(case.size for case in cases)
        return cls(model, cases, is_lean(model.weights, tokens))

    @cached_property
    def length(self) -> int:
        return max(len(case.ids) for case in self.cases)

    @property
    def device(self) -> torch.device:
        return self.model.weights.device

    @property
    def seen(self) -> "Run":
        """Of all the tokens that its rows can attend to."""
        return self

    def positions(self, case: Case) -> Sequence[int]:
        """Those of one prompt's rows, padding included."""
        return range(self.length)

    @property
    def alignment(self) -> Alignment:
        return Alignment(0, range(self.length))

    @cached_property
    def order(self) -> Order:
        return Order.of_batch([case.order(self.model.weights.context) for case in self.cases])

    @property
    def embeddings(self) -> Float[Tensor, "prompt pos n"]:
        x = self.model.embed([(*c.ids, *[0] * (self.length - len(c.ids))) for c in self.cases])
        for own, case in zip(x, self.cases, strict=True):
            if case.noise and (blanks := [j for j, token in enumerate(case.ids) if token == BLANK]):
                noisy = _noisy(self.model, case.noise, case.line)
                own[blanks, : noisy.shape[-1]] = noisy[blanks]
        return x

    @cached_property
    def trace(self) -> Trace:
        trace = record(self.model.weights, self.embeddings, self.order, lean=self.lean)
        return finite(self.model, trace)

    def measure(self, read: Callable[[Trace], Tensor]) -> Tensor:
        return read(self.trace)

    def filled(self) -> "Run":
        """On the slots that it shares with its contrasts."""
        return replace(self, cases=[replace(case, ids=case.filled) for case in self.cases])

    def on_contrasts(self) -> "Run":
        """On the other tokens, or else with the other weights."""
        cases = [replace(case, ids=case.contrast or case.ids) for case in self.cases]
        return replace(self, model=self.model.other or self.model, cases=cases)

    def output_under(
        self, edits: Hooks, hold: Collection[str] = (), first_layer: int = -1
    ) -> Float[Tensor, "*experiment prompt pos d"]:
        """Only the final normed stream, which is quicker than a trace.

        The run itself gives all before `first_layer`, and whatever `hold` names.
        """
        x = self.trace.stream(first_layer)
        return forward(self.model.weights, x, edits, self.trace, hold, first_layer)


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
        first = min(min(each.position, each.first_change) for each in run.cases)
        if case.slots and not weights.begins_alike(*(side.order.longest for side in both)):
            first = 0
        embeddings = torch.stack([side.embeddings for side in both])
        order = Order.of_both(*(side.order for side in both))
        trace = record(weights, embeddings, order, _Sharing(first), lean=run.lean)
        every = range(order.length) if order.prompts else max(run.cases, key=_size).every_position
        return cls(finite(run.model, trace), Alignment(first, every))

    @classmethod
    def of_traces(cls, weights: Transformer, own: Trace, other: Trace, first: int = 0) -> "Pair":
        memo = Memo(lean=own.memo.lean)

        def heads(layer: int) -> MixerTrace:
            between = replace(own.mixers[layer], weights=weights.blocks[layer].mixer)
            return _heads(between, other.mixers[layer])

        def mlp(layer: int) -> MlpTrace:
            between = weights.blocks[layer].mlp
            assert between is not None
            return _mlp(between, own.mlps[layer], other.mlps[layer])

        trace = Trace(
            weights,
            own.order,
            _end(own.start, other.start),
            ByLayer(list(own.streams), lambda n: _both(own.stream(n), other.stream(n))),
            ByLayer(list(own.mixers), lambda n: memo(n, "heads", partial(heads, n))),
            ByLayer(list(own.mlps), lambda n: memo(n, "mlp", partial(mlp, n))),
            lambda: _end(own.end, other.end),
            memo,
        )
        return cls(trace, Alignment(first, range(own.order.length)), (own, other))

    def measure(self, read: Callable[[Trace], Tensor]) -> Float[Tensor, "2 ..."]:
        """Anything that is worked out from a trace, for both runs."""
        return torch.stack(list(map(read, self.sides))) if self.sides else read(self.trace)


def _noisy(model: Loaded, noise: Noise, line: int) -> Float[Tensor, "pos d"]:
    """Each row has a seed of its own. A prompt that comes alone has that of line 1."""
    random = torch.Generator("cpu").manual_seed(zlib.crc32(f"{noise.seed} {line or 1}".encode()))
    x = model.weights.embed_tokens(noise.ids)
    drawn = torch.randn(x.shape, generator=random, device="cpu").to(x)
    return x + noise.times * model.embedding_spread * drawn


def _size(case: Case) -> int:
    return case.size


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
    return EndTrace(
        x,
        _norm(a.norm, b.norm, x),
        _both(a.output, b.output),
        None,
        _both_if_any(a.per_layer, b.per_layer),
    )


def _heads(a: MixerTrace, b: MixerTrace) -> MixerTrace:
    ports = {
        port: PortTrace(_norm(own.norm, other.norm), _both_if_any(own.unclamped, other.unclamped))
        for (port, own), other in zip(a.ports.items(), b.ports.values(), strict=True)
    }
    x, gate = _both(a.stream, b.stream), None
    if a.gate and b.gate:
        ungated = _both(a.gate.ungated, b.gate.ungated)
        norm = _norm(a.gate.norm, b.gate.norm, ungated)
        gate = GateTrace(_both(a.gate.read, b.gate.read), ungated, norm)
    both = replace(
        a,
        stream=x,
        norm=_norm(a.norm, b.norm, x),
        lent_norm=a.lent_norm and b.lent_norm and _norm(a.lent_norm, b.lent_norm),
        ports=ports,
        gate=gate,
        mixed=_both(a.mixed, b.mixed),
        out_norm=_norm(a.out_norm, b.out_norm),
    )
    if isinstance(both, AttentionTrace):
        theirs = softmax_trace(b)
        return replace(
            both,
            blocked=(),
            rewritten=None,
            queries=_both(both.queries, theirs.queries),
            keys=_both(both.keys, theirs.keys),
            values=_both(both.values, theirs.values),
        )
    ours, others = deltanet_trace(both), deltanet_trace(b)
    return replace(
        ours,
        read={port: _both(read, others.read[port]) for port, read in ours.read.items()},
        scans=[scan.each(_both, same) for scan, same in zip(ours.scans, others.scans, strict=True)],
    )


def _mlp(weights: Mlp, a: MlpTrace, b: MlpTrace) -> MlpTrace:
    neurons: NeuronsTrace | ExpertsTrace | CompoundTrace
    match weights.neurons, a.neurons, b.neurons:
        case Experts() as experts, ExpertsTrace() as own, ExpertsTrace() as other:
            sent, shares = _both(own.sent, other.sent), _both(own.shares, other.shares)
            neurons = ExpertsTrace(Routed(experts, []), sent, shares)
        case Neurons() as plain, NeuronsTrace() as one, NeuronsTrace() as another:
            inputs = tuple(map(_both, one.preactivations, another.preactivations))
            neurons = NeuronsTrace(plain, inputs, _norm(one.inner_norm, another.inner_norm))
        case Compound() as compound, CompoundTrace() as parts, CompoundTrace() as others:
            neurons = CompoundTrace(*map(_mlp, (compound.first, compound.second), parts, others))
    x, out_norm = _both(a.stream, b.stream), _norm(a.out_norm, b.out_norm)
    return MlpTrace(
        weights, x, _norm(a.norm, b.norm, x), neurons, out_norm, _both(a.output, b.output)
    )


class _Sharing(Hooks):
    def __init__(self, shared: int) -> None:
        self.shared = shared

    def product(self, linear: Linear, x: Float[Tensor, "2 prompt pos m"]) -> Tensor:
        length, shared = x.shape[-2], self.shared
        # Putting the rows together again costs about as much as multiplying an eighth of them.
        if shared <= length // 8:
            return linear.affine(x)
        rows = linear.affine(torch.cat([x[0], x[1, :, shared:]], -2))
        first, second = rows[:, :length], rows[:, length:]
        both = first.new_empty(2, *first.shape)
        both[0], both[1, :, :shared], both[1, :, shared:] = first, first[:, :shared], second
        return both


def finite(model: Loaded, trace: Trace) -> Trace:
    """A lean run is checked when it reaches its end."""
    finish = partial(_checked_end, model, trace.finish)
    if trace.memo.lean:
        return replace(trace, finish=finish)
    finish()
    return trace


def _checked_end(model: Loaded, finish: Callable[[], EndTrace]) -> EndTrace:
    # The mean column stands for the unembedding. Its bias may be minus infinity, to rule a token out.
    end, bias = finish(), model.weights.unembed.bias
    parts = end.input, end.output, model.weights.mean_unembed
    if not all(part.isfinite().all() for part in parts) or (
        bias is not None and bias.isnan().any()
    ):
        raise not_finite(model)
    return end


def not_finite(model: Loaded) -> PathsumError:
    return PathsumError(f"{model.name} gives numbers that are not finite. Check its weights.")
