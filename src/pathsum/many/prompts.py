"""One record as a question: its prompt, its answers as text or as ids, and its named positions."""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from pathsum.errors import PathsumError
from pathsum.files import read_text
from pathsum.many import adjacent, layouts
from pathsum.many.columns import (
    Fields,
    is_blank,
    keyed,
    unpacked,
    value_of,
    whole_number,
    without_point,
)
from pathsum.many.layouts import FileLayout, FileRows
from pathsum.many.question import Question
from pathsum.many.records import NumberedRecord, records
from pathsum.progress import track

_OF_IDS = ("target_id", "versus_id")

RowTokens = tuple[str | int, ...]

_YEARS = tuple(f"{number:02}" for number in range(100))
_TRAILING_ZERO = re.compile(r"^(\s*-?[0-9]+)[.,]0+\s*$")


class Unusable(Exception):
    """The cause for which a row is skipped."""


@dataclass(frozen=True)
class ReadingRules:
    """What the reading of a file depends on, besides the file."""

    columns: Mapping[str, str] = field(default_factory=dict)
    multi_token: str | None = None
    measures_target: bool = True
    in_call: Collection[str] = ()  # the sides that are given for all rows
    text: bool = True  # whether the model has a tokenizer
    start: int | None = None  # the token that a whole sentence is predicted from
    as_ids: Callable[[str], str] = str  # writes a sentence's ids, as in "#12#3"
    records: bool = False  # whether each row keeps all of its columns
    grouped_by: str | None = None  # a column that the caller reads from those

    @property
    def needs_target(self) -> bool:
        return self.measures_target and "target" not in self.in_call


class RowReader:
    """`origin` is "file", "frame" or "list"."""

    def __init__(self, layout: FileLayout, reading: ReadingRules, origin: str) -> None:
        self.layout, self.reading, self.origin = layout, reading, origin
        self.also_used: set[str] = set()
        self._lacking: dict[str, list[int]] = defaultdict(list)

    def question(self, line: int, record: Fields) -> Question:
        question = (
            self._sentences(line, record)
            if self.layout.whole_sentences
            else self._row(line, record)
        )
        return replace(question, record=record) if self.reading.records else question

    def _sentences(self, line: int, record: Fields) -> Question:
        start, as_ids = self.reading.start, self.reading.as_ids
        if start is None:
            raise PathsumError(
                "Its sentences have no prompt, and this model has no BOS or end token to predict "
                'their first words from. Give some text, as in `columns="prompt=..."`.'
            )
        texts = (value_of(self.layout.source(side), record) or "" for side in ("target", "versus"))
        target, versus = (
            (as_ids(text),) if text else () for text in map(str.strip, map(str, texts))
        )
        if not target:
            raise Unusable("it has no sentence")
        self._check_blanks(line, record, target, versus)
        counted = self.reading.multi_token or "whole"
        return Question([start], target, versus, line=line, counted=counted)

    def _row(self, line: int, record: Fields) -> Question:
        layout, prompt = self.layout, self._prompt("prompt", record)
        if prompt is None or (isinstance(prompt, str) and not prompt.strip()):
            others = layouts.listing(
                name for name, cell in record.items() if not is_blank(cell) and str(cell).strip()
            )
            raise Unusable(f"it has no prompt, only {others}" if others else "it has no prompt")
        if "greater_than" in layout.columns:
            target, versus = self._years(prompt, value_of(layout.source("target"), record))
        else:
            target, versus = (self._side(s, prompt, record) for s in ("target", "versus"))
        self._check_blanks(line, record, target, versus)
        return Question(
            prompt,
            target,
            versus,
            self._prompt("contrast", record),
            line=line,
            places=dict(self._places(record)),
            counted=self.reading.multi_token or ("first" if layout.published else None),
        )

    def notes(self) -> Iterator[str]:
        if "greater_than" in self.layout.columns:
            column = self.layout.source("target")
            yield f"The target is every two-digit number above {column}, and the versus is the rest."
        for side, default in (("target", "the prediction"), ("versus", "the mean logit")):
            if lines := self._lacking[side]:
                yield (
                    f"In {len(lines):,} of the rows, from line {lines[0]}, there is no {side}, so "
                    f"{default} is used."
                )
        if self.layout.whole_sentences:
            yield "There is no prompt, so each answer is a whole sentence, predicted from BOS alone."
        if self.layout.published and self.reading.multi_token is None:
            yield (
                "In this layout, answers of several tokens count by the first at which they part. "
                '`multi_token="whole"` measures all of them.'
            )

    def _prompt(self, role: str, record: Fields) -> Any:
        """A prompt such as "{} is in" is filled in with the subject that stands beside it."""
        source = self.layout.source(role)
        prompt = value_of(source, record)
        if not isinstance(prompt, str) or "{}" not in prompt:
            return prompt
        outer = source.rpartition(".")[0]
        beside = f"{outer}.subject" if outer else "subject"
        if (subject := value_of(beside, record)) is not None:
            self.also_used.add(beside)
            return prompt.replace("{}", str(subject))
        if self.layout.published:
            raise Unusable("its prompt has a {} and it has no subject to put there")
        return prompt

    def _side(self, side: str, prompt: object, record: Fields) -> RowTokens:
        source = self.layout.source(side)
        value = value_of(source, record)
        if value is None:
            return ()
        if self.layout.role(side) != side:
            return _ids(value)
        value = unpacked(value) if str(value)[:1] == "[" else value
        listed = value if isinstance(value, list | tuple) else [value]
        tokens = tuple(map(without_point, listed))
        if not all(type(token) in (str, int, float) for token in tokens):
            raise Unusable(f"{str(value)[:80]} is not a token, an id or a list of them")
        keeps_ints = self._ints_are_ids(side, prompt)
        return tuple(
            token if keeps_ints and isinstance(token, int) else _trimmed(prompt, str(token))
            for token in tokens
        )

    def _ints_are_ids(self, side: str, prompt: object) -> bool:
        """Under our own names an int is an id, as in `target=`. An answer of 5 is the number."""
        if not self.reading.text or not _has_text(prompt):
            return True
        names = {self.layout.source(each).split("|")[0] for each in ("target", side)}
        return side not in self.layout.given and names <= {"target", "versus", "correct_idx", ""}

    def _years(self, prompt: object, value: object) -> tuple[RowTokens, RowTokens]:
        if value is None:
            return (), ()
        number = whole_number(value)
        if "target" in self.layout.given:
            year = None if number is None or number < 0 else number % 100
        else:
            year = layouts.year_in(prompt, value)
        if year is None or year == 99:
            raise Unusable(f"{str(value)[:80]} is not a year of its prompt that has any after it")
        return _YEARS[year + 1 :], () if "versus" in self.reading.in_call else _YEARS[: year + 1]

    def _check_blanks(
        self, line: int, record: Fields, target: RowTokens, versus: RowTokens
    ) -> None:
        for side, tokens in (("target", target), ("versus", versus)):
            source = self.layout.source(side)
            if tokens or not source or not self.reading.measures_target:
                continue
            # Each dict of a list may leave a side out, as a call may.
            if self.origin != "list" or source in record or self.layout.published:
                raise Unusable(f"its {source[:80]} is blank, and other rows have a {side}")
            self._lacking[side].append(line)

    def _places(self, record: Fields) -> Iterator[tuple[str, str]]:
        for role, source in self.layout.columns.items():
            if role.startswith("at_") and (value := value_of(source, record)) is not None:
                yield role.removeprefix("at_"), _TRAILING_ZERO.sub(r"\1", str(value))


def _trimmed(prompt: object, answer: str) -> str:
    """A word without the padding that cells pick up. After a line break, that may be an indent."""
    word = answer.strip(" \xa0")
    if not word[:1].isalnum():
        return answer
    if isinstance(prompt, str) and prompt[-1].isspace():
        return answer.rstrip(" \xa0")
    return word if answer.startswith(word) else " " + word


def _has_text(prompt: object) -> bool:
    """Whether it is a text or a chat, rather than token ids."""
    return isinstance(prompt, str) or (isinstance(prompt, list) and isinstance(prompt[0], Mapping))


def _ids(value: Any) -> RowTokens:
    """One id, or a list of them as Python, JSON or NumPy writes it."""
    text = str(value).strip()
    # Outside brackets, 5,335 and 5 335 are one number as a spreadsheet shows it, and no list.
    between = r"[,\s]+" if text.startswith(("[", "(")) else ", "
    listed = re.split(between, text.strip("[]() "))
    ids = [whole_number(word) for word in listed if word != ""]
    if any(token is None or token < 0 for token in ids):
        raise Unusable(f"{str(value)[:80]} is not a token id")
    return tuple(token for token in ids if token is not None)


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
    unequal_pairs: bool = False  # They may have skipped these too.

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
        rows = ((*said(row), counted[row.counted]) for row in self.questions)
        read_past = ["read past the prompt"] if self.read_past_the_prompt else []
        unequal = ["unequal pairs"] if self.unequal_pairs else []
        openings = [(row.line, row.chat) for row in self.questions if row.chat]
        for item in (*rows, *dict(self.skipped), *read_past, *unequal, *openings):
            digest.update(ascii(item).encode())
        return digest.hexdigest()[:16]


def read_prompts(path: Path, reading: ReadingRules) -> Prompts:
    text = read_text(path)
    try:
        found = records(text, path.suffix.lower(), layouts.header_names(reading.columns))
        prompts = _prompts(track(found, "Reading rows"), reading, origin="file")
    except PathsumError as error:
        raise PathsumError(f"{path}: {error}") from None
    return prompts


def listed_prompts(items: Iterable[object], reading: ReadingRules, origin: str = "list") -> Prompts:
    """From texts and dicts in memory: those of a "list", or the rows of a data "frame"."""
    listed = (keyed(item) if isinstance(item, Mapping) else {"prompt": item} for item in items)
    return _prompts(enumerate(listed, 1), reading, origin)


def _prompts(found: Iterable[NumberedRecord], reading: ReadingRules, origin: str) -> Prompts:
    prompts, lines = Prompts(), list(found)
    table = FileRows([record for _, record in lines if not isinstance(record, str)])
    given = {role: source for role, source in reading.columns.items() if role != "pair"}
    layout = layouts.recognise(table, given, reading.in_call)
    reader, usable = RowReader(layout, reading, origin), []
    for line, record in track(lines, "Reading prompts"):
        try:
            if isinstance(record, str):
                raise Unusable(record)
            usable.append((reader.question(line, record), record))
        except Unusable as error:
            prompts.skipped.append((line, f"{str(error)[0].upper()}{str(error)[1:]}."))
    prompts.questions = [question for question, _ in usable]
    _pair_rows(prompts, usable, table, reader)
    unused = layouts.unused(table, [*layout.columns.values(), *reader.also_used])
    unused = [name for name in unused if name != reading.grouped_by]
    if reading.needs_target and not layout.role("target") and "target" not in layout.given:
        layouts.check_no_target(unused)
    # In a list, as in a call, an int that is given as the target is an id.
    plainly_ids = not reading.text or (origin == "list" and layout.source("target") == "target")
    if reading.measures_target and not plainly_ids:
        prompts.ambiguous = layouts.ambiguous_numbers(table, layout)
    if reading.text and origin != "list" and "target" not in layout.given:
        ids = [f"{role}={source}" for role, source in layout.columns.items() if role in _OF_IDS]
        prompts.id_columns = ",".join(ids) if "target_id" in layout.columns else ""
    renamed = any(role != source for role, source in layout.columns.items())
    if unused or renamed or (origin != "list" and any(len(row) > 1 for row in table.rows)):
        prompts.notes.append(_columns_note(layout, unused, reading))
    prompts.notes += reader.notes()
    return prompts


def _pair_rows(
    prompts: Prompts, rows: Sequence[tuple[Question, Fields]], table: FileRows, reader: RowReader
) -> None:
    """If they are pairs on adjacent rows."""
    layout, reading = reader.layout, reader.reading
    is_asked = bool(reading.columns.get("pair"))
    # With no answers to measure, a column of good and bad is likelier to be the rows' classes.
    has_answers = reading.measures_target and layout.role("target")
    has_sides = layout.role("versus") or layout.role("contrast") or reading.in_call
    if not is_asked and (has_sides or not has_answers):
        return
    if not (found := adjacent.pairing(table, reading.columns, list(layout.columns.values()))):
        return
    pairs, alone = adjacent.paired(rows, *found)
    if is_asked or len(alone) <= 2 * len(pairs):
        prompts.questions, prompts.skipped = pairs, prompts.skipped + alone
        reader.also_used.add(found[0])
        prompts.notes.append(
            f"Adjacent rows were read as pairs: the one whose {found[0]} is {found[1]}, against the "
            'other. To use each row alone, give `columns="pair="`.'
        )


def _columns_note(layout: FileLayout, unused: list[str], reading: ReadingRules) -> str:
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
