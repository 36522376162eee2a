"""The contrast run: each nonlinearity is replaced by its secant between two prompts.

The difference of the two streams is then an exact linear function of the difference of the inputs,
with nothing held fixed. Biases and positions cancel. So do all rows before the first changed token,
and the stream starts there.
"""

from collections.abc import Collection
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.linear.attention import SecantAttention, ToHeads
from pathsum.linear.branches import Branch, mlp_branch
from pathsum.linear.secants import (
    change,
    mean,
    neurons_secant,
    norm_secant,
    secant,
)
from pathsum.linear.stages import Linearised, Measured, Rules, Source
from pathsum.model.attention import AttentionTrace
from pathsum.model.cases import Case
from pathsum.model.forward import MlpTrace
from pathsum.model.linear import FrozenNorm
from pathsum.model.maps import EVERYWHERE, At, Beside, Chain, Map, Scale
from pathsum.model.mlp import ExpertRoute, ExpertsTrace, Routed, busy_experts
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
        trace = self.attention(layer)
        return Chain(trace.weights.ports[port][0], self.after_matrix(trace, port))

    def after_matrix(self, trace: AttentionTrace, port: str) -> Map:
        weights, after, clamp = trace.weights, trace.ports[port], None
        if after.unclamped is not None:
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
        trace = self.attention(layer)
        weights, mixing = trace.weights, SecantAttention(trace, self._rows)
        reader = Chain(
            self.norm(trace.norm), Beside([self.port(layer, port) for port in weights.ports])
        )
        writer = Chain(weights.output, self.norm(trace.out_norm))

        def read(at: At) -> Tensor:
            ports = trace.queries.transpose(-3, -2), trace.keys.transpose(-3, -2), trace.values
            return torch.cat([change(x[:, :, self._rows][:, *at]) for x in ports], -2)

        def mixed(at: At) -> Tensor:
            return mixing.forward_at(read(At(at.prompts)), at)

        units = weights.receivers(layer)
        branch = Branch(units, weights.head_width, reader, mixing, writer)
        return Linearised(branch, (), Measured(read, mixed))

    def mlp(self, layer: int) -> Linearised:
        trace = self.trace.mlps[layer]
        out_norm, routing = self.norm(trace.out_norm), None
        sources: tuple[Source, ...] = ()
        if isinstance(trace.neurons, ExpertsTrace):
            neurons, routing = self._experts(trace, trace.neurons)
            routing = out_norm.forward(routing)
            sources = (Source.of(ROUTING, routing),)
        else:
            neurons = Chain(self.activations(layer), trace.neurons.weights.output)

        def written(at: At) -> Tensor:
            output = change(trace.output[:, :, self._rows][:, *at])
            return (output if routing is None else output - routing[at]).unsqueeze(-2)

        whole = Chain(self.norm(trace.norm), neurons, out_norm)
        branch = mlp_branch(layer, whole, len(self.positions), self.trace.weights.width)
        return Linearised(branch, sources, Measured(written, written))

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
