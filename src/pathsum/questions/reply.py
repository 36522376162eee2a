"""What the model itself says next."""

from collections.abc import Sequence
from typing import Unpack

from pathsum.asking.arguments import is_chat
from pathsum.asking.cases import prompt_case
from pathsum.asking.rows import check_no_file
from pathsum.asking.stretches import answer_ids
from pathsum.errors import PathsumError, check_count
from pathsum.many.question import Prompt, Question, TextOptions, takes_options
from pathsum.model import generating
from pathsum.model.cases import Case
from pathsum.model.loading import Loaded
from pathsum.model.tokens import Reply
from pathsum.progress import announce
from pathsum.text import plural

MAX_TOKENS = 128


@takes_options
def generate(
    model: Loaded, prompt: Prompt, max_tokens: int = MAX_TOKENS, **options: Unpack[TextOptions]
) -> Reply:
    """The model's reply, always taking the likeliest token, up to its first end token.

    It is text, which can be given back as a target or an answer. It also has its `ids`, and `finished`
    says whether the model ended it.

    Args:
        prompt: As in `expand`, and so are `chat` and `bos`.
        max_tokens: Stop after this many, or where the model's context is full.
    """
    question = Question(prompt, **options)
    check_no_file(question)
    return _reply(model, prompt_case(model, question), max_tokens)


def answer_to(
    model: Loaded,
    question: Question,
    case: Case,
    answer: str | Sequence[int] | None,
    max_tokens: int,
) -> tuple[tuple[int, ...], list[str]]:
    """The tokens of the answer that is given, or else of the model's own. With any notes."""
    if answer is not None:
        return answer_ids(model, question, case, answer), []
    reply = _reply(model, case, max_tokens)
    if not reply.ids:
        plain_text = model.vocabulary.template and not is_chat(question.chat)
        raise PathsumError(
            "The model ends the text at once, so it has no reply to explain. "
            + ("It expects a chat: give `chat=True`." if plain_text else "Give an answer.")
        )
    return reply.ids, [] if reply.finished else [unfinished(reply, max_tokens)]


def unfinished(reply: Reply, max_tokens: int) -> str:
    cut = f"The reply was cut off after {plural(len(reply.ids), 'token')}"
    if len(reply.ids) < max_tokens:
        return f"{cut}, where the model's context is full."
    return f"{cut}. `max_tokens=` allows more."


def _reply(model: Loaded, case: Case, max_tokens: int) -> Reply:
    check_count("max_tokens", max_tokens, 10**6)
    count = min(max_tokens, model.context - max(case.length, len(case.contrast_ids)))
    if not count:
        raise PathsumError(
            f"The prompt fills all of this model's {model.context:,} tokens, so there is no room for "
            "a reply. Shorten it."
        )
    cost = generating.cost_of_generating(model.weights, case.length, count)
    work = f"A reply of up to {count:,} tokens"
    cost.check(f"{work}, after {case.length:,},", "Give a smaller `max_tokens=`.")
    announce(work, cost.seconds)
    (ids,) = generating.generate(model, [case.alone()], count)
    return model.reply(ids)
