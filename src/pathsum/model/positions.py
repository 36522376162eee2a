"""Positions: which tokens of a run follow which, and the rotary turn of each query and key.

Several answers to one prompt share a pass by standing after it, one after another. A token sees only
the prompt and its own answer, and has the position that it would have there. So each answer's run
is exactly that of the prompt and that answer alone.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
from jaxtyping import Float, Int
from torch import Tensor

Table = tuple[Float[Tensor, "pos pair"], Float[Tensor, "pos pair"]]  # cosines and sines


@dataclass(frozen=True)
class Angles:
    frequencies: tuple[float, ...]
    multiplier: float = 1.0

    def __call__(self, length: int) -> Table:
        return _table(self.frequencies, self.multiplier, length)


@dataclass(frozen=True)
class AnglesByLength:
    """A prompt that is longer than the `original` context has the `long` frequencies."""

    short: tuple[float, ...]
    long: tuple[float, ...]
    multiplier: float
    original: int

    def __call__(self, length: int) -> Table:
        return _table(self.long if length > self.original else self.short, self.multiplier, length)


@dataclass(frozen=True, eq=False)
class StoredAngles:
    cos: Float[Tensor, "context pair"]
    sin: Float[Tensor, "context pair"]

    def __call__(self, length: int) -> Table:
        return self.cos[:length], self.sin[:length]


@dataclass(frozen=True, eq=False)
class Rotary:
    """Entry n is paired with n + pairs, or with its neighbour. Entries past the pairs do not turn."""

    table: Angles | AnglesByLength | StoredAngles  # for a prompt of a given length
    adjacent: bool = False

    @property
    def width(self) -> int:
        """How many entries turn."""
        return 2 * self.table(1)[0].shape[1]

    def turn(
        self,
        x: Float[Tensor, "*batch pos r"],
        length: int,
        positions: slice | list[int] | Tensor = slice(None),
        *,
        back: bool = False,
    ) -> Float[Tensor, "*batch pos r"]:
        """Turn rows that stand at these positions of a prompt. `back` gives the transpose."""
        cos, sin = (half[positions] for half in self._table_for(x, length))
        pairs, axis = cos.shape[1], -1 if self.adjacent else -2
        sines = torch.stack([sin, -sin] if back else [-sin, sin], axis)
        paired, still = x[..., : 2 * pairs].unflatten(-1, sines.shape[1:]), x[..., 2 * pairs :]
        turned = (paired * cos.unsqueeze(axis)).addcmul_(paired.flip(axis), sines).flatten(-2)
        return torch.cat([turned, still], -1) if still.shape[-1] else turned

    def _table_for(self, x: Tensor, length: int) -> Table:
        """In the precision of x and on its device, where copying it each time would hold a GPU up."""
        key = length, x.dtype, x.device
        table = self._latest.get(key)
        if table is None:
            cos, sin = (half.to(x.dtype).to(x.device) for half in self.table(length))
            self._latest.clear()
            table = self._latest[key] = cos, sin
        return table

    @cached_property
    def _latest(self) -> dict[object, Table]:
        return {}


@dataclass(frozen=True)
class QueryGrowth:
    """The query at position i is multiplied by 1 + rate * log(1 + i // period).

    That keeps attention sharp in a prompt that is longer than those of pre-training.
    """

    rate: float
    period: int

    def factors(self, length: int) -> Float[Tensor, "pos 1"]:
        periods = torch.arange(length, device="cpu")[:, None] // self.period
        return 1 + self.rate * periods.double().log1p()


@lru_cache(maxsize=8)
def _table(frequencies: tuple[float, ...], multiplier: float, length: int) -> Table:
    positions = torch.arange(length, dtype=torch.float64, device="cpu")
    turns = positions[:, None] * positions.new_tensor(frequencies)
    return turns.cos() * multiplier, turns.sin() * multiplier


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
