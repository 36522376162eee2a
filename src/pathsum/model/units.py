"""The one address for anything in a model, and the paths that are made of such units."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

# The ways into a head. Attention has the first three, and may have a gate. Gated DeltaNet has all.
# A head's pattern is "A", and its mixed values are "O".
PORT_NAMES = {
    "Q": "query",
    "K": "key",
    "V": "value",
    "W": "write strength",
    "D": "decay",
    "G": "gate",
}
PORTS = tuple(PORT_NAMES)
QKV = PORTS[:3]
LENT = "KV"  # the ports by which some heads read an earlier layer's stream
MIDDLE = "middle"  # a kind of unit: the stream between a layer's heads and its MLP
ATTENTION = "attention"  # another: all that a layer's heads add, with their output's bias
# Parts of a sublayer that a hook can write, besides those inside the heads.
ADDED = "added"  # what a layer's heads add to the stream together
NEURONS = "N"  # an MLP's activations
PER_LAYER = "per-layer"  # the token's embedding for one layer, as that layer's MLP gets it
UNNORMED = "unnormed"  # a sublayer's output, before any norm on it
# An MLP's input after its norm's divisor, and after the gain and bias too. These are only read.
DIVIDED, NORMED = "divided", "normed"

# What a dictionary makes of a vector: its features, its decoder's offset, and what it misses.
DICTIONARY_KINDS = ("feature", "offset", "error")
# A change in a head's or an MLP's own weights is a source. Its paths take that unit first.
OWN_WEIGHTS = {"head weights": "head", "mlp weights": "mlp"}
_SPELLINGS = {
    "head weights": "weights > L{layer}H{number}",
    "mlp weights": "weights > M{layer}",
    "head": "L{layer}H{number}",
    "mlp": "M{layer}",
    ATTENTION: "A{layer}",
    "neuron": "M{layer}N{number}",
    "feature": "L{layer}F{number}",
    "offset": "L{layer}offset",
    "error": "L{layer}error",
}

_WHOLE = ("mlp", "stream", MIDDLE)  # These have no units within them.

# Spells a position. Over many prompts, one is known by a name or by its distance from the end.
PositionName = Callable[[int], object]


class Unit(NamedTuple):
    """A source, a head, an MLP, a neuron, a feature, or the stream that enters a layer.

    `number` is a head's, a neuron's or a feature's within its layer, and without one the unit is the
    whole sublayer. `port` is the way by which a path enters a head, or any other part of a sublayer.
    """

    kind: str
    layer: int = -1
    number: int = -1
    port: str = ""

    @property
    def whole(self) -> "Unit":
        return self._replace(port="")

    @property
    def merged(self) -> "Unit":
        """A neuron's MLP, or all the features of a feature's dictionary. Any other unit is itself."""
        if self.kind == "neuron":
            return Unit("mlp", self.layer)
        return Unit(self.kind, self.layer) if self.kind == "feature" else self

    @property
    def sublayer(self) -> "Unit":
        return Unit(self.merged.kind, self.layer)

    @property
    def owner(self) -> "Unit | None":
        """The head or the MLP, if this is the change in its weights."""
        return self._replace(kind=OWN_WEIGHTS[self.kind]) if self.kind in OWN_WEIGHTS else None

    @property
    def is_stream(self) -> bool:
        return self.kind in ("stream", MIDDLE)

    def at(self, port: str) -> "Unit":
        return Unit(self.kind, self.layer, self.number, port)

    @property
    def depth(self) -> tuple[int, int]:
        """Sorts units in the order that the model runs them, with a dictionary first in its layer."""
        if self.kind in DICTIONARY_KINDS:
            return self.layer, -1
        return self.layer, int(self.kind in ("mlp", "neuron", "mlp weights"))

    def __str__(self) -> str:
        if self.layer < 0:
            return self.kind
        name = spell(self.kind, str(self.layer), "*" if self.number < 0 else str(self.number))
        return f"{name}:{self.port}" if self.port else name


def neurons_of(layer: int) -> Unit:
    return Unit("mlp", layer, port=NEURONS)


def in_words(part: Unit) -> str:
    """A part of a sublayer, for a message."""
    kind, layer, _, port = part
    if kind == "stream":
        return f"the stream that enters layer {layer}"
    if kind == MIDDLE:
        return f"the stream between the heads and the MLP of layer {layer}"
    if kind == "head":
        return f"the {'mixed values' if port == 'O' else 'output'} of layer {layer}'s heads"
    words = {NEURONS: "neurons", DIVIDED: "input", NORMED: "input"}
    return f"the {words.get(port, 'output')} of MLP {layer}"


def spell(kind: str, layer: str, number: str) -> str:
    """The name of a unit that has a layer. Either part may be a range."""
    return _SPELLINGS.get(kind, "R{layer}").format(layer=layer, number=number)


INPUT, LOGITS = Unit("input"), Unit("logits")
# What the secants between two runs leave unexplained starts paths of its own. That is a change in which
# experts are used, in the number of tokens, in the run by an edit, or in the weights.
ROUTING, LENGTH, EDIT, WEIGHTS = REMAINDERS = tuple(
    map(Unit, ("routing", "length", "edit", "weights"))
)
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
        return Unit(self.kind, self.layer, -1 if self.kind in _WHOLE else index, self.ports[port])

    def __iter__(self) -> Iterator[Unit]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, unit: Unit) -> bool:
        has_port = unit.port in self.ports or not (unit.port and self.ports[0])
        return (unit.kind, unit.layer) == (self.kind, self.layer) and has_port

    def index(self, unit: Unit) -> int:
        return self.ports.index(unit.port) * self.count + max(unit.number, 0)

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
