"""The order and the heights of a layered drawing, in which every item keeps to its token's band.

An item is a node, which fills one column, or a lane: the level stretch of an edge across the columns
between its ends. Items that share a column never overlap, and edges bend only in the gaps between
columns. So no edge can pass behind a node.

Within a band, items are ordered by sifting: each in turn goes where it leaves the fewest crossings.
Then each moves towards the items that it is joined to, as far as its neighbours allow.
"""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations, pairwise
from typing import NamedTuple

_SIFTINGS, _SETTLINGS, _MOST_TRIES = 3, 40, 12
_MANY = 150  # items, which are sifted only once
_WORK = 40_000  # tries, times the square of the number of items
# What a pixel of height and a pixel of rise or fall cost, beside a crossing of two thin edges.
_HEIGHT_COST, _TRAVEL_COST = 0.12, 0.012
_BEND = 30  # A bend is as bad as this many pixels more of rise or fall.


@dataclass(eq=False)
class LaneItem:
    """`y` is its middle, and `margin` the room that it keeps on each side."""

    band: int
    columns: range
    height: float
    margin: float
    y: float = 0.0
    rank: tuple[int, int] = (0, 0)
    above: list["LaneItem"] = field(default_factory=list)
    below: list["LaneItem"] = field(default_factory=list)

    def apart(self, other: "LaneItem") -> float:
        return (self.height + other.height) / 2 + max(self.margin, other.margin)

    def meets(self, other: "LaneItem") -> bool:
        return self.columns.start < other.columns.stop and other.columns.start < self.columns.stop


class Piece(NamedTuple):
    """The part of an edge in the gap after a column. A lane is joined to itself across its gaps."""

    gap: int
    left: LaneItem
    right: LaneItem
    weight: float


class Band(NamedTuple):
    y: float
    height: float


def arrange(
    items: Sequence[LaneItem], pieces: Sequence[Piece], least: Sequence[float], padding: float
) -> list[Band]:
    """Give every item its `y`. `least` has each band's least height, and the first starts at 0."""
    drawing = _Drawing(items, pieces, least, padding)
    tries = max(1, min(_MOST_TRIES, _WORK // max(1, len(items)) ** 2))
    shuffler, found = random.Random(0), []
    for _ in range(tries):
        drawing.sift()
        drawing.settle()
        found.append((drawing.cost(), [list(order) for order in drawing.orders]))
        for order in drawing.orders:
            shuffler.shuffle(order)
    drawing.orders = min(found, key=lambda each: each[0])[1]
    drawing.settle()
    return drawing.bands


def straighten(
    item: LaneItem, wishes: Sequence[tuple[float, float]], band: Band, padding: float
) -> None:
    """Each wish is a y at which one of its edges would be level, and that edge's width."""

    def cost(y: float) -> float:
        return sum(w * (abs(y - wish) + _BEND * (abs(y - wish) > 0.01)) for wish, w in wishes)

    item.y = min([item.y, *(_allowed(item, y, band, padding) for y, _ in wishes)], key=cost)


def _allowed(item: LaneItem, y: float, band: Band, padding: float) -> float:
    """As near to y as its band and its neighbours allow."""
    edge = padding + item.height / 2
    highest = max([band.y + edge, *(other.y + item.apart(other) for other in item.above)])
    lowest = min([band.y + band.height - edge, *(o.y - item.apart(o) for o in item.below)])
    return max(highest, min(y, lowest))


class _Drawing:
    def __init__(
        self,
        items: Sequence[LaneItem],
        pieces: Sequence[Piece],
        least: Sequence[float],
        padding: float,
    ) -> None:
        self.items, self.pieces, self.least, self.padding = items, pieces, least, padding
        self.orders = [[item for item in items if item.band == n] for n in range(len(least))]
        self.bands: list[Band] = []
        self.touching: dict[LaneItem, dict[int, list[Piece]]] = {
            i: defaultdict(list) for i in items
        }
        self.joined: dict[LaneItem, list[tuple[LaneItem, float]]] = {item: [] for item in items}
        for piece in pieces:
            for item in dict.fromkeys([piece.left, piece.right]):
                self.touching[item][piece.gap].append(piece)
            if piece.left is not piece.right:
                self.joined[piece.left].append((piece.right, piece.weight))
                self.joined[piece.right].append((piece.left, piece.weight))

    def sift(self) -> None:
        self._rank()
        for _ in range(_SIFTINGS if len(self.items) < _MANY else 1):
            for order in self.orders:
                for item in list(order):
                    self._sift_one(order, item)

    def _rank(self) -> None:
        for band, order in enumerate(self.orders):
            for place, item in enumerate(order):
                item.rank = band, place

    def _sift_one(self, order: list[LaneItem], item: LaneItem) -> None:
        """Take it from the top to the bottom, one swap at a time, and leave it where it did best."""
        own = order.index(item)
        order.remove(item)
        for place, other in enumerate(order):
            other.rank = item.band, 2 * place + 1
        costs = [0.0]
        for place, other in enumerate(order):
            change = 0.0
            if item.meets(other):
                item.rank = item.band, 2 * place
                change -= self._crossings(item, other)
                item.rank = item.band, 2 * place + 2
                change += self._crossings(item, other)
            costs.append(costs[-1] + change)
        best = min(range(len(costs)), key=lambda place: (round(costs[place], 6), abs(place - own)))
        order.insert(best, item)
        for place, other in enumerate(order):
            other.rank = item.band, place

    def _crossings(self, item: LaneItem, other: LaneItem) -> float:
        """Two lanes that both run through a gap cannot cross in it, so only their ends count."""
        ours, theirs, found = self.touching[item], self.touching[other], 0.0
        for gap in {
            item.columns.start - 1,
            item.columns[-1],
            other.columns.start - 1,
            other.columns[-1],
        }:
            if gap in ours and gap in theirs:
                found += sum(_crossing(a, b) for a in ours[gap] for b in theirs[gap])
        return found

    def settle(self) -> None:
        self._rank()
        self.bands = []
        for order, least in zip(self.orders, self.least, strict=True):
            top = self.bands[-1].y + self.bands[-1].height if self.bands else 0.0
            self.bands.append(self._packed(order, top, least))
        for sweep in range(_SETTLINGS):
            for order, band in zip(self.orders, self.bands, strict=True):
                for item in order[:: 1 if sweep % 2 else -1]:
                    if joined := self.joined[item]:
                        pull = sum(other.y * weight for other, weight in joined)
                        pull /= sum(weight for _, weight in joined)
                        item.y = _allowed(item, pull, band, self.padding)

    def _packed(self, order: list[LaneItem], top: float, least: float) -> Band:
        """Each item starts midway between the highest and the lowest that it could be."""
        columns = defaultdict(list)
        for item in order:
            item.above, item.below = [], []
            for column in item.columns:
                columns[column].append(item)
        pairs = [pair for column in columns.values() for pair in pairwise(column)]
        for upper, lower in dict.fromkeys(pairs):
            upper.below.append(lower)
            lower.above.append(upper)
        over, under = dict[LaneItem, float](), dict[LaneItem, float]()
        for item in order:
            over[item] = max([item.height / 2, *(over[o] + item.apart(o) for o in item.above)])
        for item in reversed(order):
            under[item] = max([item.height / 2, *(under[o] + item.apart(o) for o in item.below)])
        height = max([least, *(over[item] + under[item] + 2 * self.padding for item in order)])
        for item in order:
            item.y = top + (over[item] + height - under[item]) / 2
        return Band(top, height)

    def cost(self) -> float:
        gaps = defaultdict(list)
        for piece in self.pieces:
            gaps[piece.gap].append(piece)
        crossings = sum(_crossing(*pair) for gap in gaps.values() for pair in combinations(gap, 2))
        travel = sum(abs(piece.left.y - piece.right.y) * piece.weight for piece in self.pieces)
        height = sum(band.height for band in self.bands)
        return crossings + _TRAVEL_COST * travel + _HEIGHT_COST * height


def _crossing(a: Piece, b: Piece) -> float:
    if a.left is b.left or a.right is b.right:
        return 0.0
    crossed = (a.left.rank < b.left.rank) != (a.right.rank < b.right.rank)
    return math.sqrt(a.weight * b.weight) if crossed else 0.0
