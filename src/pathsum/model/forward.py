"""The one forward pass. Every measured number comes from it, and hooks make every experiment.

Axes: any leading ones number the experiments or the runs, and then come prompt, pos and d.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.budget import Cost
from pathsum.model.attention import AttentionTrace, softmax_trace
from pathsum.model.linear import FrozenNorm, Linear, Product
from pathsum.model.maps import EVERYWHERE, At
from pathsum.model.memory import Memo
from pathsum.model.mixer import Held, MixerTrace, Reading, Rewrite
from pathsum.model.mlp import ExpertsTrace, Neurons, NeuronsTrace
from pathsum.model.positions import Order
from pathsum.model.transformer import Compound, Mlp, Transformer
from pathsum.model.units import (
    ADDED,
    DIVIDED,
    INPUT,
    LENT,
    LOGITS,
    MIDDLE,
    NEURONS,
    NORMED,
    PER_LAYER,
    UNNORMED,
    Unit,
)
from pathsum.progress import track

HOLDS = ("patterns", "divisors", "gates")


@dataclass(frozen=True, eq=False)
class MlpTrace:
    weights: Mlp
    stream: Float[Tensor, "*rows d"]
    norm: FrozenNorm
    neurons: "NeuronsTrace | ExpertsTrace | CompoundTrace"
    out_norm: FrozenNorm
    output: Float[Tensor, "*#rows d"]
    per_layer: Tensor | None = None  # the embedding that it was given


class CompoundTrace(NamedTuple):
    first: MlpTrace
    second: MlpTrace


@dataclass(frozen=True, eq=False)
class EndTrace:
    """From the token embeddings to the first stream, or from the last stream to its normed form."""

    input: Float[Tensor, "*rows d"]
    norm: FrozenNorm
    output: Float[Tensor, "*rows d"]
    rows: Float[Tensor, "*#rows wide"] | None = None  # the tokens' rows of a per-layer table
    per_layer: Float[Tensor, "*#rows layer n"] | None = None
    per_layer_norm: FrozenNorm | None = None


class Earlier(NamedTuple):
    """What a layer may read besides its own stream: the streams that entered others, by layer."""

    streams: Mapping[int, Tensor]
    per_layer: Float[Tensor, "*batch pos layer n"] | None


SublayerTrace = MixerTrace | MlpTrace | EndTrace
UnitValues = Float[Tensor, "*batch pos unit n"]


@dataclass(frozen=True, eq=False)
class Trace:
    """All that a run leaves behind. A lean run works out each part when it is read."""

    weights: Transformer
    order: Order
    start: EndTrace
    streams: Mapping[int, Float[Tensor, "*batch pos d"]]
    mixers: Mapping[int, MixerTrace]
    mlps: Mapping[int, MlpTrace]
    finish: Callable[[], EndTrace]
    memo: Memo
    # What an edit has made of parts that would otherwise be worked out again.
    rewritten: dict[Unit, Tensor] = field(default_factory=dict)

    @cached_property
    def end(self) -> EndTrace:
        return self.finish()

    def stream(self, layer: int) -> Float[Tensor, "*batch pos n"]:
        """The stream that enters a layer. Before layer 0 come the model's `inputs`."""
        if layer < 0:
            embeddings, rows = self.start.input, self.start.rows
            return embeddings if rows is None else torch.cat([embeddings, rows], -1)
        return self.streams[layer] if layer < len(self.streams) else self.end.input

    def attention(self, layer: int) -> AttentionTrace:
        self.weights.attention(layer)  # refuses a layer that has none
        return softmax_trace(self.mixers[layer])

    def neurons(self, layer: int) -> NeuronsTrace:
        self.weights.neurons(layer)  # refuses a layer that has none
        neurons = self.mlps[layer].neurons
        assert isinstance(neurons, NeuronsTrace)
        return neurons

    def writer(self, part: Unit) -> list[Linear | FrozenNorm]:
        """What takes a part of a sublayer, with its units side by side, to the stream."""
        kind, layer, _, port = part
        if kind == "head" and port == "O":
            return [self.mixers[layer].weights.output, self.mixers[layer].out_norm]
        if kind == "mlp" and port == NEURONS:
            return [self.weights.neurons(layer).output, self.mlps[layer].out_norm]
        return [self.mlps[layer].out_norm] if kind == "mlp" and port == UNNORMED else []

    def logits(self, at: At, stream: Tensor | None = None) -> Float[Tensor, "*rows vocab"]:
        """The logits of this run, or of another last stream under its divisors."""
        if stream is None:
            return self.weights.logits(self.end.output[..., *at, :])
        return self.weights.logits(self.end.norm.affine(stream[at], at))


class Hooks:
    """What an experiment changes or watches. These change nothing."""

    def read(self, sublayer: Unit, stream: Tensor) -> Reading:
        return Reading(stream)

    def write(self, part: Unit, inner: UnitValues) -> Tensor:
        """What each unit writes: a vector as wide as the stream, or a part of a head or an MLP."""
        return inner

    def product(self, linear: Linear, x: Float[Tensor, "*batch pos m"]) -> Tensor:
        return linear.affine(x)

    def ran(self, sublayer: Unit, trace: SublayerTrace) -> None:
        pass


def forward(
    weights: Transformer,
    x: Float[Tensor, "*batch pos n"],
    hooks: Hooks,
    held: Trace | None = None,
    hold: Collection[str] = HOLDS,
    first_layer: int = -1,
    order: Order | None = None,
) -> Tensor:
    """The final normed stream, with what `hold` names taken from the run `held`.

    x is the model's `inputs`, or else the stream that enters `first_layer`, and then `held` gives all
    that came before. Its tokens are in the order that is given, or in that run's, or else in one line.
    """
    order = order or (held.order if held else Order(x.shape[-2]))
    _, divisors, _ = kept = tuple(held if kind in hold else None for kind in HOLDS)
    if first_layer < 0:
        start = run_start(weights, x, order, hooks, divisors)
        x, per_layer, lent = start.output, start.per_layer, {}
    else:
        assert held is not None
        per_layer = held.start.per_layer
        lent = {layer: held.stream(layer) for layer in weights.lenders if layer < first_layer}
    for layer in track(range(max(first_layer, 0), len(weights.blocks)), "Running the model"):
        x = entering(hooks, layer, x)
        if layer in weights.lenders:
            lent[layer] = x
        x = run_layer(weights, layer, x, Earlier(lent, per_layer), order, hooks, kept)
    return run_end(weights, entering(hooks, len(weights.blocks), x), hooks, divisors).output


def run_start(
    weights: Transformer, x: Tensor, order: Order, hooks: Hooks, divisors: Trace | None = None
) -> EndTrace:
    rows, per_layer, its_norm = None, None, None
    if weights.per_layer:
        x, rows = x[..., : weights.width], x[..., weights.width :]
        per_layer, its_norm = weights.per_layer.embeddings(
            x, rows, divisors.start.per_layer_norm if divisors else None
        )
    stream, norm = weights.embed_norm.apply(x, divisors.start.norm if divisors else None)
    if (positions := weights.embed_positions(order)) is not None:
        stream = stream + positions
    start = EndTrace(x, norm, _written(hooks, INPUT, stream), rows, per_layer, its_norm)
    hooks.ran(INPUT, start)
    return start


def entering(hooks: Hooks, layer: int, x: Tensor) -> Tensor:
    """The stream that a layer gets, after any edit of the stream itself."""
    return _written(hooks, Unit("stream", layer), x)


def run_layer(
    weights: Transformer,
    layer: int,
    x: Float[Tensor, "*batch pos d"],
    earlier: Earlier,
    order: Order,
    hooks: Hooks,
    held: tuple[Trace | None, ...] = (None,) * len(HOLDS),
) -> Tensor:
    """`held` has the run that each of HOLDS is taken from."""
    block, here = weights.blocks[layer], Unit("head", layer)
    kept = Held(*(run.mixers[layer] if run else None for run in held))
    reading = hooks.read(here, x)
    if lender := block.mixer.lender:
        reading = reading._replace(lent=hooks.read(here.at(LENT), earlier.streams[lender.layer]))
    written, heads = block.mixer.mix(
        order, reading, partial(_rewritten, hooks, here), hooks.product, kept
    )
    hooks.ran(here, heads)
    after = x + _written(hooks, here.at(ADDED), written)
    if block.mlp is None:
        return after
    here, after = Unit("mlp", layer), _written(hooks, Unit(MIDDLE, layer), after)
    kept_mlps = (run.mlps[layer] if run else None for run in held[1:])
    per_layer = None
    if earlier.per_layer is not None:
        per_layer = _written(hooks, here.at(PER_LAYER), earlier.per_layer[..., layer, :])
    read = hooks.read(here, x if block.parallel else after).stream
    rewrite = partial(_rewritten, hooks, here)
    mlp = feed_forward(block.mlp, read, per_layer, rewrite, hooks.product, *kept_mlps)
    mlp = replace(mlp, output=_written(hooks, here, mlp.output))
    hooks.ran(here, mlp)
    return after + mlp.output if block.scale == 1 else (after + mlp.output) * block.scale


def run_end(
    weights: Transformer, x: Tensor, hooks: Hooks, divisors: Trace | None = None
) -> EndTrace:
    x = hooks.read(LOGITS, x).stream
    normed, norm = weights.final_norm.apply(x, divisors.end.norm if divisors else None)
    end = EndTrace(x, norm, normed)
    hooks.ran(LOGITS, end)
    return end


def _written(hooks: Hooks, part: Unit, x: Tensor) -> Tensor:
    return hooks.write(part, x.unsqueeze(-2)).squeeze(-2)


def _rewritten(hooks: Hooks, sublayer: Unit, inner: Tensor, port: str) -> Tensor:
    return hooks.write(sublayer.at(port), inner)


def _as_it_is(inner: Tensor, port: str) -> Tensor:
    return inner


def feed_forward(
    weights: Mlp,
    x: Float[Tensor, "*rows d"],
    per_layer: Tensor | None = None,
    rewrite: Rewrite = _as_it_is,
    product: Product = Linear.affine,
    divisors: MlpTrace | None = None,
    gates: MlpTrace | None = None,
) -> MlpTrace:
    """Run an MLP on the stream x. Divisors and gates may be another run's."""
    read, norm = weights.norm.apply(x, divisors.norm if divisors else None)
    neurons: NeuronsTrace | ExpertsTrace | CompoundTrace
    if isinstance(weights.neurons, Neurons):
        if gates and isinstance(gates.neurons, NeuronsTrace):
            hidden, neurons = gates.neurons.gated.affine(read), gates.neurons
            if weights.neurons.per_layer and per_layer is not None:
                hidden = hidden + gates.neurons.slopes[EVERYWHERE][1] * per_layer
        else:
            hidden, neurons = weights.neurons.activate(read, product, per_layer)
        hidden = rewrite(hidden.unsqueeze(-1), NEURONS).squeeze(-1)
        output = product(weights.neurons.output, hidden)
    elif isinstance(weights.neurons, Compound):
        firsts, seconds = zip(_parts(divisors), _parts(gates), strict=True)
        first = feed_forward(weights.neurons.first, read, None, _as_it_is, product, *firsts)
        seen = read + first.output if weights.neurons.in_turn else read
        second = feed_forward(weights.neurons.second, seen, per_layer, _as_it_is, product, *seconds)
        output, neurons = first.output + second.output, CompoundTrace(first, second)
    elif gates and isinstance(gates.neurons, ExpertsTrace):
        output, neurons = gates.neurons.held.affine(read), gates.neurons
    else:
        output, neurons = weights.neurons.fire(read, x)
    output = rewrite(output.unsqueeze(-2), UNNORMED).squeeze(-2)
    output, out_norm = weights.out_norm.apply(output, divisors.out_norm if divisors else None)
    return MlpTrace(weights, x, norm, neurons, out_norm, output, per_layer)


def _parts(trace: MlpTrace | None) -> tuple[MlpTrace | None, MlpTrace | None]:
    return trace.neurons if trace and isinstance(trace.neurons, CompoundTrace) else (None, None)


def held_logits(
    held: Trace, embeddings: Float[Tensor, "prompt pos n"], hold: Collection[str]
) -> Float[Tensor, "prompt pos vocab"]:
    """The logits for other token embeddings. A softcap on them is one more gate."""
    weights = held.weights
    logits = weights.unembed.affine(forward(weights, embeddings, Hooks(), held, hold))
    if "gates" not in hold or not weights.softcap:
        return weights.capped(logits)
    before = weights.unembed.affine(held.end.output)
    return logits * torch.where(before == 0, 1, weights.capped(before) / before)


def activation(trace: Trace, unit: Unit) -> UnitValues:
    """What all units of a sublayer wrote in a run, or have at a port."""
    if unit in trace.rewritten:
        return trace.rewritten[unit]
    kind, layer, _, part = unit
    if kind == "input":
        return trace.start.output.unsqueeze(-2)
    if kind == "stream":
        return trace.stream(layer).unsqueeze(-2)
    if kind == MIDDLE:
        return trace.mlps[layer].stream.unsqueeze(-2)
    if part == PER_LAYER:
        assert trace.start.per_layer is not None
        return trace.start.per_layer[..., layer : layer + 1, :]
    if part == NEURONS:
        return trace.neurons(layer).activations().unsqueeze(-1)
    if kind == "mlp":
        return _in_mlp(trace.mlps[layer], part)
    heads = trace.mixers[layer]
    if part == ADDED:
        unnormed = heads.weights.output.affine(heads.mixed.flatten(-2))
        return heads.out_norm.affine(unnormed).unsqueeze(-2)
    return heads.mixed if part in ("", "O") else heads.inner(part)


def _in_mlp(trace: MlpTrace, part: str) -> UnitValues:
    if part in (DIVIDED, NORMED):
        norm = trace.weights.norm.bare if part == DIVIDED else trace.weights.norm
        return norm.apply(trace.stream)[0].unsqueeze(-2)
    if part == UNNORMED and trace.out_norm.input is not None:
        return trace.out_norm.input.unsqueeze(-2)
    if part == UNNORMED and (gain := trace.weights.out_norm.gain) is not None:
        return (trace.output / gain).unsqueeze(-2)
    return trace.output.unsqueeze(-2)


def cost_of_passes(
    weights: Transformer, tokens: float, *, length: int = 0, edges: float = 0, memory: float = 0
) -> Cost:
    """Forward passes of so many tokens in all, in prompts of any `length` that is long enough to count.

    Each token also sends a vector along `edges` edges.
    """
    mixed = sum(block.mixer.work(length) * block.mixer.output.shape[0] for block in weights.blocks)
    products = len(weights.blocks) * weights.layer_size + mixed + edges * weights.width
    return Cost(2 * tokens * products, memory, weights.device)
