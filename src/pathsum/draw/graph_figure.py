"""A graph's layout, drawn with matplotlib. A pixel of the layout is a point."""

from importlib import import_module
from typing import Any

from pathsum.draw.graph_layout import graph_layout
from pathsum.draw.marks import Label, Rectangle, Stroke
from pathsum.questions.circuit import FoundCircuit
from pathsum.questions.graph import Graph

# Blue and vermilion stay apart under every common kind of colour blindness.
UP, DOWN, QUIET = "#0072b2", "#c85200", "#5d6672"
_TABS = {"up": "#cfe5f3", "down": "#f8dcc8", "quiet": "#e1e4e8"}
_BAND = "#f3f5f7"
_SIDES = {"start": "left", "middle": "center", "end": "right"}
_HALF_A_CAPITAL = 0.36

_TONES = {"up": UP, "down": DOWN, "quiet": QUIET, "ink": "#14181d"}


def canvas(figure: Any, width: float, height: float) -> Any:
    """Bare axes that fill the figure, in points from its top left."""
    figure.set_layout_engine("none")
    figure.set_size_inches(width / 72, height / 72)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()
    return axes


def draw_graph(figure: Any, result: Graph | FoundCircuit, edges: int | None = None) -> str:
    layout = graph_layout(result, edges)
    axes = canvas(figure, layout["width"], layout["height"])
    for band in layout["bands"]:
        _rectangle(axes, band, facecolor=_BAND, linewidth=0)
    # The widest go first, so that they hide no thin one.
    for edge in layout["edges"]:
        _stroke(axes, edge["stroke"])
    for node in layout["nodes"]:
        tone = node["box"]["tone"]
        for stub in node["stubs"]:
            _stroke(axes, stub)
        _rectangle(axes, node["box"], facecolor="white", linewidth=0)
        for tab in node["tabs"]:
            _rectangle(axes, tab, facecolor=_TABS[tone], edgecolor=_TONES[tone], linewidth=0.5)
        dashes = (0, (3, 1.5)) if tone == "down" else "-"
        _rectangle(
            axes, node["box"], fill=False, edgecolor=_TONES[tone], linewidth=1, linestyle=dashes
        )
    for stroke in layout["key"]["strokes"]:
        _stroke(axes, stroke)
    for tab in layout["key"]["tabs"]:
        _rectangle(axes, tab, facecolor=_TABS["quiet"], edgecolor=QUIET, linewidth=0.5)
    for owner in (layout, *layout["nodes"], layout["key"]):
        for label in owner["labels"]:
            _label(axes, label)
    return layout["summary"]


def _rectangle(axes: Any, box: Rectangle, **style: Any) -> None:
    patches = import_module("matplotlib.patches")
    axes.add_artist(patches.Rectangle((box["x"], box["y"]), box["width"], box["height"], **style))


def _stroke(axes: Any, stroke: Stroke) -> None:
    patches, path = import_module("matplotlib.patches"), import_module("matplotlib.path").Path
    codes = [path.MOVETO, *[path.CURVE4] * (len(stroke["curve"]) - 1)]
    curve, colour = path(stroke["curve"], codes), _TONES[stroke["tone"]]
    style: dict[str, Any] = {"fill": False, "capstyle": "butt", "snap": False}
    if stroke["dash"]:  # matplotlib counts dashes in line widths.
        style["linestyle"] = 0, [length / stroke["width"] for length in stroke["dash"]]
    alpha = 0.35 if stroke["faint"] else 0.85
    axes.add_artist(
        patches.PathPatch(curve, color=colour, linewidth=stroke["width"], alpha=alpha, **style)
    )
    if stroke["arrow"]:
        axes.add_artist(patches.Polygon(stroke["arrow"], facecolor=colour, linewidth=0))


def _label(axes: Any, label: Label) -> None:
    axes.text(
        label["x"],
        label["y"] + _HALF_A_CAPITAL * label["size"],
        label["text"],
        size=label["size"],
        color=_TONES[label["tone"]],
        weight="bold" if label["bold"] else "normal",
        ha=_SIDES[label["anchor"]],
    )
