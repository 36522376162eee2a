"""Where everything goes in the picture of a graph, in pixels. The page and the figures both draw this.

Tokens are down the left, layers run to the right, and the target is at the far end.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from pathsum.draw.diagram import LAST, Diagram, TokenRow, diagram_of
from pathsum.draw.graph_boxes import STUB, TAB, THINNEST, Edge, Node, columns_of, span_of
from pathsum.draw.lanes import Band, arrange, straighten
from pathsum.draw.marks import (
    Label,
    Rectangle,
    Stroke,
    arrow_length,
    fitted,
    label,
    lay_tracks,
    level,
    rectangle,
    stroke,
    stub,
    text_width,
)
from pathsum.errors import check_count
from pathsum.questions.about import INTERVAL
from pathsum.questions.circuit import FoundCircuit
from pathsum.questions.graph import Graph
from pathsum.text import visible

MOST_EDGES = 500
_WIDEST, _TOP, _PADDING, _EDGE = 13, 24, 7, 6
_ROW, _WORD, _SMALL, _WORD_ROOM = 17, 12, 10.5, 110
_LEAST_GAP, _SWEEPS = 6, 12
_NEARLY = 0.7  # A box that is this near to its column's width is given all of it.


def graph_layout(result: Graph | FoundCircuit, edges: int | None = None) -> dict[str, Any]:
    """`edges` is how many to draw, largest first. What is not drawn goes into the nodes' stubs."""
    if edges is not None:
        check_count("edges", edges, MOST_EDGES)
    return _Picture(diagram_of(result, edges)).drawn()


class _Picture:
    def __init__(self, diagram: Diagram) -> None:
        self.diagram = diagram
        sizes = [abs(link.value) for link in diagram.links]
        self.largest = max(sizes + [abs(x) for box in diagram.boxes for x in box.others]) or 1.0
        self.scale = _WIDEST / self.largest
        digits = min(6, max(2, 1 - math.floor(math.log10(self.largest))))
        nodes = {box.name: Node(box, self.scale, digits) for box in diagram.boxes}
        self.nodes, self.edges = list(nodes.values()), list[Edge]()
        for link, size in zip(diagram.links, sizes, strict=True):
            edge = Edge(
                link, nodes[link.sender], nodes[link.receiver], max(size * self.scale, THINNEST)
            )
            edge.sender.leaving.append(edge)
            edge.receiver.entering[link.port].append(edge)
            self.edges.append(edge)
        self.columns, self.rows = columns_of(self.nodes), _rows(diagram)
        self.bands = self._place_down()
        self.numbers = max(text_width(_numbers(rows), _SMALL) for rows in self.rows) + _EDGE
        self.sides: list[tuple[float, float]] = []  # of each column
        self.tracks: dict[int, float] = {}  # the first in the gap after each column
        self._place_across()

    def _place_down(self) -> list[Band]:
        bands = {row.position: n for n, rows in enumerate(self.rows) for row in rows}
        for column, nodes in enumerate(self.columns):
            for node in nodes:
                node.item.band, node.item.columns = (
                    bands[node.box.position],
                    range(column, column + 1),
                )
                node.measure(tabs=self.diagram.ports)
        for edge in self.edges:
            edge.lay_lane()
        lanes = [edge.lane for edge in self.edges if edge.lane]
        pieces = [piece for edge in self.edges for piece in edge.pieces()]
        least = [float(_ROW)] * len(self.rows)
        found = arrange([*(node.item for node in self.nodes), *lanes], pieces, least, _PADDING)
        for node in self.nodes:
            node.share_out()
        for node in self.nodes:
            node.share_in()
        for sweep in range(_SWEEPS):
            for edge in self.edges[:: 1 if sweep % 2 else -1]:
                if lane := edge.lane:
                    wishes = [(edge.start, 1.0), (edge.end, 0.99)]
                    straighten(lane, wishes, found[lane.band], _PADDING)
            for node in self.nodes:
                straighten(node.item, node.wishes(), found[node.item.band], _PADDING)
                node.share_out()
                node.share_in()
        for edge in self.edges:
            edge.bend()
        return found

    def _place_across(self) -> None:
        used = {node.item.band for node in self.nodes}
        words = [word for n in used for word in _words(self.rows[n][0])]
        x = self.numbers + 3 * _EDGE + max([0, *(text_width(word, _WORD) for word in words)])
        bends = [bend for edge in self.edges for bend in edge.bends]
        for column, nodes in enumerate(self.columns):
            if column or any(bend.gap < 0 for bend in bends):
                room = lay_tracks([bend for bend in bends if bend.gap == column - 1])
                arrows = [arrow_length(e.width) for e in self.edges if e.receiver.column == column]
                self.tracks[column - 1] = x + STUB + 3
                x = self.tracks[column - 1] + max(room, _LEAST_GAP) + max([STUB, *arrows]) + 1
            width = max(node.width for node in nodes)
            for node in nodes:
                node.x, node.width = x, width if node.width > _NEARLY * width else node.width
            self.sides.append((x, x + width))
            x += width

    def drawn(self) -> dict[str, Any]:
        width = self.sides[-1][1] + STUB + _EDGE
        bottom = _TOP + self.bands[-1].y + self.bands[-1].height
        key = _Key(bottom + 16, width)
        key.explain(self.diagram, self.largest, self.scale)
        used = sorted({node.item.band for node in self.nodes})
        edges = [edge.drawn(_TOP, self.tracks) for edge in self.edges]
        return {
            "width": round(max(width, key.right), 2),
            "height": round(key.y + 12, 2),
            "summary": self.diagram.summary,
            "bands": [
                rectangle(0, _TOP + y + 1, width, height - 2, "quiet")
                for y, height in (self.bands[n] for n in used)
            ],
            "labels": [*self._layer_labels(), *self._token_labels(width)],
            "edges": edges,
            "nodes": [node.drawn(_TOP) for node in self.nodes],
            "key": {"strokes": key.strokes, "tabs": key.tabs, "labels": key.labels},
        }

    def _layer_labels(self) -> Iterator[Label]:
        y = _TOP / 2
        yield label(_EDGE, y, "token", _SMALL, tone="quiet")
        named = False
        for nodes, (left, right) in zip(self.columns, self.sides, strict=True):
            first, last = (depth[0] for depth in span_of(nodes))
            if 0 <= first < LAST[0]:
                text = str(first) if first == last else f"{first}\N{EN DASH}{last}"
                if all(depth[1] == 1 for node in nodes for depth in node.box.depths):
                    text += " MLP"
                if not named:
                    text = f"layer {text}" if first == last else f"layers {text}"
                yield label((left + right) / 2, y, text, _SMALL, "middle", "quiet")
                named = True

    def _token_labels(self, width: float) -> Iterator[Label]:
        used, x = {node.item.band for node in self.nodes}, self.numbers + _EDGE
        for n, (rows, band) in enumerate(zip(self.rows, self.bands, strict=True)):
            y = _TOP + band.y + band.height / 2
            yield label(self.numbers, y, _numbers(rows), _SMALL, "end", "quiet")
            if n in used:
                words = _words(rows[0])
                for line, word in enumerate(words):
                    tone = "ink" if line == 0 and rows[0].word else "quiet"
                    yield label(x, y + 15 * (line - (len(words) - 1) / 2), word, _WORD, tone=tone)
            elif text := _passage(rows):
                room = min([width, *self._crossings(n)]) - x - _EDGE
                yield label(x, y, fitted(text, _SMALL, room), _SMALL, tone="quiet")

    def _crossings(self, band: int) -> Iterator[float]:
        """Where edges begin to cross a band that holds no node."""
        for edge in self.edges:
            ends = edge.sender.item.band, edge.receiver.item.band
            if min(ends) < band < max(ends):
                yield self.tracks[edge.receiver.column - 1]


def _rows(diagram: Diagram) -> list[list[TokenRow]]:
    """A band for each token that has a node, and one for each stretch between those."""
    used = {box.position for box in diagram.boxes}
    runs = groupby(diagram.rows, lambda row: (row.position,) if row.position in used else ())
    return [list(rows) for _, rows in runs]


def _numbers(rows: Sequence[TokenRow]) -> str:
    """Names, or positions from both ends, make no range."""
    first, last = rows[0].position, rows[-1].position
    if len(rows) == 1:
        return fitted(visible(str(first)), _SMALL, _WORD_ROOM)
    positions = [row.position for row in rows]
    is_range = isinstance(first, int) and positions == list(range(first, first + len(rows)))
    return f"{first}..{last}" if is_range else "…"


def _words(row: TokenRow) -> list[str]:
    words = [row.word, row.remark]
    return [fitted(word, _WORD, _WORD_ROOM) for word in words if word]


def _passage(rows: Sequence[TokenRow]) -> str:
    """The tokens as running text, if all prompts have the same ones."""
    words = [row.word or "" for row in rows]
    if not all(words):
        return ""
    return "".join(
        word[1:-1].replace('\\"', '"') if word[0] == '"' else f"{word} " for word in words
    ).strip()


class _Key:
    """Its entries run along a line, and go on to the next when that is full."""

    def __init__(self, y: float, width: float) -> None:
        self.x, self.y, self.width, self.right = float(_EDGE), y, width, 0.0
        self.strokes: list[Stroke] = []
        self.tabs: list[Rectangle] = []
        self.labels: list[Label] = []

    def explain(self, diagram: Diagram, largest: float, scale: float) -> None:
        # A round value, whose edge is between a fifth and a half as wide as the widest.
        power = 10 ** math.floor(math.log10(largest / 2))
        unit = max(step * power for step in (1, 2, 5) if step * power <= largest / 2)
        entries = {"up": f"raises the target by {unit:g}", "down": "lowers it"}
        for tone, words in entries.items():
            x = self._entry(30, words)
            curve = level((x, self.y), 30 - arrow_length(unit * scale))
            self.strokes.append(stroke(curve, unit * scale, tone))
        ports = {link.port for link in diagram.links}
        for port, words in (("Q", "query"), ("K", "key"), ("V", "value")):
            if port in ports and diagram.ports:
                x = self._entry(TAB, f"into the {words}")
                self.tabs.append(rectangle(x, self.y - 7.5, TAB, 15, "quiet"))
                self.labels.append(label(x + TAB / 2, self.y, port, 10, "middle", bold=True))
        if any(any(box.others) for box in diagram.boxes):
            x = self._entry(STUB, "all other ways in or out")
            self.strokes.append(stub((x, self.y), STUB, unit * scale, "up"))
        if any(box.interval for box in diagram.boxes):
            self._entry(0, f"± {INTERVAL} of the mean")

    def _entry(self, mark: float, words: str) -> float:
        """Write the words, and say where their mark goes."""
        width = mark + 5 + text_width(words, _SMALL)
        if self.x + width > self.width and self.x > _EDGE:
            self.x, self.y = _EDGE, self.y + _ROW + 2
        x = self.x
        self.labels.append(label(x + mark + 5, self.y, words, _SMALL))
        self.x, self.right = x + width + 12, max(self.right, x + width)
        return x
