"""The frozen run: attention patterns, norm divisors and MLP gates are held at their values.

Every layer is then an affine map of the stream. Its linear part is a branch, and what it adds to
a zero stream is a bias.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from itertools import starmap

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.linear.attention import HeldPattern, ToHeads
from pathsum.linear.branches import Branch, mlp_branch
from pathsum.linear.deltanet import Recurrent
from pathsum.linear.gates import held_gate
from pathsum.linear.stages import Linearised, Measured, Rules, Source
from pathsum.model.attention import AttentionTrace, softmax_trace
from pathsum.model.deltanet import DeltaNetTrace
from pathsum.model.forward import CompoundTrace, MlpTrace
from pathsum.model.linear import FrozenNorm
from pathsum.model.maps import EVERYWHERE, At, Chain, Map
from pathsum.model.mlp import NeuronsTrace
from pathsum.model.units import BIAS, PARTS, TOKEN, Unit


class Frozen(Rules):
    def explained(self, x: Float[Tensor, "prompt pos n"]) -> Float[Tensor, "prompt pos n"]:
        return x

    def norm(self, norm: FrozenNorm) -> Map:
        return norm

    def port(self, layer: int, port: str) -> Map:
        trace = self.trace.mixers[layer]
        linear, _ = trace.weights.ports[port]
        return Chain(linear, trace.ports[port].held, ToHeads(trace, port, self.alignment))

    def activations(self, layer: int) -> Map:
        return self.trace.neurons(layer).gated

    def offset(self, affine: Map, at: At) -> Tensor | None:
        return affine.offset(at)

    def biases(self, writer: Map) -> tuple[Source, ...]:
        return () if writer.offset(At(0, slice(1))) is None else (self._bias(writer.offset),)

    def inputs(self) -> tuple[Source, ...]:
        start, weights = self.trace.start, self.trace.weights
        shared = weights.embed_positions(self.trace.order), weights.embed_norm.bias
        parts = [None if vectors is None else vectors.expand_as(start.input) for vectors in shared]
        return tuple(map(Source.of, PARTS, [start.norm.forward(start.input), *parts]))

    def heads(self, layer: int) -> Linearised:
        trace = self.trace.mixers[layer]
        inner = (
            Recurrent(trace)
            if isinstance(trace, DeltaNetTrace)
            else HeldPattern(softmax_trace(trace))
        )
        reader = Chain(trace.norm_before("V"), self.port(layer, "V"))
        writer = Chain(trace.weights.output, trace.out_norm)
        units, width = trace.weights.senders(layer), trace.weights.head_width
        branch = Branch(units, width, reader, held_gate(inner, trace), writer)
        if isinstance(trace, AttentionTrace):
            return self._with_biases(trace, branch)
        return Linearised(
            branch, (), Measured(lambda at: trace.at_port("V")[at], lambda at: trace.mixed[at])
        )

    def _with_biases(self, trace: AttentionTrace, branch: Branch) -> Linearised:
        weights, mixing, writer = trace.weights, branch.mixing, branch.writer

        def value_bias(at: At) -> Tensor:
            assert weights.value_bias is not None
            return weights.by_head(trace.ports["V"].held.forward(weights.value_bias, at))

        def mixed_bias(at: At) -> Tensor:
            if not weights.bias_varies:
                return value_bias(at)
            everywhere = value_bias(At(at.prompts)).expand_as(trace.values[at.prompts])
            return mixing.forward(everywhere, at.prompts)[..., at.positions, :, :]

        def bias(at: At) -> Tensor | None:
            if weights.bias_varies:
                return writer.affine(mixed_bias(at).flatten(-2), at)
            if weights.output_bias is None:
                return trace.out_norm.offset(at)
            return trace.out_norm.affine(weights.output_bias, at)

        if weights.value_bias is None:
            measured = Measured(lambda at: trace.values[at], lambda at: trace.mixed[at])
        else:
            measured = Measured(
                lambda at: trace.values[at] - value_bias(at),
                lambda at: trace.mixed[at] - mixed_bias(at),
            )
        return Linearised(branch, (self._bias(bias),), measured)

    def mlp(self, layer: int) -> Linearised:
        trace = self.trace.mlps[layer]
        held, besides = self.whole_mlp(trace, self.per_layer(layer))
        bias = self._bias(_Offset(held))

        def written(at: At) -> Tensor:
            others = [bias.vectors(at), *(vectors[at] for vectors in besides.values())]
            return reduce(
                torch.sub, (x for x in others if x is not None), trace.output[at]
            ).unsqueeze(-2)

        branch = mlp_branch(layer, held, len(self.positions), self.trace.weights.width)
        return Linearised(
            branch,
            (replace(bias, bias_of=branch), *starmap(Source.of, besides.items())),
            Measured(written, written),
        )

    def neurons_of(
        self, trace: MlpTrace, per_layer: Tensor | None
    ) -> tuple[Map, dict[Unit, Tensor]]:
        neurons = trace.neurons
        assert not isinstance(neurons, CompoundTrace)
        if per_layer is None or not (
            isinstance(neurons, NeuronsTrace) and neurons.weights.per_layer
        ):
            return neurons.held, {}
        embedded = neurons.slopes[EVERYWHERE][1] * per_layer
        return neurons.held, {TOKEN: neurons.weights.output.forward(embedded)}

    def _bias(self, offset: Callable[[At], Tensor | None]) -> Source:
        stream = self.trace.start.input

        def vectors(at: At) -> Tensor | None:
            found = offset(at)
            return None if found is None else found.expand_as(stream[at])

        return Source(BIAS, vectors)


class _Offset:
    """An MLP's bias costs half of the MLP, so only the rows that are asked for are worked out.

    It is kept for all rows once all are asked for, and until then for the latest rows.
    """

    def __init__(self, mlp: Map) -> None:
        self._mlp = mlp
        self._at: At | None = None
        self._found: Tensor | None = None

    def __call__(self, at: At) -> Tensor | None:
        if self._at is not None and self._at.every_row:
            if self._found is None or self._found.dim() == 1:  # the same in all rows
                return self._found
            return self._found[at]
        if at is not self._at:
            self._at, self._found = at, self._mlp.offset(at)
        return self._found
