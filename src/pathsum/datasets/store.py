"""A run's results on disk, and what it takes to resume one.

While a run lasts, each finished chunk of prompts is one file in OUTPUT.partial, written whole or
not at all. When all are there they become OUTPUT. So a run can be stopped anywhere, and no row is
lost or doubled.
"""

import csv
import json
import shutil
from collections.abc import Iterable, Iterator
from importlib import import_module
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from pathsum.errors import PathsumError, need_extra
from pathsum.files import check_output, replacing

FORMAT = 1
# What a row answers.
SPLIT, SUM, TOP, REST, SKIPPED = "split", "sum", "top", "rest", "skipped"
END, CONTRAST = "end", "contrast"

_COLUMNS = {
    "format": int,
    "model": str,
    "revision": str,
    "commit": str,
    "options": str,
    "line": int,
    "prompt": str,
    "target": str,
    "versus": str,
    "total": float,
    "constant": float,
    "error": float,
    "question": str,
    "name": str,
    "value": float,
}
# A spreadsheet would run these as formulas, so in a CSV they get an apostrophe before them.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


class Outcome(NamedTuple):
    """One prompt's results: rows of question, name and value. A skipped prompt has no total."""

    revision: str
    commit: str
    line: int
    prompt: str
    target: str
    versus: str
    total: float | None
    constant: float | None
    error: float | None
    rows: list[Any]


class Store:
    def __init__(self, path: Path, model: str, options: dict[str, Any]) -> None:
        self.path = check_output(path, ".parquet", ".csv")
        self.partial = self.path.with_name(self.path.name + ".partial")
        self.setting = (FORMAT, model, json.dumps(options, sort_keys=True))
        self.parquet = self.path.suffix.lower() == ".parquet"
        if self.parquet:
            need_extra("pyarrow", "parquet", "Writing Parquet")
        self.finished = self.path.exists()
        manifest = self.partial / "run.json"
        if self.finished:
            first = next(self._rows(), [None] * 5)
            self._check(self.path, (first[0], first[1], first[4]))
            if self._read(manifest) == list(self.setting):
                self.discard()
        elif manifest.exists():
            self._check(self.partial, tuple(self._read(manifest) or [None] * 3))
        elif self.partial.is_file() or any(self.partial.glob("[!.]*")):
            self._check(self.partial, (None,) * 3)
        else:
            self._write(manifest, self.setting)

    def load(self, chunk: int) -> list[Outcome] | None:
        """A finished chunk. One that is missing or damaged is simply done again."""
        found = self._read(self.partial / f"{chunk}.json")
        return None if found is None else [Outcome(*outcome) for outcome in found]

    def save(self, chunk: int, outcomes: list[Outcome]) -> None:
        self._write(self.partial / f"{chunk}.json", outcomes)

    def finish(self, chunks: int) -> None:
        pieces = (self._flat(self.load(chunk) or []) for chunk in range(chunks))
        with replacing(self.path, self.partial) as temporary:
            (_write_parquet if self.parquet else _write_csv)(temporary, pieces)
        self.discard()

    def discard(self) -> None:
        shutil.rmtree(self.partial, ignore_errors=True)

    def outcomes(self) -> Iterator[Outcome]:
        """Those of a finished run."""
        for head, rows in groupby(self._rows(), lambda row: (*row[2:4], *row[5:12])):
            yield Outcome(*head, [row[12:] for row in rows if row[12]])  # type: ignore[call-arg]

    def _flat(self, outcomes: list[Outcome]) -> list[tuple[Any, ...]]:
        version, model, options = self.setting
        return [
            (version, model, *outcome[:2], options, *outcome[2:-1], *row)
            for outcome in outcomes
            for row in outcome.rows or [("", "", None)]
        ]

    def _check(self, place: Path, found: tuple[Any, ...]) -> None:
        if found == self.setting:
            return
        reason = "is not a run that this pathsum can read"
        if found[0] == FORMAT:
            old, new = ({"model": s[1], **json.loads(s[2])} for s in (found, self.setting))
            changed = [key for key in new | old if old.get(key) != new[key]]
            reason = f"holds a run with other options ({', '.join(changed)})"
        raise PathsumError(f"{place} {reason}. Give another output, or delete it first.")

    def _rows(self) -> Iterator[list[Any]]:
        try:
            yield from (_read_parquet if self.parquet else _read_csv)(self.path)
        except (ValueError, OSError, KeyError, csv.Error):
            raise PathsumError(
                f"{self.path} is not a run that this pathsum can read. Give another output, or "
                "delete it first."
            ) from None

    def _read(self, file: Path) -> Any:
        try:
            return json.loads(file.read_bytes())
        except (OSError, ValueError):
            return None

    def _write(self, file: Path, content: object) -> None:
        with replacing(file) as temporary:
            self.partial.mkdir(exist_ok=True)
            temporary.write_text(json.dumps(content), "utf-8")


def _write_csv(path: Path, pieces: Iterable[list[tuple[Any, ...]]]) -> None:
    def safe(cell: object) -> object:
        formula = isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS)
        return f"'{cell}" if formula else cell

    # The byte-order mark tells a spreadsheet that this is UTF-8. pandas and polars skip it.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(_COLUMNS)
        for rows in pieces:
            writer.writerows(map(safe, row) for row in rows)


def _read_csv(path: Path) -> Iterator[list[Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 30))
    with path.open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file, restval=""):
            yield [
                row[key].removeprefix("'") if kind is str else kind(row[key]) if row[key] else None
                for key, kind in _COLUMNS.items()
            ]


def _write_parquet(path: Path, pieces: Iterable[list[tuple[Any, ...]]]) -> None:
    arrow, parquet = import_module("pyarrow"), import_module("pyarrow.parquet")
    types = {int: arrow.int64(), float: arrow.float64(), str: arrow.string()}
    schema = arrow.schema([(key, types[kind]) for key, kind in _COLUMNS.items()])
    with parquet.ParquetWriter(path, schema) as writer:
        for rows in filter(None, pieces):
            writer.write_table(arrow.table(list(map(list, zip(*rows, strict=True))), schema=schema))


def _read_parquet(path: Path) -> Iterator[list[Any]]:
    with import_module("pyarrow.parquet").ParquetFile(path) as file:
        for batch in file.iter_batches(8192):
            yield from ([row[key] for key in _COLUMNS] for row in batch.to_pylist())
