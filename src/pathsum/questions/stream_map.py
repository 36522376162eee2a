"""The residual stream split by layer and position: causal tracing's map, from paths."""

from collections.abc import Iterator

from pathsum.draw.blocks import Cell, TextBlock, TextTable, heading, note
from pathsum.draw.figures import Axis, Chart
from pathsum.model.units import Node, Unit
from pathsum.paths.sets import PathSet
from pathsum.paths.splits import STREAM_KEYS
from pathsum.paths.through import through_the_stream
from pathsum.questions.about import AboutTarget
from pathsum.questions.result import FigureKind, Row, by_size, largest_rows
from pathsum.questions.tested import Test, with_measured

_ROWS_SHOWN = 20
STREAM_NOTE = (
    "R5@7 is all the paths that are at position 7 as they enter layer 5, and a site for `patch`. A "
    "path is in a row of each layer that it passes, so the rows overlap."
)


class StreamRow(Row):
    layer: int
    position: int
    token: str
    _item: Node


class StreamMap(AboutTarget[StreamRow]):
    def __init__(self, paths: PathSet, top: int | None, test: Test | None) -> None:
        case, rows = paths.run.case, []
        for layer, values in enumerate(through_the_stream(paths)[0].tolist()):
            for j in (case.every_position[j] for j in case.in_line):
                details = {"layer": layer, "position": j, "token": case.tokens[j]}
                rows.append(StreamRow(Node(Unit("stream", layer), j), values[j], **details))
        super().__init__(paths, largest_rows(rows, top))
        self.by = list(STREAM_KEYS)
        self.rest = None
        self._shown = by_size(self.rows)[: top or _ROWS_SHOWN]
        if test:
            test.add_to(self, self.rows, self._shown, lambda row: test.node(row._item))

    def _blocks(self) -> Iterator[TextBlock]:
        yield from self._preamble()
        yield heading("All paths through the residual stream, by layer and position")
        lines: list[list[Cell]] = [[r.value, r.name, self._at(r.position)] for r in self._shown]
        table = TextTable(["value", "site", "token"], lines, self._totals())
        yield with_measured(table, self._shown)
        if len(self._shown) < len(self):
            yield note(
                f"These are the largest of {len(self):,}. The figure and the JSON have them all."
            )
        yield note(STREAM_NOTE)
        yield from self._closing(explain_view=False)

    def _row_kind(self) -> str:
        return "site"

    def _figures(self) -> dict[str, FigureKind]:
        return {"positions": FigureKind(self._map), **super()._figures()}

    def _map(self) -> Chart:
        layers = range(max(row.layer for row in self) + 1)
        return self._heat_map(
            {(row.layer, self._line.index(row.position)): row for row in self},
            Axis("site", [str(Unit("stream", layer)) for layer in layers]),
            Axis("position", [f"{self._positions[j]} {self._words[j]}" for j in self._line]),
        )
