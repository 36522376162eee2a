"""Any object with `encode` and `decode`, as a coder.

A feature's share needs its direction, so the decoder must be affine. That is checked on every run.
"""

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from pathsum.dictionaries.coders import Active, Coder, Frame, Preactivation
from pathsum.errors import PathsumError
from pathsum.model.torch_settings import recording_gradients

_NUMBERS_AT_ONCE = 1 << 24
_TRIED = 8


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
