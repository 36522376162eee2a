"""Pairs that stand on adjacent rows, with a column that says which of the two is right."""

from collections.abc import Iterator, Mapping, Sequence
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
    right = right.strip().lower() or _right(table, column, _WORDS | _OTHER_WORDS)
    if not right or right not in _labels(table, column):
        raise PathsumError(
            f"The column {column[:80]} has {listing(sorted(_labels(table, column))) or 'nothing'}. Say "
            f'which marks the right row of a pair, as in `columns="pair={column[:80]}:VALUE"`.'
        )
    return column, right


def paired(
    rows: Sequence[tuple[Question, Fields]], column: str, right: str, skipped: list[tuple[int, str]]
) -> Iterator[Question]:
    """The wrong row's answer is the versus, and its prompt the contrast, where they differ."""
    waiting: list[tuple[Question, bool]] = []
    for question, record in rows:
        waiting.append((question, _label(column, record) == right))
        if len(waiting) == 2:
            own, other = (row for row, _ in sorted(waiting, key=lambda each: not each[1]))
            one_of_each = waiting[0][1] != waiting[1][1]
            # Rows that share nothing could be the halves of two pairs, one of which lost a row.
            if one_of_each and (own.prompt == other.prompt) != (own.target == other.target):
                differs = (
                    {"versus": other.target}
                    if own.prompt == other.prompt
                    else {"contrast": other.prompt}
                )
                yield replace(own, **differs)
                waiting.clear()
            else:
                skipped.append((waiting.pop(0)[0].line, _ALONE))
    skipped += [(question.line, _ALONE) for question, _ in waiting]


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
