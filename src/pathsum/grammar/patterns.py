"""Patterns as trees. Printing one and parsing the text gives the same tree."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pathsum.dictionaries.dictionary import Dictionary
from pathsum.errors import PathsumError
from pathsum.model.cases import ONWARD, Aligned, Named, PartOf, Span, Where, name_of_position
from pathsum.model.transformer import Transformer
from pathsum.model.units import INPUT, PARTS, PORT_NAMES, PORTS, WEIGHTS, Path, Unit, spell
from pathsum.text import quote

IN_MLPS = ("mlp", "neuron")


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
        if unit.owner:
            return self == Name(WEIGHTS.kind)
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
class InOrder:
    items: tuple["Pattern", ...]

    def __str__(self) -> str:
        return " > ".join(_within(item, InOrder) for item in self.items)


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


Pattern = Name | Anything | Placed | Repeat | Choice | InOrder | Not | And | Or
EVERYTHING = Anything()

_TIGHTEST_FIRST: tuple[type, ...] = (Name, Anything, Choice, Placed, Repeat, InOrder, Not, And, Or)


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
    return InOrder(tuple(Placed(name_of(unit), (position, position)) for unit, position in path))


def spell_where(where: Where) -> str:
    if isinstance(where, PartOf) and isinstance(where.where, Aligned):
        return f"@{name_of_position(where)}"
    if isinstance(where, PartOf):
        return f"{spell_where(where.where)}.{where.part}"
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
    last = "" if span[1] == ONWARD else span[1]
    return str(span[0]) if span[0] == last else f"{span[0]}{between}{last}"


def check_name(name: Name, weights: Transformer) -> None:
    """Refuse a head, an MLP or a neuron that the model does not have."""
    layers = len(weights.blocks)
    heads = max((block.mixer.heads for block in weights.blocks), default=0)
    if name.kind in IN_MLPS and not weights.has_mlps:
        raise PathsumError(f"{name} does not exist: this model has no MLPs.")
    if name.kind == "stream":
        if name.layers and name.layers[1] > layers:
            raise PathsumError(
                f"{name} does not exist: R0 enters layer 0, and R{layers} is the last."
            )
    elif name.kind == "neuron" and not (name.layers and name.layers[1] >= layers):
        for layer in name.in_layers(layers):
            count = weights.neurons(layer).count
            if name.numbers and name.numbers[1] >= count:
                raise PathsumError(
                    f"{name} does not exist: the MLP of layer {layer} has neurons 0-{count - 1}."
                )
    elif (name.layers and name.layers[1] >= layers) or (name.numbers and name.numbers[1] >= heads):
        raise PathsumError(
            f"{name} does not exist: this model has layers 0-{layers - 1} and heads 0-{heads - 1}."
        )
    elif name.kind == "head":
        _check_heads(name, weights)


def _check_heads(name: Name, weights: Transformer) -> None:
    """Layers may differ in their heads. One of those that are named must have what is named."""
    mixers = {layer: weights.blocks[layer].mixer for layer in name.in_layers(len(weights.blocks))}
    if not mixers:
        return
    layer, first = next(iter(mixers.items()))
    if name.numbers and all(name.numbers[1] >= mixer.heads for mixer in mixers.values()):
        raise PathsumError(f"{name} does not exist: layer {layer} has heads 0-{first.heads - 1}.")
    if "A" in name.ports and mixers.keys().isdisjoint(weights.attention_layers):
        weights.attention(layer)  # refuses by name
    for port in (port for port in name.ports if port in PORTS):
        if not any(port in mixer.ports for mixer in mixers.values()):
            own = ", ".join(f"{each} ({PORT_NAMES[each]})" for each in first.ports)
            raise PathsumError(
                f"{name} does not exist: the heads of layer {layer} have the ports {own}."
            )


def named_dictionaries(name: Name, dictionaries: Sequence[Dictionary]) -> list[Dictionary]:
    """Those that a name of a feature, an offset or an error refers to. There must be one."""
    if not dictionaries:
        raise PathsumError(
            f"{name} is part of a dictionary, and none was given. Give `dictionary=`."
        )
    named = [one for one in dictionaries if one.layer in name.in_layers(one.layer + 1)]
    if not named:
        layers = ", ".join(str(one.layer) for one in dictionaries)
        raise PathsumError(
            f"{name} does not exist: the layers that have a dictionary are {layers}."
        )
    for one in named:
        if name.numbers and name.numbers[1] >= one.size:
            raise PathsumError(f"{name} does not exist: {one.name} has features 0-{one.size - 1}.")
    return named
