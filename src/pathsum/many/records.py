"""Records from a file, however it was saved: CSV, TSV, JSON, JSON Lines or plain text."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from pathsum.errors import PathsumError
from pathsum.files import LINES_ABOVE_A_HEADER, split_header
from pathsum.many.columns import key, keyed
from pathsum.many.layouts import PROMPTS, TARGETS, VERSUS

SUFFIXES = (".csv", ".tsv", ".tab", ".json", ".jsonl", ".ndjson", ".txt")
_KEY = "key"
# What R and NumPy write in an empty cell.
_MISSING = ("", "NA", "NaN", "nan")
_LISTS_OF_ROWS = ("prompts", "samples", "examples", "data", "rows", "records", "items")

# A line number, and a record or the reason that there is none.
NumberedRecord = tuple[int, dict[str, Any] | str]


def records(text: str, suffix: str, prompt_keys: Collection[str]) -> Iterator[NumberedRecord]:
    """`prompt_keys` are the names that a table's header is known by."""
    # What was copied from a chat or a README may still be in its code fence.
    if fenced := re.fullmatch(r"```\w*(\n.*\n)```\s*", text, re.DOTALL):
        text = fenced[1]
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return _json(text, prompt_keys, one_a_line=suffix != ".json")
    lines = text.split("\n")
    start = _header_line(lines[:LINES_ABOVE_A_HEADER], suffix, prompt_keys)
    if start is not None:
        cells, delimiter = split_header(lines[start])
        # If the header has a space after each delimiter, so do the rows, and it is not text.
        padded = lines[start].count(delimiter + " ") == len(cells) - 1 > 0
        header = list(map(key, cells))
        return _table(lines[start + 1 :], header, start + 2, delimiter, padded=padded)
    return ((number, {"prompt": line}) for number, line in enumerate(lines, 1) if line.strip())


def _header_line(lines: list[str], suffix: str, prompt_keys: Collection[str]) -> int | None:
    rows = [split_header(line)[0] for line in lines]
    for number, cells in enumerate(rows):
        # In plain text, only a first line or a line of several cells can be a header.
        could_be = suffix != ".txt" or not number or len(cells) > 1
        if could_be and any(key(cell) in prompt_keys for cell in cells):
            return number
    if suffix not in (".csv", ".tsv", ".tab"):
        return None
    # This table will be refused, and the refusal lists its columns.
    return next((n for n, cells in enumerate(rows) if sum(map(bool, cells)) > 1), 0)


def _table(
    lines: list[str], header: list[str], first: int, delimiter: str, *, padded: bool
) -> Iterator[NumberedRecord]:
    named = [name for name in header if name]
    if len(set(named)) < len(named):
        raise PathsumError(f"The header {','.join(header)[:200]} names a column twice. Rename one.")
    unpaired = "its quotes do not pair up. Quote the cell, and double the quotes within it"
    too_many = f"cells for {len(header)} columns. Quote cells with {delimiter!r}"
    done = 0
    while done < len(lines):
        rest = (lines[n] + "\n" for n in range(done, len(lines)))
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=padded, strict=True)
        number, used = first + done, 1
        try:
            cells, used = next(reader), reader.line_num
        except csv.Error:
            # Between tabs, a quotation may stand in a cell that is not itself quoted.
            if lines[done].count('"') % 2 or delimiter != "\t":
                yield number, unpaired
                done += 1
                continue
            cells = lines[done].split(delimiter)
        if any(cell.strip() for cell in cells[len(header) :]):
            yield number, f"it has {len(cells)} {too_many}"
        elif any(cell.strip() for cell in cells) and list(map(key, cells)) != header:
            filled = ("" if cell.strip(" ") in _MISSING else cell for cell in cells)
            yield number, dict(zip(header, filled, strict=False))
        done += used


def _json(text: str, prompt_keys: Collection[str], *, one_a_line: bool) -> Iterator[NumberedRecord]:
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError) as error:
        if not one_a_line and getattr(error, "msg", "") != "Extra data":
            raise PathsumError(f"The file is not valid JSON: {error}. Mend it there.") from None
        for number, line in enumerate(io.StringIO(text), 1):
            try:
                if line.strip():
                    yield number, _record(json.loads(line))
            except (ValueError, RecursionError):
                yield number, "it is not valid JSON"
        return
    items = [{"prompt": whole}] if is_conversation(whole) else whole
    if isinstance(whole, dict):
        items = _by_key(whole, prompt_keys) or _items(keyed(whole), prompt_keys)
    if not isinstance(items, list):
        raise PathsumError('The JSON must be a list of prompts, or have one under "prompts".')
    # In one JSON document, items are counted in place of lines.
    yield from enumerate(map(_record, items), 1)


def is_conversation(items: object) -> bool:
    """Whether a list is the messages of one chat, and not rows."""
    return _all(items, Mapping) and all(
        "role" in item and keyed(item).keys().isdisjoint(PROMPTS)
        for item in items  # type: ignore[attr-defined]
    )


def _by_key(document: dict[str, Any], prompt_keys: Collection[str]) -> list[dict[str, Any]]:
    """Rows from an object with an entry for each thing, such as {"Oslo": {"country": "Norway"}}."""
    entries = list(document.values())
    if _all([entry for entry in entries if entry is not None], dict) and not any(
        _by_column(document, name) or len(entries) == 1
        for name in document
        if key(name) in prompt_keys
    ):
        return [{_KEY: name} | (entry or {}) for name, entry in document.items()]
    if _KEY in prompt_keys and _KEY not in keyed(document) and _all(entries, str):
        return [{_KEY: name, "value": entry} for name, entry in document.items()]
    return []


def _items(document: dict[str, Any], prompt_keys: Collection[str]) -> Any:
    """The rows of an object that holds a list of them, or holds columns, or is itself one row."""
    if {"columns", "data"} <= document.keys() and _all(document["data"], list):
        names = document["columns"] if isinstance(document["columns"], list) else []
        return [dict(zip(map(str, names), row, strict=False)) for row in document["data"]]
    # What stands beside the rows may serve them all, as a relation's templates do.
    serving = {*prompt_keys, *TARGETS, *VERSUS} - {"prompts"}
    shared = {name: value for name, value in document.items() if name in serving}
    for name in _LISTS_OF_ROWS:
        rows = document.get(name)
        if isinstance(rows, list) and any(isinstance(row, dict) for row in rows):
            return [shared | row if isinstance(row, dict) else row for row in rows]
    for name in filter(prompt_keys.__contains__, document):
        if rows := _by_column(document, name):
            return [shared | row for row in rows]
    return document.get("prompts", [document])


def _by_column(columns: Mapping[str, Any], prompts: str) -> list[dict[str, Any]]:
    """Rows from a list of texts and the lists beside it, or from pandas' {column: {row: value}}."""
    texts = columns.get(prompts)
    if isinstance(texts, dict) and all(map(str.isdigit, texts)):
        nested = {name: cells for name, cells in columns.items() if isinstance(cells, dict)}
        return [{name: cells.get(row) for name, cells in nested.items()} for row in texts]
    if not isinstance(texts, list) or not _all(texts, str):
        return []
    lists = {n: c for n, c in columns.items() if isinstance(c, list) and len(c) == len(texts)}
    return [{name: cells[row] for name, cells in lists.items()} for row in range(len(texts))]


def _all(items: object, kind: type) -> bool:
    return isinstance(items, list) and bool(items) and all(isinstance(i, kind) for i in items)


def _record(item: object) -> dict[str, Any] | str:
    if isinstance(item, str):
        return {"prompt": item}
    return keyed(item) if isinstance(item, dict) else "it is neither text nor an object"
