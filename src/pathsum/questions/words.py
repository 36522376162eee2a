"""A run's prompt, target and answers in words, for results and for refusals."""

from collections.abc import Sequence

from pathsum.errors import PathsumError
from pathsum.linear.margins import SIDES
from pathsum.linear.run import LinearRun
from pathsum.model.cases import BLANK, GHOST, Answer, Case, Metric
from pathsum.model.loading import Loaded
from pathsum.model.units import EDIT, WEIGHTS, Unit
from pathsum.text import quote, some_of

_NOUNS = {"logit": "logit", "logprob": "log-probability", "prob": "probability"}
_PREDICTIONS: dict[Unit | None, tuple[str, str]] = {
    EDIT: ("the edited run's", "the plain run's"),
    WEIGHTS: ("this model's", "the contrast model's"),
}
_LISTED = 4


def between_tokens(model: Loaded) -> str:
    """What joins tokens into a prompt. With no tokenizer they are numbers, which need a space."""
    return "" if model.vocabulary.reads_text else " "


def position_of(run: LinearRun) -> int:
    if run.target.firing:
        return run.target.firing.position
    return run.target.attending.to if run.target.attending else run.case.position


def positions_read(run: LinearRun) -> list[int]:
    """An answer of several tokens is read after the prompt, and after each but its last."""
    return [position_of(run)] if run.target.firing or run.target.attending else run.case.reads


def contrast_tokens(run: LinearRun) -> list[str] | None:
    """The contrast's own, with any answers after them."""
    case = run.case
    if not run.contrasted or case.contrast is None:
        return None
    return token_labels(run.model, [case.contrast[j] for j in case.contrast_positions])


def target_words(run: LinearRun) -> str:
    case, words = run.case, run.case.words
    if run.target.attending:
        head, to, source, *_ = run.target.attending
        lined_up = ", as if both prompts had a token in every slot" if case.slots else ""
        return (
            f"how far {head.whole} at {to}:{words[to]} prefers {source}:{words[source]} to the other "
            f"tokens (its margin), on the {SIDES[head.port]} side{lined_up}"
        )
    if run.target.firing:
        unit, position = run.target.firing
        what = "activation" if unit.kind == "neuron" else "preactivation"
        label = f" ({quote(label)})" if (label := run.label(unit)) else ""
        return f"the {what} of {unit}{label} at {position}:{words[position]}"
    if case.direction is not None:
        where = "after the final norm" if case.layer is None else f"as it enters layer {case.layer}"
        return f"a direction in the stream {where}"
    if run.readout.lens:
        return (
            f"{_logits_words(run)}, by the logit lens on the stream that enters layer {case.layer}"
        )
    return _logits_words(run)


def _logits_words(run: LinearRun) -> str:
    case = run.case
    if case.metric == "kl":
        first, second = _PREDICTIONS.get(run.remainder, ("the prompt's", "the contrast's"))
        return f"the KL divergence of {second} prediction from {first}"
    metric = metric_name(case.metric)
    if case.weights:
        centred = ", each less the mean logit" if metric == "logit" and not case.raw else ""
        tokens = weighted_words(run.model, case)
        return f"a weighted sum of each token's {_NOUNS[metric]}{centred}: {tokens}"
    targets, rivals = case.sides(run.readout.tokens[0])
    target = _side_words(run.model, targets, metric)
    if rivals:
        return f"{target} minus {_side_words(run.model, rivals, metric)}"
    return f"{target} minus the mean logit" if metric == "logit" and not case.raw else target


def metric_name(metric: Metric) -> str:
    return "function" if callable(metric) else metric


def weighted_words(model: Loaded, case: Case) -> str:
    pairs = zip(case.sides(case.target).target, case.weights, strict=True)
    return some_of([f"{weight:+g} x {answer_words(model, [one])}" for one, weight in pairs], 5, " ")


def answer_words(
    model: Loaded, answers: Sequence[Answer], most: int = 5, between: str = " "
) -> str:
    vocabulary = model.vocabulary
    texts = [
        vocabulary.text(ids) if ids[1:] else vocabulary.label(ids[0]) for ids, _ in answers[:most]
    ]
    more = f" and {len(answers) - most:,} more" if len(answers) > most else ""
    return between.join(map(quote, texts)) + more


def prompt_text(model: Loaded, ids: Sequence[int]) -> str:
    return between_tokens(model).join(token_labels(model, ids))


def token_labels(model: Loaded, ids: Sequence[int]) -> list[str]:
    stand_ins = {BLANK: "<blank>", GHOST: ""}
    return [stand_ins[token] if token < 0 else model.vocabulary.label(token) for token in ids]


def _side_words(model: Loaded, answers: Sequence[Answer], metric: str) -> str:
    noun = "mean logit" if metric == "logit" and len(answers) > 1 else _NOUNS[metric]
    if metric == "logit" and answers[0].tokens[1:]:
        noun = "sum of each token's logit, for the tokens"
    return f"the {noun} of {answer_words(model, answers, 8, ', ')}"


def answer_sides(case: Case) -> dict[int, str]:
    """Whose each token after the prompt is. Answers that begin alike share theirs."""
    sides, reads = dict[int, str](), case.reads
    if case.stretch:
        own = range(case.length, case.shown)
        return {j: "of the target" if j - 1 in case.stretch else "of the answer" for j in own}
    for name, answers in zip(("the target", "the versus"), case.answers or ((), ()), strict=True):
        for position in {reads[number] for answer in answers for number in answer.reads[1:]}:
            sides[position] = "of both" if position in sides else f"of {name}"
    return dict(sorted(sides.items()))


def answers_sentence(case: Case) -> str:
    """Nothing, if no answer stands after the prompt."""
    if case.stretch:
        return f"The prompt ends at {case.length - 1}, and the rest is the answer."
    sides = answer_sides(case).items()
    tokens = some_of([f"{j}:{case.words[j]} {side}" for j, side in sides], _LISTED)
    return tokens and (
        f"After the prompt stand the answers, less their last tokens: {tokens}. None sees another."
    )


def sides_in_words(model: Loaded, case: Case, target: Sequence[int]) -> tuple[str, str]:
    """The target and the versus, as they were read. Some metrics have neither."""
    if case.direction is not None:
        return "a direction", ""
    if callable(case.metric) or case.metric == "kl":
        return "", ""
    if case.weights:
        return weighted_words(model, case), ""
    targets, rivals = case.sides(target)
    return answer_words(model, targets), answer_words(model, rivals)


def need_frozen(run: LinearRun, job: str, advice: str = "Expand the prompt alone for it.") -> None:
    if run.contrasted:
        raise PathsumError(f"{job} is about one frozen run, and this is a contrast. {advice}")


def need_no_dictionary(run: LinearRun, job: str, advice: str = "Leave out `dictionary=`.") -> None:
    if run.codes:
        raise PathsumError(f"{job} follows paths from the tokens, not from a dictionary. {advice}")


def need_no_answer(run: LinearRun, job: str) -> None:
    if run.case.parents:
        raise PathsumError(
            f"{job} is about the prompt, and here the answer's own tokens are run after it. "
            "Expand the prompt with no target for it."
        )


def need_logits(run: LinearRun, job: str) -> None:
    if not run.reads_logits:
        raise PathsumError(f"{job} needs the logits, but the target is {target_words(run)}.")
