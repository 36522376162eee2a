"""Questions from records, by their layout."""

import hashlib
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path

from pathsum.datasets import doubts, layouts
from pathsum.datasets.columns import keyed
from pathsum.datasets.layouts import Layout, Table
from pathsum.datasets.questions import Question
from pathsum.datasets.records import Record, records
from pathsum.datasets.rows import Reading, RowReader, Unusable
from pathsum.errors import PathsumError
from pathsum.files import read_text
from pathsum.progress import track

_OF_IDS = ("target_id", "versus_id")


@dataclass
class Prompts:
    questions: list[Question] = field(default_factory=list)
    skipped: list[tuple[int, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The column of targets, if nothing says whether its whole numbers are token ids or themselves.
    ambiguous: str | None = None
    # The columns of ids as `columns=` would name them, if nothing says whose tokenizer they are of.
    id_columns: str = ""
    # Stored runs may have skipped rows that are now read on into their answers, and must not resume.
    read_past_the_prompt: bool = False

    @property
    def has_contrasts(self) -> bool:
        return any(row.contrast is not None for row in self.questions)

    @property
    def digest(self) -> str:
        """The same for two files that say the same thing on the same lines."""
        digest = hashlib.sha256()
        # Stored runs hold this digest, so these fields and their order must stay.
        said = attrgetter("line", "prompt", "target", "versus", "contrast", "places")
        counted = {None: False, "first": True, "whole": "whole"}
        rows = ((*said(row), counted[row.multi_token]) for row in self.questions)
        read_past = ["read past the prompt"] if self.read_past_the_prompt else []
        for item in (*rows, *dict(self.skipped), *read_past):
            digest.update(ascii(item).encode())
        return digest.hexdigest()[:16]


def read_prompts(path: Path, reading: Reading) -> Prompts:
    text = read_text(path)
    try:
        found = records(text, path.suffix.lower(), layouts.header_names(reading.columns))
        prompts = _prompts(track(found, "Reading rows"), reading, origin="file")
    except PathsumError as error:
        raise PathsumError(f"{path}: {error}") from None
    return prompts


def listed_prompts(items: Iterable[object], reading: Reading, origin: str = "list") -> Prompts:
    """From texts and dicts in memory: those of a "list", or the rows of a data "frame"."""
    listed = (keyed(item) if isinstance(item, Mapping) else {"prompt": item} for item in items)
    return _prompts(enumerate(listed, 1), reading, origin)


def _prompts(found: Iterable[Record], reading: Reading, origin: str) -> Prompts:
    prompts, lines = Prompts(), list(found)
    table = Table([record for _, record in lines if not isinstance(record, str)])
    layout = layouts.recognise(table, reading.columns, reading.in_call)
    reader = RowReader(layout, reading, origin)
    for line, record in track(lines, "Reading prompts"):
        try:
            if isinstance(record, str):
                raise Unusable(record)
            prompts.questions.append(reader.question(line, record))
        except Unusable as error:
            prompts.skipped.append((line, f"{str(error)[0].upper()}{str(error)[1:]}."))
    unused = doubts.unused(table, [*layout.columns.values(), *reader.also_used])
    if reading.needs_target and not layout.role("target") and "target" not in layout.given:
        doubts.check_no_target(unused)
    # In a list, as in a call, an int that is given as the target is an id.
    plainly_ids = not reading.text or (origin == "list" and layout.source("target") == "target")
    if reading.measures_target and not plainly_ids:
        prompts.ambiguous = doubts.ambiguous_numbers(table, layout)
    if reading.text and origin != "list" and "target" not in layout.given:
        ids = [f"{role}={source}" for role, source in layout.columns.items() if role in _OF_IDS]
        prompts.id_columns = ",".join(ids) if "target_id" in layout.columns else ""
    renamed = any(role != source for role, source in layout.columns.items())
    if unused or renamed or (origin != "list" and any(len(row) > 1 for row in table.rows)):
        prompts.notes.append(_columns_note(layout, unused, reading))
    prompts.notes += reader.notes()
    return prompts


def _columns_note(layout: Layout, unused: list[str], reading: Reading) -> str:
    roles = ", ".join(f"{role}={source[:80]}" for role, source in layout.columns.items())
    note = f"The columns were read as {roles}."
    if unused:
        note += f" Not used: {layouts.listing(unused)}."
    if reading.needs_target and not layout.role("target"):
        note += " Each target is the model's own prediction."
    return note


def hard_to_see(questions: list[Question]) -> Iterator[str]:
    """What an editor may have put in unseen. It changes the tokens, but it may be meant."""
    oddities: dict[str, Callable[[str], object]] = {
        "starts or ends with a space": lambda text: text != text.strip(" "),
        "has a no-break or zero-width space": re.compile("[\xa0\u200b\u202f\ufeff]").search,
        "has an accent apart from its letter": lambda text: (
            not unicodedata.is_normalized("NFC", text)
        ),
    }
    for oddity, has in oddities.items():
        if lines := [q.line for q in questions if isinstance(q.prompt, str) and has(q.prompt)]:
            yield (
                f"In {len(lines):,} of the rows, from line {lines[0]}, the prompt {oddity}. It is used "
                "as written, which changes its tokens."
            )
