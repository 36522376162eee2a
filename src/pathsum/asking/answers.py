"""A target and its versus as answers of any length, which count whole or by one token.

An answer's log-probability is the sum of its tokens', each predicted from the prompt and the tokens
before it. So all but its last token are run after the prompt. Answers that begin alike share those.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

from pathsum.asking import arguments
from pathsum.asking.dictionaries import check_no_unit
from pathsum.errors import PathsumError
from pathsum.many.prompts import Prompts
from pathsum.many.question import Question
from pathsum.model.cases import Answer, Answers, Case
from pathsum.model.loading import Loaded
from pathsum.model.tokens import Vocabulary
from pathsum.text import quote

Ids = tuple[int, ...]


class Sides(NamedTuple):
    """A direction has no answers, and neither has the model's own prediction."""

    target: list[Ids]
    versus: list[Ids]
    weights: tuple[float, ...]

    @property
    def longest(self) -> Ids:
        return max([*self.target, *self.versus], key=len, default=())


def sides_of(model: Loaded, question: Question) -> Sides:
    target, versus = question.target, question.versus
    if isinstance(versus, Mapping) or (isinstance(target, Mapping) and versus is not None):
        raise PathsumError(
            "Weights go in the target, with no `versus`. Give its tokens negative ones."
        )
    if isinstance(target, Mapping):
        weights: dict[Ids, float] = {}
        for answer, weight in zip(_answers(model, target), _weights(target), strict=True):
            weights[answer] = weights.get(answer, 0.0) + weight
        return Sides(list(weights), [], tuple(weights.values()))
    given = None if arguments.is_direction(target) else target, versus
    targets, rivals = (list(dict.fromkeys(_answers(model, side))) for side in given)
    return Sides(targets, rivals, ())


def count_alike(model: Loaded, read: Prompts, question: Question, *, measured: bool) -> None:
    """If any row's answer must count whole, every row's does, so that a mean is of one quantity."""
    whole = None
    for row in read.questions:
        with suppress(PathsumError):  # A bad row is reported when it is used.
            sides = sides_of(model, question.of(row))
            if row.counted == "first":
                read.read_past_the_prompt |= _starts_idly(model.vocabulary, sides)
            elif len(sides.longest) > 1:
                stored_alike = row.counted == "whole" and question.at == -1 and _is_simple(sides)
                read.read_past_the_prompt |= not stored_alike or _starts_idly(
                    model.vocabulary, sides
                )
                whole = whole or sides.longest
    if whole is None or not measured:
        return
    _check_summable(model.vocabulary, question, whole)
    read.questions = [replace(row, counted="whole") for row in read.questions]
    if len(read.questions) > 1 and question.metric is None:
        read.notes.append(
            f"{quote(model.vocabulary.text(whole)[:80])} is {len(whole)} tokens, so each answer is "
            "measured by its whole log-probability."
        )


def with_answers(model: Loaded, question: Question, case: Case) -> Case:
    """The case of a prompt, with its target and its versus. Several tokens have no logit."""
    sides, vocabulary = sides_of(model, question), model.vocabulary
    case = replace(case, weights=sides.weights)
    if sides.target and set(sides.target) == set(sides.versus):
        raise both_sides(" ".join(quote(vocabulary.text(each)) for each in sides.target[:5]))
    if question.counted == "first":
        case = _at_the_parting(model, case, sides)
    elif len(sides.longest) > 1 or (sides.target and question.counted and case.metric != "logit"):
        _check_summable(vocabulary, question, sides.longest)
        case = _whole(model, replace(case, metric=question.metric or "logprob"), sides)
    else:
        case = _by_token(case, sides, 0)
    return case.unanswered() if case.parents and not question.reads_target else case


def both_sides(words: str) -> PathsumError:
    return PathsumError(
        f"The target and versus are both {words}, so every path would be zero. Choose a different "
        "target or versus."
    )


def _answers(model: Loaded, side: Any) -> list[Ids]:
    if side is None:
        return []
    listed = arguments.listed_tokens(side)
    if not listed:
        raise PathsumError("The list of tokens is empty, but a target needs at least one.")
    check_no_unit(model, listed)
    return list(map(model.vocabulary.answer, listed))


def _weights(target: Mapping[Any, Any]) -> list[float]:
    weights = arguments.plain(list(target.values()))
    for token, weight in zip(target, weights, strict=True):
        if not isinstance(weight, int | float) or not math.isfinite(weight):
            raise PathsumError(
                f"The weight of {token!r} is {str(weight)[:80]}, but it must be a number."
            )
    return weights


def _check_summable(vocabulary: Vocabulary, question: Question, answer: Ids) -> None:
    if question.metric == "logit" or question.raw:
        raise PathsumError(
            f"{quote(vocabulary.text(answer)[:80])} is {len(answer)} tokens "
            f"({vocabulary.labels(answer, between=', ')}), so it has a log-probability but no logit. "
            f"Leave out {'`raw=True`' if question.raw else '`metric=`'}."
        )


def _whole(model: Loaded, case: Case, sides: Sides) -> Case:
    if not sides.target:
        raise PathsumError(
            "A versus of several tokens needs a target: the model's prediction is only one token."
        )
    if not sides.weights:
        sides = Sides(_exclusive(sides.target), _exclusive(sides.versus), ())
    case, reads = _continued(model, case, sides, [ids[:-1] for ids in sides.target + sides.versus])

    def located(answers: list[Ids]) -> tuple[Answer, ...]:
        return tuple(Answer(ids, tuple(reads[ids[:n]] for n in range(len(ids)))) for ids in answers)

    answers = Answers(located(sides.target), located(sides.versus))
    return replace(_by_token(case, sides, 0), answers=answers)


def _exclusive(answers: list[Ids]) -> list[Ids]:
    """The chance of "New York" is already in that of "New", so a set must not count it again."""
    known = set(answers)
    return [ids for ids in answers if known.isdisjoint(ids[:n] for n in range(1, len(ids)))]


def _at_the_parting(model: Loaded, case: Case, sides: Sides) -> Case:
    shared = _shared_start(model.vocabulary, sides)
    if shared in sides.target + sides.versus:
        raise PathsumError(
            f"One answer is {quote(model.vocabulary.text(shared)[:80])} and the other begins with "
            'that, so they have no token at which they part. Give `multi_token="whole"`.'
        )
    case = _by_token(_continued(model, case, sides, [shared])[0], sides, len(shared))
    return replace(case, position=len(case.ids) - 1) if shared else case


def _shared_start(vocabulary: Vocabulary, sides: Sides) -> Ids:
    """What comes before the token that counts. With no versus, that is only white space."""
    answers = sides.target + sides.versus
    alike = takewhile(lambda tokens: len(set(tokens)) == 1, zip(*answers, strict=False))
    shared = tuple(tokens[0] for tokens in alike)
    if sides.target and sides.versus:
        return shared
    before_the_last = shared[: min(map(len, answers), default=1) - 1]
    return tuple(takewhile(lambda token: vocabulary.label(token).isspace(), before_the_last))


def _starts_idly(vocabulary: Vocabulary, sides: Sides) -> bool:
    """Whether its first tokens would say nothing."""
    firsts = [ids[0] for ids in sides.target + sides.versus if len(ids) > 1]
    blank = any(vocabulary.label(token).isspace() for token in firsts)
    return blank or bool(firsts and _shared_start(vocabulary, sides))


def _is_simple(sides: Sides) -> bool:
    return len(sides.target) == 1 and len(sides.versus) <= 1 and not sides.weights


def _by_token(case: Case, sides: Sides, number: int) -> Case:
    target, versus = (tuple(ids[number] for ids in side) for side in (sides.target, sides.versus))
    if not sides.weights:
        target, versus = tuple(dict.fromkeys(target)), tuple(dict.fromkeys(versus))
    return replace(case, target=target, versus=versus)


def _continued(
    model: Loaded, case: Case, sides: Sides, texts: Sequence[Ids]
) -> tuple[Case, dict[Ids, int]]:
    """With these after the position read. Each start of one is numbered as its case's `reads` are."""
    in_contrast = case.lineup[case.slots[case.position]][1] if case.slots else None
    if max(case.position, in_contrast or 0) + max(map(len, texts)) >= model.context:
        raise PathsumError(
            f"With its answer the prompt is past this model's {model.context:,} tokens. Shorten it."
        )
    came = {start: number for number, start in enumerate(_starts(texts))}
    # All that continues a start must stand right after it.
    starts = _starts(sorted(texts, key=lambda ids: [came[start] for start in _starts([ids])]))
    reads = {start: number for number, start in enumerate([(), *starts])}
    positions = [case.position, *range(len(case.ids), len(case.ids) + len(starts))]
    added = tuple(start[-1] for start in starts)
    shared = _shared_start(model.vocabulary, sides) if case.position == case.length - 1 else ()
    longer = replace(
        case.followed_by(added, list(map(model.vocabulary.label, added))),
        parents=tuple(positions[reads[start[:-1]]] for start in starts),
        shared=sum(shared[: len(start)] == start for start in starts),
    )
    return longer, reads


def _starts(texts: Sequence[Ids]) -> list[Ids]:
    return list(dict.fromkeys(ids[: n + 1] for ids in texts for n in range(len(ids))))
