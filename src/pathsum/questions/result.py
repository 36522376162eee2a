"""The one shape that every answer has: rows, and some facts about them.

Each kind of result sets its facts as attributes, and these are the keys of its JSON. A fact that
costs a pass is a cached property. What starts with an underscore is for the package alone.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, Generic, overload

from typing_extensions import TypeVar

from pathsum.model.torch_settings import shield
from pathsum.model.units import Unit

SCHEMA = 1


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


class Result(Generic[AnyRow]):
    """An answer. It prints as a table, and each key of its JSON is an attribute.

    Iterate over it for its rows, or index it by a row's number or name.
    """

    _page: str | None = None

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
        return _report("exports").data_frame(self)

    def figure(self, kind: str | None = None, **options: int | bool) -> Any:
        """A matplotlib figure, with a caption that names the model, the prompts and the target.

        Args:
            kind: graph, flow, circuit, revisions, composition, loss, positions, heads or bars.
            options: `edges=15` for a graph or a circuit, `top=30` for bars or revisions, and
                `caption=False`.
        """
        return _report("figures").draw(self, kind, options)

    def save(
        self, path: str | os.PathLike[str], kind: str | None = None, **options: int | bool
    ) -> None:
        """Write a .json or .html file, or the `figure` as .svg, .png or .pdf."""
        _report("exports").save(self, path, kind, options)

    def _repr_html_(self) -> str:
        return _report("exports").notebook_html(self)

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
        for row in self.rows:
            if row.name == key:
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
        return _report("exports").text(self)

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


def largest_rows(rows: Sequence[AnyRow], most: int | None) -> list[AnyRow]:
    """The largest rows, in the order that they came in."""
    ranked = sorted(range(len(rows)), key=lambda index: -abs(rows[index].value))
    return [rows[index] for index in sorted(ranked[:most])]


def plain(value: Any) -> Any:
    if isinstance(value, Result):
        return value.to_dict()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [plain(item) for item in value]
    return value


def _report(name: str) -> Any:
    # These draw results, so they come after them.
    return import_module(f"pathsum.draw.{name}")
