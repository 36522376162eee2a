"""From questions as a caller gives them to cases in token ids."""

from collections.abc import Sequence
from dataclasses import replace

from pathsum.api import arguments
from pathsum.api.chats import is_chat, role_positions
from pathsum.api.contrasts import with_contrast
from pathsum.api.whole_answers import both_sides, sides_of, with_answers
from pathsum.errors import PathsumError, check_count
from pathsum.linear.run import LinearRun, contrast, freeze
from pathsum.many.question import Question
from pathsum.model.cases import Answer, Answers, Case
from pathsum.model.loading import Loaded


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
    case = with_contrast(model, question, case)
    return replace(case, position=arguments.position(case, question.at), answers=None)


def linear_run(model: Loaded, cases: Sequence[Case]) -> LinearRun:
    run = freeze(model, cases) if cases[0].contrast is None else contrast(model, cases)
    # A target that was left to the model's prediction is known only now.
    for case, target in zip(cases, run.readout.tokens, strict=True):
        if case.versus and not case.target and set(target) == set(case.versus):
            raise both_sides(model.vocabulary.labels(target))
    return run
