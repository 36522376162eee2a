"""The user's own words for features: from a mapping, a list, or a JSON, JSON Lines or CSV file."""

import csv
import io
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pathsum.errors import PathsumError
from pathsum.files import find_header, read_text

Labels = Mapping[int, str] | Mapping[str, str] | Sequence[str] | str | os.PathLike[str]

_NUMBER_KEYS = ("feature", "index")
_LABEL_KEYS = ("label", "description")
_FORMS = (
    'Labels are {"12": "years"}, or a list of texts in order, or rows that each have a feature '
    "and a label."
)


def labels_of(given: Labels, size: int) -> dict[int, str]:
    """A feature that is labelled more than once has all of its labels."""
    where = os.fspath(given) if isinstance(given, str | os.PathLike) else "The labels"
    entries = _read(Path(given)) if isinstance(given, str | os.PathLike) else given
    labels: dict[int, list[str]] = {}
    for key, label in _pairs(entries, where):
        match = re.fullmatch(r"(?:l[0-9]+f)?([0-9]{1,9})(?:\.0)?", str(key).strip().lower())
        if not match or int(match[1]) >= size:
            raise PathsumError(
                f"{where}: {str(key)[:40]!r} is not a feature. This dictionary has 0-{size - 1}."
            )
        if not isinstance(label, str | int | None):
            raise PathsumError(f"{where}: the label of feature {match[1]} is not text. {_FORMS}")
        if label is not None and str(label).strip():
            labels.setdefault(int(match[1]), []).append(str(label).strip())
    return {number: "; ".join(dict.fromkeys(texts)) for number, texts in labels.items()}


def _pairs(entries: Any, where: str) -> Iterable[tuple[object, object]]:
    if isinstance(entries, Mapping):
        return entries.items()
    if not isinstance(entries, Sequence) or isinstance(entries, str | bytes):
        raise PathsumError(f"{where} cannot be read as labels. {_FORMS}")
    if not any(isinstance(entry, Mapping) for entry in entries):
        return enumerate(entries)
    return [(_field(row, _NUMBER_KEYS, where), _field(row, _LABEL_KEYS, where)) for row in entries]


def _field(row: object, names: Sequence[str], where: str) -> object:
    fields = {str(k).strip().lower(): v for k, v in row.items()} if isinstance(row, Mapping) else {}
    for name in names:
        if name in fields:
            return fields[name]
    raise PathsumError(f"{where} has a row with no {' or '.join(names)}. {_FORMS}")


def _read(file: Path) -> Any:
    text = read_text(file)
    try:
        if file.suffix.lower() == ".json":
            return json.loads(text)
        if file.suffix.lower() == ".jsonl":
            return [json.loads(line) for line in text.split("\n") if line.strip()]
        return _table(text)
    except (ValueError, RecursionError, csv.Error) as error:
        raise PathsumError(
            f"{file} cannot be read: {error}. Give labels as JSON, JSON Lines or CSV."
        ) from None


def _table(text: str) -> list[dict[str, str]]:
    file = io.StringIO(text, newline="")
    _, header, delimiter = find_header(file, (*_NUMBER_KEYS, *_LABEL_KEYS))
    lines = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
    rows = [row for row in lines if any(cell.strip() for cell in row)]
    if not header or not rows:
        raise ValueError("it has no rows under a header such as feature,label")
    for row in rows:
        if any(cell.strip() for cell in row[len(header) :]):
            raise ValueError(f"the row of {row[0][:40]!r} has more cells than the header")
    return [dict.fromkeys(header, "") | dict(zip(header, row, strict=False)) for row in rows]
