"""A coder, placed in one model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor

from pathsum.dictionaries.coders import Coder
from pathsum.model.forward import NEURONS
from pathsum.model.loading import Loaded
from pathsum.model.spots import DIVIDED, NORMED, Spot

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
    reads: Spot
    writes: Spot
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
        return str(self.writes) + ("" if self.reads == self.writes else f", from {self.reads}")

    def is_for(self, model: Loaded) -> bool:
        return self.model == description(model)

    def centres(self, spot: Spot) -> bool:
        return self.centred and spot.part not in _NEVER_CENTRED

    def as_read(self, x: Float[Tensor, "*rows wide"]) -> Float[Tensor, "*rows wide"]:
        """A vector as the encoder takes it. This is its own transpose."""
        return x - x.mean(-1, keepdim=True) if self.centres(self.reads) else x

    def __repr__(self) -> str:
        return f"<pathsum dictionary {self.name!r}: {self.size:,} features of {self.site}>"
