"""What the mixers keep of earlier tokens, so that a new token needs a pass of only one row."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

UNSEEN = -1  # in place of the position of a ghost, or of padding


class Cache:
    """For one pass over a batch. It has a column for each token of the prompts, and then `room` more."""

    def __init__(self, positions: Sequence[Sequence[int]], room: int, device: torch.device) -> None:
        self.first_new, self.room = max(map(len, positions)), room
        self.lengths = [max(own) + 1 for own in positions]
        rows = [
            [*own, *[UNSEEN] * (self.first_new - len(own)), *range(length, length + room)]
            for own, length in zip(positions, self.lengths, strict=True)
        ]
        self.positions: Int[Tensor, "prompt column"] = torch.tensor(rows, device=device)
        self.states: dict[Hashable, Any] = {}  # of mixers that keep a memory in place of columns
        self._kept: dict[Hashable, Tensor] = {}

    def extended(
        self, name: Hashable, x: Float[Tensor, "*batch new r"], columns: int
    ) -> Float[Tensor, "*batch column r"]:
        """So many columns, of which x is the last. A lean run may give the same ones again."""
        if name not in self._kept:
            self._kept[name] = x.new_empty(*x.shape[:-2], self.first_new + self.room, x.shape[-1])
        kept, new = self._kept[name], x.shape[-2]
        kept.narrow(-2, columns - new, new).copy_(x)
        return kept.narrow(-2, 0, columns)
