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
from pathsum.model.precision import matmul
from pathsum.model.torch_settings import recording_gradients

_LAYER_NORM_EPS = 1e-5
_NUMBERS_AT_ONCE = 1 << 24
_TRIED = 8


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


def _as_it_computes(given: Any, like: Tensor) -> Float[Tensor, ""]:
    """A zero in the object's precision and on its device, as far as its tensors show them."""
    held = list(getattr(given, "__dict__", {}).values())
    if isinstance(given, torch.nn.Module):
        if (parameter := next(given.parameters(), None)) is not None:
            return parameter.new_zeros(())
        held += given.buffers()
    devices = [value.device for value in held if isinstance(value, Tensor)]
    return like.new_zeros((), device=devices[0] if devices else like.device)


class Live(Coder):
    """Any object with `encode` and `decode`, as a coder.

    A feature's share needs its direction, so the decoder must be affine. That is checked on every
    run.
    """

    def __init__(self, given: Any, name: str, like: Float[Tensor, "1 wide"]) -> None:
        self._given, self._name, self._like = given, name, like
        self._own = _as_it_computes(given, like)
        self._size = self._call("encode", like).shape[-1]
        self._offset = self._call("decode", like.new_zeros(1, self._size))
        self._decoder = self._stored_decoder()

    @property
    def size(self) -> int:
        return self._size

    @property
    def widths(self) -> tuple[int, int]:
        return self._like.shape[1], self._offset.shape[1]

    def encode(self, x: Float[Tensor, "rows wide"]) -> Active:
        activations = self._call("encode", x)
        active = Active.of(activations)
        last = active.rows == len(x) - 1
        expected = active.values[last] @ self.directions(active.numbers[last]) + self._offset
        if not self._same(self._call("decode", activations)[-1:], expected):
            raise PathsumError(
                f"{self._name}.decode is not a sum of fixed directions and an offset, so a feature has "
                "no share of its own. Fold any normalisation into its weights."
            )
        return active

    def directions(self, numbers: Int[Tensor, "some"]) -> Float[Tensor, "some out"]:
        if self._decoder is not None:
            return self._decoder[numbers.to(self._decoder.device)].to(self._like)
        return self._decoded_alone(numbers)

    def frame(self, x: Float[Tensor, "rows wide"]) -> Frame:
        return Frame(x.new_ones(len(x), 1), self._offset.expand(len(x), -1))

    def preactivation(self, number: int, x: Float[Tensor, "runs prompt wide"]) -> Preactivation:
        """The linear function that the activation equals where the feature is active."""
        with recording_gradients():
            read = x.flatten(0, 1).clone().requires_grad_()
            values = self._call("encode", read, traced=True)[:, number]
            if not values.requires_grad:
                raise self._no_input(number, "its encode gives no gradient")
            slopes = torch.autograd.grad(values.sum(), read)[0].view_as(x)
        values = values.detach().view(x.shape[:2])
        if not values.any(0).all():
            raise self._no_input(number, "it is not active here")
        run, prompts = values.abs().argmax(0), torch.arange(x.shape[1], device=x.device)
        covectors = slopes[run, prompts]
        linear = values[run, prompts] + ((x - x[run, prompts]) * covectors).sum(-1)
        if not self._same(linear.where(values != 0, 0), values):
            raise self._no_input(number, "its activation is not linear where it is active")
        return Preactivation(linear, covectors)

    def _no_input(self, number: int, cause: str) -> PathsumError:
        return PathsumError(
            f"What feeds feature {number} of {self._name} cannot be found, as {cause}. A dictionary "
            "that SAELens or sparsify saved has no such limit."
        )

    def _decoded_alone(self, numbers: Int[Tensor, "some"]) -> Float[Tensor, "some out"]:
        pieces = [self._offset[:0]]
        step = max(1, _NUMBERS_AT_ONCE // self._size)
        for first in range(0, len(numbers), step):
            some = numbers[first : first + step]
            # Large, so that the offset's rounding is small beside the direction.
            alone = self._like.new_zeros(len(some), self._size).scatter_(1, some[:, None], 64)
            pieces.append((self._call("decode", alone) - self._offset) / 64)
        return torch.cat(pieces)

    def _stored_decoder(self) -> Tensor | None:
        """The matrix behind decode, if it is under a usual name. It spares decoding each feature."""
        weight = getattr(getattr(self._given, "decoder", None), "weight", None)
        transposed = weight.T if isinstance(weight, Tensor) else None
        numbers = torch.linspace(0, self._size - 1, _TRIED, device=self._like.device).long()
        decoded = self._decoded_alone(numbers)
        for matrix in (getattr(self._given, "W_dec", None), transposed):
            if not isinstance(matrix, Tensor) or matrix.shape != (self._size, decoded.shape[1]):
                continue
            if self._same(matrix.detach()[numbers.to(matrix.device)].to(decoded), decoded):
                return matrix.detach()
        return None

    def _same(self, a: Tensor, b: Tensor) -> bool:
        rounding = max(torch.finfo(self._own.dtype).eps, torch.finfo(a.dtype).eps)
        return bool((a - b).norm() <= max(4 * rounding, 1e-4) * b.norm())

    def _call(self, method: str, x: Float[Tensor, "rows m"], *, traced: bool = False) -> Tensor:
        try:
            with torch.set_grad_enabled(traced):
                y = getattr(self._given, method)(x.to(self._own))
        except Exception as error:  # It is the user's own code, which may raise anything.
            cause = str(error).partition("\n")[0][:160]
            raise PathsumError(
                f"{self._name}.{method} failed on rows of width {x.shape[1]:,} "
                f"({type(error).__name__}: {cause}). Check that it is for this model and this site."
            ) from error
        if not isinstance(y, Tensor) or y.shape[:-1] != x.shape[:-1]:
            got = f"shape {list(y.shape)}" if isinstance(y, Tensor) else f"a {type(y).__name__}"
            raise PathsumError(
                f"{self._name}.{method} gave {got} for shape {list(x.shape)}, but it must give one "
                "tensor, with a row for each row."
            )
        return (y if y.layout == torch.strided else y.to_dense()).to(self._like)
