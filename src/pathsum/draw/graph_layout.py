"""Where everything goes in the picture of a graph, in pixels. The page and the figures both draw this.

Tokens are down the left, layers run to the right, and the target is at the far end.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from pathsum.draw.diagram import LAST, Diagram, TokenLine
from pathsum.draw.graph_boxes import STUB, TAB, THINNEST, PlacedBox, PlacedLink, columns_of, span_of
from pathsum.draw.lanes import Band, arrange, straighten
from pathsum.draw.marks import (
    Legend,
    Picture,
    TextMark,
    arrow_length,
    fitted,
    frame,
    label,
    lay_tracks,
    level,
    patch,
    spelt_out,
    stroke,
    stub,
    tab,
    text_width,
    unquoted,
)
from pathsum.text import places_for, visible

_WIDEST, _TOP, _PADDING, _EDGE = 13, 24, 7, 6
_ROW, _WORD, _SMALL, _WORD_ROOM = 17, 12, 10.5, 110
_LEAST_GAP, _SWEEPS = 6, 12
_NEARLY = 0.7  # A box that is this near to its column's width is given all of it.


def graph_layout(diagram: Diagram) -> Picture:
    return _Placer(diagram).drawn()


class _Placer:
    def __init__(self, diagram: Diagram) -> None:
        self.diagram = diagram
        sizes = [abs(link.value) for link in diagram.links]
        self.largest = max(sizes + [abs(x) for box in diagram.boxes for x in box.others]) or 1.0
        self.scale = _WIDEST / self.largest
        digits = places_for([self.largest, *(box.value or 0 for box in diagram.boxes)], least=2)
        nodes = {box.name: PlacedBox(box, self.scale, digits) for box in diagram.boxes}
        self.nodes, self.edges = list(nodes.values()), list[PlacedLink]()
        for link, size in zip(diagram.links, sizes, strict=True):
            edge = PlacedLink(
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
                node.measure(tabs=bool(self.diagram.ports))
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

    def drawn(self) -> Picture:
        width = self.sides[-1][1] + STUB + _EDGE
        legend = self._legend(_TOP + self.bands[-1].y + self.bands[-1].height + 16, width)
        used = (self.bands[n] for n in sorted({node.item.band for node in self.nodes}))
        bands = [patch(0, _TOP + y + 1, width, height - 2, "band") for y, height in used]
        return Picture(
            width=round(max(width, legend.right), 2),
            height=round(legend.y + 12, 2),
            summary=self.diagram.summary,
            background=legend.beside(bands, [*self._layer_labels(), *self._token_labels(width)]),
            edges=[edge.drawn(_TOP, self.tracks) for edge in self.edges],
            nodes=[node.drawn(_TOP) for node in self.nodes],
        )

    def _legend(self, top: float, width: float) -> Legend:
        legend, diagram = Legend(top, width), self.diagram
        strokes = legend.marks["strokes"]
        # A round value, whose edge is between a fifth and a half as wide as the widest.
        power = 10 ** math.floor(math.log10(self.largest / 2))
        unit = max(step * power for step in (1, 2, 5) if step * power <= self.largest / 2)
        thickness = unit * self.scale
        for tone, words in (("up", f"raises the target by {unit:g}"), ("down", "lowers it")):
            curve = level(legend.entry(30, words), 30 - arrow_length(thickness))
            strokes.append(stroke(curve, thickness, tone))
        ports = {link.port for link in diagram.links}
        for port, words in diagram.ports.items():
            if port in ports:
                x, y = legend.entry(TAB, f"into the {words}")
                legend.marks["rectangles"].append(tab(x, y - 7.5, TAB, 15, "quiet"))
                legend.marks["labels"].append(label(x + TAB / 2, y, port, 10, "middle", bold=True))
        if any(any(box.others) for box in diagram.boxes):
            start = legend.entry(STUB, "all other ways in or out")
            strokes.append(stub(start, STUB, thickness, "up"))
        boxes = {"up": f"its number is {diagram.box_number}"}
        if any(
            (box.value or 0) < 0 and box.depths[0][0] in range(LAST[0]) for box in diagram.boxes
        ):
            named = ', or "against"' if diagram.against else ""
            boxes["down"] = f"dashed{named}: in all it lowers the target"
        for tone, words in boxes.items():
            x, y = legend.entry(20, words)
            legend.marks["rectangles"].append(frame(x, y - 6, 20, 12, tone))
        if any(box.interval for box in diagram.boxes):
            legend.entry(0, f"± {diagram.interval_name} of the mean")
        return legend

    def _layer_labels(self) -> Iterator[TextMark]:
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

    def _token_labels(self, width: float) -> Iterator[TextMark]:
        used, x = {node.item.band for node in self.nodes}, self.numbers + _EDGE
        running = _running(self.diagram.rows)
        for n, (rows, band) in enumerate(zip(self.rows, self.bands, strict=True)):
            y = _TOP + band.y + band.height / 2
            yield label(self.numbers, y, _numbers(rows), _SMALL, "end", "quiet")
            if n in used:
                words = _words(rows[0])
                for line, word in enumerate(words):
                    tone = "ink" if line == 0 and rows[0].word else "quiet"
                    yield label(x, y + 15 * (line - (len(words) - 1) / 2), word, _WORD, tone=tone)
            elif text := _passage(rows, running):
                room = min([width, *self._crossings(n)]) - x - _EDGE
                yield label(x, y, fitted(text, _SMALL, room), _SMALL, tone="quiet")

    def _crossings(self, band: int) -> Iterator[float]:
        """Where edges begin to cross a band that holds no node."""
        for edge in self.edges:
            ends = edge.sender.item.band, edge.receiver.item.band
            if min(ends) < band < max(ends):
                yield self.tracks[edge.receiver.column - 1]


def _rows(diagram: Diagram) -> list[list[TokenLine]]:
    """A band for each token that has a node or stands apart, and one for each stretch between."""
    used = {box.position for box in diagram.boxes}
    used |= {row.position for row in diagram.rows if row.apart}
    runs = groupby(diagram.rows, lambda row: (row.position,) if row.position in used else ())
    return [list(rows) for _, rows in runs]


def _numbers(rows: Sequence[TokenLine]) -> str:
    """Names, or positions from both ends, make no range."""
    first, last = rows[0].position, rows[-1].position
    if len(rows) == 1:
        return fitted(visible(str(first)), _SMALL, _WORD_ROOM)
    positions = [row.position for row in rows]
    is_range = isinstance(first, int) and positions == list(range(first, first + len(rows)))
    return f"{first}..{last}" if is_range else "…"


def _words(row: TokenLine) -> list[str]:
    words = [row.word, row.remark]
    return [fitted(word, _WORD, _WORD_ROOM) for word in words if word]


def _running(rows: Sequence[TokenLine]) -> dict[TokenLine, str]:
    """What each token adds to the text. A character's bytes may lie in several bands."""
    words = (row.word or " " for row in rows)
    texts = spelt_out([unquoted(word) if word[0] == '"' else f"{word} " for word in words])
    return dict(zip(rows, map(visible, texts), strict=True))


def _passage(rows: Sequence[TokenLine], running: Mapping[TokenLine, str]) -> str:
    """The tokens as running text, if all prompts have the same ones."""
    if rows[0].apart:
        return " ".join(filter(None, [rows[0].word, rows[0].remark]))
    return "".join(running[row] for row in rows).strip() if all(row.word for row in rows) else ""
