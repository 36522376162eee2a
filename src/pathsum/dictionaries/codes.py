"""What a dictionary makes of some vectors.

    vector = scale * (activations @ directions) + offset + error

Only features that are active somewhere get a column, so memory follows the active ones.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from pathsum.dictionaries.dictionary import Dictionary
from pathsum.errors import PathsumError
from pathsum.model.forward import Trace
from pathsum.model.products import matmul
from pathsum.model.spots import activation

_NUMBERS_AT_ONCE = 1 << 24
_POOR = 0.5


@dataclass(frozen=True, eq=False)
class Code:
    dictionary: Dictionary
    numbers: Int[Tensor, "feature"]  # in rising order
    activations: Float[Tensor, "*batch pos feature"]
    directions: Float[Tensor, "feature out"]
    scales: Float[Tensor, "*batch pos 1"]
    offsets: Float[Tensor, "*batch pos out"]
    vectors: Float[Tensor, "*batch pos out"]  # what is reconstructed

    @cached_property
    def errors(self) -> Float[Tensor, "*batch pos out"]:
        return self.vectors - self.scales * matmul(self.activations, self.directions) - self.offsets

    @property
    def unexplained(self) -> float:
        """The squared error, as a share of the vectors' variance from position to position.

        Position 0 is left out: its vectors are far larger, and few dictionaries are trained on them.
        """
        later = slice(1 if self.vectors.shape[-2] > 1 else 0, None)
        vectors, errors = self.vectors[..., later, :], self.errors[..., later, :]
        spread = vectors.var(-2) if vectors.shape[-2] > 1 else vectors.square()
        return float(errors.square().mean() / spread.mean().clamp(min=1e-30))

    @property
    def notes(self) -> list[str]:
        dictionary, notes = self.dictionary, list(self.dictionary.notes)
        if dictionary.fit and self.unexplained > _POOR:
            notes.append(
                f"{dictionary.name} reconstructs this run badly: its error is {self.unexplained:.0%} of "
                f"the variance of {dictionary.writes}. Check its site, its model and its centring. Text "
                "unlike its training data has the same effect."
            )
        return notes

    def dense(self, numbers: range) -> Float[Tensor, "*batch pos some"]:
        """The activations of a range of features, inactive ones included."""
        # Features outside the range land in one spare column. Picking them out would stall a GPU.
        found = self.activations.new_zeros(*self.activations.shape[:-1], len(numbers) + 1)
        inside = (self.numbers >= numbers.start) & (self.numbers < numbers.stop)
        columns = torch.where(inside, self.numbers - numbers.start, len(numbers))
        return found.index_add(-1, columns, self.activations)[..., :-1]


def code_of(dictionary: Dictionary, trace: Trace) -> Code:
    read = activation(trace, dictionary.reads).flatten(-2)
    if dictionary.writes == dictionary.reads:
        return encode(dictionary, read, read)
    return encode(dictionary, read, activation(trace, dictionary.writes).flatten(-2))


def encode(
    dictionary: Dictionary,
    read: Float[Tensor, "*batch pos wide"],
    vectors: Float[Tensor, "*batch pos out"],
) -> Code:
    coder, x, shape = dictionary.coder, dictionary.as_read(read).flatten(0, -2), read.shape[:-1]
    step, found = max(1, _NUMBERS_AT_ONCE // coder.size), []
    for first in range(0, len(x), step):
        rows, numbers, values = coder.encode(x[first : first + step])
        found.append((rows + first, numbers, values))
    rows, numbers, values = map(torch.cat, zip(*found, strict=True))
    numbers, columns = numbers.unique(return_inverse=True)
    activations = x.new_zeros(len(x), len(numbers)).index_put_((rows, columns), values)
    scales, offsets = (part.unflatten(0, shape) for part in coder.frame(x))
    if dictionary.centres(dictionary.writes):
        offsets = offsets + vectors.mean(-1, keepdim=True)
    directions = coder.directions(numbers)
    if not all(part.sum().isfinite() for part in (values, directions, offsets)):
        raise PathsumError(
            f"{dictionary.name} gives numbers that are not finite. Check its weights."
        )
    activations = activations.unflatten(0, shape)
    return Code(dictionary, numbers, activations, directions, scales, offsets, vectors)
