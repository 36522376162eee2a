"""A split as rows."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jaxtyping import Float
from torch import Tensor

from pathsum.answers.about import AboutTarget
from pathsum.answers.result import Row, largest_rows
from pathsum.answers.row_patterns import RowPatterns, any_source, step_names
from pathsum.linearised.run import LinearRun
from pathsum.linearised.units import INPUT, PARTS, Node, PositionName, Unit
from pathsum.model.attention import PORTS
from pathsum.paths.patterns import EVERYTHING, And, Chain, Choice, name_of
from pathsum.paths.sets import PathSet
from pathsum.paths.splits import Part, port_owner, split
from pathsum.paths.total import stepless_sums

_IN_OWN_ORDER = {"token", "source", "order", "layer", "port"}


class Group(NamedTuple):
    """The paths that have one value of each key. `source` stands for any source at a position."""

    keys: tuple[str, ...]
    parts: tuple[Part, ...]
    source: Unit

    @property
    def unit(self) -> Unit | None:
        first, *others = self.parts
        return first if isinstance(first, Unit) and not others else None

    def names(self, position_name: PositionName = str) -> list[str]:
        names = []
        for key, part in zip(self.keys, self.parts, strict=True):
            if key == "port":
                names += [] if port_owner(self.keys) else [str(part) or "none"]
            elif not isinstance(part, int):
                names.append(str(part))
            elif key == "token":
                names.append(Node(self.source, part).spelt(position_name))
            elif key == "order":
                names.append(f"order {part}")
            else:
                names.append(f"L{part}" if part >= 0 else str(INPUT))
        return names

    def spelt(self, position_name: PositionName) -> str:
        return ", ".join(self.names(position_name))

    def __str__(self) -> str:
        return self.spelt(str)


class SplitRow(Row):
    """It has the details of its split's keys."""

    head: str
    token: str
    position: int
    source: str
    order: int
    layer: int | None
    through: str
    path: str
    port: str | None
    _item: Group
    _patterns: RowPatterns
    _lazy = ("pattern",)

    @property
    def pattern(self) -> str:
        """What `sum` takes to give this row's value."""
        return self._patterns.of_group(self._item.keys, self._item.parts)


class Split(AboutTarget[SplitRow]):
    def __init__(self, paths: PathSet, keys: tuple[str, ...], top: int | None) -> None:
        rows = split_rows(paths, keys)
        super().__init__(paths, largest_rows(rows, top))
        self.by = list(keys)
        self.matching = paths.text
        self.groups = first_position_groups(paths.run, rows) if keys == ("token",) else []
        self._top = top
        self._cut = len(self.rows) < len(rows)
        self._whole = not self._cut and not paths.text and "through" not in keys

    def _listed(self) -> float:
        if "through" not in self.by:
            return super()._listed()
        groups = [row._item for row in self.rows] if self._cut else None
        return float(through_any(self._paths, groups))


def split_rows(paths: PathSet, keys: tuple[str, ...]) -> list[SplitRow]:
    run, patterns = paths.run, RowPatterns(paths)
    table = {parts: float(values[0]) for parts, values in split(paths, keys).items()}
    if set(keys) <= _IN_OWN_ORDER:
        ordered = sorted(table, key=lambda parts: tuple(map(_rank, parts)))
    else:
        ordered = sorted(table, key=lambda parts: -abs(table[parts]))
    rows = []
    for parts in ordered:
        group, details = Group(keys, parts, patterns.any_source), _details(run, keys, parts)
        rows.append(SplitRow(group, table[parts], _patterns=patterns, **details))
    return rows


def through_any(paths: PathSet, groups: Iterable[Group] | None) -> Float[Tensor, "prompt"]:
    """The rows of a split by through overlap, so their paths are summed again, each once.

    With no groups, these are the paths through any step at all.
    """
    if groups is None and paths.pattern is EVERYTHING:
        return paths.sums - stepless_sums(paths.run)  # This saves a pass.
    if groups is None:
        names = step_names(paths.run)
    else:
        steps = dict.fromkeys(group.parts[group.keys.index("through")] for group in groups)
        names = [name_of(step) for step in steps if isinstance(step, Unit)]
    through = Chain((EVERYTHING, Choice(tuple(names)), EVERYTHING))
    return paths.subset(And((through, paths.pattern))).sums


def first_position_groups(run: LinearRun, rows: Sequence[Row]) -> list[Row]:
    """Position 0 and all the others. Heads with nothing to do attend to it, so it can loom large."""
    if len(rows) < 2 or run.contrasted:
        return []
    others = sum(row.value for row in rows[1:])
    last = len(run.case.ids) - 1 if run.case.parents else -1
    return [Row(rows[0].name, rows[0].value), Row(f"{any_source(run)}@1..{last}", others)]


def _details(run: LinearRun, keys: tuple[str, ...], parts: tuple[Part, ...]) -> dict[str, Any]:
    details: dict[str, Any] = {}
    for key, part in zip(keys, parts, strict=True):
        if key == "port":
            details[key] = part or None
        elif key == "layer":
            details[key] = part if isinstance(part, int) and part >= 0 else None
        elif not isinstance(part, int):
            details[key] = str(part.whole if isinstance(part, Unit) else part)
        elif key == "token":
            details |= {"position": part, "token": run.case.tokens[part]}
        else:
            details[key] = part
    return details


def _rank(part: Part) -> int:
    if isinstance(part, Unit):
        return PARTS.index(part) if part in PARTS else len(PARTS) + part.layer
    if isinstance(part, str):
        return (*PORTS, "").index(part)
    return part if isinstance(part, int) else 0
