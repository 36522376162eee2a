"""Bars, heat maps and lines. Each says, for the caption, what it shows and what it leaves out."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from pathsum.draw.graph_figure import DOWN, QUIET, UP
from pathsum.questions.about import INTERVAL
from pathsum.questions.circuit import FoundCircuit, FoundNeurons
from pathsum.questions.heads import Composition, Heads
from pathsum.questions.importance import Importance
from pathsum.questions.info import Info
from pathsum.questions.largest import Explanation, Pieces, Top
from pathsum.questions.means import Revisions
from pathsum.questions.members import MemberSplit
from pathsum.questions.patch import Patches
from pathsum.questions.result import Result, Row
from pathsum.questions.sums import Sums, Tree
from pathsum.questions.swap import Swap
from pathsum.questions.tables import Entries, OwnEntries, Trigrams
from pathsum.text import plural, quote, visible

MLP = -1
_LABEL, _LABEL_LINES, _NAMED = 48, 4, 3

Axes = Any
# A layer, and a head's number or MLP.
Cell = tuple[int, int]


def bars(figure: Any, result: Result, top: int = 20) -> str:
    # Neurons come ranked, and are too many to go through.
    ranked = result[:top] if isinstance(result, MemberSplit) else _rows(result)
    rows = sorted(ranked, key=lambda row: -abs(row.value))[:top]
    labels, values = list(map(_label, rows)), [float(row.value) for row in rows]
    lines = max((label.count("\n") + 1 for label in labels), default=1)
    figure.set_size_inches(6.5, 1.2 + (0.08 + 0.16 * lines) * len(rows))
    axes = _plain(figure.add_subplot(xlabel=_measure(result), ylabel=_row_kind(result)))
    drawn = axes.barh(range(len(rows)), values, color=[UP if v >= 0 else DOWN for v in values])
    key = {
        "above zero" if value >= 0 else "below zero": bar
        for bar, value in zip(drawn, values, strict=True)
    }
    if spread := [(n, *row["interval"]) for n, row in enumerate(rows) if row.get("interval")]:
        key[INTERVAL] = axes.hlines(*zip(*spread, strict=True), color="black", linewidth=1.2)
    axes.set_yticks(range(len(rows)), labels)
    axes.invert_yaxis()
    axes.axvline(0, color="black", linewidth=0.8)
    figure.legend(key.values(), key, frameon=False, fontsize=8, ncols=3, loc="outside upper right")
    count = len(result) if isinstance(result, MemberSplit) else len(ranked)
    return f"The {len(rows):,} largest of {count:,} rows." if len(rows) < count else ""


def cell_of(row: Row) -> Cell | None:
    """A stored run holds only names, so an MLP is known by its own."""
    if (unit := row._unit) and unit.kind == "head":
        return unit.layer, unit.number
    mlp = re.fullmatch(r"M([0-9]+)", str(unit or row.name))
    return (int(mlp[1]), MLP) if mlp else None


def heads(figure: Any, result: Result) -> str:
    cells = {cell: row for row in _rows(result) if (cell := cell_of(row))}
    others = [row for row in _rows(result) if not cell_of(row)]
    layers, numbers = (np.max(list(cells), 0) + 1).tolist()
    has_mlps = any(number == MLP for _, number in cells)
    grid = np.full((layers, numbers + has_mlps), np.nan)
    for cell, row in cells.items():
        grid[cell] = row.value
    figure.set_size_inches(2 + 0.3 * max(grid.shape[1], 10), 1.2 + 0.25 * max(layers, 6))
    axes = figure.add_subplot(xlabel="head", ylabel="layer")
    figure.colorbar(_heat(axes, grid), label=_measure(result))
    columns = [str(number) for number in range(numbers)] + (["MLP"] if has_mlps else [])
    axes.set_xticks(range(len(columns)), columns)
    axes.set_yticks(range(layers))
    if has_mlps:
        axes.axvline(numbers - 0.5, color="black", linewidth=0.8)
    placed = {(layer, number % grid.shape[1]): row for (layer, number), row in cells.items()}
    return f"{_doubts(axes, placed)} {_not_drawn(others)}".strip()


def positions(figure: Any, result: Patches) -> str:
    cells = {(row._unit, row._item.position or 0): row for row in result if row._unit}
    units = sorted({unit for unit, _ in cells}, key=lambda unit: (unit.depth, unit))
    places = [place for place in result._swept or () if any(place == j for _, j in cells)]
    places = places or sorted({position for _, position in cells})
    grid = np.full((len(units), len(places)), np.nan)
    placed = {(units.index(unit), places.index(j)): row for (unit, j), row in cells.items()}
    for cell, row in placed.items():
        grid[cell] = row.value
    figure.set_size_inches(2.5 + 0.3 * max(len(places), 8), 1.8 + 0.25 * max(len(units), 4))
    axes = figure.add_subplot(xlabel="position", ylabel="site")
    # Many prompts have other tokens at each position.
    labels = [
        f"{j} {quote(result.tokens[j])}" if result.prompts == 1 and isinstance(j, int) else str(j)
        for j in places
    ]
    figure.colorbar(_heat(axes, grid), label=_measure(result))
    axes.set_xticks(range(len(places)), labels, rotation=90)
    axes.set_yticks(range(len(units)), list(map(str, units)))
    return _doubts(axes, placed)


def _heat(axes: Axes, grid: Any) -> Any:
    """A cell that has no row is grey, so that it is not taken for zero."""
    colours = import_module("matplotlib.colors").LinearSegmentedColormap
    scale, largest = colours.from_list("", [DOWN, "white", UP]), np.nanmax(abs(grid)) or 1
    axes.set_facecolor("#d9dce0")
    return axes.imshow(grid, cmap=scale, vmin=-largest, vmax=largest, aspect="auto")


def _doubts(axes: Axes, cells: Mapping[Cell, Row]) -> str:
    """Mark the cells that cannot be told from zero."""
    intervals = {cell: row["interval"] for cell, row in cells.items() if row.get("interval")}
    doubtful = [cell for cell, (low, high) in intervals.items() if low < 0 < high]
    axes.scatter([x for _, x in doubtful], [y for y, _ in doubtful], 3, QUIET)
    return f"A dot marks a mean whose {INTERVAL} holds zero." if intervals else ""


def _not_drawn(rows: Sequence[Row]) -> str:
    rows = sorted(rows, key=lambda row: -abs(row.value))
    named = [f"{row.name[:_LABEL]} {row.value:+.3f}" for row in rows[:_NAMED]]
    if rows[_NAMED:]:
        named.append(f"and {plural(len(rows) - _NAMED, 'smaller row')}")
    return f"Not drawn: {', '.join(named)}." if rows else ""


def composition(figure: Any, result: Composition) -> str:
    names = list(map(str, sorted({end.whole for row in result for end in row._item})))
    kinds = [kind for kind in "QKV" if any(row.kind == kind for row in result)]
    index = {name: place for place, name in enumerate(names)}
    figure.set_size_inches(1 + 4 * len(kinds), 4.2)
    ticks, top = range(0, len(names), max(1, len(names) // 12)), max(row.adjusted for row in result)
    for axes, kind in zip(figure.subplots(1, len(kinds), squeeze=False)[0], kinds, strict=True):
        grid = np.full((len(names), len(names)), np.nan)
        for row in (row for row in result if row.kind == kind):
            grid[index[row.earlier], index[row.later]] = row.adjusted
        image = axes.imshow(
            grid, cmap="Blues", vmin=0, vmax=max(top, 1e-9), interpolation="nearest"
        )
        axes.set(title=f"{kind}-composition", xlabel="later head", ylabel="earlier head")
        axes.set_xticks(ticks, [names[n] for n in ticks], rotation=90, size=7)
        axes.set_yticks(ticks, [names[n] for n in ticks], size=7)
    figure.colorbar(image, label="score less baseline")
    return ""


def loss(figure: Any, result: Importance) -> str:
    axes = _plain(
        figure.add_subplot(xlabel="most heads on a path that is kept", ylabel="loss (nats)")
    )
    losses = [result.baseline, *(row.value for row in result)]
    axes.plot(losses, "o-", color=UP, label="the paths that are kept")
    axes.axhline(result.total, color=QUIET, linestyle="--", label="the real model")
    axes.set_xticks(range(len(losses)), ["none", *(str(row.order) for row in result)])
    axes.legend(frameon=False)
    return ""


def revisions(figure: Any, result: Revisions, top: int = 8) -> str:
    axes = _plain(figure.add_subplot(xlabel="revision", ylabel="share of all paths"))
    tables = [{(row.question, row.name): row for row in one} for one in result.results]
    wholes = [one.total - one.constant or np.nan for one in result.results]
    rows = [row for row in result if row.question == "sum"] or result.rows
    for row in rows[:top]:
        found = [table.get((row.question, row.name)) for table in tables]
        values = [np.nan if each is None else each.value for each in found]
        (line,) = axes.plot(np.divide(values, wholes), "o-", label=_label(row))
        ends = np.array([(each and each.interval) or [np.nan] * 2 for each in found]).T / wholes
        axes.fill_between(range(len(found)), *ends, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.set_xticks(range(len(tables)), list(map(visible, result.revisions)))
    axes.legend(frameon=False)
    some = f"The first {top:,} of {len(rows):,} rows. " if top < len(rows) else ""
    if result.prompts > 1:
        return f"{some}A band is a row's {INTERVAL}, over the mean of all paths."
    return some.strip()


def _rows(result: Result) -> list[Row]:
    """All that have a value. A circuit lists its MLPs apart from its heads."""
    mlps = result.mlps if isinstance(result, FoundCircuit) else []
    return [row for row in (*result, *mlps) if row.value is not None]


def _measure(result: Result) -> str:
    """What a row's value is."""
    if isinstance(result, Heads):
        return "induction" if result.sort == "name" else result.sort
    mean = "mean " if getattr(result, "prompts", 1) > 1 else ""
    if isinstance(result, Patches):
        return f"{mean}measured change in the target"
    measures = {
        FoundCircuit: "strength: the norm of its edges' scores",
        Importance: "loss (nats)",
        Composition: "composition score",
        Entries: "entry",
        Trigrams: "QK entry times OV entry",
        Info: "paths",
        Swap: "part of the target, before the swap",
        Pieces: "the token's target",
        OwnEntries: "share of tokens",
    }
    is_change = getattr(result, "contrast", None) or isinstance(result, FoundNeurons)
    return measures.get(
        type(result), f"{mean}part of the {'difference' if is_change else 'target'}"
    )


def _row_kind(result: Result) -> str:
    """What a row is of, where the rows are all of one kind."""
    kinds = {Sums: "pattern", Patches: "site", Top: "path", Explanation: "path", Tree: "family"}
    return kinds.get(type(result), ", ".join(getattr(result, "by", ())))


def _plain(axes: Axes) -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _label(row: Row) -> str:
    token = row.get("token")
    text = visible(row.name) + (f" {quote(token)}" if isinstance(token, str) else "")
    return textwrap.fill(text, _LABEL, max_lines=_LABEL_LINES, placeholder=" …") or text
