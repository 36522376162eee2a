"""The things that a path is made of, and their names."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from pathsum.model.forward import Sublayer

# Spells a position. Over many prompts, one is known by a name or by its distance from the end.
PositionName = Callable[[int], object]


class Unit(NamedTuple):
    """A source, a head, an MLP, or in a site the stream that enters a layer.

    A head may be known by the port through which a path enters it.
    """

    kind: str
    layer: int = -1
    head: int = -1
    port: str = ""

    @property
    def whole(self) -> "Unit":
        return self._replace(port="")

    @property
    def sublayer(self) -> Sublayer:
        return Sublayer(self.kind, self.layer)

    @property
    def depth(self) -> tuple[int, bool]:
        """Sorts units in the order that the model runs them."""
        return self.layer, self.kind == "mlp"

    def __str__(self) -> str:
        if self.layer < 0:
            return self.kind
        if self.kind == "head":
            return f"L{self.layer}H{self.head}" + (f":{self.port}" if self.port else "")
        return f"M{self.layer}" if self.kind == "mlp" else f"R{self.layer}"


INPUT, LOGITS = Unit("input"), Unit("logits")
ROUTING = Unit("routing")  # in a contrast: the change in which experts are used
TOKEN, POSITION, BIAS = PARTS = (Unit("token"), Unit("position"), Unit("bias"))


@dataclass(frozen=True)
class Units:
    """The units of one sublayer, numbered port by port. They are handled as ranges of numbers."""

    kind: str
    layer: int
    count: int = 1  # for each port
    ports: tuple[str, ...] = ("",)

    def __len__(self) -> int:
        return self.count * len(self.ports)

    def __getitem__(self, number: int) -> Unit:
        port, index = divmod(number, self.count)
        return Unit(self.kind, self.layer, index if self.kind == "head" else -1, self.ports[port])

    def __iter__(self) -> Iterator[Unit]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, unit: Unit) -> bool:
        return (unit.kind, unit.layer) == (self.kind, self.layer)

    def index(self, unit: Unit) -> int:
        return self.ports.index(unit.port) * self.count + max(unit.head, 0)

    def cut(self, cuts: Iterable[int]) -> list[range]:
        """The numbers, as ranges that part between ports, and within each port before these."""
        ends = sorted({0, self.count, *(cut for cut in cuts if cut < self.count)})
        firsts = range(0, len(self), self.count)
        return [range(first + a, first + b) for first in firsts for a, b in pairwise(ends)]


class Node(NamedTuple):
    """A unit at the position that it writes to."""

    unit: Unit
    position: int

    def spelt(self, name: PositionName) -> str:
        return f"{self.unit}@{name(self.position)}"

    def __str__(self) -> str:
        return self.spelt(str)


class Path(tuple[Node, ...]):
    """From source to target. It prints in the notation that patterns accept."""

    def spelt(self, name: PositionName) -> str:
        return " > ".join(node.spelt(name) for node in self)

    def __str__(self) -> str:
        return self.spelt(str)


class Term(tuple[Unit, ...]):
    """A path with its positions summed out."""

    def __str__(self) -> str:
        return " > ".join(map(str, self))


class Edge(NamedTuple):
    sender: Unit
    receiver: Unit

    def __str__(self) -> str:
        return f"{self.sender} -> {self.receiver}"
