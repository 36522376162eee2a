"""The two maps that everything else is built from: a matrix and a norm."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.model.maps import EVERYWHERE, At, Map
from pathsum.model.precision import matmul


def clamp_gate(x: Float[Tensor, "*shape"], limit: float) -> Float[Tensor, "*shape"]:
    """The share of x that is left when it is clamped from above at a positive limit."""
    return limit / x.clamp(min=limit)


@dataclass(frozen=True, eq=False)
class Linear(Map):
    """x @ weight + bias. Only the loader knows how the weight is kept: all else uses the methods."""

    weight: Float[Tensor, "m n"]
    bias: Float[Tensor, "n"] | None = None
    # A norm's bias passes through in every run, and would cost a reading of the whole weight.
    _last_vector: dict[Tensor, Tensor] = field(default_factory=dict, repr=False)

    @property
    def shape(self) -> tuple[int, int]:
        """The widths of what goes in and of what comes out."""
        return self.weight.shape[0], self.weight.shape[1]

    @property
    def size(self) -> int:
        return self.weight.numel()

    def forward(self, x: Float[Tensor, "*rows m"], at: At = EVERYWHERE) -> Float[Tensor, "*rows n"]:
        return matmul(x, self.weight)

    def transpose(
        self, g: Float[Tensor, "*rows n"], at: At = EVERYWHERE
    ) -> Float[Tensor, "*rows m"]:
        return matmul(g, self.weight.T)

    def offset(self, at: At = EVERYWHERE) -> Float[Tensor, "n"] | None:
        return self.bias

    def affine(self, x: Float[Tensor, "*rows m"], at: At = EVERYWHERE) -> Float[Tensor, "*rows n"]:
        if (known := self._last_vector.get(x)) is not None:
            return known
        y = self.forward(x)
        if self.bias is not None:
            y += self.bias
        if x.dim() == 1:
            self._last_vector.clear()
            self._last_vector[x] = y
        return y

    def matrix(self, at: At, identity: Float[Tensor, "m m"]) -> Float[Tensor, "m n"]:
        return self.dense(identity.dtype)

    def dense(self, dtype: torch.dtype) -> Float[Tensor, "m n"]:
        """The matrix itself, which may be a copy."""
        return self.weight.to(dtype)

    def rows(self, which: slice | Tensor) -> "Linear":
        """What some entries of the input give, with no bias."""
        return Linear(self.weight[which])

    def columns(self, which: slice | list[int]) -> "Linear":
        return Linear(self.weight[:, which], None if self.bias is None else self.bias[which])

    def with_bias(self, bias: Float[Tensor, "n"]) -> "Linear":
        return replace(self, bias=bias, _last_vector={})


@dataclass(frozen=True, eq=False, kw_only=True)
class Blend(Linear):
    """own * weight + share * the product of the factors. It is never multiplied out to be kept."""

    own: float
    share: float
    factors: tuple[Float[Tensor, "_ _"], ...]

    def forward(self, x: Float[Tensor, "*rows m"], at: At = EVERYWHERE) -> Float[Tensor, "*rows n"]:
        return self._added(x, self.weight, self.factors)

    def transpose(
        self, g: Float[Tensor, "*rows n"], at: At = EVERYWHERE
    ) -> Float[Tensor, "*rows m"]:
        return self._added(g, self.weight.T, [factor.T for factor in reversed(self.factors)])

    def dense(self, dtype: torch.dtype) -> Float[Tensor, "m n"]:
        product = reduce(torch.matmul, (factor.to(dtype) for factor in self.factors))
        return self.own * self.weight.to(dtype) + self.share * product

    def rows(self, which: slice | Tensor) -> "Linear":
        factors = self.factors[0][which], *self.factors[1:]
        return Blend(self.weight[which], own=self.own, share=self.share, factors=factors)

    def columns(self, which: slice | list[int]) -> "Linear":
        plain, factors = super().columns(which), (*self.factors[:-1], self.factors[-1][:, which])
        return Blend(plain.weight, plain.bias, own=self.own, share=self.share, factors=factors)

    def _added(self, x: Tensor, weight: Tensor, factors: Sequence[Tensor]) -> Tensor:
        y = reduce(matmul, factors, x) * self.share
        return y.add_(matmul(x, weight), alpha=self.own) if self.own else y


# Applies a matrix and its bias to every row of a pass. It may know of rows that are the same.
Product = Callable[[Linear, Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Norm:
    """LayerNorm if it centres, else RMSNorm. With no eps it divides by nothing: it is its gain."""

    eps: float | None = None
    centre: bool = False
    gain: Float[Tensor, "n"] | None = None
    bias: Float[Tensor, "n"] | None = None
    pieces: int = 1  # Each of these equal parts of a vector is normed on its own.

    def repeated_to(self, width: int) -> "Norm":
        """This norm on each piece of a wider vector."""
        if self.gain is None or len(self.gain) == width:
            return self
        pieces = width // len(self.gain)
        bias = None if self.bias is None else self.bias.repeat(pieces)
        return replace(self, gain=self.gain.repeat(pieces), bias=bias, pieces=pieces)

    @property
    def is_identity(self) -> bool:
        return self.eps is None and self.gain is None

    @property
    def bare(self) -> "Norm":
        """Without its gain and bias."""
        return replace(self, gain=None, bias=None)

    def mean(self, x: Float[Tensor, "*rows n"]) -> Float[Tensor, "*rows #n"]:
        if self.pieces == 1:
            return x.mean(-1, keepdim=True)
        means = x.unflatten(-1, (self.pieces, -1)).mean(-1)
        return means.repeat_interleave(x.shape[-1] // self.pieces, -1)

    def centred(self, x: Float[Tensor, "*rows n"]) -> Float[Tensor, "*rows n"]:
        return x - self.mean(x) if self.centre else x

    def apply(
        self, x: Float[Tensor, "*rows n"], held: "FrozenNorm | None" = None
    ) -> tuple[Float[Tensor, "*batch n"], "FrozenNorm"]:
        """The normed x, and the frozen norm that gives it: x's own, unless another is held."""
        if held is None and self.centre and self.eps is not None and self.pieces == 1:
            y, _, inverse = torch.native_layer_norm(x, x.shape[-1:], self.gain, self.bias, self.eps)
            return y, FrozenNorm(self, inverse.reciprocal(), x)
        frozen = held or self.freeze(x)
        return frozen.affine(x), frozen

    def freeze(self, x: Float[Tensor, "*rows n"]) -> "FrozenNorm":
        """This norm with its divisors held at the values that x gives them."""
        if self.eps is None:
            return FrozenNorm(self)
        variance = self.mean(self.centred(x).square())
        return FrozenNorm(self, (variance + self.eps).sqrt(), x)


@dataclass(frozen=True, eq=False)
class FrozenNorm(Map):
    """A norm with fixed divisors: centring and gain are a linear map, and the bias is apart."""

    norm: Norm
    divisor: Float[Tensor, "*rows #n"] | None = None
    input: Float[Tensor, "*rows n"] | None = None  # what gave the divisors, if they depend on it

    def forward(self, x: Float[Tensor, "*rows n"], at: At = EVERYWHERE) -> Tensor:
        return self._scaled(self.norm.centred(x), at)

    def transpose(self, g: Float[Tensor, "*rows n"], at: At = EVERYWHERE) -> Tensor:
        return self.norm.centred(self._scaled(g, at))

    def offset(self, at: At = EVERYWHERE) -> Float[Tensor, "n"] | None:
        return self.norm.bias

    def _scaled(self, x: Tensor, at: At) -> Tensor:
        if self.divisor is not None:
            x = x / self.divisor[at]
        return x if self.norm.gain is None else x * self.norm.gain


NO_NORM = Norm()
