"""A coder placed in one model, and what it makes of a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from pathsum.dictionaries.coders import Coder
from pathsum.errors import PathsumError
from pathsum.model.forward import Trace, activation
from pathsum.model.loading import Loaded
from pathsum.model.precision import matmul
from pathsum.model.units import DIVIDED, NEURONS, NORMED, Unit, in_words

_NUMBERS_AT_ONCE = 1 << 24
_POOR = 0.5

# These are not made of vectors written to the stream, so centring those leaves them as they were.
_NEVER_CENTRED = ("O", NEURONS, DIVIDED, NORMED)


def description(model: Loaded) -> tuple[str, ...]:
    """All that a dictionary was checked against, the name first."""
    weights = model.weights
    return model.name, str(model.parameters), str(weights.dtype), str(weights.device)


class Fit(NamedTuple):
    """How a dictionary does on a sample text."""

    mean: Float[Tensor, "out"]  # of the vectors that it reconstructs
    limit: float  # on the norms of the vectors that count
    loss: float  # its squared error, over that of the mean
    rivals: Mapping[str, "Dictionary"]  # other ways to read it that did worse, by their description


@dataclass(frozen=True, eq=False, repr=False)
class Dictionary:
    """It encodes the vector at `reads`, and reconstructs the one at `writes`.

    A `centred` one was trained on a model whose every write to the stream had its mean taken off.
    Plain directions have no `fit`, as they are not expected to reconstruct much.
    """

    name: str
    model: tuple[str, ...]  # as `description` gives it
    layer: int
    reads: Unit
    writes: Unit
    coder: Coder
    centred: bool = False
    fit: Fit | None = None
    labels: Mapping[int, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return self.coder.size

    @property
    def site(self) -> str:
        source = "" if self.reads == self.writes else f", from {in_words(self.reads)}"
        return in_words(self.writes) + source

    def is_for(self, model: Loaded) -> bool:
        return self.model == description(model)

    def centres(self, part: Unit) -> bool:
        return self.centred and part.port not in _NEVER_CENTRED

    def as_read(self, x: Float[Tensor, "*rows wide"]) -> Float[Tensor, "*rows wide"]:
        """A vector as the encoder takes it. This is its own transpose."""
        return x - x.mean(-1, keepdim=True) if self.centres(self.reads) else x

    def __repr__(self) -> str:
        return f"<pathsum dictionary {self.name!r}: {self.size:,} features of {self.site}>"


@dataclass(frozen=True, eq=False)
class Code:
    """What a dictionary makes of some vectors.

        vector = scale * (activations @ directions) + offset + error

    Only features that are active somewhere get a column, so memory follows the active ones.
    """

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
                f"{dictionary.name} reconstructs this run badly: its error is "
                f"{self.unexplained:.0%} of the variance of {in_words(dictionary.writes)}. Check "
                "its site, its model and its centring. Text unlike its training data has the same "
                "effect."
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
