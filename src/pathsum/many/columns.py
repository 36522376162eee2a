"""What the columns of a file mean: a role for each, and how to find its value in a record.

A role's source is a column (`good`), a path into one (`metadata.subject`, `choices[answerKey]`),
the first of several that is filled (`prompt|text`), or a template (`{subject} is in`).
"""

import ast
import math
import re
import warnings
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from pathsum.errors import PathsumError, did_you_mean

ROLES = ("prompt", "contrast", "target", "versus", "target_id", "versus_id", "greater_than", "pair")
_LONGEST_PATH, _LONGEST_LITERAL = 300, 1 << 20
_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}

Columns = str | Mapping[str, str | None]
Fields = Mapping[str, Any]
# A comma and a space may be part of a template, so they start a new role only if it is a known one.
_NEXT_ROLE = re.compile(rf",(?=\w+\s*=)|,\s+(?=(?:{'|'.join(ROLES)}|at_\w+)\s*=)")
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_INDEXED = re.compile(r"(.+)\[([^\[\]]+)\]", re.DOTALL)


def parse_columns(given: Columns | None) -> dict[str, str]:
    """Each role's source. An empty one says that no column has that role."""
    if given is None:
        return {}
    if isinstance(given, str):
        parts = [part.partition("=") for part in _NEXT_ROLE.split(given)]
        pairs: list[tuple[Any, Any]] = [
            (role, _unescaped(source)) for role, equals, source in parts if equals
        ]
        well_formed = len(pairs) == len(parts)
    else:
        pairs = list(given.items()) if isinstance(given, Mapping) else []
        well_formed = isinstance(given, Mapping)
    if not well_formed or not all(isinstance(source, str | None) for _, source in pairs):
        raise PathsumError(
            f"The columns are {str(given)[:80]!r}, but they must be like "
            '`columns="prompt=sentence,target=good"`.'
        )
    columns = {_role(str(role)): source or "" for role, source in pairs}
    if len(set(map(side_of, columns))) < len(pairs):
        raise PathsumError("The columns give one role twice. Give each once.")
    if any(len(path) > _LONGEST_PATH for source in columns.values() for path in paths_in(source)):
        raise PathsumError(f"A column's name is over {_LONGEST_PATH} characters. Shorten it.")
    return columns


def side_of(role: str) -> str:
    """The part of a question that a role fills."""
    sides = {"target_id": "target", "greater_than": "target", "versus_id": "versus"}
    return sides.get(role, role)


@lru_cache(maxsize=1024)
def key(name: str) -> str:
    """A column's name, whatever its case and spacing."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def keyed(record: Mapping[Any, Any]) -> dict[str, Any]:
    return {key(str(name)): value for name, value in record.items()}


@lru_cache(maxsize=256)
def is_template(source: str) -> bool:
    return any(match[1] for match in _PLACEHOLDER.finditer(source))


def paths_in(source: str) -> list[str]:
    if is_template(source):
        return [match[1] for match in _PLACEHOLDER.finditer(source) if match[1]]
    return source.split("|") if source else []


def names_in(source: str) -> set[str]:
    """The columns that a source may read."""
    names = set()
    for path in paths_in(source):
        outer, *indexes = re.split(r"[\[\]]", path)
        for part in (path, outer, *(index for index in indexes if whole_number(index) is None)):
            names |= {key(part), key(part.partition(".")[0])}
    return names - {""}


def value_of(source: str, record: Fields) -> Any:
    """None if it is blank, or if a template lacks any of its parts."""
    if source and source in record:
        return None if is_blank(record[source]) else record[source]
    values = [_at(path, record) for path in paths_in(source)]
    if not is_template(source):
        return next((value for value in values if not is_blank(value)), None)
    if any(map(is_blank, values)):
        return None
    parts = (str(without_point(value)) for value in values)
    return _PLACEHOLDER.sub(lambda match: next(parts) if match[1] else match[0][0], source)


def is_blank(value: object) -> bool:
    if isinstance(value, str | list | tuple):
        return len(value) == 0
    # pandas marks a gap with NaN, or with a value of its own.
    is_nan = isinstance(value, float) and math.isnan(value)
    return value is None or is_nan or type(value).__name__ == "NAType"


def without_point(value: Any) -> Any:
    """In a column with gaps, pandas turns 4 into 4.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def whole_number(value: object) -> int | None:
    """The number in a cell, which a spreadsheet may have written as 5335.0 or 5335,00."""
    found = re.fullmatch(r"\s*(-?[0-9]{1,9})([.,]0{1,2})?\s*", str(value)[:40])
    return int(found[1]) if found and isinstance(value, str | int | float) else None


def unpacked(value: Any) -> Any:
    """A table holds a list or a dict as its text in Python or JSON."""
    if not isinstance(value, str) or len(value) > _LONGEST_LITERAL:
        return value
    if not re.fullmatch(r"\[.+\]|\{.+\}", value.strip(), re.DOTALL):
        return value
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about stray backslashes
            found = ast.literal_eval(value.strip())
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return value
    return found if isinstance(found, list | dict) and found != [...] else value


def _unescaped(source: str) -> str:
    """A shell has no easy way to type a line break."""
    if not is_template(source):
        return source
    return re.sub(r"\\([nt\\])", lambda escape: _ESCAPES[escape[1]], source)


def _role(name: str) -> str:
    role = key(name)
    if role not in ROLES and not re.fullmatch(r"at_\w+", role):
        raise PathsumError(
            f"{name[:80]!r} is not a role for a column. Choose from {', '.join(ROLES)} and at_NAME."
            + did_you_mean(role, ROLES)
        )
    return role


def _at(path: str, record: Fields) -> Any:
    if key(path) in record:
        return record[key(path)]
    if indexed := _INDEXED.fullmatch(path):
        outer, index = indexed.groups()
        step = index if whole_number(index) is not None else _at(index, record)
    else:
        outer, _, step = path.rpartition(".")
    inside = unpacked(_at(outer, record)) if outer else None
    if isinstance(inside, Mapping):
        return keyed(inside).get(key(str(step)))
    number = whole_number(step)
    if isinstance(inside, list | tuple) and number is not None:
        return inside[number] if -len(inside) <= number < len(inside) else None
    return None
