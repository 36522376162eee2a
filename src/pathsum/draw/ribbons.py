"""Where everything goes in the picture of ribbons, in pixels. The page and the figures both draw this.

Tokens are down the left, layers run to the right, and the target is at the far end. Each step has
a lane of its own within its token's band, so that a ribbon leaving one never crosses another.
At the far end, the ribbons for the target arrive above those against it, and their sum is to scale.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from importlib import import_module
from itertools import pairwise
from typing import Any

import numpy as np

from pathsum.draw.graph_figure import DOWN, QUIET, UP, canvas
from pathsum.model.units import TOKEN, Node, Path
from pathsum.questions.largest import Top
from pathsum.text import plural, quote

WIDTH, HEIGHT = 920, 500  # The picture is larger only if its labels need the room.
_LEFT, _RIGHT, _TOP = 150, 136, 30
_LANE, _GAP, _LINE = 12, 3, 15
_COLUMN, _LAST_COLUMN, _LETTER = 28, 80, 7
_SUM = 71  # from the ribbons' ends to the bar of their sum
_END = 30  # the least height of each end's label
_ALL_TOKENS_UP_TO = 20
_LONGEST_LABEL = 16
_KEY = 24


def ribbon_layout(paths: Top, words: Sequence[str]) -> dict[str, Any]:
    """`words` are the tokens as they are shown. The unlisted rest is drawn to the same scale."""
    routes = [_route(path._item) for path in paths]
    rest = paths.matched - sum(path.value for path in paths)
    loads: dict[Node, float] = defaultdict(float)
    for path, route in zip(paths, routes, strict=True):
        for stop in route:
            loads[stop] += abs(path.value)
    direct = {route[0].position for route in routes if len(route) == 1}
    # In a contrast, most tokens are on no path.
    every_token = len(words) <= _ALL_TOKENS_UP_TO and not paths.contrast
    drawn = sum(abs(path.value) for path in paths)
    scale = 0.6 * HEIGHT / (drawn + abs(rest) or 1)
    least_scale = scale / 3
    while True:
        tops, bands, bottom = _lanes(loads, words, scale, direct, every_token=every_token)
        if bottom + max(abs(rest) * scale, _LINE) + 20 <= HEIGHT or scale < least_scale:
            break
        scale *= 0.95
    if bottom > HEIGHT:
        tops, bands, bottom = _lanes(loads, words, scale, direct, every_token=False)
    bottom = max(bottom, _TOP + _END + max(drawn * scale, _END) + _GAP)

    columns = sorted({unit.depth for unit, _ in loads if unit != TOKEN})
    step, right = _spacing(len(columns), [str(stop.unit) for stop in loads])
    column_xs = {depth: _LEFT + step * n for n, depth in enumerate([TOKEN.depth, *columns])}
    xs = {stop: column_xs[stop.unit.depth] for stop in loads}
    widths = [abs(path.value) * scale for path in paths]
    points: list[list[list[float]]] = [[[0.0, 0.0] for _ in route] for route in routes]
    filled = dict(tops)
    # Ribbons leave each stop in the order of where they go next, so that they do not twist.
    onward = [[*(tops[stop] for stop in route), math.inf] for route in routes]
    for index in sorted(range(len(paths)), key=onward.__getitem__):
        for point, stop in zip(points[index], routes[index], strict=True):
            point[:] = xs[stop], filled[stop] + widths[index] / 2
            filled[stop] += widths[index]
    rest_width = abs(rest) * scale
    rest_y = bottom + 10 + max(rest_width, _LINE) / 2
    ends = _ends([path.value for path in paths], scale, bottom)
    for index in sorted(range(len(paths)), key=lambda n: points[n][-1][1]):
        end = ends[1] if paths[index].value < 0 else ends[0]
        points[index].append([right, end["y"] + end["height"] + widths[index] / 2])
        end["height"] += widths[index]
    sum_height = abs(paths.matched) * scale
    sea_top, sea_bottom = ends[0]["y"], rest_y + rest_width / 2
    return {
        "width": right + _RIGHT,
        "height": rest_y + max(rest_width, _END) / 2 + 10,
        "left": _LEFT,
        "bands": bands,
        "columns": [
            {"x": _LEFT + step * (n + 1), "label": f"{'M' if mlp else 'L'}{layer}"}
            for n, (layer, mlp) in enumerate(columns)
        ],
        "stops": [
            {
                "name": str(stop.unit),
                "position": stop.position,
                "x": xs[stop],
                "y": tops[stop],
                "height": load * scale,
            }
            for stop, load in loads.items()
        ],
        "ribbons": [
            {"points": route, "width": width, "value": path.value}
            for route, width, path in zip(points, widths, paths, strict=True)
        ],
        "rest": {"y": rest_y, "width": rest_width, "value": rest},
        "sea": {"x": right, "y": sea_top, "height": sea_bottom - sea_top},
        "ends": [end for end in ends if end["value"]],
        "sum": {
            "x": right + _SUM,
            "y": (sea_top + sea_bottom - sum_height) / 2,
            "height": sum_height,
            "value": paths.matched,
        },
    }


def _spacing(columns: int, names: Sequence[str]) -> tuple[float, float]:
    """The step between columns, and where the ribbons end: after any name in the last column."""
    last = max([_LAST_COLUMN, *(_LETTER * len(name) for name in names)])
    room = WIDTH - _LEFT - _RIGHT
    step = max(_COLUMN, min(room / (columns + 1), (room - last) / (columns or 1)))
    return step, _LEFT + max(room, step * columns + last)


def _ends(values: Sequence[float], scale: float, bottom: float) -> list[dict[str, Any]]:
    """Where the ribbons for the target arrive, and those against it. Each is still empty."""
    ends = []
    for label, sign in (("against", -1), ("for", 1)):
        value = sum(value for value in values if value * sign > 0)
        height = abs(value) * scale
        room = max(height + _GAP, _END) if value else 0
        ends.append(
            {"label": label, "value": value, "y": bottom - (room + height) / 2, "height": 0}
        )
        bottom -= room
    return ends[::-1]


def _route(path: Path) -> list[Node]:
    source, *steps = path
    # An MLP that is a source keeps its own place. Every other source is the token.
    return [source if source.unit.layer >= 0 else Node(TOKEN, source.position), *steps]


def _lanes(
    loads: dict[Node, float],
    words: Sequence[str],
    scale: float,
    direct: set[int],
    *,
    every_token: bool,
) -> tuple[dict[Node, float], list[dict[str, Any]], float]:
    """The top of each stop, the band of each token, and where the bands end."""
    at: dict[int, list[Node]] = defaultdict(list)
    for stop in loads:
        at[stop.position].append(stop)
    tops: dict[Node, float] = {}
    bands: list[dict[str, Any]] = []
    y: float = _TOP
    for position, word in enumerate(words):
        if not at[position] and not every_token:
            if not bands or bands[-1]["position"] is not None:
                bands.append({"position": None, "label": "⋮", "y": y, "height": _LINE - 4})
                y += _LINE - 4
            continue
        # Later layers go on top, as their ribbons come in over the earlier ones.
        steps = [stop for stop in at[position] if stop.unit != TOKEN]
        steps = sorted(steps, key=lambda stop: stop.unit.depth)[::-1]
        heights = [max(loads[stop] * scale + _GAP, _LANE) for stop in steps]
        source = loads.get(Node(TOKEN, position), 0.0) * scale
        # A direct path runs the whole width, so its token takes a lane below the steps.
        below = source + _GAP if position in direct else 0
        height = max(_LINE, source + _GAP, sum(heights) + below)
        tops[Node(TOKEN, position)] = y + (height - below if below else (height - source) / 2)
        lane = y + (height - below - sum(heights)) / 2
        for stop, lane_height in zip(steps, heights, strict=True):
            tops[stop] = lane + (lane_height - loads[stop] * scale) / 2
            lane += lane_height
        label = word if len(word) <= _LONGEST_LABEL else word[: _LONGEST_LABEL - 1] + "…"
        bands.append({"position": position, "label": label, "y": y, "height": height})
        y += height
    return tops, bands, y


def draw_ribbons(figure: Any, result: Top) -> str:
    layout = ribbon_layout(result, list(map(quote, result.tokens)))
    axes = canvas(figure, layout["width"], layout["height"] + _KEY)
    left, sea, others = layout["left"], layout["sea"], layout["rest"]

    def box(x: float, y: float, width: float, height: float, colour: str, **more: Any) -> None:
        axes.fill_between([x, x + width], y, y + height, color=colour, linewidth=0, **more)

    def text(x: float, y: float, words: str, side: str = "left", **more: Any) -> None:
        axes.text(x, y, words, ha=side, va="center", **{"size": 12} | more)

    for index, band in enumerate(layout["bands"]):
        box(0, band["y"], sea["x"], band["height"], "white" if index % 2 else "#f4f6f8")
        text(left - 8, band["y"] + band["height"] / 2, band["label"], "right")
        if band["position"] is not None:
            text(4, band["y"] + band["height"] / 2, str(band["position"]), color=QUIET, size=10)
    text(4, 16, "token", color=QUIET)
    text(left - 8, 16, "layer", "right", color=QUIET)
    for column in layout["columns"]:
        text(column["x"], 16, column["label"], "center", color=QUIET)
    for ribbon in layout["ribbons"]:
        colour = UP if ribbon["value"] > 0 else DOWN
        style = {"linewidth": ribbon["width"], "alpha": 0.55, "solid_capstyle": "butt"}
        axes.plot(*_curve(ribbon["points"]), color=colour, **style)
    halo = [import_module("matplotlib.patheffects").withStroke(linewidth=3, foreground="white")]
    for stop in layout["stops"]:
        box(stop["x"] - 2, stop["y"], 4, max(stop["height"], 1), "black", zorder=3)
        if stop["name"] != "token":
            middle = stop["y"] + stop["height"] / 2
            text(stop["x"] + 5, middle, stop["name"], size=11, path_effects=halo)
    top = others["y"] - others["width"] / 2
    box(left, top, sea["x"] - left, others["width"], QUIET, alpha=0.25)
    text(left - 8, others["y"], "paths not drawn", "right")
    rest = {"y": top, "height": others["width"], "value": others["value"], "label": "not drawn"}
    ends = [(end | {"x": sea["x"]}, UP if end["value"] > 0 else DOWN) for end in layout["ends"]]
    ends += [(rest | {"x": sea["x"]}, QUIET), (layout["sum"] | {"label": "sum"}, "black")]
    for end, colour in ends:
        box(end["x"], end["y"], 5, max(end["height"], 1), colour, zorder=3)
        words = f"{end['label']}\n{end['value']:+.3f}"
        text(end["x"] + 8, end["y"] + end["height"] / 2, words, size=10.5)
    y = layout["height"] + _KEY / 2
    for x, colour, words in ((4, UP, "for the target"), (140, DOWN, "against it")):
        box(x, y - 4, 24, 8, colour, alpha=0.55)
        text(x + 29, y, words, size=10.5)
    return f"The {plural(len(result), 'largest path')}. A ribbon's width is the size of its value."


def _curve(points: Sequence[Sequence[float]]) -> tuple[Any, Any]:
    """The page's curve: level at each point, with one bend each way between."""
    t = np.linspace(0, 1, 60)
    along, across = 1.5 * t - 1.5 * t**2 + t**3, 3 * t**2 - 2 * t**3
    pieces = [
        (a[0] + (b[0] - a[0]) * along, a[1] + (b[1] - a[1]) * across) for a, b in pairwise(points)
    ]
    return np.concatenate([x for x, _ in pieces]), np.concatenate([y for _, y in pieces])
