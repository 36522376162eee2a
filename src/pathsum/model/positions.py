"""Positions: which tokens of a run follow which, and the rotary turn of each query and key.

Several answers to one prompt share a pass by standing after it, one after another. A token sees only
the prompt and its own answer, and has the position that it would have there. So each answer's run
is exactly that of the prompt and that answer alone.

Two prompts of unequal length share a pass in the same way. They stand on common *slots*, and each has
a *ghost* where it has no token. Real tokens see no ghost, and have the positions of their own prompt.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

import torch
from jaxtyping import Float, Int
from torch import Tensor

from pathsum.budget import room_to_keep

Table = tuple[Float[Tensor, "pos pair"], Float[Tensor, "pos pair"]]  # cosines and sines
_TABLES_KEPT = 3  # for each of two prompts, and for their slots


@dataclass(frozen=True)
class Angles:
    frequencies: tuple[float, ...]
    multiplier: float = 1.0

    def __call__(self, length: int, rows: int = 0) -> Table:
        return _table(self.frequencies, self.multiplier, rows or length)


@dataclass(frozen=True)
class AnglesByLength:
    """A prompt that is longer than the `original` context has the `long` frequencies."""

    short: tuple[float, ...]
    long: tuple[float, ...]
    multiplier: float
    original: int

    def __call__(self, length: int, rows: int = 0) -> Table:
        frequencies = self.long if length > self.original else self.short
        return _table(frequencies, self.multiplier, rows or length)


@dataclass(frozen=True, eq=False)
class StoredAngles:
    cos: Float[Tensor, "context pair"]
    sin: Float[Tensor, "context pair"]

    def __call__(self, length: int, rows: int = 0) -> Table:
        return self.cos[: rows or length], self.sin[: rows or length]


@dataclass(frozen=True, eq=False)
class Rotary:
    """Entry n is paired with n + pairs, or with its neighbour. Entries past the pairs do not turn."""

    table: Angles | AnglesByLength | StoredAngles  # so many rows, for a prompt of a given length
    adjacent: bool = False

    @property
    def width(self) -> int:
        """How many entries turn."""
        return 2 * self.table(1)[0].shape[1]

    def turn(
        self,
        x: Float[Tensor, "*batch pos r"],
        order: "Order",
        tokens: slice | Tensor = slice(None),
        *,
        back: bool = False,
    ) -> Float[Tensor, "*batch pos r"]:
        """Turn rows that belong to these tokens of a run. `back` gives the transpose."""
        cos, sin = (half[tokens] for half in self._table_for(x, order))
        pairs, axis = cos.shape[1], -1 if self.adjacent else -2
        sines = torch.stack([sin, -sin] if back else [-sin, sin], axis)
        paired, still = x[..., : 2 * pairs].unflatten(-1, sines.shape[1:]), x[..., 2 * pairs :]
        turned = (paired * cos.unsqueeze(axis)).addcmul_(paired.flip(axis), sines).flatten(-2)
        return torch.cat([turned, still], -1) if still.shape[-1] else turned

    def turns_alike(self, length: int, other: int) -> bool:
        """Whether a position has the same angles in prompts of these two lengths."""
        table = self.table
        return not isinstance(table, AnglesByLength) or (
            (length > table.original) == (other > table.original)
        )

    def _table_for(self, x: Tensor, order: "Order") -> Table:
        """In the precision of x and on its device, where copying it each time would hold a GPU up."""
        key = order, x.dtype, x.device
        table = self._latest.get(key)
        if table is None:
            halves = self.table(order.longest, order.reach)
            cos, sin = (half[order.index].to(x.dtype).to(x.device) for half in halves)
            if len(self._latest) >= _TABLES_KEPT:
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

    All that follows a token must stand right after it. With `slots`, this is so once each token is
    moved to its slot. A ghost sees every slot up to its own, which is also its position.

    Two runs that share a pass have the order of their slots, with the order of each as its `sides`.
    """

    length: int
    parents: tuple[int, ...] = ()
    slots: tuple[int, ...] = ()
    ghosts: frozenset[int] = frozenset()
    context: int | None = None  # the model's. Slots may run past it, and tables do not.
    sides: tuple["Order", ...] = ()
    _kept: dict[torch.device, Tensor] = field(default_factory=dict, init=False, compare=False)

    @classmethod
    def of_both(cls, first: "Order", second: "Order") -> "Order":
        if first == second:
            return first
        return replace(first, ghosts=frozenset(), sides=(first, second))

    @cached_property
    def on_slots(self) -> "Order":
        """With ghosts seen, and slots as positions."""
        return replace(self, ghosts=frozenset(), sides=())

    def each(self, work: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Work that depends on the order. With `sides`, the inputs have them along their first axis."""
        if not self.sides:
            return work(self, *inputs)
        return torch.stack([work(*own) for own in zip(self.sides, *inputs, strict=True)])

    def rows_of(self, table: Float[Tensor, "row n"]) -> Float[Tensor, "*runs pos n"]:
        """Each token's row in a table of positions. With `sides`, it is the same for every prompt."""
        if not self.sides:
            return table[self.index]
        return torch.stack([table[None, side.index] for side in self.sides])

    @cached_property
    def forks(self) -> bool:
        """Whether it is anything but one line of tokens."""
        return bool(self.ghosts) or self._before != list(range(-1, self.length - 1))

    @cached_property
    def positions(self) -> list[int]:
        """What each token's position is to the model."""
        on_slots, own = {-1: -1}, {-1: -1}
        for token in self._by_slot:
            on_slots[token] = on_slots[self._before[token]] + 1
            own[token] = own[self._before[token]] + (token not in self.ghosts)
        return [(on_slots if j in self.ghosts else own)[j] for j in range(self.length)]

    @cached_property
    def longest(self) -> int:
        """The length of the prompt with its longest answer."""
        return max(at for token, at in enumerate(self.positions) if token not in self.ghosts) + 1

    @cached_property
    def reach(self) -> int:
        """How many rows of a table of positions it needs."""
        return min(max(self.positions) + 1, self.context or self.length)

    @cached_property
    def index(self) -> slice | list[int]:
        """Picks each token's row from a table of positions."""
        if not self.forks and self.reach == self.length:
            return slice(self.length)
        return [min(position, self.reach - 1) for position in self.positions]

    def distances(self, rows: slice | Tensor, device: torch.device) -> Int[Tensor, "dst src"]:
        """How far back each token is from some of them. It is negative for one that is not seen."""
        if not self.forks:
            positions = torch.arange(self.length, device=device)
            return positions[rows, None] - positions
        if device not in self._kept and room_to_keep(8 * self.length**2, device):
            self._kept[device] = self._distances(slice(None), device)
        return self._kept[device][rows] if device in self._kept else self._distances(rows, device)

    def seen_from(self, token: int, window: int | None) -> list[int]:
        """The tokens that it can attend to on the slots, itself last."""
        seen = [token]
        while self._before[seen[-1]] >= 0 and len(seen) != window:
            seen.append(self._before[seen[-1]])
        return seen[::-1]

    def _distances(self, rows: slice | Tensor, device: torch.device) -> Int[Tensor, "dst src"]:
        ghosts = [token in self.ghosts for token in range(self.length)]
        columns = self.positions, self._slots, self._ends, ghosts
        positions, slots, ends, is_ghost = torch.tensor(columns, device=device)
        seen = (slots[rows, None] >= slots) & (slots[rows, None] < ends) & (is_ghost == 0)
        back = (positions[rows, None] - positions).where(seen, -1)
        if not self.ghosts:
            return back
        return back.where(is_ghost[rows, None] == 0, self.on_slots.distances(rows, device))

    @property
    def _slots(self) -> tuple[int, ...]:
        return self.slots or tuple(range(self.length))

    @cached_property
    def _by_slot(self) -> list[int]:
        return sorted(range(self.length), key=self._slots.__getitem__)

    @cached_property
    def _before(self) -> list[int]:
        """The token that each one follows, which for the first is -1."""
        tokens = self._by_slot
        followed = [-1, *tokens[: self.length - len(self.parents) - 1], *self.parents]
        return [followed[slot] for slot in self._slots]

    @cached_property
    def _ends(self) -> list[int]:
        """For each token, the slot at which those that follow it stop."""
        ends = [slot + 1 for slot in self._slots]
        for token in reversed(self._by_slot[1:]):
            parent = self._before[token]
            ends[parent] = max(ends[parent], ends[token])
        return ends
