"""A source that has many members, each of which writes a direction of its own.

    what enters the stream = writer(sum over members of amount * direction)

An MLP's neurons are such a basis, and so are a dictionary's features. Members are handled as
columns of a matrix, and only those that are active somewhere in the run have one.
"""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from pathsum.model.maps import At, Map
from pathsum.model.products import matmul


@dataclass(frozen=True, eq=False)
class Basis:
    numbers: Int[Tensor, "member"]  # in rising order
    amounts: Float[Tensor, "prompt pos member"]
    directions: Float[Tensor, "member wide"]
    writer: Map
    stop: int  # one past the last number that a member could have

    def vectors(self, at: At, signs: Tensor | int = 1) -> Float[Tensor, "*rows d"]:
        """What all members write together."""
        return self.writer.forward(matmul(self.amounts[at] * signs, self.directions), at)

    def apart(self, at: At) -> Float[Tensor, "active d"]:
        """What each active member writes, at a single row."""
        amounts = self.amounts[at].flatten()
        active = amounts != 0
        return self.writer.forward(amounts[active, None] * self.directions[active], at)

    def shares(self, covectors: Float[Tensor, "*rows d"], at: At) -> Float[Tensor, "*rows member"]:
        """What each member's vector is worth under these covectors."""
        return matmul(self.writer.transpose(covectors, at), self.directions.T) * self.amounts[at]

    def within(self, first: int, stop: int) -> "Basis":
        """The members whose numbers are in a range."""
        start, end = torch.searchsorted(
            self.numbers, self.numbers.new_tensor([first, stop])
        ).tolist()
        return replace(
            self,
            stop=stop,
            numbers=self.numbers[start:end],
            amounts=self.amounts[..., start:end],
            directions=self.directions[start:end],
        )
