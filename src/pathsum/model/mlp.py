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

from pathsum.model.linear import EVERYWHERE, NO_NORM, At, FrozenNorm, Linear, Norm, clamp_gate


@dataclass(frozen=True)
class Activation:
    """The function and its gate are written separately, so that `error` checks one by the other."""

    name: str
    function: Callable[[Tensor], Tensor]
    gate: Callable[[Tensor], Tensor]


def _tanh_gate(z: Float[Tensor, "*batch"]) -> Float[Tensor, "*batch"]:
    return z.square().mul_(0.044715).add_(1).mul_(z).mul_(2 * math.sqrt(2 / math.pi)).sigmoid_()


def capped_swish(slope: float, cap: float) -> Activation:
    def function(z: Tensor) -> Tensor:
        return functional.silu(slope * z.clamp(max=cap)) / slope

    def gate(z: Tensor) -> Tensor:
        return torch.sigmoid(slope * z.clamp(max=cap)) * clamp_gate(z, cap)

    return Activation("capped SiLU", function, gate)


GELU = Activation("GELU", functional.gelu, torch.special.ndtr)
GELU_TANH = Activation("tanh GELU", partial(functional.gelu, approximate="tanh"), _tanh_gate)
RELU = Activation("ReLU", functional.relu, lambda z: (z > 0).to(z.dtype))
SILU = Activation("SiLU", functional.silu, torch.sigmoid)
SOLU = Activation("SoLU", lambda z: z * z.softmax(-1), lambda z: z.softmax(-1))


@dataclass(frozen=True, eq=False)
class Neurons:
    """One input matrix makes plain neurons. Two, the gate's and then the other, make gated ones.

    With `limit`, a gated neuron's u is clamped to that size and then has one added to it.
    """

    inputs: tuple[Linear, ...]
    output: Linear
    activation: Activation
    inner_norm: Norm = NO_NORM
    limit: float | None = None

    @property
    def size(self) -> int:
        """How many weights one position passes through."""
        return (len(self.inputs) + 1) * self.output.weight.numel()

    @property
    def description(self) -> str:
        kind = "gated" if len(self.inputs) == 2 else "plain"
        return f"{self.output.weight.shape[0]:,} {kind} {self.activation.name} neurons"

    def fire(self, x: Float[Tensor, "*rows d"]) -> tuple[Float[Tensor, "*rows d"], "Gates"]:
        first, *others = (linear.affine(x) for linear in self.inputs)
        hidden = self.activation.function(first)
        for u in others:
            hidden = hidden * (u if self.limit is None else u.clamp(-self.limit, self.limit) + 1)
        inner_norm = self.inner_norm.freeze(hidden)
        gates = Gates(self, (first, *others), inner_norm)
        return self.output.affine(inner_norm.affine(hidden)), gates


@dataclass(frozen=True, eq=False)
class Gates:
    """Neurons with their gates held at the values of one run."""

    weights: Neurons
    preactivations: tuple[Float[Tensor, "*rows neuron"], ...]
    inner_norm: FrozenNorm

    def slopes(self, at: At) -> list[Float[Tensor, "*rows neuron"]]:
        """What each input matrix's output is multiplied by. A third, if any, is added as it is."""
        if at is EVERYWHERE or "_all_slopes" in self.__dict__:
            return [slope[at] for slope in self._all_slopes]
        return list(self._slopes(*(z[at] for z in self.preactivations)))

    @cached_property
    def _all_slopes(self) -> tuple[Tensor, ...]:
        return self._slopes(*self.preactivations)

    def _slopes(self, g: Tensor, u: Tensor | None = None) -> tuple[Tensor, ...]:
        gate, limit = self.weights.activation.gate(g), self.weights.limit
        if u is None:
            return (gate,)
        gate = gate / 2
        if limit is None:
            return gate * u, gate * g
        return gate * (u.clamp(-limit, limit) + 1), gate * g * clamp_gate(u.abs(), limit), gate * g

    def affine(self, x: Float[Tensor, "*rows d"], at: At = EVERYWHERE) -> Float[Tensor, "*rows d"]:
        return self._affine([linear.affine(x) for linear in self.weights.inputs], at)

    def bias(self, norm: Norm, at: At) -> Float[Tensor, "#pos d"] | None:
        """The output for a zero stream: the input biases pass the gates and join the output's."""
        weights = self.weights
        offsets = [linear.offset(norm) for linear in weights.inputs]
        if all(part is None for part in (*offsets, weights.inner_norm.bias, weights.limit)):
            return None if weights.output.bias is None else weights.output.bias[None]
        zeros = torch.zeros_like(self.preactivations[0][0])
        return self._affine([zeros if offset is None else offset for offset in offsets], at)

    def forward(self, x: Float[Tensor, "*batch d"], at: At) -> Float[Tensor, "*batch d"]:
        return self._linear([linear.forward(x) for linear in self.weights.inputs], at)

    def transpose(self, g: Float[Tensor, "*batch d"], at: At) -> Float[Tensor, "*batch d"]:
        hidden = self.inner_norm.transpose(self.weights.output.transpose(g), at)
        first, *others = (
            linear.transpose(hidden * slope)
            for linear, slope in zip(self.weights.inputs, self.slopes(at), strict=False)
        )
        return sum(others, first)

    def matrix(self, position: int) -> Float[Tensor, "d d"]:
        """The whole map at one position, at half the cost of passing it an identity matrix."""
        inputs = [linear.weight for linear in self.weights.inputs]
        return self._linear(inputs, slice(position, position + 1))

    def _linear(self, inputs: list[Tensor], at: At) -> Tensor:
        return self.weights.output.forward(self.inner_norm.forward(self._gated(inputs, at), at))

    def _affine(self, inputs: list[Tensor], at: At) -> Tensor:
        hidden = self._gated(inputs, at)
        if self.weights.limit is not None:
            hidden += self.slopes(at)[2]
        return self.weights.output.affine(self.inner_norm.affine(hidden, at))

    def _gated(self, inputs: list[Tensor], at: At) -> Tensor:
        slopes = self.slopes(at)
        hidden = inputs[0] * slopes[0]
        return hidden if len(inputs) == 1 else hidden.addcmul_(inputs[1], slopes[1])
