"""The frozen run: attention patterns, norm divisors and MLP gates are held at their values.

Every layer is then an affine map of the stream. Its linear part is a branch, and what it adds to
a zero stream is a bias.
"""

from collections.abc import Callable
from dataclasses import replace

from jaxtyping import Float
from torch import Tensor

from pathsum.linear.attention import HeldPattern, ToHeads
from pathsum.linear.branches import Branch, mlp_branch
from pathsum.linear.stages import Linearised, Measured, Rules, Source
from pathsum.model.linear import FrozenNorm
from pathsum.model.maps import At, Chain, Map
from pathsum.model.units import BIAS, PARTS


class Frozen(Rules):
    def explained(self, x: Float[Tensor, "prompt pos n"]) -> Float[Tensor, "prompt pos n"]:
        return x

    def norm(self, norm: FrozenNorm) -> Map:
        return norm

    def port(self, layer: int, port: str) -> Map:
        trace = self.trace.attention(layer)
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
        trace = self.trace.attention(layer)
        weights, mixing = trace.weights, HeldPattern(trace)
        reader = Chain(trace.norm, self.port(layer, "V"))
        writer = Chain(weights.output, trace.out_norm)
        units = weights.senders(layer)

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
        branch = Branch(units, weights.head_width, reader, mixing, writer)
        return Linearised(branch, (self._bias(bias),), measured)

    def mlp(self, layer: int) -> Linearised:
        trace = self.trace.mlps[layer]
        held = Chain(trace.norm, trace.neurons.held, trace.out_norm)
        bias = self._bias(_Offset(held))

        def written(at: At) -> Tensor:
            offset = bias.vectors(at)
            return (trace.output[at] if offset is None else trace.output[at] - offset).unsqueeze(-2)

        branch = mlp_branch(layer, held, len(self.positions), self.trace.weights.width)
        return Linearised(branch, (replace(bias, bias_of=branch),), Measured(written, written))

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
