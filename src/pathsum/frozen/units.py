"""The things that a path is made of, and their names."""

from typing import NamedTuple


class Unit(NamedTuple):
    """A source (input, token, position or bias), a head or an MLP."""

    kind: str
    layer: int = -1
    head: int = -1

    def __str__(self) -> str:
        if self.kind == "head":
            return f"L{self.layer}H{self.head}"
        return f"M{self.layer}" if self.kind == "mlp" else self.kind


INPUT = Unit("input")
TOKEN, POSITION, BIAS = PARTS = (Unit("token"), Unit("position"), Unit("bias"))


def unit_named(name: str) -> Unit:
    """The unit that prints as this name."""
    if name[0] not in "LM":
        return Unit(name)
    return Unit("head" if name[0] == "L" else "mlp", *map(int, name[1:].split("H")))


class Node(NamedTuple):
    """A unit at the position that it writes to."""

    unit: Unit
    position: int

    def __str__(self) -> str:
        return f"{self.unit}@{self.position}"


def spell(path: tuple[Node, ...] | tuple[Unit, ...]) -> str:
    """A path, from source to target, in the notation that patterns accept."""
    return " > ".join(map(str, path))
