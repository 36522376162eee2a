"""One MLP: its weights, and the linear map that it is once its gates are held.

Every activation here is act(z) = gate(z) * z, with the gate in closed form. A plain neuron is
then linear in z. A gated neuron, gate(g) * g * u, is split half through g and half through u.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from pathsum.model.linear import NO_NORM, FrozenNorm, Linear, Norm, Product, clamp_gate
from pathsum.model.maps import EVERYWHERE, At, Chain, Deferred, Map


@dataclass(frozen=True)
class Activation:
    """The function and its gate are written separately, so that `error` checks one by the other."""

    name: str
    function: Callable[[Tensor], Tensor]
    gate: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class CappedSwish(Activation):
    slope: float
    cap: float


def _tanh_gate(z: Float[Tensor, "*batch"]) -> Float[Tensor, "*batch"]:
    return z.square().mul_(0.044715).add_(1).mul_(z).mul_(2 * math.sqrt(2 / math.pi)).sigmoid_()


def capped_swish(slope: float, cap: float) -> CappedSwish:
    def function(z: Tensor) -> Tensor:
        return functional.silu(slope * z.clamp(max=cap)) / slope

    def gate(z: Tensor) -> Tensor:
        return torch.sigmoid(slope * z.clamp(max=cap)) * clamp_gate(z, cap)

    return CappedSwish("capped SiLU", function, gate, slope, cap)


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
    def count(self) -> int:
        return len(self.output.weight)

    @property
    def description(self) -> str:
        kind = "gated" if len(self.inputs) == 2 else "plain"
        return f"{self.count:,} {kind} {self.activation.name} neurons"

    def multiplier(self, u: Float[Tensor, "*rows neuron"]) -> Float[Tensor, "*rows neuron"]:
        """What a gated neuron's activation is multiplied by."""
        return u if self.limit is None else u.clamp(-self.limit, self.limit) + 1

    def activated(self, preactivations: Sequence[Tensor]) -> Float[Tensor, "*rows neuron"]:
        first, *others = preactivations
        hidden = self.activation.function(first)
        for u in others:
            hidden = hidden * self.multiplier(u)
        return hidden

    def activate(
        self, x: Float[Tensor, "*rows d"], product: Product = Linear.affine
    ) -> tuple[Float[Tensor, "*rows neuron"], "NeuronsTrace"]:
        """The activations, which are what the output matrix reads: after any inner norm."""
        preactivations = tuple(product(linear, x) for linear in self.inputs)
        hidden, inner_norm = self.inner_norm.apply(self.activated(preactivations))
        return hidden, NeuronsTrace(self, preactivations, inner_norm)

    def fire(self, x: Float[Tensor, "*rows d"]) -> tuple[Float[Tensor, "*rows d"], "NeuronsTrace"]:
        hidden, trace = self.activate(x)
        return self.output.affine(hidden), trace


@dataclass(frozen=True, eq=False)
class NeuronsTrace:
    weights: Neurons
    preactivations: tuple[Float[Tensor, "*rows neuron"], ...]
    inner_norm: FrozenNorm

    def activations(self) -> Float[Tensor, "*rows neuron"]:
        """Worked out again when asked for, as keeping them would add much to a run's memory."""
        return self.inner_norm.affine(self.weights.activated(self.preactivations))

    @cached_property
    def gated(self) -> Map:
        """From the normed stream to the activations, with the gates held at this run's values."""
        # The slopes do not refer back to this trace, so that it is freed as soon as it is dropped.
        slopes = Deferred(partial(_held_slopes, self.weights, self.preactivations))
        return Chain(Gates(self.weights, slopes), self.inner_norm)

    @property
    def held(self) -> Map:
        """The same, and on through the output matrix."""
        return Chain(self.gated, self.weights.output)


def _held_slopes(weights: Neurons, inputs: tuple[Tensor, ...], at: At) -> tuple[Tensor, ...]:
    g = inputs[0][at]
    gate = weights.activation.gate(g)
    if len(inputs) == 1:
        return (gate,)
    u, half = inputs[1][at], gate / 2
    if weights.limit is None:
        return half * u, half * g
    return half * weights.multiplier(u), half * g * clamp_gate(u.abs(), weights.limit), half * g


@dataclass(frozen=True, eq=False)
class Gates(Map):
    """From the stream to the neurons: each input matrix's output times a slope, added up.

    A third slope, if there is one, is a bias.
    """

    weights: Neurons
    slopes: Deferred

    @property
    def size(self) -> int:
        return sum(linear.size for linear in self.weights.inputs)

    def forward(self, x: Float[Tensor, "*rows d"], at: At = EVERYWHERE) -> Tensor:
        return self._sloped([linear.forward(x) for linear in self.weights.inputs], self.slopes[at])

    def transpose(self, g: Float[Tensor, "*rows neuron"], at: At = EVERYWHERE) -> Tensor:
        pairs = zip(self.weights.inputs, self.slopes[at], strict=False)
        first, *others = (linear.transpose(g * slope) for linear, slope in pairs)
        return sum(others, first)

    def offset(self, at: At = EVERYWHERE) -> Tensor | None:
        inputs = self.weights.inputs
        if self.weights.limit is None and all(linear.bias is None for linear in inputs):
            return None
        return self.affine(self.slopes[at][0].new_zeros(len(inputs[0].weight)), at)

    def affine(self, x: Float[Tensor, "*rows d"], at: At = EVERYWHERE) -> Tensor:
        slopes = self.slopes[at]
        hidden = self._sloped([linear.affine(x) for linear in self.weights.inputs], slopes)
        return hidden + slopes[2] if len(slopes) == 3 else hidden

    def matrix(self, at: At, identity: Float[Tensor, "d d"]) -> Float[Tensor, "d neuron"]:
        return self._sloped([linear.weight for linear in self.weights.inputs], self.slopes[at])

    def _sloped(self, inputs: list[Tensor], slopes: tuple[Tensor, ...]) -> Tensor:
        hidden = inputs[0] * slopes[0]
        return hidden if len(inputs) == 1 else hidden.addcmul_(inputs[1], slopes[1])
