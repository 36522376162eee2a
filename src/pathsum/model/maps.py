"""Linear maps that may differ from one row of a run to the next, each with its transpose.

Vectors are rows, so a matrix acts as x @ weight. Axes used throughout the package:

    prompt  one of a batch of prompts, all of the same length
    pos     position in the prompt (dst where it is written, src where it is read)
    d       width of the residual stream
    head    attention head
    r       width of one head
    vocab   rows of the embedding
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.budget import room_to_keep

_ROWS_AT_ONCE = 256


class At(NamedTuple):
    """Which rows of a run some vectors stand at: an index into its axes prompt and pos.

    A single prompt's number drops the prompt axis, as it does in any index.
    """

    prompts: int | slice = slice(None)
    positions: slice | Tensor = slice(None)

    @property
    def every_position(self) -> bool:
        return isinstance(self.positions, slice) and self.positions == slice(None)

    @property
    def every_row(self) -> bool:
        return self.every_position and self.prompts == slice(None)


EVERYWHERE = At()


class Map(ABC):
    """Acts on the last axis. The axes before it are the rows that `at` picks, and any batch."""

    @property
    def size(self) -> int:
        """How many weights one row passes through."""
        return 0

    @abstractmethod
    def forward(self, x: Float[Tensor, "*rows m"], at: At = EVERYWHERE) -> Tensor: ...

    @abstractmethod
    def transpose(self, g: Float[Tensor, "*rows n"], at: At = EVERYWHERE) -> Tensor: ...

    def offset(self, at: At = EVERYWHERE) -> Tensor | None:
        """What the map's biases add. None stands for zeros."""
        return None

    def affine(self, x: Float[Tensor, "*rows m"], at: At = EVERYWHERE) -> Tensor:
        y, offset = self.forward(x, at), self.offset(at)
        return y if offset is None else y + offset

    def matrix(self, at: At, identity: Float[Tensor, "m m"]) -> Float[Tensor, "m n"]:
        """The whole map at one row. A map that starts with weights need not multiply by them."""
        return self.forward(identity, at)


class Chain(Map):
    """One map after another. With none, it is the identity."""

    def __init__(self, *maps: Map | None) -> None:
        self.maps = [each for each in maps if each is not None]

    @property
    def size(self) -> int:
        return sum(each.size for each in self.maps)

    def forward(self, x: Tensor, at: At = EVERYWHERE) -> Tensor:
        for each in self.maps:
            x = each.forward(x, at)
        return x

    def transpose(self, g: Tensor, at: At = EVERYWHERE) -> Tensor:
        for each in reversed(self.maps):
            g = each.transpose(g, at)
        return g

    def offset(self, at: At = EVERYWHERE) -> Tensor | None:
        offset = None
        for each in self.maps:
            offset = each.offset(at) if offset is None else each.affine(offset, at)
        return offset

    def affine(self, x: Tensor, at: At = EVERYWHERE) -> Tensor:
        for each in self.maps:
            x = each.affine(x, at)
        return x

    def matrix(self, at: At, identity: Tensor) -> Tensor:
        if not self.size:
            return self.forward(identity, at)
        first, rest = self.maps[0], Chain(*self.maps[1:])
        if first.size:
            return rest.forward(first.matrix(at, identity), at)
        # A norm before the weights is cheapest to apply last, to the columns.
        return first.transpose(rest.matrix(at, identity).T, at).T


@dataclass(frozen=True, eq=False)
class Beside(Map):
    """Maps of one input, whose outputs are equally wide and are laid end to end."""

    maps: list[Map]

    @property
    def size(self) -> int:
        return sum(each.size for each in self.maps)

    def forward(self, x: Tensor, at: At = EVERYWHERE) -> Tensor:
        return torch.cat([each.forward(x, at) for each in self.maps], -1)

    def transpose(self, g: Tensor, at: At = EVERYWHERE) -> Tensor:
        parts = zip(self.maps, g.chunk(len(self.maps), -1), strict=True)
        first, *others = (each.transpose(part, at) for each, part in parts)
        return sum(others, first)

    def matrix(self, at: At, identity: Tensor) -> Tensor:
        return torch.cat([each.matrix(at, identity) for each in self.maps], -1)


@dataclass(frozen=True, eq=False)
class Added(Map):
    """The sum of two maps that have no biases. `in_turn`, the second is given x plus the first's."""

    first: Map
    second: Map
    in_turn: bool

    @property
    def size(self) -> int:
        return self.first.size + self.second.size

    def forward(self, x: Tensor, at: At = EVERYWHERE) -> Tensor:
        y = self.first.forward(x, at)
        return y + self.second.forward(x + y if self.in_turn else x, at)

    def transpose(self, g: Tensor, at: At = EVERYWHERE) -> Tensor:
        back = self.second.transpose(g, at)
        return back + self.first.transpose(g + back if self.in_turn else g, at)

    def matrix(self, at: At, identity: Tensor) -> Tensor:
        first = self.first.matrix(at, identity)
        if self.in_turn:
            return first + self.second.forward(identity + first, at)
        return first + self.second.matrix(at, identity)


@dataclass(frozen=True, eq=False)
class Times(Map):
    factor: float

    def forward(self, x: Tensor, at: At = EVERYWHERE) -> Tensor:
        return x * self.factor

    def transpose(self, g: Tensor, at: At = EVERYWHERE) -> Tensor:
        return g * self.factor


@dataclass(frozen=True, eq=False)
class Scale(Map):
    factors: Float[Tensor, "*rows n"]

    def forward(self, x: Tensor, at: At = EVERYWHERE) -> Tensor:
        return x * self.factors[at]

    def transpose(self, g: Tensor, at: At = EVERYWHERE) -> Tensor:
        return g * self.factors[at]


class Deferred:
    """Vectors at the rows of a run, worked out when they are read: many questions need one row.

    They are kept once as many positions have been asked for as there are `rows`, if there is room.
    """

    def __init__(self, compute: Callable[[At], tuple[Tensor, ...]], rows: int) -> None:
        self._compute, self._rows = compute, rows
        self._whole: tuple[Tensor, ...] | None = None

    def __getitem__(self, at: At) -> tuple[Tensor, ...]:
        whole = self._whole
        if whole is None:
            many = isinstance(at.positions, Tensor) and at.positions.numel() >= self._rows
            if not (at.every_position or many):
                return self._compute(at)
            whole = self._everywhere()
            if room_to_keep(sum(tensor.nbytes for tensor in whole), whole[0].device):
                self._whole = whole
        return whole if at.every_row else tuple(tensor[at] for tensor in whole)

    def _everywhere(self) -> tuple[Tensor, ...]:
        """The work takes many times the room of its result, so it is done for some rows at a time."""
        if self._rows <= _ROWS_AT_ONCE:
            return self._compute(EVERYWHERE)
        starts = range(0, self._rows, _ROWS_AT_ONCE)
        pieces = (self._compute(At(positions=slice(n, n + _ROWS_AT_ONCE))) for n in starts)
        return tuple(torch.cat(parts, -2) for parts in zip(*pieces, strict=True))
