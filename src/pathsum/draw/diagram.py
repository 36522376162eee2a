"""What a graph's picture holds, before any of it has a place: boxes, links and rows of tokens."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from pathsum.model.units import INPUT, LOGITS, Unit
from pathsum.questions.circuit import EdgeRow as CircuitEdge
from pathsum.questions.circuit import FoundCircuit
from pathsum.questions.flows import TARGET, EdgeRow, NodeRow, Place
from pathsum.questions.graph import Graph, PathGraph, node_pattern, node_sentence, share_sentence
from pathsum.text import plural, quote

_EDGES_PER_NODE, _CIRCUIT_EDGES = 1.4, 20

AnyEdge = TypeVar("AnyEdge", EdgeRow, CircuitEdge)
Depth = tuple[int, int]
LAST: Depth = (1 << 30, 0)


class Box(NamedTuple):
    """`others` is what enters and what leaves by ways that are not drawn."""

    name: str
    position: Place
    depths: list[Depth]
    title: str | None
    names: list[str]
    value: float | None
    interval: Sequence[float] | None = None
    others: tuple[float, float] = (0.0, 0.0)
    sentence: str = ""
    pattern: str | None = None


class Link(NamedTuple):
    name: str
    sender: str
    receiver: str
    port: str | None
    value: float
    interval: Sequence[float] | None = None


class TokenRow(NamedTuple):
    """`word` is the token that all prompts have there, and `remark` goes under it."""

    position: Place
    word: str | None
    remark: str | None = None


class Diagram(NamedTuple):
    """In a frozen run a head has only one port, and so `ports` are not marked."""

    boxes: list[Box]
    links: list[Link]
    rows: list[TokenRow]
    summary: str
    ports: bool = True


def diagram_of(result: Graph | FoundCircuit, edges: int | None) -> Diagram:
    if isinstance(result, FoundCircuit):
        return _of_circuit(result, drawn_edges(result.edges, edges, _CIRCUIT_EDGES))
    drawn = drawn_edges(result.edges, edges, round(_EDGES_PER_NODE * len(result)), result)
    links = [Link(e.name, e.sender, e.receiver, e.port, e.value, e.interval) for e in drawn]
    summary = (
        f"{share_sentence(result)} Drawn: {len(drawn):,} of {plural(len(result.edges), 'edge')}."
    )
    return Diagram(
        [_box(result, row, drawn) for row in result],
        links,
        _rows(result),
        summary,
        bool(result.contrast),
    )


def drawn_edges(
    edges: Sequence[AnyEdge], most: int | None, usual: int, nodes: Iterable[NodeRow] = ()
) -> list[AnyEdge]:
    """The largest. Unless their number is given, each node also keeps its largest in and out."""
    if most is not None:
        return list(edges[:most])
    into = {edge.receiver: n for n, edge in reversed(list(enumerate(edges)))}
    out_of = {edge.sender: n for n, edge in reversed(list(enumerate(edges)))}
    kept, names = set(range(min(usual, len(edges)))), {node.name for node in nodes}
    while True:
        names |= {end for n in kept for end in (edges[n].sender, edges[n].receiver)}
        needed = {largest[name] for largest in (into, out_of) for name in names & largest.keys()}
        if needed <= kept:
            return [edges[n] for n in sorted(kept)]
        kept |= needed


def _rows(result: Graph) -> list[TokenRow]:
    rows = []
    for facts in result.positions:
        position, word, example = facts["position"], facts["word"], facts["example"]
        remark = f"e.g. {example}" if example and not word else None
        if isinstance(result, PathGraph) and result.contrast and position in result._changed:
            remark = f"vs {quote(result.contrast[int(position)])}"
        rows.append(TokenRow(position, word, remark))
    return rows


def _box(result: Graph, row: NodeRow, drawn: Sequence[EdgeRow]) -> Box:
    name = row.name
    entering = row.starts + sum(edge.value for edge in drawn if edge.receiver == name)
    leaving = sum(edge.value for edge in drawn if edge.sender == name)
    units = sorted(row._units, key=lambda unit: unit.depth)
    return Box(
        name,
        row.position,
        [unit.depth for unit in units] or [LAST],
        "all paths to the" if row.kind == TARGET and result.constant else row.group or row.label,
        list(map(str, units)) or [TARGET],
        row.value,
        row.interval,
        (row.value - entering, 0.0 if row.kind == TARGET else row.value - leaving),
        node_sentence(result, row),
        node_pattern(row),
    )


def _of_circuit(result: FoundCircuit, edges: Sequence[CircuitEdge]) -> Diagram:
    """A circuit's edges are summed over positions, so each unit stands where most of its effect is."""
    senders = {row._item: row for row in (*result.rows, *result.mlps)}
    boxes: dict[str, Box] = {}

    def box_of(unit: Unit, edge: CircuitEdge) -> str:
        if unit == INPUT:
            box = Box(
                f"{unit}@{edge.position}", edge.position, [unit.depth], None, [str(unit)], None
            )
        elif unit == LOGITS:
            box = Box(str(unit), result._end, [LAST], None, [str(unit)], None)
        else:
            row = senders[unit]
            words = (
                f"The edges out of {unit} score {row.effect:+.3f}, most of it at {row.position}."
            )
            box = Box(str(unit), row.position, [unit.depth], None, [str(unit)], row.effect)
            box = box._replace(sentence=words)
        return boxes.setdefault(box.name, box).name

    links = [
        Link(e.name, box_of(e._item.sender, e), box_of(e._item.receiver.whole, e), e.kind, e.value)
        for e in edges
    ]
    summary = (
        f"Drawn: {len(edges):,} of the circuit's {plural(len(result.edges), 'edge')}, by their scores "
        f"({result._label}). Edges are summed over positions, and each node stands where most of its "
        "effect is."
    )
    return Diagram(list(boxes.values()), links, _circuit_rows(result, boxes.values()), summary)


def _circuit_rows(result: FoundCircuit, boxes: Iterable[Box]) -> list[TokenRow]:
    """Positions are aligned if there are many prompts, whose tokens then differ."""
    if result.prompts > 1:
        names = list(dict.fromkeys(result._names))
        first = min(names.index(box.position) for box in boxes)
        return [TokenRow(position, None) for position in names[first:]]
    return [TokenRow(position, quote(token)) for position, token in enumerate(result.tokens)]
