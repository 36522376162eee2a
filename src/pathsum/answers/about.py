"""The facts that results share: about the model, about one prompt, and about its target."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TypedDict

from pathsum.answers.logits import TokenRow, logits_of, predictions
from pathsum.answers.result import AnyRow, Result
from pathsum.circuits.margins import SIDES
from pathsum.linearised.cases import Answer, Case, Metric
from pathsum.linearised.metrics import metric_values
from pathsum.linearised.run import LinearRun
from pathsum.linearised.targets import exact
from pathsum.model.loading import BLANK, Loaded
from pathsum.paths.sets import PathSet
from pathsum.paths.through import from_each_source
from pathsum.text import quote, some_of

_NOUNS = {"logit": "logit", "logprob": "log-probability", "prob": "probability"}


class AboutModel(Result[AnyRow]):
    def __init__(self, model: Loaded, rows: Iterable[AnyRow], notes: Sequence[str] = ()) -> None:
        super().__init__(rows)
        self.model = model.name
        self.revision = model.revision
        self.notes = [*model.notes, *notes]


class AboutPrompt(AboutModel[AnyRow]):
    def __init__(self, run: LinearRun, rows: Iterable[AnyRow], notes: Sequence[str] = ()) -> None:
        on_dictionaries = [note for code in run.codes for note in code.notes]
        super().__init__(run.model, rows, [*run.case.notes, *on_dictionaries, *notes])
        self.tokens = list(run.case.tokens)
        self.mlp = run.case.view
        self._words, self._length = run.case.words, run.case.length


class DictionaryFacts(TypedDict):
    """`unexplained` is its error's share of the variance. `error` is the sum of the paths from that.

    No path starts at a dictionary that comes after the target, or before another of the whole stream.
    """

    name: str
    layer: int
    site: str
    features: int
    active: int
    unexplained: float
    error: float | None


class AboutTarget(AboutPrompt[AnyRow]):
    """total = constant + the rows + rest + error."""

    def __init__(self, paths: PathSet, rows: Iterable[AnyRow], notes: Sequence[str] = ()) -> None:
        run = paths.run
        super().__init__(run, rows, [*paths.notes, *notes])
        self.position = position_of(run)
        self.target = target_words(run)
        self.total = float(run.target.totals)
        if (capped := _capped(run)) is not None:
            self.capped = capped
        self.constant = float(run.target.constants)
        self.metric = metric_name(run.case.metric)
        self.ends: list[float] | None = None
        self.contrast = contrast_tokens(run)
        if run.target.ends is not None:
            self.ends = run.target.ends[:, 0].tolist()
        self._changed, self._attending = run.case.changed, run.target.attending
        self._between = between_tokens(run.model)
        self._paths = paths
        self._has_mlps = run.model.weights.has_mlps

    @cached_property
    def prediction(self) -> TokenRow:
        return self._predictions[0]

    @cached_property
    def contrast_prediction(self) -> TokenRow | None:
        return self._predictions[1] if self.contrast else None

    @cached_property
    def _predictions(self) -> list[TokenRow]:
        run = self._paths.run
        logits = logits_of(run, self.position)
        return [predictions(run, row, 1)[0] for row in logits.reshape(-1, logits.shape[-1])]

    @cached_property
    def rest(self) -> float | None:
        return self.total - self.constant - self.error - self._listed()

    @cached_property
    def error(self) -> float:
        return float(self._paths.all.errors)

    @cached_property
    def dictionaries(self) -> list[DictionaryFacts]:
        run = self._paths.run
        found = from_each_source(self._paths.all, ("error",)) if run.codes else ()
        errors = {shares.layer: float(shares.values.sum()) for shares in found}
        return [
            DictionaryFacts(
                name=code.dictionary.name,
                layer=code.dictionary.layer,
                site=code.dictionary.site,
                features=code.dictionary.size,
                active=len(code.numbers),
                unexplained=code.unexplained,
                error=errors.get(code.dictionary.layer),
            )
            for code in run.codes
        ]

    def _listed(self) -> float:
        """The sum of the paths that are in the rows."""
        return sum(row.value for row in self.rows)


def experts_notes(model: Loaded) -> list[str]:
    """For a question about all neurons."""
    mlps = sum(block.mlp is not None for block in model.weights.blocks)
    if len(model.weights.neuron_counts()) == mlps:
        return []
    return ["Layers with experts are left whole, as pathsum does not tell their neurons apart."]


def between_tokens(model: Loaded) -> str:
    """What joins tokens into a prompt. With no tokenizer they are numbers, which need a space."""
    return "" if model.vocabulary.reads_text else " "


def position_of(run: LinearRun) -> int:
    if run.target.firing:
        return run.target.firing.position
    return run.target.attending.to if run.target.attending else run.case.position


def contrast_tokens(run: LinearRun) -> list[str] | None:
    if not run.contrasted or run.case.contrast is None:
        return None
    return _labels(run.model, run.case.contrast)


def target_words(run: LinearRun) -> str:
    case, words = run.case, run.case.words
    if run.target.attending:
        head, to, source, *_ = run.target.attending
        return (
            f"how far {head.whole} at {to}:{words[to]} prefers {source}:{words[source]} to the other "
            f"tokens (its margin), on the {SIDES[head.port]} side"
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
        return "the KL divergence of the contrast's prediction from the prompt's"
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
    return between_tokens(model).join(_labels(model, ids))


def _labels(model: Loaded, ids: Sequence[int]) -> list[str]:
    return ["<blank>" if token == BLANK else model.vocabulary.label(token) for token in ids]


def _side_words(model: Loaded, answers: Sequence[Answer], metric: str) -> str:
    noun = "mean logit" if metric == "logit" and len(answers) > 1 else _NOUNS[metric]
    return f"the {noun} of {answer_words(model, answers, 8, ', ')}"


def _capped(run: LinearRun) -> float | None:
    """The target after a softcap. In a frozen run, the paths add up to its value before."""
    case = run.case
    if run.target.attending:
        return run.target.attending.capped
    if not run.model.weights.softcap or case.direction is not None or run.contrasted:
        return None
    if run.target.firing or case.metric != "logit":
        return None
    logits = exact(run.model.weights.logits(run.readout.stream(run.trace)[0, case.reads]))
    return float(metric_values(case, run.readout.tokens[0], logits, logits))
