"""A finished run's file. Its rows may have been sorted since, but none lost, doubled or changed.

Every row says which it is, of how many. Its `check` is a sum of its numbers and a hash of their
names, rather than a hash of it all, because a spreadsheet saves numbers with fewer digits.
"""

import math
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from pathsum.datasets.run_format import (
    END,
    FORMAT,
    QUESTIONS,
    SUM,
    Outcome,
    Setting,
    adds_up,
    damaged,
    not_a_run,
    read_setting,
)
from pathsum.datasets.run_tables import Record, read_table, write_table

_ROUNDING = 1e-6


def write_run(path: Path, setting: Setting, chunks: Iterable[list[Outcome]], rows: int) -> None:
    write_table(path, _as_records(setting, chain.from_iterable(chunks), rows))


def _as_records(setting: Setting, outcomes: Iterable[Outcome], rows: int) -> Iterator[Record]:
    model, options, row = _encodable(setting.model), setting.text, 0
    for outcome in outcomes:
        run = FORMAT, model, outcome.revision, outcome.commit, options
        texts = map(_encodable, (outcome.prompt, outcome.target, outcome.versus))
        shared = *run, outcome.line, *texts, outcome.total, outcome.constant, outcome.error
        for question, written, value in outcome.rows:
            row, name = row + 1, _encodable(written)
            check = round(_check(outcome, row, question, name, value), 8)
            yield Record._make((*shared, question, name, value, check, row, rows))


class FinishedRun:
    def __init__(self, path: Path) -> None:
        self.path = path
        with closing(read_table(path)) as records:
            first = next(records, None)
        if first is None:
            raise not_a_run(path, "it has no rows")
        self.setting = read_setting(path, first.format, first.model, first.options)
        self.numbered = first.format > 1
        self._first = first

    def outcomes(self) -> Iterator[Outcome]:
        """They are a whole run's only once the last has been given with no error."""
        return self._numbered() if self.numbered else self._unnumbered()

    def _numbered(self) -> Iterator[Outcome]:
        for _, pairs in groupby(self._in_order(), lambda one: (one.revision, one.line)):
            first, *others = pairs
            yield _outcome(first, [(r.question, r.name, r.value) for r in (first, *others)])

    def _in_order(self) -> Iterator[Record]:
        """Only rows that come before their turn are held, so an unsorted file takes no memory."""
        early: dict[int, Record] = {}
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
            outcome.rows.append(
                (sys.intern(record.question), sys.intern(record.name), record.value)
            )
        options = self.setting.options
        named = [(SUM, text) for text in options["sums"]] + [(END, "prompt"), (END, "contrast")]
        ranks = {row: rank for rank, row in enumerate(named)}
        for _, outcome in sorted(found.items()):
            if not adds_up(outcome, options):
                fault = f"the prompt of line {outcome.line} has rows missing, doubled or changed"
                raise damaged(self.path, fault)
            outcome.rows.sort(key=lambda row: (QUESTIONS.index(row[0]), ranks.get(row[:2], 0)))
            yield outcome

    def _records(self) -> Iterator[Record]:
        first, revisions = self._first, self.setting.options["revisions"]
        run = (first.format, first.model, first.options, first.rows)
        for record in read_table(self.path):
            alike = (record.format, record.model, record.options, record.rows) == run
            if not alike or record.revision not in revisions:
                raise damaged(self.path, "a row is cut short, or comes from another run")
            yield record


def _outcome(record: Record, rows: list[Any]) -> Outcome:
    return Outcome._make([*(getattr(record, field) for field in Outcome._fields[:-1]), rows])


def _check(
    prompt: Outcome | Record, row: int, question: str, name: str, value: float | None
) -> float:
    # A row with no value has free text for its name, which a spreadsheet may read as a date.
    about = f"{row} {prompt.revision} {prompt.line} {question} {'' if value is None else name}"
    total, constant, error = prompt.total or 0.0, prompt.constant or 0.0, prompt.error or 0.0
    # Each number has its own factor, so that two cannot change places unseen.
    weighted = (value or 0.0) + total / 2 + constant / 3 + error / 4
    return zlib.crc32(about.encode()) / 2**32 + weighted


def _sharing_text(record: Record) -> Record:
    return Record._make(sys.intern(cell) if isinstance(cell, str) else cell for cell in record)


def _encodable(text: str) -> str:
    """A byte that was not UTF-8 is written out, as neither format can hold it."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
