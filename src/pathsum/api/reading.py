"""Many prompts, from a file, a data frame or a list, with their reading checked on the model."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pathsum.api import arguments, samples
from pathsum.api.chats import text_before_target
from pathsum.datasets.columns import Columns, parse_columns
from pathsum.datasets.prompts import Prompts, listed_prompts, read_prompts
from pathsum.datasets.questions import MULTI_TOKEN, Question
from pathsum.datasets.rows import Reading
from pathsum.errors import PathsumError, check_choice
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
    measures_target = not attending and question.metric in ("logit", "logprob", "prob")
    if multi_token is not None:
        check_choice("way to count an answer of several tokens", multi_token, MULTI_TOKEN)
    if multi_token == "whole" and (not measures_target or question.metric == "prob"):
        raise PathsumError(
            "A whole answer is a sum of its tokens' logits or log-probabilities, and that is not "
            'what is measured here. Give `multi_token="first"`, or another metric.'
        )

    def before(prompt: object) -> str:
        with suppress(PathsumError):  # A bad chat is reported with its row, when that is used.
            return text_before_target(prompt, question.chat)
        return ""

    reading = Reading(
        parse_columns(columns),
        multi_token,
        measures_target,
        target_for_all=question.target is not None,
        text=model.vocabulary.reads_text,
        before=before,
    )
    read = _read(prompts, reading)
    notes = samples.notes_on_tokens(model, read, question)
    if isinstance(prompts, os.PathLike):  # The file's own note counts the rows.
        notes = [note for note in notes if note != arguments.ends_in_a_space("prompt")]
    if measures_target:
        samples.check_numbers(model, read, question)
        read.notes += samples.unlikely_targets(model, read, question)
    read.notes += [*notes, *_overruled(read.questions, question)]
    return read


def _overruled(rows: Sequence[Question], question: Question) -> Iterator[str]:
    """A row's own target, versus and contrast come before those that are given for all."""
    every_row_has = {
        "target": all(row.target for row in rows),
        "versus": all(row.versus for row in rows),
        "contrast": all(row.contrast is not None for row in rows),
    }
    for side, has in every_row_has.items():
        if rows and has and getattr(question, side) is not None:
            yield f"Every row has its own {side}, so the one given for all rows was not used."


def _read(prompts: Many, reading: Reading) -> Prompts:
    if isinstance(prompts, os.PathLike):
        return read_prompts(Path(prompts), reading)
    if hasattr(prompts, "to_dict") and hasattr(prompts, "columns"):
        rows = prompts.to_dicts() if hasattr(prompts, "to_dicts") else prompts.to_dict("records")
        return listed_prompts(map(arguments.plain, rows), reading, "frame")
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        return listed_prompts([prompts], reading)
    items: list[Any] = arguments.plain(prompts) if hasattr(prompts, "tolist") else list(prompts)
    one_prompt = bool(items) and all(type(item) is int for item in items)
    return listed_prompts([items] if one_prompt else items, reading)
