"""One MLP: its weights, and the linear map that it is once its gates are held.

Every activation here is act(z) = gate(z) * z, with the gate in closed form. A plain neuron is
then linear in z. A gated neuron, gate(g) * g * u, is split half through g and half through u.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from pathsum.model.linear import EVERYWHERE, NO_NORM, At, FrozenNorm, Linear, Norm


@dataclass(frozen=True)
class Activation:
    """The function and its gate are written separately, so that `error` checks one by the other."""

    name: str
    function: Callable[[Tensor], Tensor]
    gate: Callable[[Tensor], Tensor]


def _tanh_gate(z: Float[Tensor, "*batch"]) -> Float[Tensor, "*batch"]:
    return z.square().mul_(0.044715).add_(1).mul_(z).mul_(2 * math.sqrt(2 / math.pi)).sigmoid_()


GELU = Activation("GELU", functional.gelu, torch.special.ndtr)
GELU_TANH = Activation("tanh GELU", partial(functional.gelu, approximate="tanh"), _tanh_gate)
RELU = Activation("ReLU", functional.relu, lambda z: (z > 0).to(z.dtype))
SILU = Activation("SiLU", functional.silu, torch.sigmoid)


@dataclass(frozen=True, eq=False)
class Mlp:
    """One input matrix makes a plain MLP. Two, the gate's and then the other, make a gated one."""

    inputs: tuple[Linear, ...]
    output: Linear
    activation: Activation
    norm: Norm = NO_NORM
    out_norm: Norm = NO_NORM

    @property
    def size(self) -> int:
        """How many weights one position passes through."""
        return (len(self.inputs) + 1) * self.output.weight.numel()

    @property
    def description(self) -> str:
        kind = "gated" if len(self.inputs) == 2 else "plain"
        return f"{kind}, {self.output.weight.shape[0]:,} {self.activation.name} neurons"

    @cached_property
    def offsets(self) -> list[Float[Tensor, "neuron"] | None]:
        """The preactivations of a zero stream."""
        return [linear.offset(self.norm) for linear in self.inputs]


@dataclass(frozen=True, eq=False)
class Gates:
    """The MLP between its norms, with its gates held at the values of one run."""

    weights: Mlp
    preactivations: tuple[Float[Tensor, "pos neuron"], ...]

    @cached_property
    def slopes(self) -> tuple[Float[Tensor, "pos neuron"], ...]:
        """What each input matrix's output is multiplied by."""
        gate = self.weights.activation.gate(self.preactivations[0])
        if len(self.preactivations) == 1:
            return (gate,)
        g, u = self.preactivations
        return gate * u / 2, gate * g / 2

    def affine(self, x: Float[Tensor, "#pos d"], at: At = EVERYWHERE) -> Float[Tensor, "pos d"]:
        inputs = [linear.affine(x) for linear in self.weights.inputs]
        return self.weights.output.affine(self._gated(inputs, at))

    def bias(self, at: At) -> Float[Tensor, "#pos d"] | None:
        """The output for a zero stream: the input biases pass the gates and join the output's."""
        offsets = [offset for offset in self.weights.offsets if offset is not None]
        if offsets:
            return self.weights.output.affine(self._gated(offsets, at))
        return None if self.weights.output.bias is None else self.weights.output.bias[None]

    def forward(self, x: Float[Tensor, "*batch d"], at: At) -> Float[Tensor, "*batch d"]:
        inputs = [linear.forward(x) for linear in self.weights.inputs]
        return self.weights.output.forward(self._gated(inputs, at))

    def transpose(self, g: Float[Tensor, "*batch d"], at: At) -> Float[Tensor, "*batch d"]:
        hidden = self.weights.output.transpose(g)
        first, *others = (
            linear.transpose(hidden * slope[at])
            for linear, slope in zip(self.weights.inputs, self.slopes, strict=True)
        )
        return sum(others, first)

    def matrix(self, position: int) -> Float[Tensor, "d d"]:
        """The whole map at one position, at half the cost of passing it an identity matrix."""
        inputs = [linear.weight for linear in self.weights.inputs]
        return self.weights.output.forward(self._gated(inputs, slice(position, position + 1)))

    def _gated(
        self, inputs: list[Float[Tensor, "*batch neuron"]], at: At
    ) -> Float[Tensor, "*rows neuron"]:
        hidden = inputs[0] * self.slopes[0][at]
        return hidden if len(inputs) == 1 else hidden.addcmul_(inputs[1], self.slopes[1][at])


@dataclass(frozen=True, eq=False)
class MlpTrace:
    weights: Mlp
    norm: FrozenNorm
    gates: Gates
    out_norm: FrozenNorm
    output: Float[Tensor, "pos d"]


def feed_forward(
    weights: Mlp,
    x: Float[Tensor, "pos d"],
    divisors: MlpTrace | None = None,
    gates: MlpTrace | None = None,
) -> MlpTrace:
    """Run the MLP on the stream x. Divisors and gates may come from another run."""
    norm = divisors.norm if divisors else weights.norm.freeze(x)
    read = norm.affine(x)
    if gates:
        found, output = gates.gates, gates.gates.affine(read)
    else:
        first, *others = (linear.affine(read) for linear in weights.inputs)
        found = Gates(weights, (first, *others))
        hidden = weights.activation.function(first)
        output = weights.output.affine(hidden.mul_(others[0]) if others else hidden)
    out_norm = divisors.out_norm if divisors else weights.out_norm.freeze(output)
    return MlpTrace(weights, norm, found, out_norm, out_norm.affine(output))
