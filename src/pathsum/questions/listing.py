"""A prompt's tokens with their positions, as they are listed beside a result."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from pathsum.draw.blocks import Line, TextBlock
from pathsum.draw.diagram import TokenLine
from pathsum.model.cases import Case
from pathsum.questions.words import (
    answers_sentence,
)
from pathsum.text import quote


def token_line(tokens: Sequence[str]) -> Line:
    return Line([f"{index}:{quote(token)}" for index, token in enumerate(tokens)])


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
