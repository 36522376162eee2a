"""What a graph's picture holds, before any of it has a place: boxes, links and rows of tokens."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

from pathsum.draw.marks import DOWN, QUIET, UP, in_digits
from pathsum.text import places_for, visible

Depth = tuple[int, int]
LAST: Depth = (1 << 30, 0)
_WIDEST = 8


class Box(NamedTuple):
    """`others` is what enters and what leaves by ways that are not drawn."""

    name: str
    position: int | str
    depths: list[Depth]
    title: str | None
    names: list[str]
    value: float | None
    interval: Sequence[float] | None = None
    others: tuple[float, float] = (0.0, 0.0)
    sentence: str = ""


class Link(NamedTuple):
    name: str
    sender: str
    receiver: str
    port: str | None
    value: float
    interval: Sequence[float] | None = None


class TokenLine(NamedTuple):
    """`word` is the token that all prompts have there, and `remark` goes under it.

    One that stands `apart` need not follow the one above, so the two are never run together as text.
    """

    position: int | str
    word: str | None
    remark: str | None = None
    apart: bool = False


# A box in any one token's row would say that the other positions' paths flow back to that token.
ALL_READ = TokenLine("", "all positions", "that are read")


class Diagram(NamedTuple):
    """`ports` has the words for those that are marked. A frozen head has only one, which is not.

    `box_number` says what the number in a box is, and `against` whether a title has that word.
    """

    boxes: list[Box]
    links: list[Link]
    rows: list[TokenLine]
    summary: str
    ports: Mapping[str, str]
    box_number: str
    interval_name: str = ""
    against: bool = False


class _HasEnds(Protocol):
    sender: str
    receiver: str


AnyEdge = TypeVar("AnyEdge", bound=_HasEnds)


def drawn_edges(
    edges: Sequence[AnyEdge], most: int | None, usual: int, nodes: Iterable[str] = ()
) -> list[AnyEdge]:
    """The largest. Unless their number is given, each node also keeps its largest in and out."""
    if most is not None:
        return list(edges[:most])
    into = {edge.receiver: n for n, edge in reversed(list(enumerate(edges)))}
    out_of = {edge.sender: n for n, edge in reversed(list(enumerate(edges)))}
    kept, names = set(range(min(usual, len(edges)))), set(nodes)
    while True:
        names |= {end for n in kept for end in (edges[n].sender, edges[n].receiver)}
        needed = {largest[name] for largest in (into, out_of) for name in names & largest.keys()}
        if needed <= kept:
            return [edges[n] for n in sorted(kept)]
        kept |= needed


def dot_lines(diagram: Diagram, caption: Sequence[str]) -> Iterator[str]:
    """The diagram in the language of Graphviz."""
    yield "digraph pathsum {"
    label = '"' + "".join(f"{_escaped(line)}\\l" for line in (*caption, diagram.summary)) + '"'
    yield f'  graph [rankdir=LR, labeljust=l, fontname="sans-serif", fontsize=11, label={label}];'
    yield '  node [shape=box, fontname="sans-serif", fontsize=11];'
    yield '  edge [fontname="sans-serif", fontsize=9];'
    digits = places_for(box.value or 0 for box in diagram.boxes)
    for box in diagram.boxes:
        members = [" ".join(box.names)] if box.names[1:] else []
        lines = [box.name, *members, in_digits(box.value or 0, digits)]
        label = '"' + "\\n".join(map(_escaped, lines)) + '"'
        facts = {"group": box.position, "value": box.value, "tooltip": box.sentence}
        facts |= {"other_in": box.others[0], "other_out": box.others[1]}
        yield f"  {_quoted(box.name)} [label={label}, {_attributes(facts)}];"
    largest = max((abs(link.value) for link in diagram.links), default=0) or 1
    for link in diagram.links:
        style = {
            "label": f"{link.port or ''} {in_digits(link.value, digits - 1)}".strip(),
            "value": link.value,
            "color": UP if link.value >= 0 else DOWN,
            "fontcolor": QUIET,
            "style": "solid" if link.value >= 0 else "dashed",
            "penwidth": round(max(0.6, _WIDEST * abs(link.value) / largest), 2),
        }
        yield f"  {_quoted(link.sender)} -> {_quoted(link.receiver)} [{_attributes(style)}];"
    yield "}"


def _attributes(facts: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={_quoted(str(value))}" for name, value in facts.items())


def _quoted(text: str) -> str:
    return f'"{_escaped(text)}"'


def _escaped(text: str) -> str:
    """Graphviz also reads HTML entities in a label."""
    return visible(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
