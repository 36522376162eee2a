"""A contrast between two sets of weights, on the same tokens.

    change(W x + b) = mean(W) change(x) + [change(W) mean(x) + change(b)]

Paths go through the mean weights, and the bracket is a source. It belongs to one MLP, or to one port
or the output of one head, and is found as what the mean weights leave of the real change. A norm counts
with whatever reads it. What no single head owns, such as the output's bias, the heads share equally.
"""

from collections.abc import Collection, Iterator

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.linear.branches import Basis, Branch
from pathsum.linear.contrast import Contrast
from pathsum.linear.secants import mean
from pathsum.linear.stages import Linearised, Measured, Source
from pathsum.model.attention import Attention
from pathsum.model.cases import Case
from pathsum.model.comparing import difference
from pathsum.model.forward import activation
from pathsum.model.linear import Linear
from pathsum.model.maps import EVERYWHERE
from pathsum.model.mixer import Mixer
from pathsum.model.runs import Pair
from pathsum.model.units import ADDED, INPUT, TOKEN, WEIGHTS, Unit

# The parts of a mixer that each port depends on.
_PARTS = {
    "Q": ("norm", "query", "query_norm", "query_taps", "rotary", "positions"),
    "K": ("norm", "key", "key_norm", "key_taps", "rotary", "positions", "sinks", "given", "lender"),
    "V": ("norm", "value", "value_norm", "value_taps", "lender"),
    "W": ("norm", "write"),
    "D": ("norm", "decay", "log_rates"),
    "G": ("norm", "gate"),
}
_EMBEDDING = ("embed", "positions", "embed_norm", "embed_scale", "per_layer")


class Weights(Contrast):
    remainder = WEIGHTS

    def __init__(self, runs: Pair) -> None:
        super().__init__(runs)
        self._own, self._other = (side.weights for side in runs.sides)

    @property
    def ends_differ(self) -> bool:
        return _differ(self._own, self._other, ("final_norm", "unembed"))

    def starts(self, source: Unit, case: Case) -> Collection[int]:
        if source in (INPUT, TOKEN) and not _differ(self._own, self._other, _EMBEDDING):
            return ()
        return case.reads if source == WEIGHTS else self.positions

    def neurons(self, layer: int) -> Float[Tensor, "prompt pos neuron"]:
        return self.neurons_by_maps(layer) if self._mlp_differs(layer) else super().neurons(layer)

    def heads(self, layer: int) -> Linearised:
        own, other = self._own.blocks[layer].mixer, self._other.blocks[layer].mixer
        branch, _, real = plain = super().heads(layer)
        if own is other:
            return plain
        measured = self.brought_to(branch)
        sources = list(self._at_ports(branch, own, other, real, measured))
        if _differ(own, other, ("output", "out_norm")):
            sources.append(self._at_output(layer, own, other))
        return Linearised(branch, tuple(sources), measured)

    def mlp(self, layer: int) -> Linearised:
        branch, routing, real = plain = super().mlp(layer)
        if not self._mlp_differs(layer):
            return plain
        measured = Measured.by_maps(branch, lambda: self.explained(self.trace.mlps[layer].stream))
        source = Source.deferred(
            Unit("mlp weights", layer),
            lambda: (real.mixed(EVERYWHERE) - measured.mixed(EVERYWHERE)).squeeze(-2),
        )
        return Linearised(branch, (*routing, source), measured)

    def mlp_as_source(self, layer: int) -> tuple[Source, ...]:
        return (
            self.less_remainder(layer) if self._mlp_differs(layer) else super().mlp_as_source(layer)
        )

    def _mlp_differs(self, layer: int) -> bool:
        return self._own.blocks[layer].mlp is not self._other.blocks[layer].mlp

    def _at_ports(
        self, branch: Branch, own: Mixer, other: Mixer, real: Measured, brought: Measured
    ) -> Iterator[Source]:
        layer = branch.units.layer
        if not (ports := [port for port in own.ports if _differ(own, other, _PARTS[port])]):
            return
        if isinstance(own, Attention):
            left = branch.mixing.forward(
                real.read(EVERYWHERE) - brought.read(EVERYWHERE), slice(None)
            )
        else:  # Its taps and its rates act after what is read.
            left = real.mixed(EVERYWHERE) - brought.mixed(EVERYWHERE)
        by_port = dict(zip(own.ports, left.chunk(len(own.ports), -2), strict=True))
        # As keys do, sinks and given patterns say what draws attention. A gate's norm counts with it.
        if _differ(own, other, ("sinks", "given")) or _differ(own.gate, other.gate, ["norm"]):
            mixed = self.explained(self.trace.mixers[layer].mixed)
            by_port["G" if own.gate else "K"] += mixed - branch.merge_ports(
                real.mixed(EVERYWHERE), -2
            )
        output = self.trace.mixers[layer].weights.output
        for port in ports:
            yield self._of_heads(layer, port, by_port[port], output)

    def _at_output(self, layer: int, own: Mixer, other: Mixer) -> Source:
        trace, part = self.trace.mixers[layer], Unit("head", layer)
        mixed, matrix = mean(trace.mixed), difference(own.output, other.output)
        out_norm, shared = self.norm(trace.out_norm), None
        if own.out_norm is not other.out_norm:
            added = self.runs.measure(lambda side: activation(side, part.at(ADDED))).squeeze(-2)
            by_heads = trace.weights.output.forward(self.explained(trace.mixed).flatten(-2))
            by_heads += matrix.forward(mixed.flatten(-2))
            shared = (self.explained(added) - out_norm.forward(by_heads)) / own.heads
        elif own.output.bias is not None and other.output.bias is not None:
            bias = (own.output.bias - other.output.bias).expand_as(trace.stream[0])
            shared = out_norm.forward(bias) / own.heads
        return self._of_heads(layer, "O", mixed, matrix, shared)

    def _of_heads(
        self,
        layer: int,
        port: str,
        amounts: Float[Tensor, "prompt pos head r"],
        directions: Linear,
        shared: Tensor | None = None,
    ) -> Source:
        heads, width = amounts.shape[-2:]
        numbers = torch.arange(heads, device=amounts.device)
        out_norm = self.norm(self.trace.mixers[layer].out_norm)
        basis = Basis(
            numbers, amounts.flatten(-2), directions, out_norm, heads, width=width, shared=shared
        )
        return Source.of_basis(Unit("head weights", layer, 0, port), basis)


def _differ(own: object, other: object, parts: Collection[str]) -> bool:
    return any(getattr(own, part, None) is not getattr(other, part, None) for part in parts)
