"""Which tokens of a run follow which.

Several answers to one prompt share a pass by standing after it, one after another. A token sees only
the prompt and its own answer, and has the position that it would have there. So each answer's run
is exactly that of the prompt and that answer alone.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Int
from torch import Tensor


@dataclass(frozen=True)
class Order:
    """The last of `length` tokens follow their `parents`, and each other one follows its neighbour.

    All that follows a token must stand right after it.
    """

    length: int
    parents: tuple[int, ...] = ()

    @cached_property
    def forks(self) -> bool:
        return self._before != list(range(-1, self.length - 1))

    @cached_property
    def positions(self) -> list[int]:
        """What each token's position is to the model."""
        positions = [0]
        for parent in self._before[1:]:
            positions.append(positions[parent] + 1)
        return positions

    @cached_property
    def longest(self) -> int:
        """The length of the prompt with its longest answer."""
        return max(self.positions) + 1

    @property
    def index(self) -> slice | list[int]:
        """Picks each token's row from a table of positions."""
        return self.positions if self.forks else slice(self.length)

    def positions_on(self, device: torch.device) -> Int[Tensor, "pos"]:
        if self.forks:
            return torch.tensor(self.positions, device=device)
        return torch.arange(self.length, device=device)

    def distances(self, rows: slice | Tensor, device: torch.device) -> Int[Tensor, "dst src"]:
        """How far back each token is from some of them. It is negative for one that is not seen."""
        positions = self.positions_on(device)
        back = positions[rows, None] - positions
        if not self.forks:
            return back
        places = torch.arange(self.length, device=device)
        ends = torch.tensor(self._ends, device=device)
        follows = (places[rows, None] >= places) & (places[rows, None] < ends)
        return back.where(follows, -1)

    def seen_from(self, token: int, window: int | None) -> list[int]:
        """The tokens that it can attend to, itself last."""
        seen = [token]
        while seen[-1] > 0 and len(seen) != window:
            seen.append(self._before[seen[-1]])
        return seen[::-1]

    @cached_property
    def _before(self) -> list[int]:
        return [*range(-1, self.length - len(self.parents) - 1), *self.parents]

    @cached_property
    def _ends(self) -> list[int]:
        """For each token, where those that follow it stop."""
        ends = list(range(1, self.length + 1))
        for token in reversed(range(1, self.length)):
            parent = self._before[token]
            ends[parent] = max(ends[parent], ends[token])
        return ends
