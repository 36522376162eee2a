"""One answer that stands whole after its prompt, and the stretches of it that can be the target."""

import re
from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches

from pathsum.asking import arguments
from pathsum.asking.spaces import check_spaces
from pathsum.errors import PathsumError
from pathsum.grammar.parser import parse_where
from pathsum.many.question import Question
from pathsum.model.cases import Answer, Answers, Case
from pathsum.model.loading import Loaded
from pathsum.model.tokens import Vocabulary, spans_of
from pathsum.text import quote, some_of

_SPELLING_JUDGED = 500  # characters


def answer_ids(
    model: Loaded, question: Question, case: Case, answer: str | Sequence[int]
) -> tuple[int, ...]:
    if not isinstance(answer, str):
        listed = arguments.listed_tokens(answer)
        if any(isinstance(each, str) for each in listed):
            raise PathsumError("The answer is a list of texts. Give one text, or token ids.")
        ids = tuple(map(model.vocabulary.checked_id, listed))
    else:
        ids = model.vocabulary.answer(answer) if answer else ()
    if not ids:
        raise PathsumError("The answer is empty. Give at least one token.")
    if (length := max(case.length, len(case.contrast_ids)) + len(ids)) > model.context:
        raise PathsumError(
            f"With its answer the prompt is {length:,} tokens, but this model reads at most "
            f"{model.context:,} tokens. Shorten one of them."
        )
    # A reply on a line of its own begins with no space, and asking the model would cost two passes.
    begins_a_reply = arguments.is_chat(question.chat) and case.tokens[case.length - 1].endswith(
        "\n"
    )
    if isinstance(answer, str) and not begins_a_reply:
        asked = Question(
            case.ids, answer if model.vocabulary.wrote(answer) else answer[:_SPELLING_JUDGED]
        )
        check_spaces(model, asked)
    return ids


def with_answer(model: Loaded, case: Case, ids: tuple[int, ...]) -> Case:
    """The whole answer is the target."""
    longer = case.followed_by(ids, list(map(model.vocabulary.label, ids)))
    parents = tuple(range(case.length - 1, case.length - 1 + len(ids)))
    return with_stretch(replace(longer, parents=parents), range(len(ids)))


def with_stretch(case: Case, numbers: range) -> Case:
    """Those tokens of its answer are the target."""
    ids = case.ids[case.length + numbers.start : case.length + numbers.stop]
    read = range(case.length - 1 + numbers.start, case.length - 1 + numbers.stop)
    answers = Answers((Answer(ids, tuple(range(len(ids)))),), ())
    return replace(case, position=read.start, target=ids[:1], answers=answers, stretch=read)


def with_token(case: Case, number: int) -> Case:
    """One token of its answer is the target, as if the whole answer were part of the prompt."""
    return replace(
        with_stretch(case, range(number, number + 1)), parents=(), answers=None, stretch=None
    )


def stretch_named(vocabulary: Vocabulary, case: Case, text: str, within: range) -> range:
    """The numbers of the tokens that spell some of the answer's text, or that stand at @positions."""
    first = case.length + within.start
    texts = vocabulary.texts(case.ids[first : first + len(within)])
    whole = "".join(texts)
    if text not in whole and text.startswith("@"):
        found = sorted(j - case.length for j in case.positions(parse_where(text)))
        if (
            not found
            or found[0] < within.start
            or found != list(within[found[0] - within.start :][: len(found)])
        ):
            raise PathsumError(
                f"{text[:80]} is no stretch of the answer, which is at {_at(case, within)}. Give "
                "positions within that, or some of its text."
            )
        return range(found[0], found[-1] + 1)
    if not text:
        raise PathsumError("The stretch is empty. Give some of the answer's text.")
    starts = [match.start() for match in re.finditer(f"(?={re.escape(text)})", whole)]
    if not starts:
        raise _not_in(whole, text)
    # "is" means the word, and not the end of "Paris".
    starts = [n for n in starts if _is_whole_words(whole, n, n + len(text))] or starts
    spans = spans_of(texts)
    stretches = list(dict.fromkeys(_tokens_over(spans, n, n + len(text), within) for n in starts))
    if stretches[1:]:
        places = some_of([_at(case, each) for each in stretches], 6)
        raise PathsumError(
            f"{quote(text[:80])} is in the answer {len(stretches):,} times, at {places}. Give one of "
            "those positions, or more of the text."
        )
    return stretches[0]


def _tokens_over(spans: Sequence[tuple[int, int]], start: int, stop: int, within: range) -> range:
    over = [n for n, (a, b) in zip(within, spans, strict=True) if a < stop and b > start]
    return range(over[0], over[-1] + 1)


def _is_whole_words(text: str, start: int, stop: int) -> bool:
    return not any(0 < n < len(text) and text[n - 1 : n + 1].isalnum() for n in (start, stop))


def _at(case: Case, numbers: range) -> str:
    ends = dict.fromkeys(case.length + n for n in (numbers[0], numbers[-1]))
    return "@" + "..".join(map(str, ends))


def _not_in(answer: str, text: str) -> PathsumError:
    words, count = answer.split(), len(text.split())
    runs = [" ".join(words[n : n + count]).strip(".,;:!?") for n in range(len(words))]
    near = get_close_matches(text[:200], runs, n=1)
    return PathsumError(
        f"{quote(text[:80])} is not in the answer, which is {quote(answer[:300])}. "
        + (f"Did you mean {quote(near[0])}?" if near else "Give some of its text, exactly.")
    )
