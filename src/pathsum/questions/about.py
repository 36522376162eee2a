"""Tokens as rows: those that a run predicts, and those that a vector pushes up."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, singledispatch
from itertools import groupby
from typing import Any, TypedDict

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.draw.blocks import Block, Cell, Figure, Line, Table, note
from pathsum.errors import PathsumError
from pathsum.linear.margins import SIDES
from pathsum.linear.run import LinearRun
from pathsum.linear.targets import exact, metric_values
from pathsum.many.means import CONFIDENCE
from pathsum.model.cases import Answer, Case, Metric
from pathsum.model.loading import BLANK, Loaded
from pathsum.model.tokens import Vocabulary
from pathsum.paths.sets import PathSet
from pathsum.paths.through import through_each_unit
from pathsum.questions.result import AnyRow, Result, Row
from pathsum.text import plural, quote, some_of

VECTORS_AT_ONCE = 256  # Each makes a row as long as the vocabulary.
_NOUNS = {"logit": "logit", "logprob": "log-probability", "prob": "probability"}
_VIEWS = {
    "carry": "Paths list only heads, but each value includes what the MLPs do on the way. "
    '`mlp="step"` lists them too.',
    "source": "Each MLP's output starts paths of its own, and no path enters an MLP.",
    "step": "Paths list the MLPs that they pass, as well as the heads.",
}
HELD = "attention patterns, norm divisors and MLP gates (how far each neuron is on)"
CONSTANT, ERROR = "constant: biases on no path", "error in adding up"
_CONTEXT, _LABEL = 30, 60
_SHOWN, _SKIPS_SHOWN = 20, 10


class First(TypedDict):
    """How the first row was read."""

    line: int
    prompt: str
    target: str
    versus: str


class Skip(TypedDict):
    line: int
    cause: str


class Total(TypedDict):
    line: int
    total: float


class TokenRow(Row):
    id: int


def top_tokens(
    vocabulary: Vocabulary, values: Float[Tensor, "row vocab"], most: int
) -> list[list[TokenRow]]:
    """For each row of values, its largest."""
    top = values[:, : vocabulary.size].topk(min(most, vocabulary.size))
    return [
        [TokenRow(vocabulary.label(n), value, id=n) for n, value in zip(ids, largest, strict=True)]
        for ids, largest in zip(top.indices.tolist(), top.values.tolist(), strict=True)
    ]


def logits_of(run: LinearRun, position: int) -> Float[Tensor, "*runs vocab"]:
    return run.trace.logits(run.at(slice(position, position + 1)))[..., 0, :]


def predictions(run: LinearRun, logits: Float[Tensor, "vocab"], most: int) -> list[TokenRow]:
    """The likeliest tokens, with their probabilities as values."""
    return top_tokens(run.model.vocabulary, logits.softmax(-1)[None], most)[0]


def centred_logits(run: LinearRun, vectors: Float[Tensor, "term d"]) -> Float[Tensor, "term vocab"]:
    """What each vector in the final stream adds to every logit, less the mean."""
    normed = run.rules.norm(run.trace.end.norm).forward(vectors, run.at(run.target.rows))
    logits = run.model.weights.unembed.forward(normed)
    return logits - logits.mean(-1, keepdim=True)


def up_and_down(
    run: LinearRun, vector: Float[Tensor, "d"], most: int
) -> tuple[list[TokenRow], list[TokenRow]]:
    up, down = pushes(run, torch.stack([vector, -vector]), most)
    return up, [TokenRow(row.name, -row.value, id=row.id) for row in down]


def pushes(run: LinearRun, vectors: Float[Tensor, "term d"], most: int) -> list[list[TokenRow]]:
    """The tokens that each vector pushes up most: none, unless the target is read in one prediction."""
    if not run.reads_one_prediction:
        return [[] for _ in vectors]
    return [
        [row for row in largest if row.value > 0]
        for some in vectors.split(VECTORS_AT_ONCE)
        for largest in top_tokens(run.model.vocabulary, centred_logits(run, some), most)
    ]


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
        found = through_each_unit(self._paths.all, ["error"]) if run.codes else ()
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


@singledispatch
def blocks_of(result: Result) -> Iterator[Block]:
    raise NotImplementedError(type(result))


def token_line(tokens: Sequence[str]) -> Line:
    return Line([f"{index}:{quote(token)}" for index, token in enumerate(tokens)])


def answers_line(length: int, with_answers: int) -> Iterator[Block]:
    if length < with_answers:
        yield Line(
            f"The prompt ends at {length - 1}. The rest is the answers without their last tokens, and "
            "no answer sees another."
        )


def place(result: AboutPrompt, position: int) -> str:
    return f"{position}:{result._words[position]}"


def opening(result: AboutTarget) -> Iterator[Block]:
    yield token_line(result.tokens)
    yield from answers_line(result._length, len(result.tokens))
    after = f"After {result._words[result.position]} at {result.position}, {result.model} predicts"
    first, second = result.prediction, result.contrast_prediction
    if not (result.contrast and result.ends and second):
        yield Line(f"{after} {quote(first.name)} with probability {first.value:.3f} (measured).")
        yield Line(f"Target: {result.target}.")
        return
    yield Line(f"Prompt:   {_marked(result, result.tokens)}")
    yield Line(f"Contrast: {_marked(result, result.contrast)}")
    yield Line(
        f"{after} {quote(first.name)} with probability {first.value:.3f} on the prompt, and "
        f"{quote(second.name)} with {second.value:.3f} on the contrast (measured)."
    )
    if result.metric == "kl":
        yield Line(f"Target: {result.target}. It is {result.total:.3f} nats.")
    elif result._attending:
        on_prompt, on_contrast = result._attending.weights
        yield Line(
            f"Target: {result.target}. That attention is {on_prompt:.3f} on the prompt and "
            f"{on_contrast:.3f} on the contrast. Part of the change in its log-odds comes through the "
            f"query and the rest through the keys. This part is {result.total:+.3f}."
        )
    else:
        yield Line(
            f"Target: {result.target}. It is {result.ends[0]:+.3f} on the prompt and "
            f"{result.ends[1]:+.3f} on the contrast, and the paths explain the difference of "
            f"{result.total:+.3f}."
        )


def _marked(result: AboutTarget, tokens: Sequence[str]) -> str:
    """A prompt's text, with the changed tokens in brackets and long stretches cut."""
    pieces = []
    for changed, positions in groupby(range(result._length), result._changed.__contains__):
        text = result._between.join(
            tokens[j] for j in positions if result._words[j] != "BOS" or changed
        )
        if len(text) > 3 * _CONTEXT:
            text = f"{text[:_CONTEXT]} … {text[-_CONTEXT:]}"
        if changed:
            pieces.append(f"[{text}]")
        elif text:
            pieces.append(text)
    return result._between.join(pieces)


def closing(result: AboutTarget, *, explain_view: bool = True, claim: str = "") -> Iterator[Block]:
    """`explain_view` is false where saying whether MLPs are steps would not help to read the table."""
    if result.contrast:
        method = (
            "Values are exact shares of the difference, not what patching each path would give."
        )
    else:
        held = HELD if result._has_mlps else "attention patterns and norm divisors"
        method = f"Values are exact, with {held} held fixed: a frozen run."
    if result._has_mlps and (explain_view or result.mlp == "source"):
        method += f" {_VIEWS[result.mlp]}"
    yield note(f"{method} {claim}".rstrip())
    yield from map(_dictionary_line, result.dictionaries)
    yield from notes_of(result)


def _dictionary_line(facts: DictionaryFacts) -> Line:
    layer = facts["layer"]
    what = (
        f"L{layer}F* are the {facts['features']:,} features of {facts['name']} ({facts['active']:,} "
        f"active), which stand in for {facts['site']}."
    )
    if facts["error"] is None:
        return Line(f"{what} No path to this target starts at them.")
    return Line(
        f"{what} What they fail to reconstruct is L{layer}error: {facts['unexplained']:.0%} of the "
        f"variance (measured), and {facts['error']:+.3f} of the target (exact)."
    )


def labelled(table: Table, rows: Sequence[Row]) -> Table:
    """With a column for the labels of features, if any of its first rows has one."""
    if not any(row.get("label") for row in rows):
        return table
    return table.with_column("label", [label_cell(row.get("label")) for row in rows])


def with_patterns(table: Table, rows: Sequence[Row]) -> Table:
    """With a column for the patterns of its first rows, unless their names are those patterns."""
    if all(row["pattern"] == row.name for row in rows):
        return table
    return table.with_column("pattern that sums to it", [row["pattern"] for row in rows])


def label_cell(label: str | None) -> str:
    return "" if label is None else quote(label if len(label) <= _LABEL else f"{label[:_LABEL]}…")


def notes_of(result: AboutModel) -> Iterator[Block]:
    return (Line(f"Note: {text}") for text in result.notes)


def totals(result: Any, rest: str | None = None) -> list[list[Cell]]:
    """The last lines of a table whose first column is the value. `rest` says what is not listed."""
    lines: list[list[Cell]] = [
        [result.constant, CONSTANT],
        [result.total, "total (measured)"],
        [Figure(result.error, ".0e"), ERROR],
    ]
    if isinstance(result, AboutTarget) and result.contrast:
        lines[:2] = [[result.total, "total: the difference (measured)"]]
    elif (capped := getattr(result, "capped", None)) is not None:
        lines[1][1] = "total, before the softcap (measured)"
        lines.append([capped, "after the softcap (measured)"])
    return lines if rest is None else [[result.rest, f"rest: {rest}"], *lines]


def left_out(rows: Sequence[Row], shown: Sequence[Row], what: str) -> list[list[Cell]]:
    """A line for the rows that are not shown, if there are any."""
    value = sum(row.value for row in rows) - sum(row.value for row in shown)
    return [[value, f"{len(rows) - len(shown):,} {what}"]] if len(shown) < len(rows) else []


def pushed(up: Sequence[Row], down: Sequence[Row]) -> Iterator[Block]:
    for way, rows in (("up", up), ("down", down)):
        yield Line([f"It pushes {way} most:", *(quote(row.name) for row in rows)])


def tokens_of(rows: Sequence[Row]) -> str:
    return " ".join(quote(row.name) for row in rows)


INTERVAL = f"{CONFIDENCE:.0%} interval"


def exact_for_each(*, contrasted: bool) -> str:
    how = " shares of its difference from its contrast" if contrasted else f", with its {HELD} held"
    return f"Each prompt's values are exact{how}. The intervals are estimates."


def first_row(result: Any, contrast: str | None = None) -> Iterator[Block]:
    first, prompts = result.first, plural(result.prompts, "prompt")
    yield Line(f"{result.model}, {prompts}. Line {first['line']} was read as:")
    yield Line(f"{quote(first['prompt'][:300])}, with the target {target_of(first, result.metric)}")
    if contrast is not None:
        yield Line(f"against the contrast {quote(contrast[:300])}")


def mean_totals(result: Any, checked: str) -> list[list[Cell]]:
    """The last lines of a table of means. `checked` says which prompts the error is of."""
    interval = interval_text(result.interval)
    error: list[Cell] = [Figure(result.error, ".0e"), f"{ERROR}: the largest among {checked}"]
    if result.contrast is not None:
        return [[result.total, "total: the difference (measured)", interval], error]
    return [[result.constant, CONSTANT], [result.total, "total (measured)", interval], error]


def target_of(first: First, metric: str) -> str:
    if not first["target"]:
        return "set to the KL divergence" if metric == "kl" else "set by your function"
    sides = f"{first['target']} versus {first['versus']}" if first["versus"] else first["target"]
    return sides if metric == "logit" else f"{sides} ({metric})"


def skipped_lines(skipped: Sequence[Skip]) -> Iterator[Block]:
    for skip in skipped[:_SKIPS_SHOWN]:
        yield Line(f"Skipped line {skip['line']}: {skip['cause'].splitlines()[0]}")
    if len(skipped) > _SKIPS_SHOWN:
        yield Line(f"Skipped {len(skipped) - _SKIPS_SHOWN:,} more. The JSON lists them.")


def interval_text(interval: Sequence[float] | None) -> str:
    return "" if interval is None else "{:+.3f} to {:+.3f}".format(*interval)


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


def skips_of(skipped: Sequence[tuple[int, str]]) -> list[Skip]:
    return [Skip(line=line, cause=cause) for line, cause in sorted(skipped)]


def no_prompts(skipped: Sequence[tuple[int, str]]) -> PathsumError:
    if not skipped:
        return PathsumError("There are no prompts. Give at least one.")
    line, cause = min(skipped)
    if len(skipped) == 1:
        return PathsumError(f"The only row cannot be used. {cause}")
    return PathsumError(f"None of the {len(skipped):,} rows can be used. Line {line}: {cause}")
