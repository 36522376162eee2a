"""Many prompts, from a file, a data frame or a list, with their reading checked on the model."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pathsum.api import arguments, samples
from pathsum.api.spaces import check_spaces, respell
from pathsum.api.whole_answers import count_alike
from pathsum.errors import PathsumError, check_choice
from pathsum.many.columns import Columns, parse_columns
from pathsum.many.prompts import Prompts, Reading, hard_to_see, listed_prompts, read_prompts
from pathsum.many.question import MULTI_TOKEN, Question
from pathsum.many.records import SUFFIXES
from pathsum.model.loading import Loaded

Many = str | os.PathLike[str] | Iterable[str | Sequence[int] | Mapping[str, Any]]


def read_many(
    model: Loaded,
    prompts: Many,
    question: Question,
    columns: Columns | None,
    multi_token: str | None,
    *,
    attending: bool = False,
) -> Prompts:
    """`question` is what is asked of every row. Explaining attention takes no target."""
    measures_target = not attending and question.reads_target
    if multi_token is not None:
        check_choice("way to count an answer of several tokens", multi_token, MULTI_TOKEN)
    if multi_token == "whole" and (not measures_target or arguments.is_direction(question.target)):
        raise PathsumError("No answer is measured here, so leave out `multi_token=`.")
    sides = ("target", "versus", "contrast")
    in_call = [side for side in sides if getattr(question, side) is not None]
    reading = Reading(
        parse_columns(columns), multi_token, measures_target, in_call, model.vocabulary.reads_text
    )
    if names_a_file(prompts):
        prompts = Path(str(prompts))
    read, typed = _read(prompts, reading)
    if typed and read.questions:
        check_spaces(model, question.of(read.questions[0]))
    else:
        respell(model, read, question)
    if measures_target:
        samples.check_numbers(model, read, question)
        samples.check_ids(model, read, question)
    count_alike(model, read, question, measured=measures_target)
    notes = samples.notes_on_tokens(model, read, question)
    if isinstance(prompts, os.PathLike):  # The file's own note counts the rows.
        read.notes += hard_to_see(read.questions)
        notes = [note for note in notes if note != arguments.ends_in_a_space("prompt")]
    read.notes += notes
    return read


def names_a_file(prompt: object) -> bool:
    return isinstance(prompt, str) and prompt.lower().endswith(SUFFIXES) and os.path.isfile(prompt)


def _read(prompts: Many, reading: Reading) -> tuple[Prompts, bool]:
    """The rows, and whether they are one prompt that was given alone."""
    if isinstance(prompts, os.PathLike):
        return read_prompts(Path(prompts), reading), False
    if hasattr(prompts, "to_dict") and hasattr(prompts, "columns"):
        rows = prompts.to_dicts() if hasattr(prompts, "to_dicts") else prompts.to_dict("records")
        return listed_prompts(map(arguments.plain, rows), reading, "frame"), False
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        return listed_prompts([prompts], reading), isinstance(prompts, str)
    items: list[Any] = arguments.plain(prompts) if hasattr(prompts, "tolist") else list(prompts)
    one_prompt = bool(items) and all(type(item) is int for item in items)
    return listed_prompts([items] if one_prompt else items, reading), one_prompt
