"""A prompt's tokens with their positions, as they are listed beside a result.

A short prompt is listed whole, before the result. A long one would bury it, so it comes after, cut to
the tokens that differ, those that the result mentions, and its two ends.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby

from pathsum.draw.blocks import Line, TextBlock, gap_after, texts_of
from pathsum.draw.diagram import TokenLine
from pathsum.errors import PathsumError
from pathsum.grammar.parser import parse_where
from pathsum.model.cases import Case
from pathsum.questions.words import answers_sentence
from pathsum.text import quote

_WHOLE_UP_TO, _AROUND, _LAST, _FEWEST_CUT = 32, 1, 6, 3
# Results write a position as in a pattern, or as 4:" Mary", at 4, position 4 or (4).
_AFTER_AT = re.compile(r"""@(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[-\w])[-\w.]*""")
_AS_A_NUMBER = re.compile(r"""(-?\d+):(?:"|BOS)|\b(?:at|position) (-?\d+)\b|\((\d+)\)""")


class Listing:
    def __init__(self, case: Case) -> None:
        self._case = _only_positions(case)

    def around(self, blocks: Iterable[TextBlock]) -> list[TextBlock]:
        """A result's lines and tables, with the tokens."""
        blocks, every = list(blocks), range(self._case.shown)
        if len(every) <= _WHOLE_UP_TO:
            return [Line(self._numbered(every)), *blocks]
        kept = self._kept(blocks)
        pieces = [f"Of the {len(every):,} tokens (the JSON has all):"]
        for is_kept, stretch in groupby(every, kept.__contains__):
            own = self._numbered(stretch)
            pieces += own if is_kept or len(own) < _FEWEST_CUT else ["…"]
        return [*blocks, *gap_after(blocks[-1]), Line(pieces if "…" in pieces else pieces[1:])]

    def _numbered(self, positions: Iterable[int]) -> list[str]:
        return [f"{j}:{quote(self._case.tokens[j])}" for j in positions]

    def _kept(self, blocks: Sequence[TextBlock]) -> set[int]:
        """A span is known by its ends. Searching what is printed misses no table's positions."""
        case, text = self._case, "\n".join(texts_of(blocks))
        spans: list[Collection[int]] = [case.changed, case.reads, [case.length - 1]]
        for written in {found.rstrip(".") for found in _AFTER_AT.findall(text)}:
            with suppress(PathsumError):  # It may be some of a prompt's own text.
                spans.append(case.positions(parse_where(written)))
        numbers = {int("".join(found)[:12]) for found in _AS_A_NUMBER.findall(text)}
        ends = {j + case.length if j < 0 else j for j in numbers}
        ends |= {j for span in map(set, spans) for j in span if not {j - 1, j + 1} <= span}
        near = {j + step for j in ends for step in range(-_AROUND, _AROUND + 1)}
        return {0, *near, *range(case.shown - _LAST, case.shown)}


def _only_positions(case: Case) -> Case:
    """A result can be pickled, and the user's metric may not."""
    original = case.original and _only_positions(case.original)
    return replace(case, metric="logit", direction=None, original=original)


def answers_line(case: Case) -> Iterator[TextBlock]:
    if case.stretch:
        yield Line(answers_sentence(case))
    elif case.parents:
        yield Line(
            f"The prompt ends at {case.length - 1}. The rest is the answers without their last tokens, "
            "and no answer sees another."
        )


def picture_rows(
    line: Iterable[int], words: Sequence[str], sides: Mapping[int, str], remarks: Mapping[int, str]
) -> list[TokenLine]:
    """The rows of a picture. Where a contrast differs, there are `remarks`."""
    return [TokenLine(j, words[j], remarks.get(j) or sides.get(j), j in sides) for j in line]
