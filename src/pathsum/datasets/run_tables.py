"""The table of a finished run, as CSV or Parquet."""

import csv
import unicodedata
from collections.abc import Generator, Iterable, Iterator, Sequence
from importlib import import_module
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from pathsum.datasets.run_format import damaged, not_a_run
from pathsum.errors import need_extra
from pathsum.files import decoding

SUFFIXES = (".parquet", ".csv")

_FORMULA_STARTS = ("=", "+", "-", "@")
_ROWS_AT_ONCE = 8192


class Record(NamedTuple):
    """One row of the table. Format 1 lacks the last three columns."""

    format: int
    model: str
    revision: str
    commit: str
    options: str
    line: int
    prompt: str
    target: str
    versus: str
    total: float | None
    constant: float | None
    error: float | None
    question: str
    name: str
    value: float | None
    check: float | None
    row: int
    rows: int


_KINDS: dict[str, type] = {
    column: kind if kind in (int, str) else float for column, kind in Record.__annotations__.items()
}
_SINCE_FORMAT_2 = ("check", "row", "rows")


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def write_table(path: Path, records: Iterator[Record]) -> None:
    write = _write_parquet if is_parquet(path) else _write_csv
    write(path, _in_pieces(records))


def _in_pieces(records: Iterator[Record]) -> Iterator[list[Record]]:
    while piece := list(islice(records, _ROWS_AT_ONCE)):
        yield piece


def read_table(path: Path) -> Generator[Record, None, None]:
    """The rows in the order of the file. Columns may have been moved, and others added."""
    try:
        yield from _read_parquet(path) if is_parquet(path) else _read_csv(path)
    except (ValueError, OSError, NotImplementedError, csv.Error) as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0][:120]
        raise not_a_run(path, f"it cannot be read ({cause.rstrip('.')})") from None


def as_text(text: str) -> str:
    """A spreadsheet would run some text as a formula, so that gets an apostrophe before it."""
    # It looks past white space and control characters, and may take a full-width sign for a plain one.
    seen = (letter for letter in text if unicodedata.category(letter)[0] not in "CZ")
    first = unicodedata.normalize("NFKC", next(seen, ""))
    risky = first.startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r", "\n"))
    # Reading takes one apostrophe off, so text that has its own needs another.
    return f"'{text}" if risky or text.startswith("'") else text


def _write_csv(path: Path, pieces: Iterable[list[Record]]) -> None:
    # The byte-order mark tells a spreadsheet that this is UTF-8. pandas and polars skip it.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(Record._fields)
        for records in pieces:
            texts = {cell for record in records for cell in record if isinstance(cell, str)}
            safe: dict[object, str] = {text: as_text(text) for text in texts}
            writer.writerows([safe.get(cell, cell) for cell in record] for record in records)


def _read_csv(path: Path) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 30))
    with path.open("rb") as raw, decoding(raw, path) as file:
        header = file.readline(1 << 16)
        # Where a comma marks decimals, a spreadsheet saves with semicolons.
        delimiter = max(",;\t", key=header.count)
        lines = csv.reader(chain([header], file), delimiter=delimiter)
        columns = [name.strip().lower() for name in next(lines, [])]
        places = _places(path, columns)
        for cells in lines:
            if not any(map(str.strip, cells)):
                continue
            if len(cells) < len(columns):
                raise damaged(path, f"line {lines.line_num} is cut short")
            own = [None if place is None else cells[place].removeprefix("'") for place in places]
            yield _record(path, own, f"line {lines.line_num}")


def _write_parquet(path: Path, pieces: Iterable[list[Record]]) -> None:
    arrow, parquet = import_module("pyarrow"), import_module("pyarrow.parquet")
    types = {int: arrow.int64(), float: arrow.float64(), str: arrow.string()}
    schema = arrow.schema([(column, types[kind]) for column, kind in _KINDS.items()])
    # Given a name, pyarrow would take one with a colon for an address.
    with path.open("wb") as file, parquet.ParquetWriter(file, schema) as writer:
        for records in pieces:
            columns = [list(column) for column in zip(*records, strict=True)]
            writer.write_table(arrow.table(columns, schema=schema))


def _read_parquet(path: Path) -> Iterator[Record]:
    need_extra("pyarrow", "parquet", "Reading Parquet")
    with path.open("rb") as raw, import_module("pyarrow.parquet").ParquetFile(raw) as file:
        places = _places(path, file.schema_arrow.names)
        for batch in file.iter_batches(_ROWS_AT_ONCE):
            blank = [None] * len(batch)
            columns = [blank if place is None else batch[place].to_pylist() for place in places]
            yield from (_record(path, cells, "a row") for cells in zip(*columns, strict=True))


def _places(path: Path, columns: list[str]) -> list[int | None]:
    for column in Record._fields:
        if column not in columns and column not in _SINCE_FORMAT_2:
            raise not_a_run(path, f"it has no column {column}")
    return [columns.index(column) if column in columns else None for column in Record._fields]


def _record(path: Path, cells: Sequence[Any], where: str) -> Record:
    values: list[Any] = []
    for (column, kind), cell in zip(_KINDS.items(), cells, strict=True):
        if kind is str:
            values.append("" if cell is None else str(cell))
        elif cell is None or cell == "":
            values.append(0 if kind is int else None)
        else:
            number = cell.replace(",", ".") if isinstance(cell, str) else cell
            try:
                values.append(kind(float(number)))
            except (ValueError, TypeError, OverflowError):
                raise damaged(path, f"{where} has {str(cell)[:40]!r} as its {column}") from None
    return Record(*values)
