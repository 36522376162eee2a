"""The table of a finished run, as CSV or Parquet."""

import csv
import math
import sys
import unicodedata
import zlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import cache
from importlib import import_module
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

from pathsum.errors import need_extra
from pathsum.files import decoding, find_header
from pathsum.many.run_format import (
    END,
    FORMAT,
    QUESTIONS,
    SUM,
    Outcome,
    Setting,
    adds_up,
    damaged,
    not_a_run,
    read_key,
    read_setting,
)

SUFFIXES = (".parquet", ".csv")
_FORMULA_STARTS = ("=", "+", "-", "@")
_ROWS_AT_ONCE = 8192
_SINCE_FORMAT_2 = ("check", "row", "rows")
_ROUNDING = 1e-6


class TableRecord(NamedTuple):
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
    column: kind if kind in (int, str) else float
    for column, kind in TableRecord.__annotations__.items()
}


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def write_table(path: Path, records: Iterator[TableRecord]) -> None:
    write = _write_parquet if is_parquet(path) else _write_csv
    write(path, _in_pieces(records))


def _in_pieces(records: Iterator[TableRecord]) -> Iterator[list[TableRecord]]:
    while piece := list(islice(records, _ROWS_AT_ONCE)):
        yield piece


def read_table(path: Path) -> Generator[TableRecord, None, None]:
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


def _write_csv(path: Path, pieces: Iterable[list[TableRecord]]) -> None:
    # The byte-order mark tells a spreadsheet that this is UTF-8. pandas and polars skip it.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(TableRecord._fields)
        for records in pieces:
            texts = {cell for record in records for cell in record if isinstance(cell, str)}
            safe: dict[object, str] = {text: as_text(text) for text in texts}
            writer.writerows([safe.get(cell, cell) for cell in record] for record in records)


def _read_csv(path: Path) -> Iterator[TableRecord]:
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 30))
    with path.open("rb") as raw, decoding(raw, path) as file:
        header_line, columns, delimiter = find_header(file, ["format"])
        lines, places = csv.reader(file, delimiter=delimiter), _places(path, columns)
        for cells in lines:
            if not any(map(str.strip, cells)):
                continue
            line = f"line {header_line + lines.line_num}"
            if len(cells) < len(columns):
                raise damaged(path, f"{line} is cut short")
            own = [None if place is None else cells[place].removeprefix("'") for place in places]
            yield _record(path, own, line)


def _write_parquet(path: Path, pieces: Iterable[list[TableRecord]]) -> None:
    arrow, parquet = import_module("pyarrow"), import_module("pyarrow.parquet")
    types = {int: arrow.int64(), float: arrow.float64(), str: arrow.string()}
    schema = arrow.schema([(column, types[kind]) for column, kind in _KINDS.items()])
    # Given a name, pyarrow would take one with a colon for an address.
    with path.open("wb") as file, parquet.ParquetWriter(file, schema) as writer:
        for records in pieces:
            columns = [list(column) for column in zip(*records, strict=True)]
            writer.write_table(arrow.table(columns, schema=schema))


def _read_parquet(path: Path) -> Iterator[TableRecord]:
    need_extra("pyarrow", "parquet", "Reading Parquet")
    with path.open("rb") as raw, import_module("pyarrow.parquet").ParquetFile(raw) as file:
        places = _places(path, file.schema_arrow.names)
        for batch in file.iter_batches(_ROWS_AT_ONCE):
            blank = [None] * len(batch)
            columns = [blank if place is None else batch[place].to_pylist() for place in places]
            yield from (_record(path, cells, "a row") for cells in zip(*columns, strict=True))


def _places(path: Path, columns: list[str]) -> list[int | None]:
    for column in TableRecord._fields:
        if column not in columns and column not in _SINCE_FORMAT_2:
            raise not_a_run(path, f"it has no column {column}")
    return [columns.index(column) if column in columns else None for column in TableRecord._fields]


def _record(path: Path, cells: Sequence[Any], where: str) -> TableRecord:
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
    return TableRecord(*values)


# A finished run's file. Its rows may have been sorted since, but none lost, doubled or changed.
#
# Every row says which it is, of how many. Its `check` is a sum of its numbers and a hash of their
# names, rather than a hash of it all, because a spreadsheet saves numbers with fewer digits.


def write_run(path: Path, setting: Setting, chunks: Iterable[list[Outcome]], rows: int) -> None:
    write_table(path, _as_records(setting, chain.from_iterable(chunks), rows))


def _as_records(setting: Setting, outcomes: Iterable[Outcome], rows: int) -> Iterator[TableRecord]:
    model, options, row = _encodable(setting.model), setting.text, 0
    for outcome in outcomes:
        run = FORMAT, model, outcome.revision, outcome.commit, options
        texts = map(_encodable, (outcome.prompt, outcome.target, outcome.versus))
        shared = *run, outcome.line, *texts, outcome.total, outcome.constant, outcome.error
        for (question, written, _), value in outcome.rows:
            row, name = row + 1, _encodable(written)
            check = round(_check(outcome, row, question, name, value), 8)
            yield TableRecord._make((*shared, question, name, value, check, row, rows))


class FinishedRun:
    def __init__(self, path: Path) -> None:
        self.path = path
        with closing(read_table(path)) as records:
            first = next(records, None)
        if first is None:
            raise not_a_run(path, "it has no rows")
        self.setting = read_setting(path, first.format, first.model, first.options)
        self.numbered = first.format > 1
        self._first, self._key = first, cache(read_key)

    def outcomes(self) -> Iterator[Outcome]:
        """They are a whole run's only once the last has been given with no error."""
        return self._numbered() if self.numbered else self._unnumbered()

    def _numbered(self) -> Iterator[Outcome]:
        for _, pairs in groupby(self._in_order(), lambda one: (one.revision, one.line)):
            first, *others = pairs
            yield _outcome(
                first, [(self._key(r.question, r.name), r.value) for r in (first, *others)]
            )

    def _in_order(self) -> Iterator[TableRecord]:
        """Only rows that come before their turn are held, so an unsorted file takes no memory."""
        early: dict[int, TableRecord] = {}
        turn, rows = 1, self._first.rows
        for record in self._records():
            if record.check is None or not 1 <= record.row <= rows:
                raise damaged(self.path, "a row has lost its `row`, `rows` or `check`")
            size = 1 + sum(abs(x or 0.0) for x in (record.total, record.constant, record.value))
            check = _check(record, record.row, record.question, record.name, record.value)
            if not abs(check - record.check) <= _ROUNDING * size < math.inf:
                raise damaged(self.path, f"row {record.row:,} has been changed or rounded")
            if record.row < turn or record.row in early:
                raise damaged(self.path, f"row {record.row:,} is there twice")
            early[record.row] = record if record.row == turn else _sharing_text(record)
            while turn in early:
                yield early.pop(turn)
                turn += 1
        if turn <= rows:
            missing = rows - (turn - 1) - len(early)
            raise damaged(
                self.path, f"it lacks {missing:,} of its {rows:,} rows, from row {turn:,}"
            )

    def _unnumbered(self) -> Iterator[Outcome]:
        found: dict[tuple[str, int], Outcome] = {}
        for record in self._records():
            outcome = found.setdefault((record.revision, record.line), _outcome(record, []))
            if repr(outcome.total) != repr(record.total):
                raise damaged(self.path, f"the prompt of line {record.line} has two totals")
            outcome.rows.append((self._key(record.question, record.name), record.value))
        options = self.setting.options
        named = [(SUM, text) for text in options["sums"]] + [(END, "prompt"), (END, "contrast")]
        ranks = {row: rank for rank, row in enumerate(named)}
        for _, outcome in sorted(found.items()):
            if not adds_up(outcome, options):
                fault = f"the prompt of line {outcome.line} has rows missing, doubled or changed"
                raise damaged(self.path, fault)
            outcome.rows.sort(
                key=lambda row: (QUESTIONS.index(row[0].question), ranks.get(row[0][:2], 0))
            )
            yield outcome

    def _records(self) -> Iterator[TableRecord]:
        first, revisions = self._first, self.setting.options["revisions"]
        run = (first.format, first.model, first.options, first.rows)
        for record in read_table(self.path):
            alike = (record.format, record.model, record.options, record.rows) == run
            if not alike or record.revision not in revisions:
                raise damaged(self.path, "a row is cut short, or comes from another run")
            yield record


def _outcome(record: TableRecord, rows: list[Any]) -> Outcome:
    return Outcome._make([*(getattr(record, field) for field in Outcome._fields[:-1]), rows])


def _check(
    prompt: Outcome | TableRecord, row: int, question: str, name: str, value: float | None
) -> float:
    # A row with no value has free text for its name, which a spreadsheet may read as a date.
    about = f"{row} {prompt.revision} {prompt.line} {question} {'' if value is None else name}"
    total, constant, error = prompt.total or 0.0, prompt.constant or 0.0, prompt.error or 0.0
    # Each number has its own factor, so that two cannot change places unseen.
    weighted = (value or 0.0) + total / 2 + constant / 3 + error / 4
    return zlib.crc32(about.encode()) / 2**32 + weighted


def _sharing_text(record: TableRecord) -> TableRecord:
    return TableRecord._make(sys.intern(cell) if isinstance(cell, str) else cell for cell in record)


def _encodable(text: str) -> str:
    """A byte that was not UTF-8 is written out, as neither format can hold it."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
