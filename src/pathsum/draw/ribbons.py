"""Where everything goes in the picture of ribbons, in pixels. The page and the figures both draw this.

Tokens are down the left, layers run to the right, and the target is at the far end. Each step has
a lane of its own within its token's band, so that a ribbon leaving one never crosses another.
At the far end, the ribbons for the target arrive above those against it, and their sum is to scale.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, cast

from pathsum.draw.diagram import Depth, TokenLine
from pathsum.draw.marks import (
    Legend,
    Marks,
    Picture,
    Point,
    Rectangle,
    TextMark,
    fitted,
    label,
    level,
    marks,
    patch,
    ribbon,
    tone_of,
    typeset,
)
from pathsum.text import places_for, plural

_WIDTH, _HEIGHT = 920, 500  # The picture is larger only if its labels need the room.
_LEFT, _RIGHT, _TOP = 150, 136, 30
_LANE, _GAP, _LINE = 12, 3, 15
_COLUMN, _LAST_COLUMN, _LETTER = 28, 80, 7
_SUM = 71  # from the ribbons' ends to the bar of their sum
_END = 30  # the least height of each end's label
_WORD, _SMALL, _WORD_ROOM = 12, 11, 112
_OPACITY, _REST_OPACITY, _THINNEST = 0.6, 0.25, 1
_AT_THE_TOKEN: Depth = (-1, 0)


class Stop(NamedTuple):
    """A step of a path. With no name, it is the token that the path starts at."""

    position: int
    name: str = ""
    depth: Depth = _AT_THE_TOKEN


class Ribbon(NamedTuple):
    name: str
    value: float
    stops: list[Stop]


class RibbonDiagram(NamedTuple):
    """`total` has the paths that are not drawn too, and `of` says what it is part of."""

    ribbons: list[Ribbon]
    tokens: list[TokenLine]
    total: float
    of: str
    every_token: bool  # whether tokens on no ribbon are shown, if there is room


class _Band(NamedTuple):
    """With no token, it stands for a stretch that is left out."""

    token: TokenLine | None
    y: float
    height: float


def ribbon_layout(diagram: RibbonDiagram) -> Picture:
    """The edges are the ribbons, in their order. The nodes are the steps and the tokens."""
    return _Weaver(diagram).drawn()


class _Weaver:
    def __init__(self, diagram: RibbonDiagram) -> None:
        self.diagram, self.ribbons = diagram, diagram.ribbons
        self.rest = diagram.total - sum(each.value for each in self.ribbons)
        self.digits = places_for([diagram.total, *(each.value for each in self.ribbons)])
        self.loads: dict[Stop, float] = defaultdict(float)
        for each in self.ribbons:
            for stop in each.stops:
                self.loads[stop] += abs(each.value)
        self._place_down()
        self._place_across()

    def _place_down(self) -> None:
        drawn = sum(abs(each.value) for each in self.ribbons)
        self.scale = 0.6 * _HEIGHT / (drawn + abs(self.rest) or 1)
        least_scale = self.scale / 3
        while True:
            bottom = self._lay_bands(every_token=self.diagram.every_token)
            fits = bottom + max(abs(self.rest) * self.scale, _LINE) + 20 <= _HEIGHT
            if fits or self.scale < least_scale:
                break
            self.scale *= 0.95
        if bottom > _HEIGHT:
            bottom = self._lay_bands(every_token=False)
        self.bottom = max(bottom, _TOP + _END + max(drawn * self.scale, _END) + _GAP)

    def _lay_bands(self, *, every_token: bool) -> float:
        """Find the top of each stop and the band of each token, and say where the bands end."""
        at: dict[int, list[Stop]] = defaultdict(list)
        for stop in self.loads:
            at[stop.position].append(stop)
        direct = {each.stops[0].position for each in self.ribbons if len(each.stops) == 1}
        self.tops: dict[Stop, float] = {}
        self.bands: list[_Band] = []
        y: float = _TOP
        for token in self.diagram.tokens:
            position = cast(int, token.position)
            if not at[position] and not every_token:
                if not self.bands or self.bands[-1].token:
                    self.bands.append(_Band(None, y, _LINE - 4))
                    y += _LINE - 4
                continue
            # Later layers go on top, as their ribbons come in over the earlier ones.
            steps = sorted((s for s in at[position] if s.name), key=lambda stop: stop.depth)[::-1]
            heights = [max(self._height(stop) + _GAP, _LANE) for stop in steps]
            source = self._height(Stop(position))
            # A direct path runs the whole width, so its token takes a lane below the steps.
            below = source + _GAP if position in direct else 0
            height = max(_LINE * (2 if token.remark else 1), source + _GAP, sum(heights) + below)
            self.tops[Stop(position)] = y + (height - below if below else (height - source) / 2)
            lane = y + (height - below - sum(heights)) / 2
            for stop, lane_height in zip(steps, heights, strict=True):
                self.tops[stop] = lane + (lane_height - self._height(stop)) / 2
                lane += lane_height
            self.bands.append(_Band(token, y, height))
            y += height
        return y

    def _height(self, stop: Stop) -> float:
        return self.loads.get(stop, 0.0) * self.scale

    def _place_across(self) -> None:
        """The ribbons end after any name in the last column."""
        depths = sorted({stop.depth for stop in self.loads if stop.name})
        last = max([_LAST_COLUMN, *(_LETTER * len(stop.name) for stop in self.loads)])
        room = _WIDTH - _LEFT - _RIGHT
        step = max(_COLUMN, min(room / (len(depths) + 1), (room - last) / (len(depths) or 1)))
        self.xs = {depth: _LEFT + step * n for n, depth in enumerate([_AT_THE_TOKEN, *depths])}
        self.right = _LEFT + max(room, step * len(depths) + last)

    def drawn(self) -> Picture:
        scale, right, total = self.scale, self.right, self.diagram.total
        ends = self._ends()
        rest = abs(self.rest) * scale
        rest_top = self.bottom + 10 + (max(rest, _LINE) - rest) / 2
        sum_top = (ends["up"][1] + rest_top + rest - abs(total) * scale) / 2
        bars = [
            self._bar(right, top, value, "for" if tone == "up" else "against", tone)
            for tone, (value, top) in ends.items()
            if value
        ]
        bars.append(self._bar(right, rest_top, self.rest, "not drawn", "quiet"))
        bars.append(self._bar(right + _SUM, sum_top, total, "sum", "ink"))
        striped = [band for band in self.bands if band.token][::2]
        rectangles = [patch(0, band.y, right, band.height, "band") for band in striped]
        rectangles.append(patch(_LEFT, rest_top, right - _LEFT, rest, "quiet", _REST_OPACITY))
        rectangles += [rectangle for bar in bars for rectangle in bar["rectangles"]]
        labels = [*self._axis_labels(), *(text for bar in bars for text in bar["labels"])]
        labels.append(label(_LEFT - 8, rest_top + rest / 2, "paths not drawn", _WORD, "end"))
        legend = self._legend(rest_top + (rest + max(rest, _END)) / 2 + 20)
        count = plural(len(self.ribbons), "largest path")
        return Picture(
            width=round(right + _RIGHT, 2),
            height=round(legend.y + 12, 2),
            summary=f"The {count}. A ribbon's width is the size of its value.",
            background=legend.beside(rectangles, labels),
            edges=list(self._edges({tone: top for tone, (_, top) in ends.items()})),
            nodes=[*(self._step(stop) for stop in self.loads if stop.name), *self._tokens()],
        )

    def _ends(self) -> dict[str, tuple[float, float]]:
        """The sum of the ribbons for the target and of those against it, and the top of each."""
        ends, bottom = {}, self.bottom
        for tone in ("down", "up"):
            value = sum(each.value for each in self.ribbons if tone_of(each.value) == tone)
            height = abs(value) * self.scale
            room = max(height + _GAP, _END) if value else 0
            ends[tone] = value, bottom - (room + height) / 2
            bottom -= room
        return ends

    def _edges(self, ends: dict[str, float]) -> Iterator[dict[str, Any]]:
        ribbons, filled = self.ribbons, dict(self.tops)
        widths = [abs(each.value) * self.scale for each in ribbons]
        points: list[list[Point]] = [[] for _ in ribbons]
        # Ribbons leave each stop in the order of where they go next, so that they do not twist.
        onward = [[*(self.tops[stop] for stop in each.stops), math.inf] for each in ribbons]
        for n in sorted(range(len(ribbons)), key=onward.__getitem__):
            for stop in ribbons[n].stops:
                points[n].append((self.xs[stop.depth], filled[stop] + widths[n] / 2))
                filled[stop] += widths[n]
        for n in sorted(range(len(ribbons)), key=lambda n: points[n][-1][1]):
            tone = tone_of(ribbons[n].value)
            points[n].append((self.right, ends[tone] + widths[n] / 2))
            ends[tone] += widths[n]
        for (name, value, _), own, width in zip(ribbons, points, widths, strict=True):
            line = ribbon(_curve(own), max(width, _THINNEST), tone_of(value), _OPACITY)
            yield {"name": name, "value": value, **marks([line])}

    def _post(self, stop: Stop) -> Rectangle:
        return patch(self.xs[stop.depth] - 2, self.tops[stop], 4, max(self._height(stop), 1), "ink")

    def _step(self, stop: Stop) -> dict[str, Any]:
        y = self.tops[stop] + self._height(stop) / 2
        name = label(self.xs[stop.depth] + 5, y, stop.name, _SMALL, halo=True)
        return {
            "name": stop.name,
            "position": stop.position,
            **marks([], [self._post(stop)], [name]),
        }

    def _tokens(self) -> Iterator[dict[str, Any]]:
        for token, top, height in self.bands:
            if token is None:
                continue
            y = top + height / 2 - (7 if token.remark else 0)
            word = fitted(token.word or "", _WORD, _WORD_ROOM)
            labels = [label(_LEFT - 8, y, word, _WORD, "end")]
            if token.remark:
                remark = fitted(token.remark, _SMALL, _WORD_ROOM)
                labels.append(label(_LEFT - 8, y + 14, remark, _SMALL, "end", "quiet"))
            stop = Stop(cast(int, token.position))
            posts = [self._post(stop)] if stop in self.loads else []
            yield {"name": stop.name, "position": stop.position, **marks([], posts, labels)}

    def _axis_labels(self) -> Iterator[TextMark]:
        yield label(4, 16, "token", _SMALL, tone="quiet")
        yield label(_LEFT - 8, 16, "layer", _SMALL, "end", "quiet")
        for (layer, is_mlp), x in list(self.xs.items())[1:]:
            if layer >= 0:  # `length` enters at every layer.
                yield label(x, 16, f"{'M' if is_mlp else 'L'}{layer}", _SMALL, "middle", "quiet")
        for token, top, height in self.bands:
            if token:
                yield label(4, top + height / 2, str(token.position), _SMALL, tone="quiet")
            else:
                yield label(_LEFT - 8, top + height / 2, "⋮", _WORD, "end")

    def _bar(self, x: float, top: float, value: float, name: str, tone: str) -> Marks:
        height = abs(value) * self.scale
        y = top + height / 2
        labels = [
            label(x + 10, y - 7, name, _SMALL, tone="quiet"),
            label(x + 10, y + 7, typeset(value, self.digits), _WORD, bold=tone == "ink"),
        ]
        return marks([], [patch(x, top, 6, max(height, 1), tone)], labels)

    def _legend(self, y: float) -> Legend:
        legend = Legend(y, self.right + _RIGHT)
        for tone, opacity, words in (
            ("up", _OPACITY, f"for: raises the {self.diagram.of}"),
            ("down", _OPACITY, "against: lowers it"),
            ("quiet", _REST_OPACITY, "the sum of the paths not drawn"),
        ):
            curve = level(legend.entry(24, words), 24)
            legend.marks["strokes"].append(ribbon(curve, 8, tone, opacity))
        return legend


def _curve(points: Sequence[Point]) -> list[Point]:
    """Level at each point, with one bend each way between."""
    curve = [points[0]]
    for (x, y), (next_x, next_y) in pairwise(points):
        middle = (x + next_x) / 2
        curve += [(middle, y), (middle, next_y), (next_x, next_y)]
    return curve
