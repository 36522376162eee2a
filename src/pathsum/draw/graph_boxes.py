"""The nodes and edges of a graph's picture: how large each is, and where edges meet a box."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from statistics import fmean
from typing import Any, NamedTuple

from pathsum.draw.diagram import LAST, Box, Depth, Link
from pathsum.draw.lanes import LaneItem, Piece
from pathsum.draw.marks import (
    Bend,
    TextMark,
    arrow_length,
    arrow_width,
    frame,
    label,
    marks,
    routed,
    stroke,
    stub,
    tab,
    text_width,
    tone_of,
    typeset,
    wrapped,
)
from pathsum.text import visible

THINNEST, STUB, TAB = 0.8, 9, 13
_NAME, _SMALL, _LINE = 12, 10.5, 1.22
_PADDING, _TITLE_ROOM, _MOST_NAMES = 5, 98, 12
_BOX_MARGIN, _LANE_MARGIN, _OUT_GAP, _IN_GAP = 9, 3, 3, 0.5
_LEAST_STUB = 0.5
_MOST_LAYERS = 4  # that are put in one column only to save room


class _Text(NamedTuple):
    text: str
    size: float
    tone: str = "ink"
    bold: bool = False

    @property
    def width(self) -> float:
        return text_width(self.text, self.size) * (1.12 if self.bold else 1)


class PlacedBox:
    def __init__(self, box: Box, scale: float, digits: int) -> None:
        self.box, self.lines = box, list(_lines(box, digits))
        self.stubs = [abs(x) * scale if abs(x) * scale >= _LEAST_STUB else 0 for x in box.others]
        self.entering: dict[str | None, list[PlacedLink]] = defaultdict(list)
        self.leaving: list[PlacedLink] = []
        self.item = LaneItem(0, range(1), 0, _BOX_MARGIN)
        self.x, self.width, self.inset = 0.0, 0.0, 0.0
        self.tabs: list[tuple[str, float, float]] = []  # a port, its top and its height
        self.stub_ys = [0.0, 0.0]

    @property
    def column(self) -> int:
        return self.item.columns.start

    def measure(self, *, tabs: bool) -> None:
        self.inset = TAB if tabs and any(self.entering) else 0
        self.width = self.inset + max(line.width for line in self.lines) + 2 * _PADDING
        text = sum(line.size * _LINE for line in self.lines) + 6
        self.item.height = max(text, sum(self._port_heights()), sum(self._exit_heights()) + 6)

    def _port_heights(self) -> list[float]:
        """Each port's, and last the stub's."""
        heights = [sum(e.entry for e in edges) + 2 for edges in self.entering.values()]
        return [
            *(max(height, TAB) for height in heights),
            self.stubs[0] + 5 if self.stubs[0] else 0,
        ]

    def _exit_heights(self) -> list[float]:
        widths = [*(edge.width for edge in self.leaving), self.stubs[1]]
        return [width + _OUT_GAP if width else 0 for width in widths]

    def share_out(self) -> None:
        """Give each edge its height on the box, in the order of where it comes from or goes to."""
        self.leaving.sort(key=lambda edge: (edge.after.y, edge.receiver.item.y))
        heights = self._exit_heights()
        *ys, self.stub_ys[1] = _middles(heights, self.item.y)
        for edge, y in zip(self.leaving, ys, strict=True):
            edge.start = y

    def share_in(self) -> None:
        ports = sorted(self.entering.items(), key=lambda port: _mean_height(port[1]))
        self.entering, self.tabs = dict(ports), []
        *heights, of_stub = self._port_heights()
        spare = (self.item.height - sum(heights) - of_stub) / max(1, len(heights))
        heights = [height + spare for height in heights]
        *ys, self.stub_ys[0] = _middles([*heights, of_stub], self.item.y)
        for (port, edges), middle, height in zip(ports, ys, heights, strict=True):
            edges.sort(key=lambda edge: edge.before)
            for edge, y in zip(edges, _middles([e.entry for e in edges], middle), strict=True):
                edge.end = y
            if port and self.inset:
                below = of_stub if port == ports[-1][0] else 0
                self.tabs.append((port, middle - height / 2, height + below))

    def wishes(self) -> list[tuple[float, float]]:
        """For each of its edges: where this node would make it level, and its width."""
        y, entering = self.item.y, [edge for edges in self.entering.values() for edge in edges]
        found = [(y + edge.before - edge.end, edge.width) for edge in entering]
        return found + [(y + edge.onward - edge.start, edge.width) for edge in self.leaving]

    def drawn(self, top: float) -> dict[str, Any]:
        box, y, tone = self.box, top + self.item.y, tone_of(self.box.value)
        if box.depths[0] == LAST or box.depths[0][0] < 0:
            tone = "quiet"
        ys = _middles([line.size * _LINE for line in self.lines], y)
        middle = self.x + (self.inset + self.width) / 2
        labels: list[TextMark] = [
            label(middle, line_y, line.text, line.size, "middle", line.tone, bold=line.bold)
            for line, line_y in zip(self.lines, ys, strict=True)
        ]
        labels += [
            label(self.x + TAB / 2, top + start + height / 2, port, 10, "middle", bold=True)
            for port, start, height in self.tabs
        ]
        sides = zip(
            (self.x - STUB, self.x + self.width), self.stub_ys, self.stubs, box.others, strict=True
        )
        stubs = [stub((x, top + at), STUB, w, tone_of(v)) for x, at, w, v in sides if w]
        outline = frame(self.x, y - self.item.height / 2, self.width, self.item.height, tone)
        tabs = [tab(self.x, top + start, TAB, height, tone) for _, start, height in self.tabs]
        return {
            "name": box.name,
            "position": box.position,
            "value": box.value,
            "sentence": box.sentence,
            "others": box.others,
            **marks(stubs, [outline, *tabs], labels),
        }


@dataclass(eq=False)
class PlacedLink:
    """It runs along its sender's token, as the stream does, until the column of its receiver."""

    link: Link
    sender: PlacedBox
    receiver: PlacedBox
    width: float
    lane: LaneItem | None = None
    start: float = 0.0
    end: float = 0.0
    bends: Sequence[Bend] = ()

    @property
    def backwards(self) -> bool:
        """Only groups whose layers interleave can have such an edge."""
        return self.receiver.column <= self.sender.column

    @property
    def entry(self) -> float:
        return arrow_width(self.width) + _IN_GAP

    @property
    def after(self) -> LaneItem:
        return self.lane or self.receiver.item

    @property
    def before(self) -> float:
        return self.lane.y if self.lane else self.start

    @property
    def onward(self) -> float:
        return self.lane.y if self.lane else self.end

    def lay_lane(self) -> None:
        first, last = self.sender.column, self.receiver.column
        columns = range(last, first + 1) if self.backwards else range(first + 1, last)
        if columns:
            self.lane = LaneItem(self.sender.item.band, columns, self.width, _LANE_MARGIN)

    def pieces(self) -> Iterator[Piece]:
        weight, sender, receiver = self.width, self.sender.item, self.receiver.item
        if self.lane is None:
            yield Piece(self.sender.column, sender, receiver, weight)
            return
        columns = self.lane.columns
        yield from (Piece(gap, self.lane, self.lane, weight) for gap in columns[:-1])
        if self.backwards:  # Each turn is alone in a gap of its own: it pulls, and crosses nothing.
            yield Piece(-2 * id(self), sender, self.lane, weight)
            yield Piece(-2 * id(self) - 1, self.lane, receiver, weight)
        else:
            yield Piece(columns.start - 1, sender, self.lane, weight)
            yield Piece(columns[-1], self.lane, receiver, weight)

    def bend(self) -> None:
        after, before = self.sender.column, self.receiver.column - 1
        self.bends = [Bend(before, self.before, self.end, self.width)]
        if self.lane:
            self.bends.insert(0, Bend(after, self.start, self.lane.y, self.width))

    def drawn(self, top: float, tracks: Mapping[int, float]) -> dict[str, Any]:
        """`tracks` has the x of each gap's first track."""
        start = self.sender.x + self.sender.width, top + self.start
        turns = [(tracks[bend.gap] + bend.x, bend) for bend in self.bends]
        curve = routed(start, turns, self.receiver.x - arrow_length(self.width))
        return {
            **self.link._asdict(),
            **marks([stroke(curve, self.width, tone_of(self.link.value))]),
        }


def _middles(heights: Sequence[float], middle: float) -> list[float]:
    """Of some things that are stacked about a middle."""
    y, found = middle - sum(heights) / 2, []
    for height in heights:
        found.append(y + height / 2)
        y += height
    return found


def _mean_height(edges: Sequence[PlacedLink]) -> float:
    return sum(edge.before * edge.width for edge in edges) / sum(edge.width for edge in edges)


def _lines(box: Box, digits: int) -> Iterator[_Text]:
    grouped = len(box.names) > 1
    # A token in quotes stays whole.
    if words := re.findall(r'(?:"(?:\\.|[^"\\])*"|\S)+', visible((box.title or "")[:60])):
        for line in wrapped(words, _NAME - 1, _TITLE_ROOM if grouped else 0.8 * _TITLE_ROOM):
            yield _Text(line, _NAME - 1, bold=grouped)
    if grouped:
        more = len(box.names) - _MOST_NAMES
        names = box.names if more <= 1 else [*box.names[:_MOST_NAMES], f"+{more} more"]
        yield from (_Text(line, _SMALL) for line in wrapped(names, _SMALL, _TITLE_ROOM))
    else:
        yield _Text(box.names[0], _NAME)
    if box.value is not None:
        yield _Text(typeset(box.value, digits), _SMALL, tone_of(box.value))
    if box.interval:
        half = typeset((box.interval[1] - box.interval[0]) / 2, digits)
        yield _Text(f"±{half[1:]}", _SMALL - 1, "quiet")


def span_of(nodes: Sequence[PlacedBox]) -> tuple[Depth, Depth]:
    depths = [depth for node in nodes for depth in node.box.depths]
    return min(depths), max(depths)


def columns_of(nodes: Sequence[PlacedBox]) -> list[list[PlacedBox]]:
    """In the model's order. Layers share a column if no edge joins them and it is no taller for it."""
    levels: list[list[PlacedBox]] = []
    for node in _in_order(nodes):
        if levels and node.box.depths[0] <= span_of(levels[-1])[1] and _apart([node], levels[-1]):
            levels[-1].append(node)
        else:
            levels.append([node])
    tallest = reduce(or_, map(_stacks, levels))
    columns = levels[:1]
    for nodes_of_level in levels[1:]:
        merged = [*columns[-1], *nodes_of_level]
        first, last = (depth[0] for depth in span_of(merged))
        near = first >= 0 and last - first < _MOST_LAYERS
        if near and _apart(nodes_of_level, columns[-1]) and _stacks(merged) <= tallest:
            columns[-1] = merged
        else:
            columns.append(nodes_of_level)
    return columns


def _in_order(nodes: Sequence[PlacedBox]) -> Iterator[PlacedBox]:
    """By depth, but after their senders. Among groups that feed each other, the least edge runs back."""
    waiting = sorted(
        nodes, key=lambda node: fmean(layer + part / 3 for layer, part in node.box.depths)
    )
    unmet = {node: {e for edges in node.entering.values() for e in edges} for node in nodes}
    while waiting:
        # Only what begins before the earliest ends can come first.
        earliest = min(node.box.depths[-1] for node in waiting)
        ready = [node for node in waiting if node.box.depths[0] <= earliest]
        first = min(ready, key=lambda node: sum(edge.width for edge in unmet[node]))
        waiting.remove(first)
        for edge in first.leaving:
            unmet[edge.receiver].remove(edge)
        yield first


def _apart(some: Sequence[PlacedBox], others: Sequence[PlacedBox]) -> bool:
    """Whether no edge joins one of some nodes to one of the others."""
    pairs = ((some, others), (others, some))
    return not any(e.receiver in b for a, b in pairs for node in a for e in node.leaving)


def _stacks(nodes: Sequence[PlacedBox]) -> Counter[int | str]:
    return Counter(node.box.position for node in nodes)
