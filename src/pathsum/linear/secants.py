"""Each nonlinearity as the linear map that takes its input's change to its output's change.

Every tensor here starts with an axis of two runs: the prompt's, and then the contrast's. A change
is the first less the second, and a mean is over the two. A product ab changes by exactly
mean(a) change(b) + mean(b) change(a).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.model.linear import FrozenNorm, Norm
from pathsum.model.maps import EVERYWHERE, At, Chain, Deferred, Map
from pathsum.model.mlp import SOLU, Gates, Neurons, NeuronsTrace

# An activation rounds its output by a few units in the last place of its input.
_ROUNDINGS = 8


def change(x: Float[Tensor, "2 *shape"]) -> Float[Tensor, "*shape"]:
    return x[0] - x[1]


def mean(x: Float[Tensor, "2 *shape"]) -> Float[Tensor, "*shape"]:
    return torch.lerp(x[0], x[1], 0.5)


def secant(
    function: Callable[[Tensor], Tensor], x: Float[Tensor, "2 *shape"]
) -> Float[Tensor, "*shape"]:
    """The slope of an elementwise function between its two inputs.

    Where they nearly meet, rise over run is mostly rounding. So the slope at their midpoint is taken
    wherever it gives the same rise to within rounding. Across a kink it does not, and is not taken.
    """
    eps, middle = torch.finfo(x.dtype).eps, mean(x)
    run, rise = change(x), change(function(x))
    step = middle.abs().add_(1).mul_(eps ** (1 / 3))
    slope = function(middle + step).sub_(function(middle - step)).div_(step.mul_(2))
    rounding = x.abs().sum(0).mul_(_ROUNDINGS * eps)
    agrees = torch.addcmul(rise, slope, run, value=-1).abs_() <= rounding
    return slope.where(agrees, rise.div_(run))


def sigmoid_secant(x: Float[Tensor, "2 *shape"]) -> Float[Tensor, "*shape"]:
    """In closed form. Near zero its output far exceeds its input, which would mislead `secant`."""
    gap = change(x).abs().clamp_(min=torch.finfo(x.dtype).eps)
    return x.amax(0).sigmoid() * (-x.amin(0)).sigmoid() * -torch.expm1(-gap) / gap


def logarithmic_mean(log_p: Float[Tensor, "2 *shape"]) -> Float[Tensor, "*shape"]:
    """change(p) / change(log p). From the logarithms, as p may be too small to hold, or masked."""
    return logarithmic_share(change(log_p).nan_to_num_(nan=0)).mul_(mean(log_p.exp()))


def logarithmic_share(gap: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """The logarithmic mean over the plain one, from change(log p), which is overwritten."""
    half = gap.abs_().mul_(0.5).clamp_(min=torch.finfo(gap.dtype).eps)
    return half.tanh().div_(half)


def logsumexp_slopes(scores: Float[Tensor, "2 *rows n"]) -> Float[Tensor, "*rows n"]:
    """Weights that sum to one, and take the scores' change to the change of their logsumexp.

    A softmax then changes by logarithmic_mean * (change(scores) - change(logsumexp)).
    """
    weights = logarithmic_mean(scores.log_softmax(-1))
    return weights / weights.sum(-1, keepdim=True)


class SecantNorm(Map):
    """x / divisor changes by the product rule. That is a diagonal, and one direction for each row."""

    def __init__(
        self,
        norm: Norm,
        x: Float[Tensor, "2 *rows n"],
        divisors: Float[Tensor, "2 *rows #n"],
    ) -> None:
        self.norm, self.x = norm, x
        self.diagonal = mean(1 / divisors)
        self.shrinking = 2 / (divisors.prod(0) * divisors.sum(0))

    def forward(self, x: Float[Tensor, "*rows n"], at: At = EVERYWHERE) -> Tensor:
        return self._gained(self._divided(self.norm.centred(x), at))

    def transpose(self, g: Float[Tensor, "*rows n"], at: At = EVERYWHERE) -> Tensor:
        return self.norm.centred(self._divided(self._gained(g), at))

    def _divided(self, x: Tensor, at: At) -> Tensor:
        middle = self.norm.centred(mean(self.x[:, *at]))
        along = self.norm.mean(x * middle) * self.shrinking[at]
        return (x * self.diagonal[at]).addcmul_(along, middle, value=-1)

    def _gained(self, x: Tensor) -> Tensor:
        return x if self.norm.gain is None else x * self.norm.gain


def norm_secant(frozen: FrozenNorm, rows: slice) -> Map:
    if frozen.divisor is None:
        return frozen
    if frozen.input is None:  # Both runs have the same divisors, so the norm is linear already.
        return FrozenNorm(frozen.norm, frozen.divisor[0, :, rows])
    return SecantNorm(frozen.norm, frozen.input[:, :, rows], frozen.divisor[:, :, rows])


@dataclass(frozen=True, eq=False)
class SecantSolu(Map):
    """z * softmax(z), by the product rule and the softmax's."""

    diagonal: Float[Tensor, "prompt pos neuron"]
    read: Float[Tensor, "prompt pos neuron"]
    written: Float[Tensor, "prompt pos neuron"]

    @classmethod
    def between(cls, z: Float[Tensor, "2 prompt pos neuron"]) -> "SecantSolu":
        through_softmax = mean(z) * logarithmic_mean(z.log_softmax(-1))
        return cls(mean(z.softmax(-1)) + through_softmax, logsumexp_slopes(z), through_softmax)

    def forward(self, x: Tensor, at: At = EVERYWHERE) -> Tensor:
        return x * self.diagonal[at] - (x * self.read[at]).sum(-1, keepdim=True) * self.written[at]

    def transpose(self, g: Tensor, at: At = EVERYWHERE) -> Tensor:
        return g * self.diagonal[at] - (g * self.written[at]).sum(-1, keepdim=True) * self.read[at]


def neurons_secant(trace: NeuronsTrace, rows: slice) -> Map:
    """From the normed stream to the activations."""
    weights, inputs = trace.weights, [z[:, :, rows] for z in trace.preactivations]
    hidden: Map
    if weights.activation is SOLU:
        hidden = Chain(weights.inputs[0], SecantSolu.between(inputs[0]))
    else:
        hidden = Gates(
            weights, Deferred(partial(_neuron_slopes, weights, inputs), inputs[0].shape[-2])
        )
    return Chain(hidden, norm_secant(trace.inner_norm, rows))


def _neuron_slopes(weights: Neurons, inputs: list[Tensor], at: At) -> tuple[Tensor, ...]:
    activation, g = weights.activation.function, inputs[0][:, *at]
    if len(inputs) == 1:
        return (secant(activation, g),)
    u, through_u = inputs[1][:, *at], mean(activation(g))
    if weights.limit is not None:
        through_u *= secant(weights.multiplier, u)
    return secant(activation, g).mul_(mean(weights.multiplier(u))), through_u
