"""The one shape that every answer has: rows, and some facts about them.

Each kind of result sets its facts as attributes, and these are the keys of its JSON. A fact that
costs a pass is a cached property. Anything else starts with an underscore, and is for the class and
its subclasses. Each kind says how it is shown by overriding `_blocks`, `_caption` and `_figures`.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, overload

from typing_extensions import TypeVar

from pathsum.draw.blocks import TextBlock, as_html, as_text, reworded
from pathsum.draw.figures import Axis, Bar, Bars, Chart, GridCell, HeatMap, figure_of, save_figure
from pathsum.errors import PathsumError, check_choice, check_count, need_extra
from pathsum.files import FIGURES, check_output, replacing
from pathsum.many.means import CONFIDENCE
from pathsum.model.cases import ONLY
from pathsum.model.lineup import ContrastOnly
from pathsum.model.torch_settings import shield
from pathsum.model.units import Unit
from pathsum.text import plural, quote, signed, visible

SCHEMA = 1
INTERVAL = f"{CONFIDENCE:.0%} interval"
_MOST = {"edges": 500, "top": 200}
_MLP = -1  # in place of a head's number
_FEWEST_FOR_A_GRID, _ROWS_NAMED, _LONGEST_NAME = 21, 3, 48
_QUOTED = r'"(?:\\.|[^"\\])*"'
_ABSOLUTE = r'(?<![^\s(])(?:/|[A-Za-z]:[/\\])(?:[^\s"/\\]+[/\\])*[^\s"/\\]+'


class Row(Mapping[str, Any]):
    """A name, a value, and details that depend on the question. Every key is also an attribute."""

    value: float
    _item: Any  # What the row is of: a unit, a path or plain text. Its name is spelt when read.
    _lazy: ClassVar[tuple[str, ...]] = ()  # Other keys that are spelt when read, as properties.

    def __init__(self, name: object, value: float | None, /, **details: Any) -> None:
        self.__dict__.update(_item=name, value=value, **details)

    @property
    def name(self) -> str:
        return str(self._item)

    @property
    def _unit(self) -> Unit | None:
        """The one unit that the row is about, if there is one."""
        return self._item if isinstance(self._item, Unit) else getattr(self._item, "unit", None)

    if not TYPE_CHECKING:  # A type checker would take any name for a detail.

        def __getattr__(self, key: str) -> Any:
            raise AttributeError(f"This row has no {key}. It has {', '.join(self)}.")

    def __setattr__(self, key: str, value: Any) -> None:
        raise AttributeError("A row cannot be changed. Copy it with dict(row).")

    def __getitem__(self, key: str) -> Any:
        return getattr(self, key) if key == "name" or key in self._lazy else self.__dict__[key]

    def __iter__(self) -> Iterator[str]:
        stored = (key for key in self.__dict__ if not key.startswith("_"))
        return iter(["name", *stored, *self._lazy])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"Row({', '.join(f'{key}={value!r}' for key, value in self.items())})"


AnyRow = TypeVar("AnyRow", bound=Row, default=Row, covariant=True)


class FigureKind(NamedTuple):
    """`chart` takes the one option, if there is one and it was given."""

    chart: Callable[..., Chart]
    option: str | None = None


class Result(Generic[AnyRow]):
    """An answer. It prints as a table, and each key of its JSON is an attribute.

    Iterate over it for its rows, or index it by a row's number or name.
    """

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for member in vars(cls).values():
            if isinstance(member, cached_property):
                member.func = _checking_files(member.func)
        shield(cls)  # A costly fact is worked out when it is read, under the reader's settings.

    def __init__(self, rows: Iterable[AnyRow]) -> None:
        self.schema = SCHEMA
        self.rows: Sequence[AnyRow] = tuple(rows)

    def to_dict(self) -> dict[str, Any]:
        """Plain data: what `--json` prints."""
        return {key: plain(getattr(self, key)) for key in self._keys()}

    def to_pandas(self) -> Any:
        """The rows as a data frame."""
        pandas = need_extra("pandas", "frames", "A data frame")
        return pandas.json_normalize(self.to_dict()["rows"])

    def figure(self, kind: str | None = None, **options: int | bool) -> Any:
        """A matplotlib figure, with a caption that names the model, the prompts and the target.

        Args:
            kind: graph, flow, revisions, composition, loss, faithfulness, positions, heads or bars.
            options: `edges=15` for a graph, `top=30` for bars or revisions, and `caption=False`.
        """
        kinds = self._figures()
        kind = next(iter(kinds)) if kind is None else kind
        check_choice("kind of figure for this result", kind, kinds)
        chart, own = kinds[kind]
        for option in options:
            check_choice(f"option for the figure {kind}", option, [*filter(None, [own]), "caption"])
        captioned = options.pop("caption", True)
        if not isinstance(captioned, bool):
            raise PathsumError(f"caption is {str(captioned)[:80]!r}, but it must be true or false.")
        for option, value in options.items():
            check_count(option, value, _MOST[option])
        if not self.rows:
            raise PathsumError("This result has no rows, so there is nothing to draw.")
        return figure_of(chart(**options), self._shared_caption(), captioned=captioned)

    def save(
        self, path: str | os.PathLike[str], kind: str | None = None, **options: int | bool
    ) -> None:
        """Write a .json or .html file, or the `figure` as .svg, .png or .pdf."""
        file = check_output(path, ".html", ".json", *FIGURES)
        suffix = file.suffix.lower()
        if suffix not in FIGURES and (kind is not None or options):
            raise PathsumError(
                f"A kind and its options are for a figure, and {file} is none. Leave them out, or "
                f"end the name in {' or '.join(FIGURES)}."
            )
        with replacing(file) as temporary:
            if suffix == ".json":
                temporary.write_text(json.dumps(self.to_dict()), "utf-8")
            elif suffix == ".html":
                temporary.write_text(self._html_file(), "utf-8")
            else:
                save_figure(self.figure(kind, **options), temporary, suffix)

    def _repr_html_(self) -> str:
        return as_html(reworded(self._printed(), partial(without_folders, self)))

    def _html_file(self) -> str:
        return f'<!doctype html><meta charset="utf-8">{self._repr_html_()}'

    def _blocks(self) -> Iterator[TextBlock]:
        """Its lines and tables."""
        raise NotImplementedError

    def _printed(self) -> Iterable[TextBlock]:
        """Its blocks, with anything that depends on them all."""
        return self._blocks()

    def _caption(self) -> Iterator[str]:
        """What a figure needs beside it to stand alone."""
        raise NotImplementedError

    def _shared_caption(self) -> list[str]:
        return [visible(without_folders(self, line)) for line in self._caption()]

    def _file_names(self) -> list[str]:
        """The names in it that may be paths on this machine."""
        return []

    def _figures(self) -> dict[str, FigureKind]:
        """The kinds that suit it. The first is drawn unless another is named."""
        bars, grid = {"bars": FigureKind(self._bars, "top")}, {"heads": FigureKind(self._head_map)}
        cells = [cell for cell in map(_cell_of, self) if cell]
        heads = sum(number != _MLP for _, number in cells)
        if not heads or len(set(cells)) < len(cells):  # Two rows of one head would hide each other.
            return bars
        return grid | bars if heads >= _FEWEST_FOR_A_GRID else bars | grid

    def _measure(self) -> str:
        """What a row's value is."""
        return "part of the target"

    def _row_kind(self) -> str:
        """What a row is of, where the rows are all of one kind."""
        return ""

    def _drawn_rows(self) -> Sequence[Row]:
        """Largest first."""
        return by_size(row for row in self if row.value is not None)

    def _bars(self, top: int = 20) -> Chart:
        rows = self._drawn_rows()
        return Bars(
            bars=[Bar(row_label(row), float(row.value), row.get("interval")) for row in rows[:top]],
            measure=self._measure(),
            row_kind=self._row_kind(),
            interval_name=INTERVAL,
            remark=f"The {top:,} largest of {len(rows):,} rows." if top < len(rows) else "",
        )

    def _head_map(self) -> Chart:
        rows = self._drawn_rows()
        cells = {cell: row for row in rows if (cell := _cell_of(row))}
        layers, heads = (max(numbers) + 1 for numbers in zip(*cells, strict=True))
        mlps = ["MLP"] if any(number == _MLP for _, number in cells) else []
        placed = {(layer, heads if n == _MLP else n): row for (layer, n), row in cells.items()}
        chart = self._heat_map(
            placed,
            Axis("layer", list(map(str, range(layers)))),
            Axis("head", [*map(str, range(heads)), *mlps]),
        )
        others = _not_drawn([row for row in rows if not _cell_of(row)], rows[0].value)
        remark = f"{chart.remark} {others}".strip()
        return replace(chart, ruled_column=heads if mlps else None, remark=remark)

    def _heat_map(self, cells: Mapping[GridCell, Row], rows: Axis, columns: Axis) -> HeatMap:
        intervals = {cell: row["interval"] for cell, row in cells.items() if row.get("interval")}
        return HeatMap(
            values={cell: row.value for cell, row in cells.items()},
            rows=rows,
            columns=columns,
            measure=self._measure(),
            dotted=[cell for cell, (low, high) in intervals.items() if low < 0 < high],
            remark=f"A dot marks a mean whose {INTERVAL} holds zero." if intervals else "",
        )

    def _keys(self) -> list[str]:
        members = (member for kind in type(self).__mro__[::-1] for member in vars(kind).items())
        costly = [key for key, member in members if isinstance(member, cached_property)]
        known = [key for key in self.__dict__ if key not in (*costly, "rows")]
        return [key for key in dict.fromkeys([*known, *costly, "rows"]) if not key.startswith("_")]

    if not TYPE_CHECKING:  # A type checker would take any name for a fact.

        def __getattr__(self, key: str) -> Any:
            raise AttributeError(f"This result has no {key}. It has {', '.join(self._keys())}.")

    @overload
    def __getitem__(self, key: int | str) -> AnyRow: ...

    @overload
    def __getitem__(self, key: slice) -> Sequence[AnyRow]: ...

    def __getitem__(self, key: int | slice | str) -> AnyRow | Sequence[AnyRow]:
        if not isinstance(key, str):
            return self.rows[key]
        # Whether a position's name ends in .only depends on the other prompts, so it may be left off.
        for left_off in ("", ONLY):
            for row in self.rows:
                if row.name.replace(left_off, "") == key:
                    return row
        raise KeyError(key)

    def __iter__(self) -> Iterator[AnyRow]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __float__(self) -> float:
        if len(self.rows) != 1:
            raise TypeError(f"This result has {len(self.rows)} rows. Take one row's value.")
        return self.rows[0].value

    def __repr__(self) -> str:
        return as_text(self._printed())

    def __getstate__(self) -> dict[str, Any]:
        # Settle what is still to be worked out, so that a copy does not carry the model with it.
        settled = {key: getattr(self, key) for key in self._keys()}
        facts = self.__dict__ | settled
        return {key: fact for key, fact in facts.items() if not key.startswith("_paths")}


def _checking_files(work_out: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A costly fact reads the weights, whose files may be overwritten after the result was made."""

    def checked(result: Any) -> Any:
        if (paths := vars(result).get("_paths")) is None:
            return work_out(result)
        paths.run.model.check_files()
        fact = work_out(result)
        paths.run.model.check_files()
        return fact

    return checked


def by_size(rows: Iterable[AnyRow]) -> list[AnyRow]:
    return sorted(rows, key=lambda row: -abs(row.value))


def largest_rows(rows: Sequence[AnyRow], most: int | None) -> list[AnyRow]:
    """The largest rows, in the order that they came in."""
    ranked = sorted(range(len(rows)), key=lambda index: -abs(rows[index].value))
    return [rows[index] for index in sorted(ranked[:most])]


def plain(value: Any) -> Any:
    if isinstance(value, Result):
        return value.to_dict()
    if isinstance(value, ContrastOnly):
        return str(value)
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [plain(item) for item in value]
    return value


def blocks_of(result: Result) -> Iterable[TextBlock]:
    """For showing it in other words or in another place than it shows itself."""
    return result._printed()


def without_folders(result: Result, text: str) -> str:
    """For what people share: an absolute path is cut to its last name. Quoted text is a prompt's."""
    # These are sought as they are, since only so can a path with a space in it be found.
    known = sorted(filter(os.path.isabs, result._file_names()), key=len, reverse=True)
    return re.sub(
        "|".join([_QUOTED, *map(re.escape, known), _ABSOLUTE]),
        lambda found: found[0] if found[0].startswith('"') else Path(found[0]).name,
        text,
    )


def row_label(row: Row) -> str:
    token = row.get("token")
    return visible(row.name) + (f" {quote(token)}" if isinstance(token, str) else "")


def _cell_of(row: Row) -> tuple[int, int] | None:
    """Its layer and its head. A stored run holds only names, so an MLP is known by its own."""
    if (unit := row._unit) and unit.kind == "head":
        return unit.layer, unit.number
    mlp = re.fullmatch(r"M([0-9]+)", str(unit or row.name))
    return (int(mlp[1]), _MLP) if mlp else None


def _not_drawn(rows: Sequence[Row], largest: float) -> str:
    named = [
        f"{row.name[:_LONGEST_NAME]} {signed(row.value, largest)}" for row in rows[:_ROWS_NAMED]
    ]
    if smaller := rows[_ROWS_NAMED:]:
        named.append(f"and {plural(len(smaller), 'smaller row')}")
    return f"Not drawn: {', '.join(named)}." if rows else ""
