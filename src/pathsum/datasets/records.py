"""Records from a file, however it was saved: CSV, TSV, JSON, JSON Lines or plain text."""

import codecs
import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from pathsum.errors import PathsumError

SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".txt")
MOST_BYTES = 1 << 28

# A line number, and a record or the reason that there is none.
Record = tuple[int, dict[str, Any] | str]

_LINES_ABOVE_A_HEADER = 50
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_text(path: Path) -> tuple[str, list[str]]:
    """The file's text, with plain line ends, and any note on how it was decoded."""
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1) if path.stat().st_size <= MOST_BYTES else None
    except OSError as error:
        raise PathsumError(f"{path} cannot be read: {error.strerror}. Check the name.") from None
    if data is None or len(data) > MOST_BYTES:
        raise PathsumError(f"{path} is over 256 MB. Split it into several files.")
    notes = []
    try:
        # JSON's rule for telling UTF-8, 16 and 32 apart serves any text that starts in ASCII.
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", "replace")
        notes.append(f"{path.name} is not UTF-8, so it was read as Windows-1252.")
    if data.startswith(_WORKBOOKS) or "\0" in text:
        raise PathsumError(f"{path} is not a text file. If it is a workbook, save it as CSV.")
    text = re.sub("\r+\n|\r", "\n", text).lstrip("\ufeff").removesuffix("\x1a")
    # What was copied from a chat or a README may still be in its code fence.
    fenced = re.fullmatch(r"```\w*(\n.*\n)```\s*", text, re.DOTALL)
    return fenced[1] if fenced else text, notes


def records(text: str, suffix: str, prompt_keys: Collection[str]) -> Iterator[Record]:
    """`prompt_keys` are the names that a table's header is known by."""
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return _json(text, one_a_line=suffix != ".json")
    lines = text.split("\n")
    for start, line in enumerate(lines[:_LINES_ABOVE_A_HEADER]):
        # In plain text, only a first line or a line of several cells can be a header.
        options = [(_cells(line, delimiter), delimiter) for delimiter in ",\t;|"]
        cells, delimiter = max(options, key=lambda option: len(option[0]))
        header = list(map(_key, cells))
        if set(header) & set(prompt_keys) and (suffix != ".txt" or not start or len(cells) > 1):
            # If the header has a space after each delimiter, so do the rows, and it is not text.
            padded = line.count(delimiter + " ") == len(cells) - 1 > 0
            return _table(lines[start + 1 :], header, start + 2, delimiter, padded=padded)
    if suffix in (".csv", ".tsv"):
        raise PathsumError(
            f"The table has no column of prompts. Give it a header such as prompt,target,versus. "
            f"Its first line is {lines[0][:80]!r}."
        )
    return ((number, {"prompt": line}) for number, line in enumerate(lines, 1) if line.strip())


def keyed(record: dict[Any, Any]) -> dict[str, Any]:
    return {_key(str(key)): value for key, value in record.items()}


def _key(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def _table(
    lines: list[str], header: list[str], first: int, delimiter: str, *, padded: bool
) -> Iterator[Record]:
    named = [key for key in header if key]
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
        elif any(cell.strip() for cell in cells) and list(map(_key, cells)) != header:
            yield number, dict(zip(header, cells, strict=False))
        done += used


def _json(text: str, *, one_a_line: bool) -> Iterator[Record]:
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
    items = keyed(whole).get("prompts", [whole]) if isinstance(whole, dict) else whole
    if not isinstance(items, list):
        raise PathsumError('The JSON must be a list of prompts, or have one under "prompts".')
    # In one JSON document, items are counted in place of lines.
    yield from enumerate(map(_record, items), 1)


def _record(item: object) -> dict[str, Any] | str:
    if isinstance(item, str):
        return {"prompt": item}
    return keyed(item) if isinstance(item, dict) else "it is neither text nor an object"
