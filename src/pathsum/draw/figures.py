"""Results as figures for papers. matplotlib is an extra, and its global state is left alone."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any, NamedTuple

from pathsum.draw import charts
from pathsum.draw.captions import caption_of
from pathsum.draw.graph_figure import QUIET, draw_graph
from pathsum.draw.graph_layout import MOST_EDGES
from pathsum.draw.marks import lines_of
from pathsum.draw.ribbons import draw_ribbons
from pathsum.errors import PathsumError, check_choice, check_count, need_extra
from pathsum.questions.circuit import FoundCircuit
from pathsum.questions.graph import Graph
from pathsum.questions.heads import Composition
from pathsum.questions.importance import Importance
from pathsum.questions.largest import Top
from pathsum.questions.means import Revisions
from pathsum.questions.members import MemberSplit
from pathsum.questions.patch import Patches
from pathsum.questions.result import Result
from pathsum.text import visible

_FEWEST_FOR_A_GRID = 21
_MARGIN, _LEADING = 6, 1.35
_MOST = {"edges": MOST_EDGES, "top": 200}


class _Kind(NamedTuple):
    """`draw` takes a figure, the result and any option, and gives a line for the caption."""

    suits: bool
    draw: Callable[..., str]
    option: str = ""


def draw(result: Result, kind: str | None, options: Mapping[str, Any]) -> Any:
    """The first kind that suits the result, unless one is named. The figure's label is its caption."""
    kinds = {name: each for name, each in _kinds(result, kind).items() if each.suits}
    kind = next(iter(kinds)) if kind is None else kind
    check_choice("kind of figure for this result", kind, kinds)
    own = _own_options(kind, kinds[kind], options)
    if not result.rows:
        raise PathsumError("This result has no rows, so there is nothing to draw.")
    need_extra("matplotlib", "figures", "Drawing a figure")
    figure = import_module("matplotlib.figure").Figure(layout="constrained")
    remark = kinds[kind].draw(figure, result, **own)
    caption = [*caption_of(result), *([visible(remark)] if remark else [])]
    figure.set_label("\n".join(caption))
    if options.get("caption", True):
        _add_caption(figure, caption)
    for text in figure.findobj(import_module("matplotlib.text").Text):
        text.set_parse_math(False)  # A token may hold dollar signs.
    return figure


def _kinds(result: Result, asked: str | None) -> dict[str, _Kind]:
    by_order = isinstance(result, Importance) and result._by_order
    return {
        "graph": _Kind(isinstance(result, Graph), draw_graph, "edges"),
        "flow": _Kind(isinstance(result, Top), draw_ribbons),
        "circuit": _Kind(isinstance(result, FoundCircuit), draw_graph, "edges"),
        "revisions": _Kind(isinstance(result, Revisions), charts.revisions, "top"),
        "composition": _Kind(isinstance(result, Composition), charts.composition),
        "loss": _Kind(by_order, charts.loss),
        "positions": _Kind(isinstance(result, Patches) and _is_sweep(result), charts.positions),
        "heads": _Kind(
            _is_grid(result, 1 if asked == "heads" else _FEWEST_FOR_A_GRID), charts.heads
        ),
        "bars": _Kind(True, charts.bars, "top"),
    }


def _is_sweep(result: Patches) -> bool:
    return len(result) > 1 and all(row._item.position is not None for row in result)


def _is_grid(result: Result, fewest: int) -> bool:
    if isinstance(result, MemberSplit | Graph):
        return False
    cells = [cell for cell in map(charts.cell_of, result) if cell]
    if len(set(cells)) < len(cells):  # Two rows of one head would hide each other.
        return False
    return sum(number != charts.MLP for _, number in cells) >= fewest


def _own_options(name: str, kind: _Kind, options: Mapping[str, Any]) -> dict[str, int]:
    own = {}
    for option, value in options.items():
        check_choice(
            f"option for the figure {name}", option, [*filter(None, [kind.option]), "caption"]
        )
        if option != "caption":
            check_count(option, value, _MOST[option])
            own[option] = value
        elif not isinstance(value, bool):
            raise PathsumError(f"caption is {str(value)[:80]!r}, but it must be true or false.")
    return own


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
