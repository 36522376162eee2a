"""Patterns as trees. Printing one and parsing the text gives the same tree."""

from collections.abc import Iterator
from dataclasses import dataclass

from pathsum.linear.cases import Aligned, Named, Span, Where
from pathsum.model.units import INPUT, PARTS, Path, Unit, spell
from pathsum.text import quote


@dataclass(frozen=True)
class Name:
    """One source or step. A missing span means any layer or any number, and no ports mean any."""

    kind: str
    layers: Span | None = None
    numbers: Span | None = None  # of heads, neurons or features
    ports: str = ""

    def covers(self, unit: Unit) -> bool:
        if self.kind == INPUT.kind:
            return unit == INPUT or unit in PARTS
        # A head that has no port is a frozen one, which a path enters by its value.
        if self.ports and (unit.kind != "head" or (unit.port or "V") not in self.ports):
            return False
        if self.kind == "mlp":
            unit = unit.merged
        pairs = ((self.layers, unit.layer), (self.numbers, unit.number))
        return self.kind == unit.kind and all(s is None or s[0] <= n <= s[1] for s, n in pairs)

    @property
    def cuts(self) -> tuple[int, ...]:
        """The numbers before which it tells the units of a layer apart."""
        return (self.numbers[0], self.numbers[1] + 1) if self.numbers else ()

    def in_layers(self, layers: int) -> range:
        return range(layers) if self.layers is None else range(self.layers[0], self.layers[1] + 1)

    def __str__(self) -> str:
        if self.layers is None and self.numbers is None:
            name = self.kind
        else:
            name = spell(self.kind, _span(self.layers, "-"), _span(self.numbers, "-"))
        return f"{name}:{self.ports}" if self.ports else name


@dataclass(frozen=True)
class Anything:
    def __str__(self) -> str:
        return "..."


@dataclass(frozen=True)
class Placed:
    """What `inner` matches, if it ends at one of these positions."""

    inner: "Pattern"
    where: Where

    def __str__(self) -> str:
        return _within(self.inner, Placed) + spell_where(self.where)


@dataclass(frozen=True)
class Repeat:
    inner: "Pattern"
    least: int
    most: int | None

    def __str__(self) -> str:
        most = "" if self.most == self.least else f",{'' if self.most is None else self.most}"
        return f"{_within(self.inner, Repeat)}{{{self.least}{most}}}"


@dataclass(frozen=True)
class Choice:
    items: tuple["Pattern", ...]

    def __str__(self) -> str:
        return f"({'|'.join(map(str, self.items))})"


@dataclass(frozen=True)
class Chain:
    items: tuple["Pattern", ...]

    def __str__(self) -> str:
        return " > ".join(_within(item, Chain) for item in self.items)


@dataclass(frozen=True)
class Not:
    inner: "Pattern"

    def __str__(self) -> str:
        return f"not {_within(self.inner, Not)}"


@dataclass(frozen=True)
class And:
    items: tuple["Pattern", ...]

    def __str__(self) -> str:
        return " and ".join(_within(item, And) for item in self.items)


@dataclass(frozen=True)
class Or:
    items: tuple["Pattern", ...]

    def __str__(self) -> str:
        return " or ".join(_within(item, Or) for item in self.items)


Pattern = Name | Anything | Placed | Repeat | Choice | Chain | Not | And | Or
EVERYTHING = Anything()

_TIGHTEST_FIRST: tuple[type, ...] = (Name, Anything, Choice, Placed, Repeat, Chain, Not, And, Or)


@dataclass(frozen=True)
class Arrow:
    """Edges: what some receivers see of some senders. It is a site, and never part of a pattern."""

    senders: Pattern
    receivers: Pattern


@dataclass(frozen=True)
class Ignoring:
    """A site: some heads, which are kept from attending to some positions."""

    heads: Pattern
    sources: Where


def name_of(unit: Unit) -> Name:
    layers, numbers = (None if n < 0 else (n, n) for n in (unit.layer, unit.number))
    return Name(unit.kind, layers, numbers, unit.port)


def pattern_of(path: Path) -> Pattern:
    return Chain(tuple(Placed(name_of(unit), (position, position)) for unit, position in path))


def spell_where(where: Where) -> str:
    if isinstance(where, Named | Aligned):
        return f"@{where.name}"
    return "@" + (quote(where) if isinstance(where, str) else _span(where, ".."))


def children(pattern: Pattern) -> tuple[Pattern, ...]:
    if isinstance(pattern, Name | Anything):
        return ()
    return (pattern.inner,) if isinstance(pattern, Placed | Repeat | Not) else pattern.items


def walk(pattern: Pattern) -> Iterator[Pattern]:
    yield pattern
    for child in children(pattern):
        yield from walk(child)


def _within(pattern: Pattern, outer: type) -> str:
    tighter = _TIGHTEST_FIRST.index(type(pattern)) < _TIGHTEST_FIRST.index(outer)
    return str(pattern) if tighter else f"({pattern})"


def _span(span: Span | None, between: str) -> str:
    if span is None:
        return "*"
    return str(span[0]) if span[0] == span[1] else f"{span[0]}{between}{span[1]}"
