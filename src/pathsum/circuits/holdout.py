"""Which prompts choose a circuit, and which only judge it."""

import random
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import TypeVar

from pathsum.errors import PathsumError
from pathsum.many import columns
from pathsum.many.question import Question
from pathsum.model.cases import Case
from pathsum.text import plural, quote, some_of

FEWEST_TO_HOLD_OUT = 24
_TRAINING = ("train", "training")
_NAMED = 6

# A share of the prompts, or their very lines. None is the default share.
Holdout = float | frozenset[int] | None
Group = TypeVar("Group")


def held_out(cases: Sequence[Case], holdout: Holdout) -> tuple[list[int], list[int]]:
    """The lines that only judge, and the others, in an order that is random and always the same.

    Rows with the same prompt stay together. So do a pair and the same pair the other way round.
    """
    asked = [case.original or case for case in cases]
    pairs = {(case.ids[: case.length], case.contrast_ids) for case in asked}
    mirrors = {
        prompt: min(prompt, other) for prompt, other in sorted(pairs) if (other, prompt) in pairs
    }
    lines_of: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for case in asked:
        prompt = case.ids[: case.length]
        lines_of[mirrors.get(prompt, prompt)].append(case.line)
    groups = _shuffled(list(lines_of.values()))
    if isinstance(holdout, frozenset):
        lines = list(dict.fromkeys(chain(*groups)))
        held, others = ([n for n in lines if (n in holdout) == side] for side in (True, False))
        if not held or not others:
            raise PathsumError(
                f"No row that can be run is left to {'choose' if held else 'judge'} the circuit. "
                "`run` on the same prompts says why rows are skipped."
            )
        return held, others
    if holdout and len(groups) == 1:
        raise PathsumError(
            "All rows are the same prompt or pair, so none can be held out. Leave out `holdout=`, "
            "or give more prompts."
        )
    if holdout is None:
        count = len(groups) // 3 if len(groups) >= FEWEST_TO_HOLD_OUT else 0
    else:
        count = _count(holdout, len(groups)) if holdout else 0
    held, others = (list(dict.fromkeys(chain(*some))) for some in (groups[:count], groups[count:]))
    return held, others


def column_of(text: str) -> str:
    return columns.key(str(text).partition("=")[0])


def by_column(rows: Sequence[Question], text: str, share: float | None) -> tuple[set[int], str]:
    """The lines that COLUMN or COLUMN=VALUE,VALUE holds out, and a note that says which."""
    column, chosen, named = str(text).partition("=")
    key = column_of(text)
    names = dict.fromkeys(name for row in rows for name in row.record or ())
    if key not in names:
        raise PathsumError(
            f"The prompts have no column {quote(column[:80])} to hold out by. They have "
            f"{some_of(list(names), 12) or 'none'}."
        )
    groups: dict[str, list[int]] = defaultdict(list)
    for row in rows:
        value = (row.record or {}).get(key)
        groups["" if value is None else str(value).strip().lower()].append(row.line)
    has = f"The column {key} has {some_of([quote(value[:40]) for value in groups], _NAMED)}"
    if chosen:
        wanted = named.strip().lower()
        held = [wanted] if wanted in groups else [each.strip() for each in wanted.split(",")]
        if missing := [value for value in held if value not in groups]:
            raise PathsumError(f"{has}, and no {quote(missing[0][:80])}. Name one of its values.")
    elif not groups.keys().isdisjoint(_TRAINING):
        held = [value for value in groups if value not in _TRAINING]
    else:
        held = _shuffled(sorted(groups))[: _count(share or 1 / 3, len(groups))]
    if not 0 < len(set(held)) < len(groups):
        raise PathsumError(
            f"{has}. Some of its values must choose the circuit, and others judge it."
        )
    lines = {line for value in held for line in groups[value]}
    values = some_of([quote(value[:40]) for value in sorted(held)], _NAMED)
    return lines, f"Held out: the {plural(len(lines), 'row')} whose {key} is {values}."


def overlap_notes(cases: Sequence[Case], held: frozenset[int]) -> list[str]:
    chose = {case.content for case in cases if case.line not in held}
    count = sum(case.content in chose for case in cases if case.line in held)
    said = (
        f"{count:,} of the rows held out are also among those that chose, so they are no fair test."
    )
    return [said] if count else []


def _shuffled(groups: list[Group]) -> list[Group]:
    random.Random(0).shuffle(groups)
    return groups


def _count(share: float, groups: int) -> int:
    return min(max(1, round(share * groups)), groups - 1)
