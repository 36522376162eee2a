"""The one forward pass. Every measured number comes from it, and hooks make every experiment.

Axes: any leading ones number the experiments or the runs, and then come prompt, pos and d.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.budget import Cost
from pathsum.model.attention import AttentionTrace, softmax_trace
from pathsum.model.linear import FrozenNorm, Linear, Product
from pathsum.model.maps import At
from pathsum.model.memory import Memo
from pathsum.model.mixer import Held, MixerTrace, Reading, Rewrite
from pathsum.model.mlp import ExpertsTrace, Neurons, NeuronsTrace
from pathsum.model.positions import Order
from pathsum.model.transformer import Mlp, Transformer
from pathsum.model.units import (
    ADDED,
    DIVIDED,
    INPUT,
    LOGITS,
    MIDDLE,
    NEURONS,
    NORMED,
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
    neurons: NeuronsTrace | ExpertsTrace
    out_norm: FrozenNorm
    output: Float[Tensor, "*rows d"]


@dataclass(frozen=True, eq=False)
class EndTrace:
    """From the token embeddings to the first stream, or from the last stream to its normed form."""

    input: Float[Tensor, "*rows d"]
    norm: FrozenNorm
    output: Float[Tensor, "*rows d"]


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

    def stream(self, layer: int) -> Float[Tensor, "*batch pos d"]:
        """The stream that enters a layer. Before layer 0 come the token embeddings."""
        if layer < 0:
            return self.start.input
        return self.streams[layer] if layer < len(self.streams) else self.end.input

    def attention(self, layer: int) -> AttentionTrace:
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
    x: Float[Tensor, "*batch pos d"],
    hooks: Hooks,
    held: Trace | None = None,
    hold: Collection[str] = HOLDS,
    first_layer: int = -1,
    order: Order | None = None,
) -> Tensor:
    """The final normed stream, with what `hold` names taken from the run `held`.

    x is token embeddings, or else the stream that enters `first_layer`. Its tokens are in the order
    of the run that is held, or in the one that is given, or else in one line.
    """
    order = held.order if held else order or Order(x.shape[-2])
    _, divisors, _ = kept = tuple(held if kind in hold else None for kind in HOLDS)
    if first_layer < 0:
        x = run_start(weights, x, order, hooks, divisors).output
    for layer in track(range(max(first_layer, 0), len(weights.blocks)), "Running the model"):
        x = run_layer(weights, layer, entering(hooks, layer, x), order, hooks, kept)
    return run_end(weights, entering(hooks, len(weights.blocks), x), hooks, divisors).output


def run_start(
    weights: Transformer, x: Tensor, order: Order, hooks: Hooks, divisors: Trace | None = None
) -> EndTrace:
    stream, norm = weights.embed_norm.apply(x, divisors.start.norm if divisors else None)
    if (positions := weights.embed_positions(order)) is not None:
        stream = stream + positions
    start = EndTrace(x, norm, _written(hooks, INPUT, stream))
    hooks.ran(INPUT, start)
    return start


def entering(hooks: Hooks, layer: int, x: Tensor) -> Tensor:
    """The stream that a layer gets, after any edit of the stream itself."""
    return _written(hooks, Unit("stream", layer), x)


def run_layer(
    weights: Transformer,
    layer: int,
    x: Float[Tensor, "*batch pos d"],
    order: Order,
    hooks: Hooks,
    held: tuple[Trace | None, ...] = (None,) * len(HOLDS),
) -> Tensor:
    """`held` has the run that each of HOLDS is taken from."""
    block, here = weights.blocks[layer], Unit("head", layer)
    kept = Held(*(run.mixers[layer] if run else None for run in held))
    written, heads = block.mixer.mix(
        order, hooks.read(here, x), partial(_rewritten, hooks, here), hooks.product, kept
    )
    hooks.ran(here, heads)
    after = x + _written(hooks, here.at(ADDED), written)
    if block.mlp is None:
        return after
    here, after = Unit("mlp", layer), _written(hooks, Unit(MIDDLE, layer), after)
    read = hooks.read(here, x if block.parallel else after).stream
    kept_mlps = (run.mlps[layer] if run else None for run in held[1:])
    mlp = feed_forward(block.mlp, read, partial(_rewritten, hooks, here), hooks.product, *kept_mlps)
    mlp = replace(mlp, output=_written(hooks, here, mlp.output))
    hooks.ran(here, mlp)
    return after + mlp.output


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


def feed_forward(
    weights: Mlp,
    x: Float[Tensor, "*rows d"],
    rewrite: Rewrite = lambda inner, _: inner,
    product: Product = Linear.affine,
    divisors: MlpTrace | None = None,
    gates: MlpTrace | None = None,
) -> MlpTrace:
    """Run an MLP on the stream x. Divisors and gates may be another run's."""
    read, norm = weights.norm.apply(x, divisors.norm if divisors else None)
    neurons: NeuronsTrace | ExpertsTrace
    if isinstance(weights.neurons, Neurons):
        if gates and isinstance(gates.neurons, NeuronsTrace):
            hidden, neurons = gates.neurons.gated.affine(read), gates.neurons
        else:
            hidden, neurons = weights.neurons.activate(read, product)
        hidden = rewrite(hidden.unsqueeze(-1), NEURONS).squeeze(-1)
        output = product(weights.neurons.output, hidden)
    elif gates:
        output, neurons = gates.neurons.held.affine(read), gates.neurons
    else:
        output, neurons = weights.neurons.fire(read)
    output = rewrite(output.unsqueeze(-2), UNNORMED).squeeze(-2)
    output, out_norm = weights.out_norm.apply(output, divisors.out_norm if divisors else None)
    return MlpTrace(weights, x, norm, neurons, out_norm, output)


def held_logits(
    held: Trace, embeddings: Float[Tensor, "prompt pos d"], hold: Collection[str]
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
    mixers = (block.mixer for block in weights.blocks)
    mixed = sum(min(length, 2 * (each.window or length)) * each.output.shape[0] for each in mixers)
    products = len(weights.blocks) * weights.layer_size + mixed + edges * weights.width
    return Cost(2 * tokens * products, memory, weights.device)
