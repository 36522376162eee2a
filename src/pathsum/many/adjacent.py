"""Pairs that stand on adjacent rows, with a column that says which of the two is right."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from pathsum.errors import PathsumError
from pathsum.many.columns import Fields, value_of, without_point
from pathsum.many.layouts import FileRows, listing
from pathsum.many.question import Question

_WORDS = {
    "correct": ("wrong", "incorrect"),
    "right": ("wrong",),
    "good": ("bad",),
    "grammatical": ("ungrammatical",),
    "acceptable": ("unacceptable",),
}
# These also mark the classes of rows that are no pairs, so their column must be named.
_OTHER_WORDS = {"true": ("false",), "yes": ("no",), "1": ("0",)}


def pairing(
    table: FileRows, given: Mapping[str, str], used: Sequence[str]
) -> tuple[str, str] | None:
    """The column, and its value in the right row. With none given, it must be plain to see."""
    if "pair" not in given:
        unused = (name for name in table.names if name not in used)
        found = ((name, right) for name in unused if (right := _right(table, name, _WORDS)))
        return next((both for both in found if _alternates(table, *both)), None)
    column, _, right = given["pair"].partition(":")
    if not column:
        return None
    if not table.has(column):
        raise PathsumError(f"No row has {column[:80]}. The columns are {listing(table.names)}.")
    right = right.strip().lower() or _right(table, column, _WORDS | _OTHER_WORDS)
    if not right or right not in _labels(table, column):
        raise PathsumError(
            f"The column {column[:80]} has {listing(sorted(_labels(table, column))) or 'nothing'}. Say "
            f'which marks the right row of a pair, as in `columns="pair={column[:80]}:VALUE"`.'
        )
    return column, right


def paired(
    rows: Sequence[tuple[Question, Fields]], column: str, right: str
) -> tuple[list[Question], list[tuple[int, str]]]:
    """The pairs, and the lines that are in none. A file's pairs are all of its commoner kind."""
    marked = [(question, _label(column, record) == right) for question, record in rows]
    return max(
        (_paired(marked, kind) for kind in (_by_answer, _by_prompt)), key=lambda p: len(p[0])
    )


def _by_answer(own: Question, other: Question) -> Question | None:
    fits = own.prompt == other.prompt and own.target != other.target
    return replace(own, versus=other.target) if fits else None


def _by_prompt(own: Question, other: Question) -> Question | None:
    fits = own.prompt != other.prompt and own.target == other.target
    return replace(own, contrast=other.prompt) if fits else None


def _paired(
    rows: Sequence[tuple[Question, bool]], join: Callable[[Question, Question], Question | None]
) -> tuple[list[Question], list[tuple[int, str]]]:
    pairs, alone, waiting = [], [], list[tuple[Question, bool]]()
    for row in rows:
        waiting.append(row)
        if len(waiting) == 2:
            (own, is_right), (other, also) = sorted(waiting, key=lambda each: not each[1])
            if is_right and not also and (pair := join(own, other)):
                pairs.append(pair)
                waiting.clear()
            else:
                alone.append(waiting.pop(0))
    return pairs, [(question.line, _ALONE) for question, _ in [*alone, *waiting]]


_ALONE = (
    "It is in no pair. That is a right row beside a wrong one, with the same prompt or else the same "
    "target."
)


def _label(column: str, record: Fields) -> str:
    value = value_of(column, record)
    return "" if value is None else str(without_point(value)).strip().lower()


def _labels(table: FileRows, column: str) -> set[str]:
    return {_label(column, row) for row in table.rows} - {""}


def _right(table: FileRows, column: str, words: Mapping[str, Sequence[str]]) -> str | None:
    if len(table.rows) < 2 or not any(_label(column, row) in words for row in table.rows[:4]):
        return None
    labels = _labels(table, column)
    return next((one for one in words for other in words[one] if labels == {one, other}), None)


def _alternates(table: FileRows, column: str, right: str) -> bool:
    """Whether nearly every right row has a wrong one beside it, and none stands among its own kind."""
    is_right = [_label(column, row) == right for row in table.rows]
    alike = sum(a == b == c for a, b, c in zip(is_right, is_right[1:], is_right[2:], strict=False))
    return 10 * alike < len(is_right)
