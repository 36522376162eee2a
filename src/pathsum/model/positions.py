"""Positions: which tokens of a run follow which, and the rotary turn of each query and key.

Several answers to one prompt share a pass by standing after it, one after another. A token sees only
the prompt and its own answer, and has the position that it would have there. So each answer's run
is exactly that of the prompt and that answer alone.

Two prompts of unequal length share a pass in the same way. They stand on common *slots*, and each has
a *ghost* where it has no token. Real tokens see no ghost, and have the positions of their own prompt.

A batch is as long as its longest prompt. The others are padded at the end, where no token looks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import NamedTuple

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from pathsum.model.cache import UNSEEN, Cache
from pathsum.model.maps import EVERYWHERE, At

Table = tuple[Float[Tensor, "*rows pair"], Float[Tensor, "*rows pair"]]  # cosines and sines
_TABLES_KEPT = 3  # for each of two prompts, and for their slots
# Up to so many rows attend in one tile. A CPU wants more to stay in its cache, a GPU to be few.
_ONE_TILE, _TILE_ON_CPU, _TILE_ON_GPU = 128, 64, 256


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
        tokens: At = EVERYWHERE,
        *,
        back: bool = False,
    ) -> Float[Tensor, "*batch pos r"]:
        """Turn rows that belong to these tokens of a run. `back` gives the transpose."""
        cos, sines = self._table_for(x, order)
        if tokens is not EVERYWHERE:
            own = (half[tokens.prompts] if half.dim() > 2 else half for half in (cos, sines))
            cos, sines = (half[..., tokens.positions, :] for half in own)
        width = cos.shape[-1]
        paired = x if width == x.shape[-1] else x[..., :width]
        if self.adjacent:
            partners = paired.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
        else:
            partners = paired.roll(width // 2, -1)
        turned = (paired * cos).addcmul_(partners, sines, value=-1 if back else 1)
        return turned if paired is x else torch.cat([turned, x[..., width:]], -1)

    def turns_alike(self, length: int, other: int) -> bool:
        """Whether a position has the same angles in prompts of these two lengths."""
        table = self.table
        return not isinstance(table, AnglesByLength) or (
            (length > table.original) == (other > table.original)
        )

    def _table_for(self, x: Tensor, order: "Order") -> tuple[Tensor, Tensor]:
        """What multiplies each entry, and what multiplies its partner.

        They are in the precision of x and on its device, as copying each time would hold a GPU up.
        """
        key = order, x.dtype, x.device
        table = self._latest.get(key)
        if table is None:
            halves = self.table(order.longest, order.reach)
            cos, sin = (half[order.index].to(x.dtype).to(x.device) for half in halves)
            if cos.dim() > 2:  # Each prompt has its own, for all of its heads.
                cos, sin = cos[:, None], sin[:, None]
            axis = -1 if self.adjacent else -2
            cos, sin = (torch.stack(two, axis).flatten(-2) for two in ([cos, cos], [-sin, sin]))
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


class Tile(NamedTuple):
    """A part of an attention pattern: some tokens that attend, and those that they may look at."""

    rows: slice | Tensor = slice(None)
    columns: slice | Tensor = slice(None)
    prompts: int | slice = slice(None)

    @classmethod
    def at(cls, at: At) -> "Tile":
        return cls(at.positions, prompts=at.prompts)


@dataclass(frozen=True)
class Order:
    """The last of `length` tokens follow their `parents`, and each other one follows its neighbour.

    All that follows a token must stand right after it. With `slots`, this is so once each token is
    moved to its slot. A ghost sees every slot up to its own, which is also its position.

    Two runs that share a pass have the order of their slots, with the order of each as its `sides`.
    If the `prompts` of a batch have orders of their own, its tensors have an axis for them.
    """

    length: int
    parents: tuple[int, ...] = ()
    slots: tuple[int, ...] = ()
    ghosts: frozenset[int] = frozenset()
    context: int | None = None  # the model's. Slots may run past it, and tables do not.
    sides: tuple["Order", ...] = ()
    prompts: tuple["Order", ...] = ()
    cache: Cache | None = field(default=None, compare=False)  # if later tokens are to be generated
    _kept: dict[object, Tensor] = field(default_factory=dict, init=False, compare=False)

    @classmethod
    def of_batch(cls, prompts: Sequence["Order"]) -> "Order":
        if all(each == prompts[0] for each in prompts):
            return prompts[0]
        length = max(each.length for each in prompts)
        if not any(each.parents or each.slots for each in prompts):
            return cls(length)
        return cls(length, prompts=tuple(prompts))

    @classmethod
    def of_both(cls, first: "Order", second: "Order") -> "Order":
        return first if first == second else replace(first.on_slots, sides=(first, second))

    @property
    def columns(self) -> int:
        """How many tokens there are to look at."""
        return self.length

    def sees_all(self, window: int | None) -> bool:
        """Whether no row has anything hidden from it."""
        return False

    @property
    def has_slots(self) -> bool:
        return any(each.slots for each in self.prompts or [self])

    @cached_property
    def on_slots(self) -> "Order":
        """With ghosts seen, and slots as positions."""
        prompts = tuple(each.on_slots for each in self.prompts)
        return replace(self, ghosts=frozenset(), sides=(), prompts=prompts)

    def each(self, work: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Work that depends on the order. With `sides`, the inputs have them along their first axis."""
        if not self.sides:
            return work(self, *inputs)
        return torch.stack([work(*own) for own in zip(self.sides, *inputs, strict=True)])

    def rows_of(self, table: Shaped[Tensor, "row n"]) -> Shaped[Tensor, "*runs pos n"]:
        """Each token's row in a table of positions."""
        if not self.sides:
            return table[self.index]
        each = (table[side.index].view(-1, self.length, table.shape[1]) for side in self.sides)
        return torch.stack(torch.broadcast_tensors(*each))

    def columns_of(self, table: Shaped[Tensor, "row n"]) -> Shaped[Tensor, "*runs column n"]:
        """The same for the tokens that are looked at."""
        return self.rows_of(table)

    @cached_property
    def forks(self) -> bool:
        """Whether it is anything but one line of tokens."""
        if self.prompts:
            return any(each.forks for each in self.prompts)
        return bool(self.ghosts) or self._before != list(range(-1, self.length - 1))

    @cached_property
    def positions(self) -> list[int]:
        """What each token's position is to the model."""
        on_slots, own = {-1: -1}, {-1: -1}
        for token in self.by_slot:
            on_slots[token] = on_slots[self._before[token]] + 1
            own[token] = own[self._before[token]] + (token not in self.ghosts)
        return [(on_slots if j in self.ghosts else own)[j] for j in range(self.length)]

    @cached_property
    def longest(self) -> int:
        """The length of the prompt with its longest answer."""
        if self.prompts:
            return max(each.longest for each in self.prompts)
        return max(at for token, at in enumerate(self.positions) if token not in self.ghosts) + 1

    @cached_property
    def reach(self) -> int:
        """How many rows of a table of positions it needs."""
        if self.prompts:
            return max(each.reach for each in self.prompts)
        return min(max(self.positions) + 1, self.context or self.length)

    @cached_property
    def index(self) -> slice | Tensor:
        """Picks each token's row from a table of positions."""
        if not self.forks and self.reach == self.length:
            return slice(self.length)
        return self._table[0].clamp(max=self.reach - 1)

    def lines(self, device: torch.device) -> list[Tensor]:
        """If only ghosts make it fork: every token by its slot, and then the real ones alone.

        Each token sees those before it in the last line that it is in.
        """
        for number, line in enumerate(self._lines):
            if (number, device) not in self._kept:
                self._kept[number, device] = torch.tensor(line, device=device)
        return [self._kept[number, device] for number in range(len(self._lines))]

    def tiles(self, rows: slice, window: int | None, device: torch.device) -> list[Tile]:
        """They cover all that these rows can see, and none grows with the square of the length."""
        first, stop, _ = rows.indices(self.length)
        if stop - first <= _ONE_TILE:
            return [Tile(rows)]
        size = _TILE_ON_CPU if device.type == "cpu" else _TILE_ON_GPU
        each = (slice(start, min(start + size, stop)) for start in range(first, stop, size))
        return [Tile(some, self._within_sight(some, window, device)) for some in each]

    def distances(self, tile: Tile, device: torch.device) -> Int[Tensor, "*prompt dst src"]:
        """How far back each column is from each row. It is negative for one that is not seen.

        Prompts with orders of their own get an axis for heads too.
        """
        if not self.forks:
            positions = torch.arange(self.length, device=device)
            return positions[tile.rows, None] - positions[tile.columns]
        if self.length > _ONE_TILE:
            return self._distances(tile, device)
        if device not in self._kept:
            self._kept[device] = self._distances(Tile(), device)
        kept = self._kept[device][tile.prompts] if self.prompts else self._kept[device]
        return kept[..., tile.rows, :][..., tile.columns]

    def seen_from(self, token: int, window: int | None) -> list[int]:
        """The tokens that it can attend to on the slots, itself last."""
        seen = [token]
        while self._before[seen[-1]] >= 0 and len(seen) != window:
            seen.append(self._before[seen[-1]])
        return seen[::-1]

    def _within_sight(
        self, rows: slice, window: int | None, device: torch.device
    ) -> slice | Tensor:
        if not self.forks:
            return slice(max(rows.start + 1 - (window or self.length), 0), rows.stop)
        slots = self._table[1].view(-1, self.length)
        seen = (slots <= slots[:, rows].amax(1, keepdim=True)).any(0).nonzero()[:, 0]
        return slice(len(seen)) if seen[-1] < len(seen) else seen.to(device)

    def _distances(self, tile: Tile, device: torch.device) -> Int[Tensor, "*prompt dst src"]:
        if ("table", device) not in self._kept:
            self._kept["table", device] = self._table.to(device)
        table = self._kept["table", device]
        table = table[:, tile.prompts].unsqueeze(-2) if self.prompts else table
        position, slot, _, is_ghost = table[..., tile.rows, None]
        positions, slots, ends, ghosts = table[..., None, tile.columns]
        back = (position - positions).where((slot >= slots) & (slot < ends) & (ghosts == 0), -1)
        if not any(each.ghosts for each in self.prompts or [self]):
            return back
        return back.where(is_ghost == 0, self.on_slots.distances(tile, device))

    @cached_property
    def _table(self) -> Int[Tensor, "4 *prompt pos"]:
        """Each token's position, slot and end, and whether it is a ghost. Padding sees only itself."""
        if not self.prompts:
            ghosts = [token in self.ghosts for token in range(self.length)]
            return torch.tensor([self.positions, self._slots, self._ends, ghosts], device="cpu")
        table = torch.zeros(4, len(self.prompts), self.length, dtype=torch.long, device="cpu")
        table[1] = torch.arange(self.length, device="cpu")
        table[2] = table[1] + 1
        for number, each in enumerate(self.prompts):
            table[:, number, : each.length] = each._table
        return table

    @cached_property
    def _lines(self) -> list[list[int]]:
        tokens = self.by_slot
        if not self.ghosts or any(self._before[b] != a for a, b in pairwise(tokens)):
            return []
        return [tokens, [token for token in tokens if token not in self.ghosts]]

    @property
    def _slots(self) -> tuple[int, ...]:
        return self.slots or tuple(range(self.length))

    @cached_property
    def by_slot(self) -> list[int]:
        return sorted(range(self.length), key=self._slots.__getitem__)

    @cached_property
    def _before(self) -> list[int]:
        """The token that each one follows, which for the first is -1."""
        tokens = self.by_slot
        followed = [-1, *tokens[: self.length - len(self.parents) - 1], *self.parents]
        return [followed[slot] for slot in self._slots]

    @cached_property
    def _ends(self) -> list[int]:
        """For each token, the slot at which those that follow it stop."""
        ends = [slot + 1 for slot in self._slots]
        for token in reversed(self.by_slot[1:]):
            parent = self._before[token]
            ends[parent] = max(ends[parent], ends[token])
        return ends


@dataclass(frozen=True, kw_only=True)
class NextToken(Order):
    """One row for each prompt: the token of this `number`, from 1, that is added to a cache."""

    cache: Cache = field(compare=True)
    number: int

    @property
    def columns(self) -> int:
        return self.cache.first_new + self.number

    def sees_all(self, window: int | None) -> bool:
        return min(self.cache.lengths) + self.number == self.columns <= (window or self.columns)

    def columns_of(self, table: Shaped[Tensor, "row n"]) -> Shaped[Tensor, "prompt column n"]:
        return table[self.cache.positions[:, : self.columns]]

    @cached_property
    def forks(self) -> bool:
        return True

    @cached_property
    def longest(self) -> int:
        return max(self.cache.lengths) + self.number

    @cached_property
    def reach(self) -> int:
        # The same for every token, so that one table serves them all.
        return max(self.cache.lengths) + self.cache.room

    @cached_property
    def index(self) -> slice | Tensor:
        return torch.tensor(self.cache.lengths, device="cpu")[:, None] + (self.number - 1)

    def distances(self, tile: Tile, device: torch.device) -> Int[Tensor, "*prompt dst src"]:
        return self._back[tile.prompts][..., tile.columns]

    @cached_property
    def _back(self) -> Int[Tensor, "prompt 1 1 column"]:
        positions = self.cache.positions[:, None, None, : self.columns]
        return (positions[..., -1:] - positions).where(positions != UNSEEN, -1)
