"""Where to intervene. One site is one experiment, and commas join its pieces.

L9H9@-1                 what a head, an MLP or the input writes
L9H9:Q@-1               a head's query, key or value, its pattern (A), or its whole output (O)
M10N2326@-1, L8F12      a neuron's activation, or a dictionary's feature
R5@7                    the residual stream as it enters layer 5
L9H*@-1 ignores @2      attention from one position to another, blocked before the softmax
L8H6 -> L9H9:Q          an edge: what one receiver sees of one sender
input@2 > L9H9@14       one path, all the way to the logit
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import torch
from jaxtyping import Bool
from torch import Tensor

from pathsum.dictionaries.dictionary import Dictionary
from pathsum.edits.graph import Graph
from pathsum.errors import PathsumError
from pathsum.grammar import parser
from pathsum.grammar.patterns import (
    Arrow,
    Choice,
    Ignoring,
    InOrder,
    Name,
    Pattern,
    Placed,
    check_name,
    name_of,
    named_dictionaries,
    spell_where,
)
from pathsum.model.cases import EACH, Where
from pathsum.model.runs import Run
from pathsum.model.transformer import Transformer
from pathsum.model.units import (
    ADDED,
    ATTENTION,
    INPUT,
    LOGITS,
    MIDDLE,
    PORTS,
    TOKEN,
    Unit,
    neurons_of,
)

_MOST_SWEPT = 20_000


class Place(NamedTuple):
    """A unit at the positions that meet every condition. A head may have only some ports.

    Neurons and features come in ranges: `size` of them, from the unit on.
    """

    unit: Unit
    where: tuple[Where, ...] = ()
    ports: str = ""
    ignores: Where | None = None
    size: int = 1
    dictionary: Dictionary | None = None  # a feature's

    @property
    def units(self) -> slice:
        """Which of its sublayer's units it is."""
        first = max(self.unit.number, 0)
        return slice(first, first + self.size)

    @property
    def numbers(self) -> range:
        return range(self.units.start, self.units.stop)

    @property
    def parts(self) -> list["Place"]:
        """What is replaced for it, at some positions: whole parts of a sublayer, or its features."""
        if self.dictionary:
            return [self._replace(where=())]
        if self.unit.kind == "neuron":
            return [Place(neurons_of(self.unit.layer))]
        if self.unit.kind == ATTENTION:
            return [Place(Unit("head", self.unit.layer, port=ADDED))]
        ports = [] if self.ignores is not None else list(self.ports) or [""]
        return [Place(self.unit.sublayer.at(port)) for port in ports]

    @property
    def is_member(self) -> bool:
        return self.unit.kind in ("neuron", "feature")

    @property
    def is_output(self) -> bool:
        """Whether it is what a sender of the graph writes, and nothing else."""
        whole = self.unit.kind not in ("stream", ATTENTION) and not self.is_member
        return whole and not self.ports and self.ignores is None

    @property
    def depth(self) -> tuple[int, int]:
        """Its layer and its turn there. A feature has those of what its dictionary reconstructs."""
        if self.dictionary is None:
            return self.unit.depth
        kind, layer, *_ = self.dictionary.writes
        return layer, {"stream": -1, "head": 0, MIDDLE: 0, "mlp": 1}[kind]

    @property
    def first_layer(self) -> int:
        """The first that must be run again if it is changed."""
        return self.dictionary.reads.layer if self.dictionary else self.unit.layer

    def mask(self, run: Run) -> Bool[Tensor, "prompt pos"]:
        rows = []
        for case in run.cases:
            allowed = set(range(len(case.ids))).intersection(*map(case.positions, self.where))
            rows.append([j in allowed for j in run.positions(case)])
        return torch.tensor(rows, device=run.device)

    def overlaps(self, other: "Place") -> bool:
        """Whether they share a unit and a port, at whatever positions."""
        if self.unit.sublayer != other.unit.sublayer:
            return False
        if self.unit.kind != other.unit.kind:  # an MLP and its own neurons
            return True
        if self.ports and other.ports and set(self.ports).isdisjoint(other.ports):
            return False
        return self.units.start < other.units.stop and other.units.start < self.units.stop

    def receivers(self, graph: Graph) -> list[int]:
        units = [self.unit.merged._replace(port=port) for port in self.ports or ("", *PORTS)]
        return [graph.receivers[unit] for unit in units if unit in graph.receivers]

    def __str__(self) -> str:
        own = name_of(self.unit._replace(port=self.ports))
        if self.size > 1:
            own = Name(own.kind, own.layers, (self.units.start, self.units.stop - 1))
        name = str(own) + "".join(map(spell_where, self.where))
        return name if self.ignores is None else f"{name} ignores {spell_where(self.ignores)}"


@dataclass(frozen=True)
class Site:
    name: str
    nodes: tuple[Place, ...] = ()
    edges: tuple[tuple[Place, list[int]], ...] = ()  # a sender and its receivers
    path: tuple[Place, ...] = ()
    keep: Bool[Tensor, "receiver sender"] | None = None  # every other edge is patched
    neuron_edges: tuple[tuple[Place, Place], ...] = ()  # these are not in the graph
    only_at: Place | None = None  # The change leaves this head only at its positions.

    @property
    def places(self) -> list[Place]:
        return [*self.replaced, *self.path[1:]]

    @property
    def replaced(self) -> list[Place]:
        """A path's later steps only pass its change on."""
        senders = (sender for sender, _ in (*self.edges, *self.neuron_edges))
        return [*self.nodes, *self.path[:1], *senders]

    @property
    def has_edges(self) -> bool:
        return bool(self.edges or self.neuron_edges)

    @property
    def first_layer(self) -> int:
        return min((place.first_layer for place in self.places), default=INPUT.layer)

    @property
    def only_place(self) -> Place | None:
        return self.nodes[0] if len(self.places) == len(self.nodes) == 1 else None


class _Known(NamedTuple):
    """What a site's names may refer to."""

    graph: Graph
    weights: Transformer
    dictionaries: Sequence[Dictionary]


def site_of(
    text: str, graph: Graph, weights: Transformer, dictionaries: Sequence[Dictionary] = ()
) -> Site:
    known, pieces = _Known(graph, weights, dictionaries), parser.parse_site(text)
    nodes: list[Place] = []
    pairs: list[tuple[Place, Place]] = []
    for piece in pieces:
        if isinstance(piece, Arrow):
            pairs += _edges(piece, known)
        elif isinstance(piece, Ignoring):
            nodes += _ignoring(piece, known)
        elif isinstance(piece, InOrder) and len(pieces) == 1:
            return Site(text, path=_path(piece, known))
        else:
            nodes += _places(piece, known)
    for place in nodes:
        if place.ports and place.unit.kind != "head":
            raise PathsumError(f"{place.unit} has no :{place.ports}. Only a head has ports.")
    neuron_edges: list[tuple[Place, Place]] = []
    receivers_of: dict[Place, list[int]] = defaultdict(list)
    for sender, receiver in pairs:
        if sender.is_member or receiver.is_member:
            neuron_edges.append((sender, receiver))
            _check_apart(text, sender, receiver, pairs)
        else:
            receivers_of[sender] += receiver.receivers(graph)
    return Site(text, tuple(nodes), tuple(receivers_of.items()), neuron_edges=tuple(neuron_edges))


def place_of(
    unit: Unit, where: tuple[Where, ...], dictionaries: Sequence[Dictionary]
) -> Place | None:
    """For a source or a step of a path. Some sources are nothing in the model, and have none."""
    if unit in (INPUT, TOKEN):
        return Place(INPUT, where)
    if unit.kind == "feature":
        return Place(unit, where, dictionary=next(d for d in dictionaries if d.layer == unit.layer))
    is_part = unit.kind in ("head", "mlp", "neuron", "stream")
    return Place(unit.whole, where, unit.port) if is_part else None


def _check_apart(
    text: str, sender: Place, receiver: Place, pairs: Sequence[tuple[Place, Place]]
) -> None:
    """An edge of a neuron is patched on top of any other, so none may be named twice."""
    for other, its_receiver in pairs:
        if other == sender and (other.is_member or its_receiver.is_member):
            continue  # Edges of neurons from one sender are taken once, however they overlap.
        if other.where and sender.where and other.where != sender.where:
            continue
        if sender.overlaps(other) and receiver.overlaps(its_receiver):
            raise PathsumError(
                f"In {text[:80]}, {sender} -> {receiver} overlaps {other} -> {its_receiver}. Name "
                "each edge once."
            )


def one_by_one(site: Site, graph: Graph, positions: Sequence[Where]) -> list[Site]:
    """Each unit, edge and, after @*, each of these positions."""
    if site.path or site.keep is not None:
        raise PathsumError(
            f"{site.name} is one experiment, so it cannot be swept. Leave out `each=True`."
        )

    members = sum(place.size for place in site.nodes)
    members += sum(sender.size * receiver.size for sender, receiver in site.neuron_edges)
    if members > _MOST_SWEPT:
        raise PathsumError(
            f"{site.name[:80]} is {members:,} experiments, but a sweep takes at most {_MOST_SWEPT:,}. "
            "A split by neuron or by feature ranks them all in one pass: patch its largest."
        )

    def singly(place: Place) -> list[Place]:
        if not place.is_member:
            return [place]
        return [place._replace(unit=place.unit._replace(number=n), size=1) for n in place.numbers]

    def spread(place: Place) -> list[Place]:
        others = tuple(where for where in place.where if where != EACH)
        wheres = [(*others, where) for where in positions] if EACH in place.where else [others]
        sources = positions if place.ignores == EACH else [place.ignores]
        return [place._replace(where=one, ignores=other) for one, other in product(wheres, sources)]

    sites = [
        Site(str(one), (one,))
        for place in site.nodes
        for each in singly(place)
        for one in spread(each)
    ]
    receivers = list(graph.receivers)
    for sender, numbers in site.edges:
        for one, number in product(spread(sender), numbers):
            sites.append(Site(f"{one} -> {receivers[number]}", edges=((one, [number]),)))
    for sender, receiver in site.neuron_edges:
        senders = [one for each in singly(sender) for one in spread(each)]
        ports = [receivers[number].port for number in receiver.receivers(graph)]
        for one, other, port in product(senders, singly(receiver), ports):
            edge = one, other._replace(ports=port)
            sites.append(Site(f"{edge[0]} -> {edge[1]}", neuron_edges=(edge,)))
    return sites


def _places(pattern: Pattern, known: _Known) -> list[Place]:
    graph, weights, _ = known
    if isinstance(pattern, Choice):
        return [place for item in pattern.items for place in _places(item, known)]
    if isinstance(pattern, Placed):
        inner = _places(pattern.inner, known)
        return [place._replace(where=(*place.where, pattern.where)) for place in inner]
    if isinstance(pattern, Name) and pattern.kind in ("neuron", "feature"):
        return _members(pattern, known)
    kinds = (INPUT.kind, "head", "mlp", "stream", ATTENTION, LOGITS.kind)
    if not isinstance(pattern, Name) or pattern.kind not in kinds:
        raise PathsumError(
            f"{pattern} cannot be patched. A site is some units (L9H9@-1, M3, M3N12, R5, input), an "
            "edge (L8H6 -> L9H9:Q), or one path on its own (input@2 > L9H9@14)."
        )
    check_name(pattern, weights)
    streams = [Unit("stream", layer) for layer in range(len(weights.blocks) + 1)]
    layers = [Unit(ATTENTION, layer) for layer in range(len(weights.blocks))]
    units = filter(replace(pattern, ports="").covers, [*graph.senders, *streams, *layers, LOGITS])
    places = [Place(unit, ports=_ports_of(unit, pattern.ports, weights)) for unit in units]
    return [place for place in places if place.ports or not pattern.ports]


def _ports_of(unit: Unit, named: str, weights: Transformer) -> str:
    """Those that a head has. Anything else is left with them, to be refused."""
    if unit.kind != "head":
        return named
    has = (
        *weights.blocks[unit.layer].mixer.ports,
        "O",
        *"A" * (unit.layer in weights.attention_layers),
    )
    return "".join(port for port in named if port in has)


def _members(name: Name, known: _Known) -> list[Place]:
    """One place for each layer's neurons or features."""
    if name.ports:
        raise PathsumError(f"{name} does not exist: only a head has ports.")

    def place(layer: int, size: int, dictionary: Dictionary | None = None) -> Place:
        first, last = name.numbers or (0, size - 1)
        return Place(Unit(name.kind, layer, first), size=last + 1 - first, dictionary=dictionary)

    if name.kind == "feature":
        named = named_dictionaries(name, known.dictionaries)
        return [place(each.layer, each.size, each) for each in named]
    check_name(name, known.weights)
    layers = name.in_layers(len(known.weights.blocks))
    return [place(layer, known.weights.neurons(layer).count) for layer in layers]


def _senders(pattern: Pattern, known: _Known) -> list[Place]:
    places = _places(pattern, known)
    if not all(place.is_output or place.is_member for place in places):
        raise PathsumError(
            f"{pattern} cannot start an edge or a path. Give the input, a head with no port, an MLP or "
            "a neuron."
        )
    return places


def _ignoring(piece: Ignoring, known: _Known) -> list[Place]:
    places = _places(piece.heads, known)
    for place in places:
        unit = place.unit
        whole_head = unit.kind == "head" and not place.ports
        if not whole_head or unit.number in dict(known.weights.attention(unit.layer).given):
            raise PathsumError(
                f"{piece.heads} has no scores to block. Give heads, as in L9H*@-1 ignores @2."
            )
    return [place._replace(ignores=piece.sources) for place in places]


def _edges(arrow: Arrow, known: _Known) -> list[tuple[Place, Place]]:
    senders, receivers = _senders(arrow.senders, known), _places(arrow.receivers, known)
    if any(place.where for place in receivers):
        raise PathsumError(
            "An edge has any position on its sender, and a receiver such as L9H9:Q, L9H9:KV, M3 or "
            "logits."
        )
    if any(place.dictionary for place in (*senders, *receivers)):
        raise PathsumError(
            "A feature is no end of an edge. Patch it alone, or as the start of a path: L8F12 > L9H9."
        )
    reading = ((one, _reading(other, one, known)) for one, other in product(senders, receivers))
    edges = [(sender, receiver) for sender, receiver in reading if receiver]
    if not edges:
        raise PathsumError(
            f"{arrow.receivers} does not read {arrow.senders}, so there is no such edge."
        )
    return edges


def _path(chain: InOrder, known: _Known) -> tuple[Place, ...]:
    path: list[Place] = []
    for item in chain.items:
        found = _places(item, known) if path else _senders(item, known)
        if len(found) != 1 or (path and not _is_next(found[0], path[-1], known)):
            raise PathsumError(
                f"{item} must be one unit that comes after the one before it in the path."
            )
        path += found
    return tuple(path)


def _is_next(step: Place, earlier: Place, known: _Known) -> bool:
    """In a path, a head with no port is entered by its value."""
    step = step._replace(ports=step.ports or "V") if step.unit.kind == "head" else step
    return _reading(step, earlier, known) == step


def _reading(later: Place, earlier: Place, known: _Known) -> Place | None:
    """The later place, with only the ports that read the earlier one."""
    # A pattern (A) and an output (O) can be replaced, but do not read the stream.
    if not later.receivers(known.graph) or set(later.ports) - set(PORTS) or earlier.unit == LOGITS:
        return None
    if later.unit == LOGITS:
        return later
    layer, block = later.unit.layer, known.weights.blocks[later.unit.layer]
    if later.unit.kind != "head":  # In a parallel block, the MLP reads what the heads read.
        return later if earlier.depth < ((layer, 0) if block.parallel else later.depth) else None
    named = later.ports or "".join(block.mixer.ports)
    ports = "".join(p for p in named if earlier.depth < (block.mixer.layer_read(layer, p), 0))
    return later if ports == named else later._replace(ports=ports) if ports else None
