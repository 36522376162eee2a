"""Many prompts, from a file, a data frame or a list, with their reading checked on the model.

A misread file gives targets that the model finds most unlikely, so a few of its rows are tried.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from pathsum.asking import arguments
from pathsum.asking.answers import count_alike
from pathsum.asking.cases import case_of, noise_note
from pathsum.asking.spaces import check_spaces, fits, log_probabilities, respell
from pathsum.errors import PathsumError, check_choice
from pathsum.many.columns import parse_columns, whole_number
from pathsum.many.layouts import number_or_id
from pathsum.many.prompts import Prompts, ReadingRules, hard_to_see, listed_prompts, read_prompts
from pathsum.many.question import MULTI_TOKEN, Question
from pathsum.many.records import SUFFIXES, is_conversation
from pathsum.model.cases import Case
from pathsum.model.forward import Hooks, forward
from pathsum.model.loading import Loaded
from pathsum.text import plural, quote

_MOST_ROWS, _MOST_TOKENS = 9, 512
# A toy's few tokens are not a tokenizer's, and none of them is far down a ranking.
_SMALLEST_VOCABULARY = 1000
_UNLIKELY_RANK = 1000
_CLASSES, _BYTES = 10, 256
_CLEARLY_LIKELIER = 2.0  # in nats

Many = str | os.PathLike[str] | Iterable[str | Sequence[int] | Mapping[str, Any]]


def read_many(
    model: Loaded,
    prompts: Many,
    question: Question,
    *,
    attending: bool = False,
    grouped_by: str | None = None,
) -> Prompts:
    """`question` is what is asked of every row. Explaining attention takes no target."""
    measures_target = not attending and question.reads_target
    multi_token = question.multi_token
    if multi_token is not None:
        check_choice("way to count an answer of several tokens", multi_token, MULTI_TOKEN)
    if multi_token == "whole" and (not measures_target or arguments.is_direction(question.target)):
        raise PathsumError("No answer is measured here, so leave out `multi_token=`.")
    sides = ("target", "versus", "contrast")
    in_call = [side for side in sides if getattr(question, side) is not None]
    columns = parse_columns(question.columns)
    vocabulary = model.vocabulary
    reading = ReadingRules(
        columns,
        multi_token,
        measures_target,
        in_call,
        vocabulary.reads_text,
        start=vocabulary.eos if vocabulary.bos is None else vocabulary.bos,
        as_ids=lambda text: "".join(f"#{token}" for token in vocabulary.encode(text)),
        records=grouped_by is not None or question.metric_takes_row,
        grouped_by=grouped_by,
    )
    if names_a_file(prompts):
        prompts = Path(str(prompts))
    read, typed = _read(prompts, reading)
    if typed and read.questions:
        check_spaces(model, question.of(read.questions[0]))
    else:
        respell(model, read, question)
    if measures_target:
        _check_numbers(model, read, question)
        _check_ids(model, read, question)
    count_alike(model, read, question, measured=measures_target)
    notes = _notes_on_tokens(model, read, question)
    if isinstance(prompts, os.PathLike):  # The file's own note counts the rows.
        read.notes += hard_to_see(read.questions)
        notes = [note for note in notes if note != arguments.ends_in_a_space("prompt")]
    read.notes += notes
    if question.noise is not None:
        read.notes = list(dict.fromkeys([*read.notes, noise_note(question.noise)]))
    return read


def names_a_file(prompt: object) -> bool:
    return isinstance(prompt, str) and prompt.lower().endswith(SUFFIXES) and os.path.isfile(prompt)


def check_no_file(question: Question) -> None:
    for role, text in (("prompt", question.prompt), ("contrast", question.contrast)):
        if names_a_file(text):
            raise PathsumError(
                f"The {role} {quote(text)} is the name of a file, but this takes the text itself. "
                "`run`, `graph`, `patch`, `circuit` and `neurons` read a file of prompts."
            )


def _read(prompts: Many, reading: ReadingRules) -> tuple[Prompts, bool]:
    """The rows, and whether they are one prompt that was given alone."""
    if isinstance(prompts, os.PathLike):
        return read_prompts(Path(prompts), reading), False
    if hasattr(prompts, "to_dict") and hasattr(prompts, "columns"):
        rows = prompts.to_dicts() if hasattr(prompts, "to_dicts") else prompts.to_dict("records")
        return listed_prompts(map(arguments.plain, rows), reading, "frame"), False
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        return listed_prompts([prompts], reading), isinstance(prompts, str)
    items: list[Any] = arguments.plain(prompts) if hasattr(prompts, "tolist") else list(prompts)
    one_prompt = is_conversation(items) or (bool(items) and all(type(n) is int for n in items))
    return listed_prompts([items] if one_prompt else items, reading), one_prompt


def _notes_on_tokens(model: Loaded, read: Prompts, question: Question) -> list[str]:
    """The notes that one of the rows would have alone. The others' would say the same."""
    each = [case.notes for _, case in _some_cases(model, question, read.questions)]
    most = max(each, key=len, default=())
    return list(most)


def _check_ids(model: Loaded, read: Prompts, question: Question) -> None:
    """Stop if a file's ids seem to be another tokenizer's."""
    if not read.id_columns or model.vocabulary.size < _SMALLEST_VOCABULARY:
        return
    found = []
    for _, case in _some_cases(model, question, [row for row in read.questions if row.target]):
        ids = case.ids[: case.position + 1]
        if fits(model, len(ids)):
            with torch.no_grad():
                normed = forward(model.weights, model.embed([ids]), Hooks())
                logits = model.weights.logits(normed[0, -1])[: model.vocabulary.size]
            found.append((int((logits > logits[list(case.target)].max()).sum()) + 1, case))
    unlikely = [(rank, case) for rank, case in found if rank > _UNLIKELY_RANK]
    if 2 * len(unlikely) > len(found):
        rank, case = unlikely[0]
        raise PathsumError(
            f"The targets are token ids, and the model finds them most unlikely in {len(unlikely)} of "
            f"{plural(len(found), 'row')} tried. On line {case.line}, {case.target[0]} is "
            f"{model.vocabulary.labels(case.target[:1])}, of rank {rank:,}. If they are another "
            "tokenizer's, give the answers as text. If they are this one's, give "
            f'`columns="{read.id_columns}"`.'
        )


def _check_numbers(model: Loaded, read: Prompts, question: Question) -> None:
    """Stop if whole numbers were read as ids and look like numbers, or the other way round."""
    if read.ambiguous is None or model.vocabulary.size < _SMALLEST_VOCABULARY:
        return
    rows = [row for row in read.questions if _number(row) is not None]
    ids = [row.target[0] for row in rows if isinstance(row.target[0], int)]
    if ids and max(ids) < _CLASSES:
        raise PathsumError(
            f"{read.ambiguous} holds small whole numbers, which are seldom token ids. If they are "
            f"classes, name another column as the target. {number_or_id(read.ambiguous)}"
        )
    if read.ambiguous.endswith("_idx") and max(ids, default=0) >= _BYTES:
        return  # If these are unlikely, they are another tokenizer's.
    # Any number can be taken for an id, but the ids of single bytes are seldom what is meant.
    rows = [row for row in rows if ids or (_number(row) or 0) >= _BYTES]
    votes = []
    for row, case in _some_cases(model, question, rows):
        number, vocabulary = _number(row) or 0, model.vocabulary
        if number >= vocabulary.size:
            votes.append(isinstance(row.target[0], int))
            continue
        answers = (number,), vocabulary.answer(str(number)), vocabulary.answer(f" {number}")
        before = case.ids[: min(case.position + 1, case.length)]
        as_id, *as_number = log_probabilities(model, [(before, answer) for answer in answers])
        for_number = max(as_number) - as_id
        for_other = for_number if isinstance(row.target[0], int) else -for_number
        votes.append(for_other > (0.0 if number < _BYTES else _CLEARLY_LIKELIER))
    if 2 * sum(votes) > len(votes):
        raise PathsumError(
            f"{read.ambiguous} holds whole numbers. In this layout they would be "
            f"{'token ids' if ids else 'the answers themselves'}, but the model finds them likelier "
            f"as {'numbers' if ids else 'token ids'}. {number_or_id(read.ambiguous)}"
        )


def _number(row: Question) -> int | None:
    """The row's target, if it is a whole number that could be an id."""
    number = whole_number(row.target[0]) if len(row.target) == 1 else None
    is_text = isinstance(row.prompt, str)
    return number if is_text and number is not None and number >= 0 else None


def _some_cases(
    model: Loaded, question: Question, rows: Sequence[Question]
) -> Iterator[tuple[Question, Case]]:
    """A few rows from all through the file. One that cannot be used is reported when it is run."""
    tokens = 0
    for row in rows[:: max(1, len(rows) // _MOST_ROWS)][:_MOST_ROWS]:
        asked = question.of(row)
        if isinstance(asked.at, int):  # A name may need the contrast, and nothing else here does.
            asked = asked.unblanked
        try:
            case = case_of(model, asked)
        except PathsumError:
            continue
        yield row, case
        tokens += len(case.ids)
        if tokens > _MOST_TOKENS:
            return
