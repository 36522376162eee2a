"""The one shape that every answer has: rows, and some facts about them."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from importlib import import_module
from typing import Any

from pathsum.report.blocks import Block
from pathsum.report.terminal import as_text

SCHEMA = 1


class Row(Mapping[str, Any]):
    """A name, a value, and details that depend on the question. Every key is also an attribute."""

    name: str
    value: float

    def __init__(self, name: str, value: float | None, /, **details: Any) -> None:
        self.__dict__.update(name=name, value=value, **details)

    def __getattr__(self, key: str) -> Any:
        raise AttributeError(f"This row has no {key}. It has {', '.join(self.__dict__)}.")

    def __setattr__(self, key: str, value: Any) -> None:
        raise AttributeError("A row cannot be changed. Copy it with dict(row).")

    def __getitem__(self, key: str) -> Any:
        return self.__dict__[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.__dict__)

    def __len__(self) -> int:
        return len(self.__dict__)

    def __repr__(self) -> str:
        return f"Row({', '.join(f'{key}={value!r}' for key, value in self.items())})"


class Result:
    """An answer. It prints as a table, and each key of its JSON is an attribute.

    Iterate over it for its rows, or index it by a row's number or name.
    """

    def __init__(
        self,
        rows: Iterable[Row],
        facts: Mapping[str, Any],
        show: Callable[["Result"], Iterable[Block]],
        page: str | None = None,
    ) -> None:
        """A fact that costs a pass is given as a function, and worked out when it is first read."""
        self.rows = tuple(rows)
        self._facts = {"schema": SCHEMA, **facts}
        self._show = show
        self._page = page

    def to_dict(self) -> dict[str, Any]:
        """Plain data: what `--json` prints."""
        return {key: plain(getattr(self, key)) for key in (*self._facts, "rows")}

    def to_pandas(self) -> Any:
        """The rows as a data frame."""
        return _module("exports").data_frame(self)

    def figure(self, kind: str | None = None) -> Any:
        """A matplotlib figure: flow, circuit, revisions, composition, loss, heads or bars."""
        return _module("figures").draw(self, kind)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .json or .html file, or the figure as .svg, .png or .pdf."""
        _module("exports").save(self, path)

    def _repr_html_(self) -> str:
        return _module("exports").notebook_html(self)

    def __getattr__(self, key: str) -> Any:
        facts = self.__dict__.get("_facts", {})
        if key not in facts:
            raise AttributeError(f"This result has no {key}. It has rows, {', '.join(facts)}.")
        if callable(facts[key]):
            facts[key] = facts[key]()
        return facts[key]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._facts]

    def __getitem__(self, key: int | slice | str) -> Any:
        if not isinstance(key, str):
            return self.rows[key]
        for row in self.rows:
            if row.name == key:
                return row
        raise KeyError(key)

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __float__(self) -> float:
        if len(self.rows) != 1:
            raise TypeError(f"This result has {len(self.rows)} rows. Take one row's value.")
        return self.rows[0].value

    def __repr__(self) -> str:
        return as_text(blocks_of(self))

    def __reduce__(self) -> tuple[Any, ...]:
        # Settle what is still to be worked out, so that a copy does not carry the model with it.
        facts = {key: getattr(self, key) for key in self._facts}
        return Result, (self.rows, facts, partial(_settled, blocks_of(self)), self._page)


def blocks_of(result: Result) -> list[Block]:
    return list(result._show(result))


def _module(name: str) -> Any:
    # These read results, so they cannot be imported before this class exists.
    return import_module(f"{__package__}.{name}")


def _settled(blocks: Sequence[Block], result: Result) -> Sequence[Block]:
    return blocks


def plain(value: Any) -> Any:
    if isinstance(value, Result):
        return value.to_dict()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value
