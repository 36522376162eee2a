"""Where to intervene. One site is one experiment, and commas join its pieces.

L9H9@-1                 what a head, an MLP or the input writes
L8H6 -> L9H9:Q          an edge: what one receiver sees of one sender
input@2 > L9H9@14       one path, all the way to the logit
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Bool
from torch import Tensor

from pathsum.circuits.batches import Case
from pathsum.circuits.graph import LOGITS, Graph
from pathsum.errors import PathsumError
from pathsum.frozen.units import INPUT, Unit
from pathsum.model.transformer import Transformer
from pathsum.paths import meaning
from pathsum.paths.parser import parse
from pathsum.paths.patterns import Chain, Choice, Name, Pattern, Placed, Span

_QUOTED = r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')"""


class Place(NamedTuple):
    """A sender, at the positions that meet every condition."""

    sender: int
    unit: Unit
    where: tuple[Span | str, ...] = ()

    def mask(self, cases: Sequence[Case], device: torch.device) -> Bool[Tensor, "prompt pos"]:
        rows = []
        for case in cases:
            allowed = [meaning.positions(where, case.tokens) for where in self.where]
            rows.append([all(j in some for some in allowed) for j in range(len(case.ids))])
        return torch.tensor(rows, device=device)

    def __str__(self) -> str:
        return str(self.unit) + "".join(str(Placed(Name(""), where)) for where in self.where)


@dataclass(frozen=True)
class Site:
    name: str
    nodes: tuple[Place, ...] = ()
    edges: tuple[tuple[Place, tuple[int, ...]], ...] = ()  # a sender and its receivers
    path: tuple[Place, ...] = ()
    keep: Bool[Tensor, "receiver sender"] | None = None  # every other edge is patched

    @property
    def first_layer(self) -> int:
        places = [*self.nodes, *(place for place, _ in self.edges)]
        return 0 if self.keep is not None else max(0, min(place.unit.layer for place in places))


def parse_site(text: str, graph: Graph, weights: Transformer) -> Site:
    nodes: list[Place] = []
    edges = []
    pieces = _cut(text, ",")
    for piece in pieces:
        sender, *receivers = _cut(piece, "->")
        pattern = parse(sender)
        if receivers:
            edges += _edges(_places(pattern, graph, weights), receivers, graph, weights)
        elif isinstance(pattern, Chain) and len(pieces) == 1:
            return Site(text, path=_path(pattern, graph, weights))
        else:
            nodes += _places(pattern, graph, weights)
    return Site(text, tuple(nodes), tuple(edges))


def one_by_one(site: Site) -> list[Site]:
    if site.edges or site.path:
        raise PathsumError(
            f"{site.name} is not heads or MLPs, so it cannot be swept. Leave out --each."
        )
    return [Site(str(place), (place,)) for place in site.nodes]


def _cut(text: str, separator: str) -> list[str]:
    """Split at a separator, but not within a quoted token."""
    ends = [m.start() for m in re.finditer(f"{_QUOTED}|{separator}", text) if m[0] == separator]
    starts = [0, *(end + len(separator) for end in ends)]
    return [text[start:end] for start, end in zip(starts, [*ends, len(text)], strict=True)]


def _places(pattern: Pattern, graph: Graph, weights: Transformer) -> list[Place]:
    if isinstance(pattern, Choice):
        return [place for item in pattern.items for place in _places(item, graph, weights)]
    if isinstance(pattern, Placed):
        inner = _places(pattern.inner, graph, weights)
        return [place._replace(where=(*place.where, pattern.where)) for place in inner]
    if not isinstance(pattern, Name) or pattern.kind not in (INPUT.kind, "head", "mlp"):
        raise PathsumError(
            f"{pattern} cannot be patched. A site is input, heads or MLPs (L9H9@-1), an edge "
            "(L8H6 -> L9H9:Q), or one path on its own (input@2 > L9H9@14)."
        )
    meaning.check_name(pattern, weights)
    chosen = (lambda unit: unit == INPUT) if pattern.kind == INPUT.kind else pattern.covers
    return [Place(number, unit) for unit, number in graph.senders.items() if chosen(unit)]


def _edges(
    senders: list[Place], texts: list[str], graph: Graph, weights: Transformer
) -> list[tuple[Place, tuple[int, ...]]]:
    name, _, kinds = texts[0].strip().partition(":")
    places = [] if name.lower() in ("logit", "logits") else _places(parse(name), graph, weights)
    if texts[1:] or any(place.where for place in places) or set(kinds.upper()) - set("QKV"):
        raise PathsumError(
            "An edge has one arrow, any position on its sender, and a receiver such as L9H9:Q, "
            "L9H9:KV, M3 or logits."
        )
    units = {place.unit for place in places} or {LOGITS}
    receivers = [
        number
        for receiver, number in graph.receivers.items()
        if receiver.unit in units
        and (not kinds or (receiver.kind and receiver.kind in kinds.upper()))
    ]
    edges = [(s, tuple(r for r in receivers if graph.edges[r, s.sender])) for s in senders]
    if not any(reached for _, reached in edges):
        raise PathsumError(
            f"{texts[0].strip()} does not read {senders[0].unit}, so there is no such edge."
        )
    return [edge for edge in edges if edge[1]]


def _path(chain: Chain, graph: Graph, weights: Transformer) -> tuple[Place, ...]:
    path: list[Place] = []
    for item in chain.items:
        place, *others = _places(item, graph, weights)
        readers = [number for r, number in graph.receivers.items() if r.unit == place.unit]
        if others or (path and not graph.edges[readers, path[-1].sender].any()):
            raise PathsumError(
                f"{item} must be one unit that comes after the one before it in the path."
            )
        path.append(place)
    return tuple(path)
