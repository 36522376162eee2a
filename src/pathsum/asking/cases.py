"""From a question to its case in token ids, with any contrast: one that is given, or a blank."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from pathsum.asking import arguments
from pathsum.asking.answers import both_sides, sides_of, with_answers
from pathsum.asking.arguments import is_chat, role_positions
from pathsum.edits.edited import Edit, beyond_rounding
from pathsum.errors import PathsumError, check_count
from pathsum.grammar.parser import parse_where
from pathsum.linear.run import LinearRun, contrast, edited, freeze
from pathsum.many.question import Question
from pathsum.model.cases import (
    BLANK,
    IN_CONTRAST,
    METRICS,
    Answer,
    Answers,
    Case,
    Noise,
    Where,
    is_position,
)
from pathsum.model.lineup import Spans, line_up
from pathsum.model.loading import Loaded
from pathsum.text import plural

NO_FUNCTIONS = (
    "A function of the logits is no sum of paths. `patch` and `circuit` take one. Here, choose from "
    f"{', '.join(METRICS)}."
)
KL_NEEDS_TWO = (
    "The metric kl compares two predictions. Give `contrast=` or `blank=`, or else `edit=` or "
    "`contrast_model=`."
)
_FEWEST_TO_JUDGE, _LEAST_ALIKE = 4, 1 / 3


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


def linear_run(model: Loaded, cases: Sequence[Case], edit: Edit | None = None) -> LinearRun:
    if edit:
        run = edited(model, cases, edit)
    elif model.other or cases[0].contrast is not None:
        run = contrast(model, cases)
    else:
        run = freeze(model, cases)
    # A target that was left to the model's prediction is known only now.
    for case, target in zip(cases, run.readout.tokens, strict=True):
        if case.versus and not case.target and set(target) == set(case.versus):
            raise both_sides(model.vocabulary.labels(target))
    return run


def _with_contrast(model: Loaded, question: Question, case: Case) -> Case:
    if question.blank is not None:
        if question.has_contrast:
            raise PathsumError("Give `contrast=` or `blank=`, not both: a blank is a contrast.")
        blanked = _blanked(case, arguments.plain(question.blank))
        if not blanked:
            raise PathsumError('`blank=` names no position. Give one such as 2, "2..5" or "all".')
        ids = [BLANK if position in blanked else token for position, token in enumerate(case.ids)]
        return _with_noise(replace(case, contrast=tuple(ids)), question)
    if not question.has_contrast:
        return case
    text = question.prompt if question.contrast is None else question.contrast
    question = replace(question, contrast=text, chat=arguments.contrast_chat(question.chat))
    ids, notes = arguments.prompt_ids(
        model, question.contrast, bos=question.bos, chat=question.chat, role="contrast"
    )
    if len(ids) == len(case.ids):
        case = replace(case, contrast=tuple(ids))
    else:
        case = _lined_up(model, question, case, ids)
    return replace(
        case, notes=tuple(dict.fromkeys((*case.notes, *notes, *_notes_on_likeness(case))))
    )


def check_contrast(case: Case, *, by_tokens: bool) -> None:
    """Refuse a question that has no difference to explain, or that needs one."""
    if callable(case.metric):
        raise PathsumError(NO_FUNCTIONS)
    if not by_tokens:
        return
    if case.contrast is None:
        if case.metric == "kl":
            raise PathsumError(KL_NEEDS_TWO)
    elif not case.changed:
        raise PathsumError(
            "The prompt and the contrast are the same tokens, so there is no difference to explain. "
            "Change a word in the contrast."
        )
    elif case.before_the_end(case.changed[0]) > case.before_the_end(case.position):
        raise PathsumError(
            f"The first change is at position {case.changed[0]}, after position {case.position} where "
            "the target is read, so it makes no difference there. Change an earlier token."
        )


def check_edit_acts(run: LinearRun, positions: Sequence[int]) -> None:
    """Of one prompt. Among many, an edit that does nothing to some of them counts as zero there."""
    if run.edit is None:
        return
    both = run.trace.stream(run.target.layer)[:, 0, list(positions)]
    within_layer = run.target.firing is not None and run.edit.site.first_layer <= run.target.layer
    if not within_layer and not beyond_rounding(both[0] - both[1], both[1]).any():
        raise PathsumError(
            f"The edit {run.edit.site.name[:80]} changes nothing where the target is read, so there "
            "is no difference to explain. Its site may hold the replacement already, or come too late "
            "to reach that position. Give another site or ablation."
        )


def _with_noise(case: Case, question: Question) -> Case:
    if question.noise is None:
        return case
    return replace(
        case,
        noise=Noise(question.noise, question.seed or 0, case.ids),
        notes=(*case.notes, noise_note(question.noise)),
    )


def noise_note(times: float) -> str:
    return (
        f"Each blank is that token's own embedding, plus noise of {times:g} times the "
        "embeddings' standard deviation."
    )


def _blanked(case: Case, blank: object) -> frozenset[int]:
    where: Where
    if isinstance(blank, list):
        return frozenset().union(*(_blanked(case, one) for one in blank))
    if not isinstance(blank, str):
        return frozenset([case.index(blank)])
    if blank == "all":
        return frozenset(range(case.has_bos, len(case.ids)))
    if re.fullmatch(r"-?[0-9]+(\.\.(-?[0-9]+)?)?", blank):
        where = parse_where("@" + blank)
    else:
        where = arguments.where(case, blank)
    return case.positions(where)


def _lined_up(model: Loaded, question: Question, case: Case, ids: list[int]) -> Case:
    """The positions that are read meet, and so do the spans that are named in both prompts."""
    labels = tuple(map(model.vocabulary.label, ids))
    other = replace(case, ids=tuple(ids), tokens=labels, places={})
    if is_chat(question.chat):
        other = replace(other, roles=role_positions(model, question.contrast, question.chat))
    named = dict(_named_in_both(case, other))
    spans = [_read_in_both(question.at, case, other), *named.values(), *_roles_in_both(case, other)]
    lined = replace(
        case.against(ids, labels, line_up(case.ids, ids, spans)),
        in_contrast={**other.roles, **{name: theirs for name, (_, theirs) in named.items()}},
    )
    position = arguments.position(lined, question.at)
    if position >= lined.length or lined.lineup[lined.slots[position]][1] is None:
        raise PathsumError(
            f"The target is read at position {position}, where only one of the prompts has a token. "
            "Give `at=` a position that both have, or count from their ends, as -2 does."
        )
    return lined


def _read_in_both(at: int | str, case: Case, other: Case) -> Spans:
    """A number from the start is the prompt's own, and is read wherever it meets the contrast."""
    ends = [case.length - 1, other.length - 1]
    if not re.fullmatch("@?[0-9]+", str(at)) or (isinstance(at, str) and at[0] != "@"):
        with suppress(PathsumError):
            ends = [arguments.position(each, at) for each in (case, other)]
    return range(ends[0], ends[0] + 1), range(ends[1], ends[1] + 1)


def _named_in_both(case: Case, other: Case) -> Iterator[tuple[str, Spans]]:
    for name, text in case.places.items():
        if (in_contrast := case.places.get(name + IN_CONTRAST)) is not None:
            try:
                theirs = other.place(in_contrast)
            except PathsumError as error:
                raise PathsumError(
                    f"In the contrast, for at_{name}{IN_CONTRAST}: {error}"
                ) from None
            yield name, (case.place(text), theirs)
        elif not name.endswith(IN_CONTRAST) and not is_position(text):
            with suppress(PathsumError):
                yield name, (case.place(text), other.place(text))


def _roles_in_both(case: Case, other: Case) -> Iterator[Spans]:
    for role in sorted(case.roles.keys() & other.roles.keys(), reverse=True):
        own, theirs = (_last_stretch(each.roles[role]) for each in (case, other))
        yield own, theirs


def _last_stretch(positions: frozenset[int]) -> range:
    return range(max(j for j in positions if j - 1 not in positions), max(positions) + 1)


def _notes_on_likeness(case: Case) -> tuple[str, ...]:
    shorter = min(case.length, len(case.contrast_ids)) - case.has_bos
    same = case.size - len(case.changed) - case.has_bos
    if shorter < _FEWEST_TO_JUDGE or same >= _LEAST_ALIKE * shorter:
        return ()
    return (
        f"Little of the two prompts lines up: they have {plural(max(same, 0), 'token')} in the same "
        "place. The total is still exact, but how it divides among tokens says little.",
    )
