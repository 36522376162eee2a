"""Whether an answer that comes with no space is meant to have one. The model is asked.

Spreadsheets strip the space from " Mary", and most data sets never had it. But "com" after "google."
is right as it stands, and no rule about characters can tell every such case.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import torch

from pathsum.asking import arguments
from pathsum.asking.answers import Ids
from pathsum.asking.cases import prompt_case
from pathsum.errors import PathsumError
from pathsum.grammar.parser import parse_unit
from pathsum.many.prompts import Prompts
from pathsum.many.question import Question
from pathsum.model.forward import Hooks, cost_of_passes, forward
from pathsum.model.loading import Loaded
from pathsum.model.memory import run_bytes
from pathsum.model.tokens import Vocabulary, is_written_id
from pathsum.progress import announce, track
from pathsum.text import quote

_TOKENS_AT_ONCE = 1024

_FAR_LIKELIER = math.log(10)


class _Choice(NamedTuple):
    """Some words that take a space or go without together, as suits those of them that `decide`."""

    before: Ids
    words: list[str]
    decide: list[str]


def respell(model: Loaded, read: Prompts, question: Question) -> None:
    """Give each row's answers their likelier spelling. A versus follows its target."""
    rows = [_with_last_space_moved(model.vocabulary, question, row) for row in read.questions]
    spaced: dict[int, list[str]] = defaultdict(list)
    choices: list[tuple[int, _Choice]] = []
    for number, row in enumerate(rows):
        with suppress(PathsumError):  # A bad row is reported when it is used.
            asked = question.of(row)
            for target, versus in _bare_by_kind(model.vocabulary, asked):
                leader = None if target else _leader(model.vocabulary, asked, versus[0])
                if leader is None:
                    choice = _Choice(tokens_before(model, asked), target + versus, target or versus)
                    choices.append((number, choice))
                elif leader.startswith(" "):
                    spaced[number] += versus
    gains = _gains(model, [choice for _, choice in choices])
    for (number, choice), gain in zip(choices, gains, strict=True):
        if gain > 0:
            spaced[number] += choice.words
    for number, words in spaced.items():
        rows[number] = _with_spaces(question, rows[number], words)
    if changed := [
        new.line for old, new in zip(read.questions, rows, strict=True) if new is not old
    ]:
        read.notes.append(
            f"In {len(changed):,} of the rows, from line {changed[0]}, a space was put before an "
            'answer, or moved there. To mean a token with none, write its id, like "#46".'
        )
    read.questions = rows


def check_spaces(model: Loaded, question: Question) -> None:
    """What was typed for one prompt is not changed. But if it is far from likely, it is a slip."""
    bare = [
        words for sides in _bare_by_kind(model.vocabulary, question) for words in sides if words
    ]
    if not bare:
        return
    before = tokens_before(model, question)
    gains = _gains(model, [_Choice(before, words, words) for words in bare])
    for (word, *others), gain in zip(bare, gains, strict=True):
        if gain > _FAR_LIKELIER:
            ids = "".join(f"#{token}" for token in model.vocabulary.answer(word))
            after_a_space = model.vocabulary.label(before[-1]) == " "
            first = "Take the space off the prompt's end, and give" if after_a_space else "Give"
            raise PathsumError(
                f"{quote(word[:80])} has no space before it, and here the model finds "
                f"{quote(' ' + word[:80])} far likelier. {first} that, or {quote(ids[:200])} to "
                "mean it with no space."
                + f" The same goes for {len(others):,} more."
                * bool(others)
            )


def log_probabilities(model: Loaded, pairs: Sequence[tuple[Ids, Ids]]) -> list[float]:
    """Of each answer after its prompt. One that is too long to be run has minus infinity."""
    weights, found = model.weights, [-math.inf] * len(pairs)
    texts = [before + answer[:-1] for before, answer in pairs]
    # A text that begins another needs no pass of its own. When sorted, it comes just before it.
    served: dict[Ids, list[int]] = defaultdict(list)
    longer: Ids = ()
    for number in sorted(range(len(texts)), key=texts.__getitem__, reverse=True):
        text = texts[number]
        if longer[: len(text)] == text:
            served[longer].append(number)
        elif fits(model, len(text)):
            longer = text
            served[longer].append(number)
    announce("Choosing spellings", cost_of_passes(weights, sum(map(len, served))).seconds)
    for batch in track(list(_batches(sorted(served, key=len))), "Choosing spellings"):
        # No token sees what pads it.
        padded = [text + (0,) * (len(batch[-1]) - len(text)) for text in batch]
        steps = [
            (number, row, len(pairs[number][0]) - 1 + offset, token)
            for row, text in enumerate(batch)
            for number in served[text]
            for offset, token in enumerate(pairs[number][1])
        ]
        numbers, rows, positions, tokens = torch.tensor(steps, device="cpu").T
        read, places = (rows * len(batch[-1]) + positions).unique(return_inverse=True)
        with torch.no_grad():
            normed = forward(weights, model.embed(padded), Hooks()).flatten(0, 1)
            log_p = weights.logits(normed[read]).log_softmax(-1)[places, tokens]
        sums: dict[int, float] = defaultdict(float)
        for number, value in zip(numbers.tolist(), log_p.tolist(), strict=True):
            sums[number] += value
        for number, value in sums.items():
            found[number] = value
    return found


def fits(model: Loaded, length: int) -> bool:
    cost = cost_of_passes(model.weights, length, memory=run_bytes(model.weights, length))
    return length <= model.weights.context and cost.fits


def _batches(by_length: Sequence[Ids]) -> Iterator[list[Ids]]:
    batch: list[Ids] = []
    for text in by_length:
        if batch and (len(batch) + 1) * len(text) > _TOKENS_AT_ONCE:
            yield batch
            batch = []
        batch.append(text)
    if batch:
        yield batch


def _gains(model: Loaded, choices: Sequence[_Choice]) -> list[float]:
    """How much likelier each is with its spaces, in nats."""
    pairs = [
        (choice.before, model.vocabulary.answer(space + word))
        for choice in choices
        for space in (" ", "")
        for word in choice.decide
    ]
    found = torch.tensor(log_probabilities(model, pairs), device="cpu")
    each = found.split([2 * len(choice.decide) for choice in choices]) if choices else ()
    sums = [both.view(2, -1).logsumexp(1).tolist() for both in each]
    return [spaced - bare for spaced, bare in sums]


def tokens_before(model: Loaded, question: Question) -> Ids:
    """The tokens that an answer follows."""
    if isinstance(question.at, int):  # A name may need the contrast, and nothing else here does.
        question = question.unblanked
    elif str(question.at).startswith(("@target", "@versus")):
        question = replace(question, at=-1)  # Where that stands depends on its spelling.
    case = prompt_case(model, question)
    return case.ids[: case.position + 1]


def _written(side: Any) -> list[Any]:
    return [] if side is None or arguments.is_direction(side) else arguments.listed_tokens(side)


def _bare_by_kind(vocabulary: Vocabulary, question: Question) -> list[tuple[list[str], list[str]]]:
    """The target's and the versus's texts with no space: first the words, then the punctuation.

    One that stands beside its own spaced form is plainly meant as it is.
    """
    sides = _written(question.target), _written(question.versus)
    if not vocabulary.reads_text:
        return []
    known = {vocabulary.answer(each) for side in sides for each in side}

    def is_bare(text: object) -> bool:
        if (
            not isinstance(text, str)
            or text[0].isspace()
            or is_written_id(text)
            or vocabulary.wrote(text)
            or parse_unit(text)
        ):
            return False
        return vocabulary.answer(" " + text) not in known

    target, versus = (list(filter(is_bare, side)) for side in sides)
    kinds = [
        ([t for t in target if _is_word(t) == kind], [v for v in versus if _is_word(v) == kind])
        for kind in (True, False)
    ]
    return [both for both in kinds if any(both)]


def _is_word(text: str) -> bool:
    return text.lstrip(" ")[:1].isalnum()


def _leader(vocabulary: Vocabulary, question: Question, versus: str) -> str | None:
    """A target whose spelling is settled, and is of a kind for this versus to follow."""
    texts = (vocabulary.text(vocabulary.answer(each)) for each in _written(question.target))
    return next((text for text in texts if _is_word(text) == _is_word(versus)), None)


def _with_spaces(question: Question, row: Question, words: Sequence[str]) -> Question:
    """The row takes any side that changes as its own."""
    asked, respelt = question.of(row), {word: " " + word for word in words}

    def spaced(side: Any, own: Any) -> Any:
        written = _written(side)
        new = [respelt.get(each, each) if isinstance(each, str) else each for each in written]
        if new == written:
            return own
        return (
            dict(zip(new, side.values(), strict=True)) if isinstance(side, Mapping) else tuple(new)
        )

    return replace(
        row, target=spaced(asked.target, row.target), versus=spaced(asked.versus, row.versus)
    )


def _with_last_space_moved(vocabulary: Vocabulary, question: Question, row: Question) -> Question:
    """A prompt's last space goes to its answers, if that is how the joined text is tokenised."""
    asked = question.of(row)
    with suppress(PathsumError):
        ending = arguments.last_text(asked.prompt, asked.chat)
        if not ending.endswith(" ") or asked.at not in (-1, "@-1"):
            return row
        kinds = _bare_by_kind(vocabulary, asked)
        if bare := [word for target, _ in kinds for word in target]:
            alone = vocabulary.encode(ending)
            moves = vocabulary.encode(ending + bare[0])[: len(alone)] != alone
        else:
            # Then the space is there twice. But several in a row are indentation, and are meant.
            texts = [each for each in _written(asked.target) if isinstance(each, str)]
            spaced = bool(texts) and all(text[:1] == " " and text.strip() for text in texts)
            moves = spaced and bool(ending[-2:].strip())
        if moves:
            row = _with_spaces(question, row, [word for both in kinds for word in chain(*both)])
            prompt, chat = arguments.without_last_space(asked.prompt, asked.chat)
            contrast, _ = arguments.without_last_space(asked.contrast, asked.chat)
            own_chat = chat if chat != question.chat else False
            return replace(row, prompt=prompt, contrast=contrast, chat=own_chat)
    return row
