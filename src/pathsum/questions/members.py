"""A split by neuron or by feature. It may have millions of rows, so each is made when it is read."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, overload

import torch
from jaxtyping import Int
from torch import Tensor

from pathsum.draw.blocks import Cell, TextBlock, TextTable, heading, note
from pathsum.grammar.parser import parse_unit
from pathsum.model.units import Node, Unit
from pathsum.paths.sets import PathSet
from pathsum.paths.splits import OWN_POSITION
from pathsum.paths.through import Members, UnitShares
from pathsum.questions.about import AboutTarget, experts_notes
from pathsum.questions.result import FigureKind, Row
from pathsum.questions.row_patterns import RowPatterns
from pathsum.questions.table_parts import labelled, with_patterns
from pathsum.questions.tested import Test, with_measured

_ROWS_SHOWN = 20


class MemberRow(Row):
    """`number` is null for a dictionary's offset and its error."""

    layer: int
    number: int | None
    position: int
    token: str
    label: str | None
    _item: Unit | Node
    _patterns: RowPatterns
    _lazy = ("pattern",)

    @property
    def pattern(self) -> str:
        """What `sum` takes to give this row's value."""
        return self._patterns.of_member(self._item)


class RankedRows(Sequence[MemberRow]):
    """The largest first. The values lie end to end: each block's, position by position."""

    def __init__(
        self, paths: PathSet, blocks: Sequence[UnitShares], top: int | None, *, by_position: bool
    ) -> None:
        run, self._patterns = paths.run, RowPatterns(paths)
        tables = [block.values[0] if by_position else block.values.sum(1) for block in blocks]
        self.values = torch.cat([run.zeros(0), *(table.flatten() for table in tables)]).cpu()
        self.starts = list(accumulate((table.numel() for table in tables), initial=0))
        self.blocks = [(block.kind, block.layer, block.numbers.cpu().numpy()) for block in blocks]
        self._positions = run.positions if by_position else None
        self._tokens = run.case.tokens
        self._labels = {dictionary.layer: dictionary.labels for dictionary in run.dictionaries}
        # Split by neuron alone, every neuron has a row. Otherwise a value of zero has none.
        every = not by_position and all(block.kind == "neuron" for block in blocks)
        self.whole = len(self.values) if every else int(self.values.count_nonzero())
        self._length = min(self.whole, top or self.whole)
        self._order = torch.zeros(0, dtype=torch.long, device="cpu")
        self.measured: dict[int, float | None] = {}  # for the values that were tested

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, key: int) -> MemberRow: ...

    @overload
    def __getitem__(self, key: slice) -> Sequence[MemberRow]: ...

    def __getitem__(self, key: int | slice) -> MemberRow | Sequence[MemberRow]:
        if not isinstance(key, slice):
            rank = range(len(self))[key]
            return self._row(int(self.largest(rank + 1)[rank]))
        ranks = range(len(self))[key]
        return tuple(map(self._row, self.largest(max(ranks, default=-1) + 1)[list(ranks)].tolist()))

    def __iter__(self) -> Iterator[MemberRow]:
        return map(self._row, self.largest(len(self)).tolist())

    def largest(self, count: int) -> Int[Tensor, "count"]:
        """Where the largest values are. Ties keep their order, however many are asked for."""
        if count > len(self._order):
            sizes = self.values.abs()
            least = sizes.topk(min(len(sizes), max(2 * count, 256)), sorted=False).values.min()
            among = (sizes >= least).nonzero()[:, 0]
            self._order = among[sizes[among].argsort(descending=True, stable=True)]
        return self._order[:count]

    def named(self, name: str) -> MemberRow:
        for index in self._places_of(name.partition("@")[0]):
            if self._row(index).name == name and self._lists(index):
                return self._row(index)
        raise KeyError(name)

    def _places_of(self, name: str) -> Iterator[int]:
        """Where a unit's values are: one place, or one for each position."""
        member, stretches = parse_unit(name), pairwise(self.starts)
        for (kind, layer, numbers), (start, stop) in zip(self.blocks, stretches, strict=True):
            if kind in ("offset", "error") and name == str(Unit(kind, layer)):
                yield from range(start, stop)
            elif member and (member.kind, member.layer) == (kind, layer):
                for column in (numbers == member.number).nonzero()[0].tolist():
                    yield from range(start + column, stop, len(numbers))

    def _lists(self, index: int) -> bool:
        if len(self) < self.whole:
            return index in self.largest(len(self))
        return self.whole == len(self.values) or bool(self.values[index])

    def _row(self, index: int) -> MemberRow:
        block = bisect_right(self.starts, index) - 1
        kind, layer, numbers = self.blocks[block]
        row, column = divmod(index - self.starts[block], len(numbers))
        unit = Unit(kind, layer, int(numbers[column]))
        details: dict[str, Any] = {
            "layer": layer,
            "number": None if unit.number < 0 else unit.number,
            "_patterns": self._patterns,
        }
        if self.measured:
            details["measured"] = self.measured.get(index)
        if kind != "neuron":
            details["label"] = self._labels[layer].get(unit.number)
        value = float(self.values.numpy()[index])  # NumPy is the quicker to index.
        if self._positions is None:
            return MemberRow(unit, value, **details)
        position = self._positions[row]
        details |= {"position": position, "token": self._tokens[position]}
        return MemberRow(Node(unit, position), value, **details)


class MemberSplit(AboutTarget[MemberRow]):
    """`groups` has each MLP's neurons together, or each dictionary's features, offset and error."""

    rows: RankedRows

    def __init__(
        self, paths: PathSet, keys: tuple[str, ...], top: int | None, test: Test | None = None
    ) -> None:
        self._paths_by_member = Members(paths, keys[0])
        blocks = self._paths_by_member.blocks
        super().__init__(paths, (), experts_notes(paths.run.model) if keys[0] == "neuron" else ())
        self.rows = RankedRows(paths, blocks, top, by_position=OWN_POSITION in keys)
        self.by = list(keys)
        self.matching = paths.text
        sums: dict[Unit, float] = defaultdict(float)
        for block in blocks:
            sums[Unit(block.kind, block.layer).merged] += float(block.values.sum())
        self.groups = [Row(unit, value) for unit, value in sums.items()]
        self._top = top
        self._overlap = self._paths_by_member.overlap
        if test:
            items = [row._item for row in self.rows[: top or _ROWS_SHOWN]]
            sites = [
                test.node(i) if isinstance(i, Node) else test.units([(i, None)]) for i in items
            ]
            indices = self.rows.largest(len(items)).tolist()
            self.rows.measured = dict(zip(indices, test.changes(sites), strict=True))
            test.describe(self)

    def __getitem__(self, key: Any) -> Any:
        return self.rows.named(key) if isinstance(key, str) else self.rows[key]

    def _listed(self) -> float:
        rows = self.rows
        listed = torch.full_like(rows.values, len(rows) == rows.whole, dtype=torch.bool)
        if len(rows) < rows.whole:
            listed[rows.largest(len(rows))] = True
        members, sizes = self._paths_by_member, [b - a for a, b in pairwise(rows.starts)]
        masks = [
            some.view(1, -1 if len(some) else 1, len(block.numbers)).to(block.values.device)
            for block, some in zip(members.blocks, listed.split(sizes), strict=True)
        ]
        return float(members.paths_in(masks))

    def _blocks(self) -> Iterator[TextBlock]:
        yield from self._preamble()
        key, by_position = self.by[0], len(self.by) > 1
        title = (
            "All paths through each neuron" if key == "neuron" else "All paths from each feature"
        )
        title += " at each position" if by_position else ""
        yield heading(title + (f", of those that match {self.matching}" if self.matching else ""))
        shown = self.rows[: self._top or _ROWS_SHOWN]
        lines: list[list[Cell]] = []
        for row in shown:
            token = [self._at(row.position)] if by_position else []
            lines.append([row.value, row.name, *token])
        if len(shown) < len(self):
            others = sum(row.value for row in self.groups) - sum(row.value for row in shown)
            lines.append([others, f"{len(self) - len(shown):,} smaller rows"])
        headers = ["value", key, *(["token"] if by_position else [])]
        table = TextTable(headers, lines, self._totals("all other paths"))
        yield with_measured(labelled(with_patterns(table, shown), shown), shown)
        if len(shown) < len(self):
            yield note("`top=` sets how many are listed.")
        if self._overlap:
            yield note(
                "A path is in the row of every neuron that it passes, so rows of different layers "
                "overlap."
            )
        yield from self._closing(explain_view=False)

    def _row_kind(self) -> str:
        return ", ".join(self.by)

    def _figures(self) -> dict[str, FigureKind]:
        return {"bars": FigureKind(self._bars, "top")}

    def _drawn_rows(self) -> Sequence[Row]:
        """They come ranked, and are too many to go through."""
        return self.rows
