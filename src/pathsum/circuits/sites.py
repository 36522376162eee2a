"""Where to intervene. One site is one experiment, and commas join its pieces.

L9H9@-1                 what a head, an MLP or the input writes
L9H9:Q@-1               a head's query, key or value, its pattern (A), or its whole output (O)
R5@7                    the residual stream as it enters layer 5
L9H*@-1 ignores @2      attention from one position to another, blocked before the softmax
L8H6 -> L9H9:Q          an edge: what one receiver sees of one sender
input@2 > L9H9@14       one path, all the way to the logit
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import torch
from jaxtyping import Bool
from torch import Tensor

from pathsum.circuits.graph import Graph
from pathsum.circuits.replacements import Spot
from pathsum.errors import PathsumError
from pathsum.linearised.cases import EACH, Case, Where
from pathsum.linearised.units import INPUT, LOGITS, Unit
from pathsum.model.transformer import Transformer
from pathsum.paths import meaning, parser
from pathsum.paths.patterns import (
    Arrow,
    Chain,
    Choice,
    Ignoring,
    Name,
    Pattern,
    Placed,
    spell_where,
)


class Place(NamedTuple):
    """A unit at the positions that meet every condition. A head may have only some ports."""

    unit: Unit
    where: tuple[Where, ...] = ()
    ports: str = ""
    ignores: Where | None = None

    @property
    def spots(self) -> list[Spot]:
        """Where it is replaced."""
        parts = [] if self.ignores is not None else list(self.ports) or [""]
        return [Spot(self.unit.sublayer, part) for part in parts]

    @property
    def is_output(self) -> bool:
        """Whether it is what a sender writes, and nothing else."""
        return self.unit.kind != "stream" and not self.ports and self.ignores is None

    def mask(self, cases: Sequence[Case], device: torch.device) -> Bool[Tensor, "prompt pos"]:
        rows = []
        for case in cases:
            allowed = list(map(case.positions, self.where))
            rows.append([all(j in some for some in allowed) for j in range(len(case.ids))])
        return torch.tensor(rows, device=device)

    def receivers(self, graph: Graph) -> list[int]:
        units = [self.unit._replace(port=port) for port in self.ports or ("", "Q", "K", "V")]
        return [graph.receivers[unit] for unit in units if unit in graph.receivers]

    def __str__(self) -> str:
        name = str(self.unit._replace(port=self.ports)) + "".join(map(spell_where, self.where))
        return name if self.ignores is None else f"{name} ignores {spell_where(self.ignores)}"


@dataclass(frozen=True)
class Site:
    name: str
    nodes: tuple[Place, ...] = ()
    edges: tuple[tuple[Place, list[int]], ...] = ()  # a sender and its receivers
    path: tuple[Place, ...] = ()
    keep: Bool[Tensor, "receiver sender"] | None = None  # every other edge is patched

    @property
    def places(self) -> list[Place]:
        return [*self.nodes, *self.path, *(sender for sender, _ in self.edges)]

    @property
    def replaced(self) -> list[Place]:
        """A path's later steps only pass its change on."""
        return [*self.nodes, *self.path[:1], *(sender for sender, _ in self.edges)]

    @property
    def first_layer(self) -> int:
        return min((place.unit.layer for place in self.places), default=INPUT.layer)

    @property
    def only_place(self) -> Place | None:
        return self.nodes[0] if len(self.places) == len(self.nodes) == 1 else None


def site_of(text: str, graph: Graph, weights: Transformer) -> Site:
    nodes: list[Place] = []
    edges = []
    pieces = parser.parse_site(text)
    for piece in pieces:
        if isinstance(piece, Arrow):
            edges += _edges(piece, graph, weights)
        elif isinstance(piece, Ignoring):
            nodes += _ignoring(piece, graph, weights)
        elif isinstance(piece, Chain) and len(pieces) == 1:
            return Site(text, path=_path(piece, graph, weights))
        else:
            nodes += _places(piece, graph, weights)
    for place in nodes:
        if place.ports and place.unit.kind != "head":
            raise PathsumError(f"{place.unit} has no :{place.ports}. Only a head has ports.")
    return Site(text, tuple(nodes), tuple(edges))


def one_by_one(site: Site, graph: Graph, positions: range) -> list[Site]:
    """Each unit, edge and, after @*, each of these positions."""
    if site.path or site.keep is not None:
        raise PathsumError(
            f"{site.name} is one experiment, so it cannot be swept. Leave out `each=True`."
        )

    def spread(place: Place) -> list[Place]:
        if EACH not in place.where:
            return [place]
        others = tuple(where for where in place.where if where != EACH)
        return [place._replace(where=(*others, (j, j))) for j in positions]

    sites = [Site(str(one), (one,)) for place in site.nodes for one in spread(place)]
    receivers = list(graph.receivers)
    for sender, numbers in site.edges:
        for one, number in product(spread(sender), numbers):
            sites.append(Site(f"{one} -> {receivers[number]}", edges=((one, [number]),)))
    return sites


def _places(pattern: Pattern, graph: Graph, weights: Transformer) -> list[Place]:
    if isinstance(pattern, Choice):
        return [place for item in pattern.items for place in _places(item, graph, weights)]
    if isinstance(pattern, Placed):
        inner = _places(pattern.inner, graph, weights)
        return [place._replace(where=(*place.where, pattern.where)) for place in inner]
    kinds = (INPUT.kind, "head", "mlp", "stream", LOGITS.kind)
    if not isinstance(pattern, Name) or pattern.kind not in kinds:
        raise PathsumError(
            f"{pattern} cannot be patched. A site is some units (L9H9@-1, M3, R5, input), an edge "
            "(L8H6 -> L9H9:Q), or one path on its own (input@2 > L9H9@14)."
        )
    meaning.check_name(pattern, weights)
    streams = [Unit("stream", layer) for layer in range(len(weights.blocks) + 1)]
    units = filter(replace(pattern, ports="").covers, [*graph.senders, *streams, LOGITS])
    return [Place(unit, ports=pattern.ports) for unit in units]


def _senders(pattern: Pattern, graph: Graph, weights: Transformer) -> list[Place]:
    places = _places(pattern, graph, weights)
    if not all(place.is_output for place in places):
        raise PathsumError(
            f"{pattern} cannot start an edge or a path. Give the input, a head with no port, or an MLP."
        )
    return places


def _ignoring(piece: Ignoring, graph: Graph, weights: Transformer) -> list[Place]:
    places = _places(piece.heads, graph, weights)
    for unit, _, ports, _ in places:
        if (
            unit.kind != "head"
            or ports
            or unit.head in dict(weights.blocks[unit.layer].attention.given)
        ):
            raise PathsumError(
                f"{piece.heads} has no scores to block. Give heads, as in L9H*@-1 ignores @2."
            )
    return [place._replace(ignores=piece.sources) for place in places]


def _edges(arrow: Arrow, graph: Graph, weights: Transformer) -> list[tuple[Place, list[int]]]:
    places = _places(arrow.receivers, graph, weights)
    if any(place.where for place in places):
        raise PathsumError(
            "An edge has any position on its sender, and a receiver such as L9H9:Q, L9H9:KV, M3 or "
            "logits."
        )
    receivers = [number for place in places for number in place.receivers(graph)]
    edges = []
    for sender in _senders(arrow.senders, graph, weights):
        reached = graph.edges[:, graph.senders[sender.unit]].tolist()
        if own := [number for number in receivers if reached[number]]:
            edges.append((sender, own))
    if not edges:
        raise PathsumError(
            f"{arrow.receivers} does not read {arrow.senders}, so there is no such edge."
        )
    return edges


def _path(chain: Chain, graph: Graph, weights: Transformer) -> tuple[Place, ...]:
    path: list[Place] = []
    for item in chain.items:
        found = (_places if path else _senders)(item, graph, weights)
        if len(found) != 1 or (path and not _reads(found[0], path[-1], graph)):
            raise PathsumError(
                f"{item} must be one unit that comes after the one before it in the path."
            )
        path += found
    return tuple(path)


def _reads(later: Place, earlier: Place, graph: Graph) -> bool:
    return bool(graph.edges[later.receivers(graph), graph.senders[earlier.unit]].any())
