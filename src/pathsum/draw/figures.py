"""Figures for papers, from plain data. matplotlib is an extra, and its global state is left alone."""

import textwrap
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pathsum.draw.marks import (
    DOWN,
    QUIET,
    TONES,
    UP,
    Picture,
    Rectangle,
    Stroke,
    TextMark,
    lines_of,
    tone_of,
)
from pathsum.errors import need_extra
from pathsum.text import visible

_MARGIN, _LEADING = 6, 1.35
_LABEL, _LABEL_LINES = 48, 4
_SIDES = {"start": "left", "middle": "center", "end": "right"}
_HALF_A_CAPITAL = 0.36

GridCell = tuple[int, int]  # a row and a column


@dataclass(frozen=True, kw_only=True)
class Chart:
    """`remark` ends the caption. It says what the chart shows, and what it leaves out."""

    remark: str = ""

    def draw(self, figure: Any) -> None:
        raise NotImplementedError


def figure_of(chart: Chart, caption: Sequence[str], *, captioned: bool) -> Any:
    """The figure's label is its caption, whether or not that is drawn."""
    need_extra("matplotlib", "figures", "Drawing a figure")
    figure = import_module("matplotlib.figure").Figure(layout="constrained")
    chart.draw(figure)
    lines = [*caption, visible(chart.remark)] if chart.remark else caption
    figure.set_label("\n".join(lines))
    if captioned:
        _add_caption(figure, lines)
    for text in figure.findobj(import_module("matplotlib.text").Text):
        text.set_parse_math(False)  # A token may hold dollar signs.
    return figure


def save_figure(figure: Any, file: Path, suffix: str) -> None:
    about = {"Subject" if suffix == ".pdf" else "Description": figure.get_label()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(file, dpi=150, metadata=about)


def _add_caption(figure: Any, caption: Sequence[str]) -> None:
    """Under the figure, which grows to make room. Its type is to scale with the figure's width."""
    width, height = figure.get_size_inches() * 72
    size = min(10.5, max(7.0, width / 62))
    lines = [line for text in caption for line in lines_of(text, size, width - 2 * _MARGIN)]
    room = len(lines) * size * _LEADING + 2 * _MARGIN
    figure.set_size_inches(width / 72, (height + room) / 72)
    above = (0, room / (height + room), 1, height / (height + room))
    if figure.get_constrained_layout():
        figure.get_layout_engine().set(rect=above)
    else:
        figure.axes[0].set_position(above)
    for n, line in enumerate(reversed(lines)):
        y = _MARGIN + (n + 0.25) * size * _LEADING
        figure.text(_MARGIN / width, y / (height + room), line, size=size, color=QUIET)


class Bar(NamedTuple):
    label: str
    value: float
    interval: Sequence[float] | None


@dataclass(frozen=True, kw_only=True)
class Bars(Chart):
    bars: Sequence[Bar]
    measure: str
    row_kind: str
    interval_name: str

    def draw(self, figure: Any) -> None:
        labels, values = [_folded(bar.label) for bar in self.bars], [bar.value for bar in self.bars]
        lines = max((label.count("\n") + 1 for label in labels), default=1)
        figure.set_size_inches(6.5, 1.2 + (0.08 + 0.16 * lines) * len(values))
        axes = _open_axes(figure, self.measure, self.row_kind)
        drawn = axes.barh(range(len(values)), values, color=[TONES[tone_of(v)] for v in values])
        key = {
            "above zero" if value >= 0 else "below zero": bar
            for bar, value in zip(drawn, values, strict=True)
        }
        if spread := [(n, *bar.interval) for n, bar in enumerate(self.bars) if bar.interval]:
            ends = zip(*spread, strict=True)
            key[self.interval_name] = axes.hlines(*ends, color="black", linewidth=1.2)
        axes.set_yticks(range(len(values)), labels)
        axes.invert_yaxis()
        axes.axvline(0, color="black", linewidth=0.8)
        figure.legend(
            key.values(), key, frameon=False, fontsize=8, ncols=3, loc="outside upper right"
        )


class Axis(NamedTuple):
    name: str
    labels: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class HeatMap(Chart):
    """A cell that has no value is grey, so that it is not taken for zero."""

    values: Mapping[GridCell, float]
    rows: Axis
    columns: Axis
    measure: str
    dotted: Sequence[GridCell]
    ruled_column: int | None = None  # has a line before it

    def draw(self, figure: Any) -> None:
        height, width = len(self.rows.labels), len(self.columns.labels)
        grid, turned = _grid(self.values, height, width), max(map(len, self.columns.labels)) > 3
        figure.set_size_inches(2 + 0.3 * max(width, 10), 1.2 + turned + 0.25 * max(height, 6))
        axes = figure.add_subplot(xlabel=self.columns.name, ylabel=self.rows.name)
        axes.set_facecolor("#d9dce0")
        colours = import_module("matplotlib.colors").LinearSegmentedColormap
        scale, largest = colours.from_list("", [DOWN, "white", UP]), np.nanmax(abs(grid)) or 1
        image = axes.imshow(grid, cmap=scale, vmin=-largest, vmax=largest, aspect="auto")
        figure.colorbar(image, label=self.measure)
        axes.set_xticks(range(width), self.columns.labels, rotation=90 if turned else 0)
        axes.set_yticks(range(height), self.rows.labels)
        if self.ruled_column is not None:
            axes.axvline(self.ruled_column - 0.5, color="black", linewidth=0.8)
        axes.scatter([x for _, x in self.dotted], [y for y, _ in self.dotted], 3, QUIET)


@dataclass(frozen=True, kw_only=True)
class Panels(Chart):
    """Heat maps by their titles, side by side and to one scale from zero up."""

    panels: Mapping[str, Mapping[GridCell, float]]
    rows: Axis
    columns: Axis
    measure: str

    def draw(self, figure: Any) -> None:
        figure.set_size_inches(1 + 4 * len(self.panels), 4.2)
        top = max(1e-9, *(max(values.values()) for values in self.panels.values()))
        (row,) = figure.subplots(1, len(self.panels), squeeze=False)
        for axes, (title, values) in zip(row, self.panels.items(), strict=True):
            grid = _grid(values, len(self.rows.labels), len(self.columns.labels))
            image = axes.imshow(grid, cmap="Blues", vmin=0, vmax=top, interpolation="nearest")
            axes.set(title=title, xlabel=self.columns.name, ylabel=self.rows.name)
            axes.set_xticks(*_some_ticks(self.columns.labels), rotation=90, size=7)
            axes.set_yticks(*_some_ticks(self.rows.labels), size=7)
        figure.colorbar(image, label=self.measure)


class Series(NamedTuple):
    """A value that is NaN leaves a gap."""

    label: str
    values: Sequence[float]
    intervals: Sequence[Sequence[float] | None] = ()


@dataclass(frozen=True, kw_only=True)
class Curves(Chart):
    series: Sequence[Series]
    along: Axis
    measure: str
    reference: tuple[str, float] | None = None  # a level line, and its name

    def draw(self, figure: Any) -> None:
        axes = _open_axes(figure, self.along.name, self.measure)
        steps = range(len(self.along.labels))
        for name, values, intervals in self.series:
            (line,) = axes.plot(values, "o-", label=_folded(name))
            if intervals:
                ends = np.array([interval or [np.nan] * 2 for interval in intervals]).T
                axes.fill_between(steps, *ends, color=line.get_color(), alpha=0.15, linewidth=0)
                axes.vlines(
                    steps, *ends, color=line.get_color(), alpha=0.4
                )  # One point has no band.
        if self.reference:
            name, value = self.reference
            axes.axhline(value, color=QUIET, linestyle="--", label=name)
        axes.set_xticks(steps, list(map(visible, self.along.labels)))
        axes.legend(frameon=False)


def _open_axes(figure: Any, across: str, up: str) -> Any:
    axes = figure.add_subplot(xlabel=across, ylabel=up)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _folded(text: str) -> str:
    return textwrap.fill(text, _LABEL, max_lines=_LABEL_LINES, placeholder=" …") or text


def _grid(values: Mapping[GridCell, float], height: int, width: int) -> Any:
    grid = np.full((height, width), np.nan)
    for cell, value in values.items():
        grid[cell] = value
    return grid


def _some_ticks(labels: Sequence[str]) -> tuple[range, Sequence[str]]:
    step = max(1, len(labels) // 12)
    return range(0, len(labels), step), labels[::step]


@dataclass(frozen=True, kw_only=True)
class Painting(Chart):
    """The marks of a graph or of ribbons. A pixel of theirs is a point."""

    picture: Picture

    @classmethod
    def of(cls, picture: Picture) -> "Painting":
        return cls(picture=picture, remark=picture["summary"])

    def draw(self, figure: Any) -> None:
        picture = self.picture
        width, height = picture["width"], picture["height"]
        figure.set_layout_engine("none")
        figure.set_size_inches(width / 72, height / 72)
        axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
        axes.set_axis_off()
        for part in (picture["background"], *picture["edges"], *picture["nodes"]):
            for line in part["strokes"]:
                _paint_stroke(axes, line)
            for rectangle in part["rectangles"]:
                _paint_rectangle(axes, rectangle)
            for text in part["labels"]:
                _paint_label(axes, text)


def _paint_stroke(axes: Any, mark: Stroke) -> None:
    patches, path = import_module("matplotlib.patches"), import_module("matplotlib.path").Path
    codes = [path.MOVETO, *[path.CURVE4] * (len(mark["curve"]) - 1)]
    colour = TONES[mark["tone"]]
    line = patches.PathPatch(
        path(mark["curve"], codes),
        color=colour,
        alpha=mark["opacity"],
        fill=False,
        capstyle="butt",
        snap=False,
        **_line_style(mark["width"], mark["dash"]),
    )
    axes.add_artist(line)
    if mark["arrow"]:
        axes.add_artist(patches.Polygon(mark["arrow"], facecolor=colour, linewidth=0))


def _paint_rectangle(axes: Any, mark: Rectangle) -> None:
    rectangle = import_module("matplotlib.patches").Rectangle(
        (mark["x"], mark["y"]),
        mark["width"],
        mark["height"],
        facecolor=(TONES[mark["fill"]], mark["opacity"]),
        edgecolor=TONES[mark["tone"]],
        **_line_style(mark["line"], mark["dash"]),
    )
    axes.add_artist(rectangle)


def _line_style(width: float, dash: Sequence[float]) -> dict[str, Any]:
    """matplotlib counts dashes in line widths."""
    style = (0, [length / width for length in dash]) if dash else "-"
    return {"linewidth": width, "linestyle": style}


def _paint_label(axes: Any, mark: TextMark) -> None:
    text = axes.text(
        mark["x"],
        mark["y"] + _HALF_A_CAPITAL * mark["size"],
        mark["text"],
        size=mark["size"],
        color=TONES[mark["tone"]],
        weight="bold" if mark["bold"] else "normal",
        ha=_SIDES[mark["anchor"]],
    )
    if mark["halo"]:
        effects = import_module("matplotlib.patheffects")
        text.set_path_effects([effects.withStroke(linewidth=3, foreground=TONES["paper"])])
