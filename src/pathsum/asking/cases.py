"""From a question to its case in token ids, with any contrast: one that is given, or a blank."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

from pathsum.asking import arguments
from pathsum.asking.answers import both_sides, sides_of, with_answers
from pathsum.asking.arguments import is_chat, role_positions
from pathsum.errors import PathsumError, check_count
from pathsum.grammar.parser import parse_where
from pathsum.linear.run import LinearRun, contrast, freeze
from pathsum.many.question import Question
from pathsum.model.cases import METRICS, Answer, Answers, Case, Where
from pathsum.model.loading import BLANK, Loaded
from pathsum.text import plural, quote

NO_FUNCTIONS = (
    "A function of the logits is no sum of paths. `patch` and `circuit` take one. Here, choose from "
    f"{', '.join(METRICS)}."
)
KL_NEEDS_TWO = "The metric kl compares two predictions. Give `contrast=` or `blank=`."
_TOKENS_BEFORE, _TOKENS_SHOWN = 2, 12


def case_of(model: Loaded, question: Question) -> Case:
    case = with_answers(model, question, prompt_case(model, question))
    # Where digits have no token with a space, a prompt has to end in one.
    labels = map(model.vocabulary.label, case.target + case.versus)
    digits = [label for label in labels if label.isdigit()]
    if digits and not any(map(model.vocabulary.spaced, digits)):
        needless = [arguments.ends_in_a_space(role) for role in ("prompt", "contrast")]
        return replace(case, notes=tuple(note for note in case.notes if note not in needless))
    return case


def prompt_case(model: Loaded, question: Question) -> Case:
    """All but the answers: the prompt, any contrast, and the position that is read."""
    vocabulary = model.vocabulary
    ids, notes = arguments.prompt_ids(model, question.prompt, bos=question.bos, chat=question.chat)
    direction = None
    if arguments.is_direction(question.target):
        direction = arguments.direction(model, question.target, question.layer)
    if direction is not None and question.versus is not None:
        raise PathsumError("A direction has no `versus`. Subtract the two directions instead.")
    if direction is not None and question.measured != "logit":
        raise PathsumError("A direction is read from the stream, so it takes no `metric=`.")
    if direction is None and question.layer is not None:
        check_count("layer", question.layer, len(model.weights.blocks), least=0)
    chat = is_chat(question.chat)
    case = Case(
        tuple(ids),
        tuple(map(vocabulary.label, ids)),
        len(ids) - 1,
        raw=question.raw,
        direction=direction,
        layer=question.layer,
        view=question.mlp,
        metric=question.measured,
        has_bos=ids[0] == vocabulary.bos,
        line=question.line,
        places=question.places,
        roles=role_positions(model, question.prompt, question.chat) if chat else {},
        notes=tuple(notes),
    )
    if isinstance(question.at, str) or question.blank is not None:
        # Either may name where an answer stands in the prompt.
        target, versus, _ = sides_of(model, question)
        answers = (tuple(Answer(ids, ()) for ids in side) for side in (target, versus))
        case = replace(case, answers=Answers(*answers))
    case = _with_contrast(model, question, case)
    return replace(case, position=arguments.position(case, question.at), answers=None)


def linear_run(model: Loaded, cases: Sequence[Case]) -> LinearRun:
    run = freeze(model, cases) if cases[0].contrast is None else contrast(model, cases)
    # A target that was left to the model's prediction is known only now.
    for case, target in zip(cases, run.readout.tokens, strict=True):
        if case.versus and not case.target and set(target) == set(case.versus):
            raise both_sides(model.vocabulary.labels(target))
    return run


def _with_contrast(model: Loaded, question: Question, case: Case) -> Case:
    if question.blank is not None:
        if question.contrast is not None:
            raise PathsumError("Give `contrast=` or `blank=`, not both: a blank is a contrast.")
        blanked = _blanked(case, arguments.plain(question.blank))
        if not blanked:
            raise PathsumError('`blank=` names no position. Give one such as 2, "2..5" or "all".')
        ids = [BLANK if position in blanked else token for position, token in enumerate(case.ids)]
    elif question.contrast is not None:
        ids, notes = arguments.prompt_ids(
            model, question.contrast, bos=question.bos, chat=question.chat, role="contrast"
        )
        case = replace(case, notes=tuple(dict.fromkeys((*case.notes, *notes))))
    else:
        return case
    if len(ids) != len(case.ids):
        raise _unequal(case, list(map(model.vocabulary.label, ids)))
    return replace(case, contrast=tuple(ids))


def check_contrast(case: Case) -> None:
    """Refuse a question that has no difference to explain, or that needs one."""
    if callable(case.metric):
        raise PathsumError(NO_FUNCTIONS)
    if case.contrast is None:
        if case.metric == "kl":
            raise PathsumError(KL_NEEDS_TWO)
    elif not case.changed:
        raise PathsumError(
            "The prompt and the contrast are the same tokens, so there is no difference to explain. "
            "Change a word in the contrast."
        )
    elif case.changed[0] > case.position:
        raise PathsumError(
            f"The first change is at position {case.changed[0]}, after position {case.position} where "
            "the target is read, so it makes no difference there. Change an earlier token."
        )


def _blanked(case: Case, blank: object) -> frozenset[int]:
    where: Where
    if isinstance(blank, list):
        return frozenset().union(*(_blanked(case, one) for one in blank))
    if not isinstance(blank, str):
        return frozenset([case.index(blank)])
    if blank == "all":
        return frozenset(range(case.has_bos, len(case.ids)))
    if re.fullmatch(r"-?[0-9]+(\.\.-?[0-9]+)?", blank):
        where = parse_where("@" + blank)
    else:
        where = arguments.where(case, blank)
    return case.positions(where)


def _unequal(case: Case, other: list[str]) -> PathsumError:
    pairs = list(zip_longest(case.tokens, other))
    parting = next(position for position, (a, b) in enumerate(pairs) if a != b)
    first = max(0, parting - _TOKENS_BEFORE)
    rows = [("", "prompt", "contrast")]
    for position, pair in list(enumerate(pairs))[first : first + _TOKENS_SHOWN]:
        a, b = ("" if token is None else quote(token[:30]) for token in pair)
        rows.append((str(position), a, f"{b}  <- they part here" if position == parting else b))
    width = max(len(a) for _, a, _ in rows)
    table = "\n".join(f"{position:>5}  {a:<{width}}  {b}".rstrip() for position, a, b in rows)
    # The prompt's own words run from where the two part to where they meet again.
    last, other_last = len(case.tokens) - 1, len(other) - 1
    while last > parting and other_last >= parting and case.tokens[last] == other[other_last]:
        last, other_last = last - 1, other_last - 1
    span = str(parting) if last == parting else f"{parting}..{last}"
    blank = f'`blank="{span}"`' if parting < len(case.tokens) else "`blank=`"
    return PathsumError(
        f"The contrast has {plural(len(other), 'token')} and the prompt has {len(case.tokens)}, but "
        f"they must line up: they part at position {parting}.\n{table}\n"
        "Change words for others of as many tokens.\n"
        f"Or give {blank}, which expands the prompt against itself with those words blanked."
    )
