"""Prompts from records, in our own columns or in those of EAP-IG, MIB, auto-circuit or CounterFact."""

import hashlib
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from pathsum.datasets.questions import Question
from pathsum.datasets.records import Record, keyed, read_text, records
from pathsum.errors import PathsumError

_PROMPT = ("prompt", "clean", "text", "prompts")
_CONTRAST = ("contrast", "corrupted", "corrupt")
_TARGET = ("target", "answer", "answers")
_VERSUS = ("versus", "wrong_answer", "wrong_answers")

Tokens = tuple[str | int, ...]


@dataclass
class Prompts:
    questions: list[Question] = field(default_factory=list)
    skipped: list[tuple[int, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def digest(self) -> str:
        """The same for two files that say the same thing on the same lines."""
        digest = hashlib.sha256()
        # Stored runs hold this digest, so these fields and their order must stay.
        said = attrgetter("line", "prompt", "target", "versus", "contrast", "places", "first_token")
        for item in (*map(said, self.questions), *dict(self.skipped)):
            digest.update(ascii(item).encode())
        return digest.hexdigest()[:16]


def read_prompts(path: Path, *, restore_spaces: bool) -> Prompts:
    text, notes = read_text(path)
    try:
        prompts = _prompts(records(text, path.suffix.lower(), _PROMPT), restore_spaces)
    except PathsumError as error:
        raise PathsumError(f"{path}: {error}") from None
    prompts.notes += [*notes, *_hard_to_see(prompts.questions)]
    return prompts


def listed_prompts(items: Iterable[object]) -> Prompts:
    """From texts and dicts in memory, whose spaces are as their author meant them."""
    listed = (keyed(item) if isinstance(item, dict) else {"prompt": item} for item in items)
    return _prompts(enumerate(listed, 1), restore_spaces=False)


def _prompts(found: Iterable[Record], restore_spaces: bool) -> Prompts:
    prompts, restored = Prompts(), 0
    for line, record in found:
        try:
            if isinstance(record, str):
                raise ValueError(record)
            question = _question(line, record)
        except ValueError as error:
            prompts.skipped.append((line, f"{str(error)[0].upper()}{str(error)[1:]}."))
            continue
        if restore_spaces and isinstance(question.prompt, str):
            sides = question.target, question.versus
            target, versus = (tuple(_spaced(question.prompt, t) for t in side) for side in sides)
            restored += (target, versus) != sides
            question = replace(question, target=target, versus=versus)
        prompts.questions.append(question)
    if restored:
        prompts.notes.append(
            f"In {restored:,} of the rows a target had no space before it, and was given one. To "
            'mean a token with no space, write its id, like "#46".'
        )
    return prompts


def _hard_to_see(questions: list[Question]) -> Iterator[str]:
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


def _spaced(prompt: str, token: str | int) -> str | int:
    """Spreadsheets strip the space from " Mary", so a word that would run on gets one."""
    if isinstance(token, int):
        return token
    word = token.strip(" \xa0")
    if not word[:1].isalnum():
        return token
    joins = prompt[-1:].isspace() or (word[0].isdigit() and prompt[-1:].isdigit())
    return token.rstrip(" \xa0") if joins else " " + word


def _question(line: int, record: dict[str, Any]) -> Question:
    if "requested_rewrite" in record:
        return _counterfact(line, record["requested_rewrite"])
    prompt = _first(record, _PROMPT)
    if prompt is None or (isinstance(prompt, str) and not prompt.strip()):
        raise ValueError("it has no prompt")
    target = _tokens(_first(record, _TARGET)) or _ids(_first(record, ["correct_idx"]))
    versus = _tokens(_first(record, _VERSUS)) or _ids(_first(record, ["incorrect_idx"]))
    if not target and (label := _first(record, ["label"])) is not None:
        target, versus = _label(str(prompt), str(label), versus)
    places = {
        key[3:]: str(value)
        for key, value in record.items()
        if key.startswith("at_") and value not in (None, "")
    }
    return Question(prompt, target, versus, _first(record, _CONTRAST), line=line, places=places)


def _counterfact(line: int, fact: Any) -> Question:
    try:
        prompt = fact["prompt"].replace("{}", fact["subject"])
        true, new = (" " + fact[key]["str"].strip() for key in ("target_true", "target_new"))
    except (KeyError, TypeError, AttributeError):
        raise ValueError("it lacks a prompt, subject, target_true.str or target_new.str") from None
    return Question(prompt, (true,), (new,), line=line, first_token=True)


def _label(prompt: str, label: str, versus: Tokens) -> tuple[Tokens, Tokens]:
    """A token id, or some text, or in the greater-than task the year that the answer must exceed."""
    if not re.fullmatch(r"\s*[0-9]{1,9}(\.0)?\s*", label):
        return (label,), versus
    year, century = int(float(label)) % 100, re.search(r"(?<![0-9])[0-9]{2}$", prompt)
    if century and f"{century[0]}{year:02}" in prompt and year < 99:
        years = tuple(f"{number:02}" for number in range(100))
        return years[year + 1 :], years[: year + 1]
    return _ids(label), versus


def _first(record: dict[str, Any], keys: Iterable[str]) -> Any:
    values = (record.get(key) for key in keys)
    return next((v for v in values if v is not None and not (isinstance(v, str) and not v)), None)


def _tokens(value: Any) -> Tokens:
    listed = () if value is None else tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(type(token) in (str, int) for token in listed):
        raise ValueError(f"{str(value)[:80]} is not a token, an id or a list of them")
    return listed


def _ids(value: Any) -> Tokens:
    if value is None:
        return ()
    # A spreadsheet may have written 5335 as 5335.0.
    words = str(value).strip("[] ").split(", ")
    if not all(re.fullmatch(r"[0-9]{1,9}([.,]0{1,2})?", word) for word in words):
        raise ValueError(f"{str(value)[:80]} is not a token id")
    return tuple(int(re.split("[.,]", word)[0]) for word in words)
