"""Answers of several tokens: cut to their first, or kept whole."""

from dataclasses import replace
from typing import Any

from pathsum.api import arguments
from pathsum.datasets.questions import Question
from pathsum.errors import PathsumError
from pathsum.linearised.cases import Case
from pathsum.model.loading import Loaded
from pathsum.model.tokens import MOST_IN_AN_ANSWER, is_written_id
from pathsum.text import quote

ADVICE = 'Give `multi_token="first"` to count its first token, or `multi_token="whole"` for all.'


def pieces_of(model: Loaded, token: Any) -> list[int]:
    """The tokens of an answer, which may also be one id."""
    if isinstance(token, str) and not is_written_id(token):
        if len(token) >= MOST_IN_AN_ANSWER:
            raise PathsumError(f"An answer is under {MOST_IN_AN_ANSWER:,} characters. Shorten it.")
        if pieces := model.vocabulary.pieces(token):
            return list(map(model.vocabulary.checked_id, pieces))
    return [model.vocabulary.token(token)]


def first_tokens(model: Loaded, question: Question, answers: list[Any]) -> list[Any]:
    """What stands for each answer at the position read."""
    if question.multi_token is None:
        return answers
    each = [pieces_of(model, answer) for answer in answers]
    for answer, (first, *rest) in zip(answers, each, strict=True):
        if rest and question.multi_token == "first" and not model.vocabulary.label(first).strip():
            raise PathsumError(
                f"The first token of {quote(answer[:80])} is only white space. End the prompt with "
                'that, or give `multi_token="whole"`.'
            )
    return [pieces[0] for pieces in each]


def with_whole_answers(model: Loaded, question: Question, case: Case) -> Case:
    if question.multi_token != "whole" or case.weights or case.direction is not None:
        return case
    targets, rivals = _answers(model, question.target), _answers(model, question.versus)
    longest = max(map(len, targets + rivals), default=1)
    if len(targets) != 1 or len(rivals) > 1 or case.position != len(case.ids) - 1:
        if longest == 1:
            return case
        raise PathsumError(
            "A whole answer is one target, with at most one versus, at the end of the prompt. For "
            'a set of answers or another position, give `multi_token="first"`.'
        )
    if len(case.ids) + longest - 1 > model.weights.context:
        raise PathsumError(
            f"With its answer the prompt is past this model's {model.weights.context:,} tokens. "
            "Shorten it."
        )
    return replace(case, answers=(tuple(targets[0]), tuple(rivals[0]) if rivals else ()))


def _answers(model: Loaded, side: Any) -> list[list[int]]:
    return [] if side is None else [pieces_of(model, one) for one in arguments.listed_tokens(side)]
