"""Heads and MLPs as linear maps of one shape, each with its transpose.

    x  --read-->  [pos, unit, r]  --mix-->  [pos, unit, w]  --write-->  what is added to x

A unit is a head, or a head's port. An MLP is one unit as wide as the stream, which reads only its
own position. Any leading axes are a batch.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from pathsum.model.linear import Linear
from pathsum.model.maps import At, Chain, Map
from pathsum.model.units import Units

Inner = Float[Tensor, "*batch pos unit r"]
Mixed = Float[Tensor, "*batch pos unit w"]
SecondMoments = Float[Tensor, "state pos unit r r"]


class Pulled(NamedTuple):
    """A covector taken back to each source: on what a unit reads there it is weight * covector.

    Under attention, all sources share one covector. Under Gated DeltaNet each has its own.
    """

    weights: Float[Tensor, "tail src unit"]
    covectors: Float[Tensor, "tail #src unit r"]

    @property
    def shared(self) -> bool:
        return self.covectors.shape[1] == 1

    def values(
        self, read: Float[Tensor, "some unit r"], rows: slice | Tensor = slice(None)
    ) -> Float[Tensor, "tail some unit"]:
        """What the units are worth to each tail, for what they read at some rows."""
        if self.shared:
            along = torch.einsum("nur,jur->nju", self.covectors[:, 0], read)
        else:
            along = torch.linalg.vecdot(self.covectors[:, rows], read)
        return along * self.weights[:, rows]

    def on(
        self, tails: int | Tensor, rows: Tensor, units: int | Tensor
    ) -> Float[Tensor, "*some r"]:
        """Weights and all. The three indices broadcast."""
        covectors = self.covectors[tails, rows * (not self.shared), units]
        return covectors * self.weights[tails, rows, units, None]


class Mixing(ABC):
    """How units move what they read between positions. `prompts` picks as it does in `At`."""

    @property
    @abstractmethod
    def reaches(self) -> tuple[int, ...]:
        """For each port: how many positions a unit can read, its own included."""

    @property
    def work(self) -> int:
        """The products that one entry of a head costs at one position, over all of its ports."""
        return sum(self.reaches)

    @abstractmethod
    def forward(self, x: Inner, prompts: int | slice) -> Mixed: ...

    def forward_at(self, x: Inner, at: At) -> Float[Tensor, "*rows unit w"]:
        """Only some rows of the result."""
        return self.forward(x, at.prompts)[..., at.positions, :, :]

    @abstractmethod
    def transpose(self, g: Mixed, prompts: int | slice) -> Inner: ...

    def transpose_alike(self, g: Float[Tensor, "*batch pos head w"], prompts: int | slice) -> Inner:
        """`transpose` where all the ports of a head have one covector."""
        ports = len(self.reaches)
        return self.transpose(g if ports == 1 else g.tile(ports, 1), prompts)

    @abstractmethod
    def pull(self, g: Float[Tensor, "tail unit w"], at: At) -> Pulled:
        """`transpose` for covectors that each stand at one position of one prompt."""

    @abstractmethod
    def moments(self, moments: SecondMoments, prompt: int) -> SecondMoments:
        """`forward` for sums of v v', where the vectors of different sources never meet."""


@dataclass(frozen=True)
class InPlace(Mixing):
    """An MLP reads only its own position."""

    length: int

    @property
    def reaches(self) -> tuple[int, ...]:
        return (1,)

    def forward(self, x: Inner, prompts: int | slice) -> Inner:
        return x

    def transpose(self, g: Inner, prompts: int | slice) -> Inner:
        return g

    def pull(self, g: Float[Tensor, "tail unit r"], at: At) -> Pulled:
        positions = torch.arange(self.length, device=g.device)
        own = (positions[at.positions, None] == positions).to(g.dtype)
        return Pulled(own[..., None].expand(-1, -1, g.shape[1]), g[:, None])

    def moments(self, moments: SecondMoments, prompt: int) -> SecondMoments:
        return moments


@dataclass(frozen=True, eq=False)
class SomePorts(Mixing):
    """Another mixing, with nothing at its ports but these. Each port has `count` units."""

    whole: Mixing
    ports: slice
    count: int

    @property
    def reaches(self) -> tuple[int, ...]:
        return self.whole.reaches[self.ports]

    @property
    def work(self) -> int:
        return self.whole.work

    @property
    def units(self) -> slice:
        return slice(self.ports.start * self.count, self.ports.stop * self.count)

    def forward(self, x: Inner, prompts: int | slice) -> Inner:
        return self.whole.forward(self._among_all(x), prompts)[..., self.units, :]

    def forward_at(self, x: Inner, at: At) -> Tensor:
        return self.whole.forward_at(self._among_all(x), at)[..., self.units, :]

    def transpose(self, g: Inner, prompts: int | slice) -> Inner:
        return self.whole.transpose(self._among_all(g), prompts)[..., self.units, :]

    def pull(self, g: Float[Tensor, "tail unit r"], at: At) -> Pulled:
        weights, covectors = self.whole.pull(self._among_all(g), at)
        return Pulled(weights[..., self.units], covectors[..., self.units, :])

    def moments(self, moments: SecondMoments, prompt: int) -> SecondMoments:
        return self.whole.moments(self._among_all(moments, 2), prompt)[:, :, self.units]

    def _among_all(self, x: Tensor, axes_after: int = 1) -> Tensor:
        after = len(self.whole.reaches) * self.count - self.units.stop
        return functional.pad(x, (*[0, 0] * axes_after, self.units.start, after))


@dataclass(frozen=True, eq=False)
class Branch:
    units: Units
    width: int  # of what one unit reads
    reader: Map
    mixing: Mixing
    writer: Map  # The ports of a head are added up before it.

    @property
    def size(self) -> int:
        """How many weights one position passes through, those of the mixing included."""
        mixed = self.mixing.work * self.units.count * self.width
        return self.reader.size + mixed + self.writer.size

    def read(self, x: Float[Tensor, "*rows d"], at: At) -> Float[Tensor, "*rows unit r"]:
        return self.reader.forward(x, at).unflatten(-1, (-1, self.width))

    def read_transposed(self, g: Float[Tensor, "*rows unit r"], at: At) -> Float[Tensor, "*rows d"]:
        return self.reader.transpose(g.flatten(-2), at)

    def unit_transposed(
        self, g: Float[Tensor, "rows r"], units: Int[Tensor, "rows"], at: At
    ) -> Float[Tensor, "rows d"]:
        """`read_transposed` for covectors that are each on one unit."""
        inner = g.new_zeros(len(g), len(self.units), self.width)
        inner[torch.arange(len(g), device=g.device), units] = g
        return self.read_transposed(inner, at)

    def write(self, mixed: Float[Tensor, "*rows unit r"], at: At) -> Float[Tensor, "*rows d"]:
        return self.writer.forward(self.merge_ports(mixed, -2).flatten(-2), at)

    def write_transposed(
        self, g: Float[Tensor, "*rows d"], at: At
    ) -> Float[Tensor, "*rows unit r"]:
        inner = self._on_mixed(g, at)
        return inner if len(self.units.ports) == 1 else inner.tile(len(self.units.ports), 1)

    def on_read(self, g: Float[Tensor, "*batch pos d"], at: At) -> Inner:
        """From a covector on the stream, back through the mixing."""
        return self.mixing.transpose_alike(self._on_mixed(g, at), at.prompts)

    def _on_mixed(self, g: Float[Tensor, "*rows d"], at: At) -> Float[Tensor, "*rows head w"]:
        return self.writer.transpose(g, at).unflatten(-1, (self.units.count, -1))

    def merge_ports(self, x: Tensor, axis: int) -> Tensor:
        """Sum an axis of units, counted from the end, over the ports of each head."""
        ports = len(self.units.ports)
        return x if ports == 1 else x.unflatten(axis, (ports, -1)).sum(axis - 1)


def mlp_branch(layer: int, mlp: Map, length: int, width: int) -> Branch:
    return Branch(Units("mlp", layer), width, mlp, InPlace(length), Chain())


@dataclass(frozen=True, eq=False)
class Basis:
    """A source that has many members, each of which writes a direction of its own.

        what enters the stream = writer(sum over members of amount * direction)

    An MLP's neurons are such a basis, and so are a dictionary's features. Members are handled as
    columns of a matrix, and only those that are active somewhere in the run have one.

    A head is a member that has `width` columns. Each may also write the same `shared` vector.
    """

    numbers: Int[Tensor, "member"]  # in rising order
    amounts: Float[Tensor, "prompt pos column"]
    directions: Linear  # a row for each column
    writer: Map
    stop: int  # one past the last number that a member could have
    sparse: bool = False  # whether few members are active at any one row
    width: int = 1
    shared: Float[Tensor, "prompt pos d"] | None = None

    def vectors(self, at: At, signs: Tensor | None = None) -> Float[Tensor, "*rows d"]:
        """What all members write together, each times any sign of its own."""
        amounts = self.amounts[at]
        if signs is not None:
            amounts = (amounts.unflatten(-1, (-1, self.width)) * signs[..., None]).flatten(-2)
        vectors = self.writer.forward(self.directions.forward(amounts), at)
        if self.shared is None:
            return vectors
        count = len(self.numbers) if signs is None else signs.sum(-1, keepdim=True)
        return vectors + count * self.shared[at]

    def apart(self, at: At) -> Float[Tensor, "active d"]:
        """What each active member writes, at a single row."""
        amounts = self.amounts[at].flatten()
        active = amounts != 0 if self.sparse else slice(None)
        each = amounts[active, None] * self.directions.rows(active).dense(amounts.dtype)
        vectors = self.writer.forward(each.view(-1, self.width, each.shape[1]).sum(1), at)
        return vectors if self.shared is None else vectors + self.shared[at]

    def shares(self, covectors: Float[Tensor, "*rows d"], at: At) -> Float[Tensor, "*rows member"]:
        """Each member's vector, times these covectors."""
        shares = self.directions.transpose(self.writer.transpose(covectors, at)) * self.amounts[at]
        if self.width > 1:
            shares = shares.unflatten(-1, (-1, self.width)).sum(-1)
        if self.shared is not None:
            shares += (covectors * self.shared[at]).sum(-1, keepdim=True)
        return shares

    def within(self, first: int, stop: int) -> "Basis":
        """The members whose numbers are in a range."""
        start, end = torch.searchsorted(
            self.numbers, self.numbers.new_tensor([first, stop])
        ).tolist()
        columns = slice(start * self.width, end * self.width)
        return replace(
            self,
            stop=stop,
            numbers=self.numbers[start:end],
            amounts=self.amounts[..., columns],
            directions=self.directions.rows(columns),
        )
