"""From a vector to features, and back.

    reconstruction = scale * (activations @ directions) + offset

The scale and the offset may differ from row to row, but never depend on the activations.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from pathsum.errors import PathsumError
from pathsum.model.linear import Norm
from pathsum.model.products import matmul

_LAYER_NORM_EPS = 1e-5


class Active(NamedTuple):
    """The activations that are not zero."""

    rows: Int[Tensor, "active"]
    numbers: Int[Tensor, "active"]
    values: Float[Tensor, "active"]

    @classmethod
    def of(cls, dense: Float[Tensor, "rows feature"]) -> "Active":
        rows, numbers = dense.nonzero().T
        return cls(rows, numbers, dense[rows, numbers])


class Frame(NamedTuple):
    scales: Float[Tensor, "rows 1"]
    offsets: Float[Tensor, "rows out"]


class Preactivation(NamedTuple):
    """One feature's input. The covector takes a change in the vector read to its change."""

    values: Float[Tensor, "runs prompt"]
    covectors: Float[Tensor, "prompt wide"]


class Coder(ABC):
    @property
    @abstractmethod
    def size(self) -> int: ...

    @property
    @abstractmethod
    def widths(self) -> tuple[int, int]:
        """Of what it reads, and of what it reconstructs."""

    @abstractmethod
    def encode(self, x: Float[Tensor, "rows wide"]) -> Active: ...

    @abstractmethod
    def directions(self, numbers: Int[Tensor, "some"]) -> Float[Tensor, "some out"]: ...

    @abstractmethod
    def frame(self, x: Float[Tensor, "rows wide"]) -> Frame: ...

    @abstractmethod
    def preactivation(self, number: int, x: Float[Tensor, "runs prompt wide"]) -> Preactivation:
        """With one run the slope is held at that run's, and with two it is the secant."""


@dataclass(frozen=True, eq=False)
class Matrices(Coder):
    """preactivations = (normalised(x) - shift) @ encoder * gains + bias

    `rule` then keeps "all" of them, or those that are "positive" and above their `thresholds`, or
    the `k` largest: "topk", "abstopk", or "groupmax" for the largest in each of k groups.
    """

    encoder: Float[Tensor, "wide feature"]
    decoder: Float[Tensor, "feature out"]
    rule: str
    k: int = 0
    bias: Float[Tensor, "feature"] | None = None
    gains: Float[Tensor, "feature"] | None = None
    thresholds: Float[Tensor, "feature"] | None = None
    shift: Float[Tensor, "wide"] | None = None
    offset: Float[Tensor, "out"] | None = None
    skip: Float[Tensor, "wide out"] | None = None
    normalise: str = "none"  # or "layer_norm", or "constant_norm_rescale"
    restores: bool = True  # whether the reconstruction is taken back out of that normalisation

    @classmethod
    def of_directions(cls, directions: Float[Tensor, "feature wide"]) -> "Matrices":
        """Activations are the coordinates of a vector's projection onto the directions' span."""
        exact = directions.cpu().double()
        units = exact / exact.norm(dim=1, keepdim=True).clamp(min=1e-300)
        if len(exact) > exact.shape[1] or torch.linalg.matrix_rank(units, rtol=1e-6) < len(exact):
            raise PathsumError(
                f"The {len(exact):,} directions of width {exact.shape[1]:,} are not independent, so a "
                "vector can be made of them in many ways. Give independent rows, or an object whose "
                "encode and decode make the choice."
            )
        return cls(torch.linalg.pinv(exact), exact, "all")

    @property
    def size(self) -> int:
        return len(self.decoder)

    @property
    def widths(self) -> tuple[int, int]:
        return len(self.encoder), self.decoder.shape[1]

    def to(self, device: torch.device, dtype: torch.dtype) -> "Matrices":
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        moved: dict[str, Any] = {
            k: x.detach().to(dtype).to(device) for k, x in values.items() if torch.is_tensor(x)
        }
        return replace(self, **moved)

    def encode(self, x: Float[Tensor, "rows wide"]) -> Active:
        pre = self._preactivations(x, slice(None))
        if self.rule == "all":
            return Active.of(pre)
        if self.rule == "positive":
            least = 0 if self.thresholds is None else self.thresholds.clamp(min=0)
            return Active.of(pre.masked_fill_(pre <= least, 0))
        if self.rule == "groupmax":
            groups = pre.unflatten(1, (self.k, -1))
            numbers = groups.argmax(-1) + torch.arange(self.k, device=x.device) * groups.shape[-1]
        else:
            numbers = (pre.abs() if self.rule == "abstopk" else pre).topk(self.k).indices
        values = pre.gather(1, numbers)
        rows, places, values = Active.of(values if self.rule == "abstopk" else values.relu())
        return Active(rows, numbers[rows, places], values)

    def directions(self, numbers: Int[Tensor, "some"]) -> Float[Tensor, "some out"]:
        return self.decoder if len(numbers) == self.size else self.decoder[numbers]

    def frame(self, x: Float[Tensor, "rows wide"]) -> Frame:
        scales, offsets = x.new_ones(len(x), 1), x.new_zeros(len(x), self.widths[1])
        if self.normalise != "none" and self.restores:
            scales = self._spread(x)
            offsets += x.mean(-1, keepdim=True) if self.normalise == "layer_norm" else 0
        if self.offset is not None:
            offsets += scales * self.offset
        return Frame(scales, offsets if self.skip is None else offsets + matmul(x, self.skip))

    def preactivation(self, number: int, x: Float[Tensor, "runs prompt wide"]) -> Preactivation:
        values = self._preactivations(x, slice(number, number + 1))[..., 0]
        column = self.encoder[:, number] * (1 if self.gains is None else self.gains[number])
        if self.normalise == "none":
            return Preactivation(values, column.expand_as(x[0]))
        spreads, divisors = self._spread(x), self._divisors(x)
        covectors = column * (1 / divisors).mean(0)
        if len(x) == 2:
            # The divisor changes too, by the change in the squared norm: 2 mean(x) . change(x).
            middle = self._centred(x).mean(0)
            freedom = x.shape[-1] - 1 if self.normalise == "layer_norm" else x.shape[-1]
            shrinking = 2 / (freedom * spreads.sum(0) * divisors.prod(0))
            covectors = covectors - (middle @ column)[:, None] * shrinking * middle
        return Preactivation(values, self._centred(covectors))

    def _preactivations(self, x: Float[Tensor, "*rows wide"], numbers: slice) -> Tensor:
        if self.normalise != "none":
            x = self._centred(x) / self._divisors(x)
        pre = matmul(x if self.shift is None else x - self.shift, self.encoder[:, numbers])
        if self.gains is not None:
            pre *= self.gains[numbers]
        return pre if self.bias is None else pre.add_(self.bias[numbers])

    def _centred(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if self.normalise == "layer_norm" else x

    def _spread(self, x: Float[Tensor, "*rows wide"]) -> Float[Tensor, "*rows 1"]:
        if self.normalise == "layer_norm":
            return x.std(-1, keepdim=True)
        spread = x.square().mean(-1, keepdim=True).sqrt()
        return spread.where(spread > 0, 1)

    def _divisors(self, x: Float[Tensor, "*rows wide"]) -> Float[Tensor, "*rows 1"]:
        return self._spread(x) + (_LAYER_NORM_EPS if self.normalise == "layer_norm" else 0)


@dataclass(frozen=True, eq=False)
class Folded(Coder):
    """A coder that was trained on vectors before their gain and bias: (vector - bias) / gain."""

    coder: Coder
    lost: Norm  # that gain and bias
    on_input: bool  # A transcoder reads another vector, which has neither.

    @property
    def size(self) -> int:
        return self.coder.size

    @property
    def widths(self) -> tuple[int, int]:
        return self.coder.widths

    def encode(self, x: Float[Tensor, "rows wide"]) -> Active:
        return self.coder.encode(self._read(x))

    def directions(self, numbers: Int[Tensor, "some"]) -> Float[Tensor, "some out"]:
        directions = self.coder.directions(numbers)
        return directions if self.lost.gain is None else directions * self.lost.gain

    def frame(self, x: Float[Tensor, "rows wide"]) -> Frame:
        scales, offsets = self.coder.frame(self._read(x))
        return Frame(scales, self.lost.apply(offsets)[0])

    def preactivation(self, number: int, x: Float[Tensor, "runs prompt wide"]) -> Preactivation:
        values, covectors = self.coder.preactivation(number, self._read(x))
        return Preactivation(values, self._ungained(covectors))

    def _read(self, x: Tensor) -> Tensor:
        if self.on_input and self.lost.bias is not None:
            x = x - self.lost.bias
        return self._ungained(x)

    def _ungained(self, x: Tensor) -> Tensor:
        return x / self.lost.gain if self.on_input and self.lost.gain is not None else x
