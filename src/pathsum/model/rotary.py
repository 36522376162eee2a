"""Rotary positions: each query and key is turned by an angle that grows with its position."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
from jaxtyping import Float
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
