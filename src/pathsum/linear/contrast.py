"""The contrast run: each nonlinearity is replaced by its secant between two prompts.

The difference of the two streams is then an exact linear function of the difference of the inputs,
with nothing held fixed. Biases and positions cancel. So do all rows before the first changed token,
and the stream starts there.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import starmap

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from pathsum.linear.attention import SecantAttention, ToHeads
from pathsum.linear.branches import Branch, Mixing, SomePorts, mlp_branch
from pathsum.linear.deltanet import Recurrent
from pathsum.linear.gates import Gated, secant_gate
from pathsum.linear.secants import (
    change,
    mean,
    neurons_secant,
    norm_secant,
    secant,
)
from pathsum.linear.stages import Linearised, Measured, Rules, Source
from pathsum.model.attention import Attention, softmax_trace
from pathsum.model.cases import Case
from pathsum.model.deltanet import DeltaNetTrace
from pathsum.model.forward import MlpTrace
from pathsum.model.linear import FrozenNorm
from pathsum.model.maps import EVERYWHERE, At, Beside, Chain, Map, Scale
from pathsum.model.mixer import MixerTrace
from pathsum.model.mlp import ExpertRoute, ExpertsTrace, NeuronsTrace, Routed, busy_experts
from pathsum.model.runs import Pair
from pathsum.model.units import INPUT, ROUTING, TOKEN, Unit


class Contrast(Rules):
    """As it stands it is for two prompts of one length. `remainder` is the source of all else."""

    remainder: Unit | None = None
    runs: Pair

    def __init__(self, runs: Pair) -> None:
        super().__init__(runs)
        self._rows = runs.alignment.index

    def explained(self, x: Float[Tensor, "2 prompt pos ..."]) -> Float[Tensor, "prompt _ ..."]:
        return change(x[:, :, self._rows])

    def norm(self, norm: FrozenNorm) -> Map:
        return norm_secant(norm, self._rows)

    def port(self, layer: int, port: str) -> Map:
        trace = self.mixer(layer)
        return Chain(trace.weights.ports[port][0], self.after_matrix(trace, port))

    def after_matrix(self, trace: MixerTrace, port: str) -> Map:
        weights, after, clamp = trace.weights, trace.ports[port], None
        if after.unclamped is not None and isinstance(weights, Attention):
            clamp = Scale(secant(weights.clamped, after.unclamped[:, :, self._rows]))
        to_heads = ToHeads(trace, port, self.alignment)
        return Chain(self.norm(after.norm), clamp, to_heads)

    def activations(self, layer: int) -> Map:
        # A secant is costly, and serves both the whole MLP and its neurons.
        find = partial(neurons_secant, self.trace.neurons(layer), self._rows)
        return find() if self.trace.memo.lean else self.trace.memo(layer, "activations", find)

    def offset(self, affine: Map, at: At) -> None:
        return None

    def biases(self, writer: Map) -> tuple[Source, ...]:
        return ()

    def starts(self, source: Unit, case: Case) -> Collection[int]:
        return case.changed if source in (INPUT, TOKEN) else self.positions

    def inputs(self) -> tuple[Source, ...]:
        return (Source.of(TOKEN, self.explained(self.trace.start.output)),)

    def heads(self, layer: int) -> Linearised:
        trace, rows = self.mixer(layer), self._rows
        weights = trace.weights
        inner: Mixing
        if isinstance(trace, DeltaNetTrace):
            inner = Recurrent(trace, rows)
        else:
            inner = SecantAttention(softmax_trace(trace), rows)
        mixing, width = secant_gate(inner, trace, rows), max(map(weights.width_of, weights.ports))

        def changed(port: str, at: At) -> Tensor:
            x = trace.inner(port) if port == "G" else trace.at_port(port)
            return change(x[:, :, rows][:, *at])

        def read(at: At) -> Tensor:
            return torch.cat([_widened(changed(port, at), width) for port in weights.ports], -2)

        def mixed(at: At) -> Tensor:
            if isinstance(inner, Recurrent) and isinstance(mixing, Gated):
                return mixing.finished(
                    inner.measured(at.prompts)[..., at.positions, :, :], changed("G", at), at
                )
            return mixing.forward_at(read(At(at.prompts)), at)

        writer = Chain(weights.output, self.norm(trace.out_norm))
        branch = Branch(
            weights.receivers(layer), width, self.reader(layer, list(weights.ports)), mixing, writer
        )
        return Linearised(branch, (), Measured(read, mixed))

    def reader(self, layer: int, ports: Sequence[str]) -> Map:
        """From one stream to some ports. All get the width of the widest, so that units are alike."""
        trace = self.mixer(layer)
        weights = trace.weights
        width = max(map(weights.width_of, weights.ports))
        each: list[Map] = [
            Chain(self.port(layer, port), _Widening(weights.width_of(port), width))
            for port in ports
        ]
        return Chain(self.norm(trace.norm_before(ports[0])), Beside(each))

    def ports_by_stream(self, layer: int) -> dict[int, tuple[str, ...]]:
        """By the layer whose stream they read. The heads' own comes first."""
        mixer, found = self.trace.weights.blocks[layer].mixer, dict[int, tuple[str, ...]]()
        for port in mixer.ports:
            read = mixer.layer_read(layer, port)
            found[read] = (*found.get(read, ()), port)
        return found

    def some_ports(self, ports: tuple[str, ...], layer: int) -> Linearised:
        """`heads` for the ports that read one stream. The first of those get all the sources."""
        whole, sources, (read, mixed) = self.heads(layer)
        first = whole.units.ports.index(ports[0])
        mixing = SomePorts(whole.mixing, slice(first, first + len(ports)), whole.units.count)
        units, own = replace(whole.units, ports=ports), mixing.units
        branch = replace(whole, units=units, reader=self.reader(layer, ports), mixing=mixing)
        measured = Measured(lambda at: read(at)[..., own, :], lambda at: mixed(at)[..., own, :])
        return Linearised(branch, () if first else sources, measured)

    def brought_to(self, heads: Branch) -> Measured:
        """For heads in which the runs differ by more than paths bring."""
        layer = heads.units.layer

        def read() -> Tensor:
            each = (
                self.reader(layer, ports).forward(self.explained(self.trace.stream(source)))
                for source, ports in self.ports_by_stream(layer).items()
            )
            return torch.cat(list(each), -1).unflatten(-1, (-1, heads.width))

        return Measured.by_mixing(heads, read)

    def mlp(self, layer: int) -> Linearised:
        trace, besides = self.trace.mlps[layer], dict[Unit, Tensor]()
        if isinstance(trace.neurons, NeuronsTrace):
            neurons = self.activations(layer), trace.neurons.weights.output
            whole: Map = Chain(self.norm(trace.norm), *neurons, self.norm(trace.out_norm))
        else:
            whole, besides = self.whole_mlp(trace, self.per_layer(layer))

        def written(at: At) -> Tensor:
            output = change(trace.output[:, :, self._rows][:, *at])
            return reduce(torch.sub, (x[at] for x in besides.values()), output).unsqueeze(-2)

        branch = mlp_branch(layer, whole, len(self.positions), self.trace.weights.width)
        return Linearised(
            branch, tuple(starmap(Source.of, besides.items())), Measured(written, written)
        )

    def neurons_of(
        self, trace: MlpTrace, per_layer: Tensor | None
    ) -> tuple[Map, dict[Unit, Tensor]]:
        neurons = trace.neurons
        if isinstance(neurons, ExpertsTrace):
            experts, routing = self._experts(trace, neurons)
            return experts, {ROUTING: routing}
        assert isinstance(neurons, NeuronsTrace)
        weights = neurons.weights
        inner = Chain(neurons_secant(neurons, self._rows), weights.output)
        if not weights.per_layer or per_layer is None:
            return inner, {}
        gates = mean(weights.activation.function(neurons.preactivations[0][:, :, self._rows]))
        return inner, {TOKEN: weights.output.forward(gates * per_layer)}

    def neurons_by_maps(self, layer: int) -> Float[Tensor, "prompt pos neuron"]:
        """What paths bring to an MLP that differs between the runs."""
        trace = self.trace.mlps[layer]
        reader = Chain(self.norm(trace.norm), self.activations(layer))
        return reader.forward(self.explained(trace.stream))

    def less_remainder(self, layer: int) -> tuple[Source, ...]:
        """Such an MLP as a source, and beside it the source that is its remainder."""
        *_, remainder = self.mlp(layer).sources
        output = self.explained(self.trace.mlps[layer].output)
        left = remainder.vectors(EVERYWHERE)
        own = Source.of(Unit("mlp", layer), output if left is None else output - left)
        return own, Source.of(remainder.unit, left)

    def _experts(
        self, trace: MlpTrace, routed: ExpertsTrace
    ) -> tuple[Map, Float[Tensor, "prompt pos d"]]:
        """Each expert that either run chose is run on both, and its share joins it by the product rule.

        A choice of experts jumps, so no path leads to the change in the shares. That is a source.
        """
        experts, read = routed.held.weights, trace.norm.affine(trace.stream)[:, :, self._rows]
        routes, routing = [], torch.zeros_like(read[0])
        for expert, served in busy_experts(routed.sent[:, :, self._rows].any(0)):
            outputs, neurons = experts.experts[expert].fire(read[:, served][:, None])
            shares = routed.shares[:, :, self._rows, expert, None][:, served][:, None]
            routing[served] += (change(shares) * mean(outputs))[0]
            own = Chain(
                neurons_secant(neurons, slice(None)), neurons.weights.output, Scale(mean(shares))
            )
            routes.append(ExpertRoute.of(own, served))
        return Routed(experts, routes), routing


def _widened(x: Tensor, width: int) -> Tensor:
    return x if x.shape[-1] == width else functional.pad(x, (0, width - x.shape[-1]))


@dataclass(frozen=True, eq=False)
class _Widening(Map):
    """Pads each head's vector with zeros."""

    narrow: int
    wide: int

    def forward(self, x: Tensor, at: At = EVERYWHERE) -> Tensor:
        return _widened(x.unflatten(-1, (-1, self.narrow)), self.wide).flatten(-2)

    def transpose(self, g: Tensor, at: At = EVERYWHERE) -> Tensor:
        return g.unflatten(-1, (-1, self.wide))[..., : self.narrow].flatten(-2)
