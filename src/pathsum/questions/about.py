"""What results have in common, by what they are about: a model, a prompt, a target or many prompts.

Each class holds those facts, and the lines of a table and of a caption that tell them.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TypedDict

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.asking.cases import noise_note
from pathsum.draw.blocks import (
    Cell,
    Formatted,
    Line,
    TextBlock,
    gap_after,
    heading,
    note,
)
from pathsum.draw.diagram import TokenLine
from pathsum.draw.marks import spelt_out
from pathsum.errors import PathsumError
from pathsum.grammar.patterns import EVERYTHING, InOrder, Name
from pathsum.linear.run import LinearRun
from pathsum.linear.targets import exact, metric_values
from pathsum.many.means import line_words
from pathsum.model.loading import Loaded
from pathsum.model.units import LENGTH
from pathsum.paths.sets import PathSet
from pathsum.paths.through import through_each_unit
from pathsum.questions.listing import Listing, answers_line, picture_rows
from pathsum.questions.result import AnyRow, Result
from pathsum.questions.table_parts import (
    CONSTANT,
    DIFFERENCE,
    ERROR,
    interval_text,
    own_change,
    target_cell,
    target_texts,
    total_lines,
)
from pathsum.questions.token_rows import TokenRow, logits_of, predictions
from pathsum.questions.two_runs import Difference, TokenChanges, length_sentence
from pathsum.questions.words import (
    answer_sides,
    answers_sentence,
    between_tokens,
    contrast_tokens,
    metric_name,
    position_of,
    positions_read,
    target_words,
)
from pathsum.text import clipped, plural, quote, signed, some_of, unsigned

_VIEWS = {
    "carry": "Paths list only heads, but each value includes what the MLPs do on the way. "
    '`mlp="step"` lists them too.',
    "source": "Each MLP's output starts paths of its own, and no path enters an MLP.",
    "step": "Paths list the MLPs that they pass, as well as the heads.",
}
_BRIEF_VIEWS = {
    "carry": "MLPs included in each path's value",
    "source": "MLP outputs start paths",
    "step": "MLPs listed as steps",
}
_GATES = "MLP gates (how far each neuron is on)"
_SKIPS_SHOWN, _LISTED = 10, 4
_FIRST_SHOWN, _LONGEST_PROMPT = 300, 240  # in characters: above a table, and in a caption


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


class AboutModel(Result[AnyRow]):
    _matching: str | None = None  # a pattern that all of its paths match
    _contrasted, _difference = False, Difference()
    _noise: float | None = None  # on its blanks
    _listing: Listing | None = None  # if it is about one prompt
    _test_note: str | None = None  # what a column of measured changes is

    def __init__(self, model: Loaded, rows: Iterable[AnyRow], notes: Sequence[str] = ()) -> None:
        super().__init__(rows)
        self.model = model.name
        self.revision = model.revision
        self.notes = [*model.notes, *notes]

    def _printed(self) -> Iterable[TextBlock]:
        return self._listing.around(self._blocks()) if self._listing else self._blocks()

    def _file_names(self) -> list[str]:
        return [self.model, *filter(None, [self._difference.contrast_model])]

    def _caption(self) -> Iterator[str]:
        yield ", ".join([self._model_words(), *self._method()])
        yield from self._difference.sentences
        yield from self._subject()
        if self._noise:
            yield noise_note(self._noise)
        if self._matching:
            yield f"Only the paths that match: {self._matching}"

    def _model_words(self) -> str:
        return self.model + (f" at {self.revision[:12]}" if self.revision else "")

    def _method(self) -> list[str]:
        """How its numbers were found, for a caption."""
        return []

    def _subject(self) -> Iterator[str]:
        """What it is about, for a caption. One from the weights alone says so in its first line."""
        texts = (block.text for block in self._blocks() if isinstance(block, Line))
        yield next(text for text in texts if isinstance(text, str))

    def _note_lines(self) -> Iterator[TextBlock]:
        yield from [note(self._test_note)] if self._test_note else ()
        yield from (Line(f"Note: {text}") for text in self.notes)


class AboutPrompt(AboutModel[AnyRow]):
    def __init__(self, run: LinearRun, rows: Iterable[AnyRow], notes: Sequence[str] = ()) -> None:
        on_dictionaries = [note for code in run.codes for note in code.notes]
        super().__init__(run.model, rows, [*run.case.notes, *on_dictionaries, *notes])
        case = run.case
        self.tokens, self._listing = list(case.tokens[: case.shown]), Listing(case)
        self.mlp, self._noise = case.view, case.noise and case.noise.times
        self._words, self._length, self._sides = case.words, case.length, answer_sides(case)
        self._answers, self._answers_line = answers_sentence(case), list(answers_line(case))
        self._positions, self._line = case.every_position, case.in_line
        self._contrasted, self._difference = run.contrasted, Difference.of(run)
        self._contrast_tokens = contrast_tokens(run)
        self._changes = TokenChanges(run.model, case) if self._contrast_tokens else None
        self._between = between_tokens(run.model)
        self._has_mlps = run.model.weights.has_mlps

    def _at(self, position: int) -> str:
        return f"{self._positions[position]}:{self._words[position]}"

    @property
    def _held(self) -> str:
        if self._has_mlps:
            return f"attention patterns, norm divisors and {_GATES}"
        return "attention patterns and norm divisors"

    def _token_lines(self) -> list[TokenLine]:
        remarks = self._changes.remarks() if self._changes else {}
        return picture_rows(self._line, self._words, self._sides, remarks)

    def _method(self) -> list[str]:
        kind = "a contrast" if self._contrasted else "a frozen run"
        return [kind, _BRIEF_VIEWS[self.mlp]] if self._has_mlps else [kind]

    def _subject(self) -> Iterator[str]:
        yield f"Prompt: {self._prompt_words(self.tokens)}"
        if (contrast := self._contrast_tokens) and self._changes:
            yield f"Contrast: {self._prompt_words(contrast)}"
            if len(self._between.join(contrast)) > _LONGEST_PROMPT:  # The cut may have hidden them.
                changes = [f"{self._at(j)} {text}" for j, text in self._changes.remarks().items()]
                more = " …" if len(changes) > _LISTED else ""
                yield f"It differs at {', '.join(changes[:_LISTED])}{more}"
        if self._sides:
            yield self._answers

    def _prompt_words(self, tokens: Sequence[str]) -> str:
        bos = self._words[0] == "BOS"
        texts = spelt_out(tokens[bos : len(tokens) - len(self.tokens) + self._length])
        own = _clipped(self._between.join(texts))
        return f"BOS + {own}" if bos else own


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
        self._capped = capped_target(run)
        if self._capped is not None:
            self.capped = self._capped
        self.constant = float(run.target.constants)
        self.metric = metric_name(run.case.metric)
        self.ends: list[float] | None = None
        self.contrast = self._contrast_tokens
        self.alignment = self._changes and self._changes.lineup
        self.edit, self.contrast_model = self._difference
        asked = run.case.original
        takes_contrast = (
            self.edit and self.edit["ablation"] == "contrast" and asked and asked.contrast
        )
        self._replacing = TokenChanges(run.model, asked) if takes_contrast and asked else None
        if run.target.ends is not None:
            self.ends = run.target.ends[:, 0].tolist()
        self._attending, self._reads = run.target.attending, positions_read(run)
        self._paths, self._matching = paths, paths.text

    @cached_property
    def prediction(self) -> TokenRow:
        return self._predictions[0]

    @cached_property
    def contrast_prediction(self) -> TokenRow | None:
        return self._predictions[1] if self._contrasted else None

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
    def length(self) -> float | None:
        if self.contrast is None:
            return None
        return float(length_of(self._paths.all.run))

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

    def _setting(self) -> Iterator[TextBlock]:
        """What was run, whatever the target is."""
        yield from self._answers_line
        if changes := self._changes or self._replacing:
            yield from changes.blocks()
        yield from map(Line, self._difference.sentences)

    def _preamble(self) -> Iterator[TextBlock]:
        yield from self._setting()
        after = f"After {self._words[self.position]} at {self.position}, {self.model} predicts"
        first, second = self.prediction, self.contrast_prediction
        if not (self.ends and second):
            yield Line(
                f"{after} {quote(first.name)} with probability {unsigned(first.value)} (measured)."
            )
            yield Line(f"Target: {self.target}.")
            return
        own, other = self._difference.names
        yield Line(
            f"{after} {quote(first.name)} with probability {unsigned(first.value)} {own}, and "
            f"{quote(second.name)} with {unsigned(second.value)} {other} (measured)."
        )
        if self.metric == "kl":
            yield Line(f"Target: {self.target}. It is {unsigned(self.total)} nats.")
        elif self._attending:
            on_prompt, on_contrast = map(unsigned, self._attending.weights)
            yield Line(
                f"Target: {self.target}. That attention is {on_prompt} {own} and "
                f"{on_contrast} {other}. Part of the change in its log-odds comes "
                f"through the query and the rest through the keys. This part is {signed(self.total)}."
            )
        else:
            ends = target_texts(self.ends, self.metric)
            yield Line(
                f"Target: {self.target}. It is {ends[0]} {own} and {ends[1]} {other}, and the paths "
                f"explain the difference of {signed(self.total)}."
            )
        if self.alignment and self.length is not None:
            yield Line(length_sentence(self.length, self.total))

    def _closing(self, *, explain_view: bool = True, claim: str = "") -> Iterator[TextBlock]:
        """`explain_view` is false where the table reads the same whether or not MLPs are steps."""
        if self._contrasted:
            method = (
                "Values are exact shares of the difference, not what patching each path would give."
            )
        else:
            method = f"Values are exact, with {self._held} held fixed: a frozen run."
        if self._has_mlps and (explain_view or self.mlp == "source"):
            method += f" {_VIEWS[self.mlp]}"
        yield note(f"{method} {claim}".rstrip())
        yield from (_dictionary_line(facts, self.total) for facts in self.dictionaries)
        yield from self._note_lines()

    def _totals(self, rest: str | None = None) -> list[list[Cell]]:
        """The last lines of a table whose first column is the value. `rest` says what is not listed."""
        lines = total_lines(
            target_cell(self.total, self.metric), self.constant, self.error, self._capped
        )
        if self._contrasted:
            lines = [*own_change(self.constant, self.total), [self.total, DIFFERENCE], lines[2]]
        return lines if rest is None else [[self.rest, f"rest: {rest}"], *lines]

    def _file_names(self) -> list[str]:
        return [*super()._file_names(), *(each["name"] for each in self.dictionaries)]

    def _caption(self) -> Iterator[str]:
        yield from super()._caption()
        yield from (f"Dictionary: {each['name']}" for each in self.dictionaries)

    def _subject(self) -> Iterator[str]:
        yield from super()._subject()
        value = signed(self.total)
        if self.ends and self.metric != "kl":
            value = (
                f"{' against '.join(target_texts(self.ends, self.metric))}, a difference of {value}"
            )
        read = some_of(list(map(str, self._reads)), _LISTED)
        yield f"Target: {self.target}, read at position{'s' * (len(self._reads) > 1)} {read}: {value}"
        if self.alignment and self.length is not None:
            length = signed(self.length, self.total)
            yield f"Of that, {length} is length: the effect of having more or fewer tokens."

    def _measure(self) -> str:
        return f"part of the {'difference' if self._contrasted else 'target'}"


def length_of(run: LinearRun) -> Float[Tensor, "prompt"]:
    """All paths from `length`. An MLP or a dictionary that starts paths would hide some of them."""
    if run.remainder != LENGTH:
        return torch.zeros_like(run.target.totals)
    whole = run.viewed("carry") if run.codes or run.case.view == "source" else run
    return PathSet(whole, InOrder((Name(LENGTH.kind), EVERYTHING))).sums


def run_of(result: AboutTarget) -> LinearRun:
    return result._paths.run


def in_turn(results: Sequence[AboutTarget], titles: Iterable[str]) -> Iterator[TextBlock]:
    """Results for several targets of one run. Its setting and the notes that all have come once."""
    first, each = results[0], [list(result._blocks()) for result in results]
    setting, on_the_run = list(first._setting()), list(first._note_lines())
    notes = [
        block
        for block in each[0]
        if block in on_the_run or (isinstance(block, Line) and block.style == "note")
        if all(block in blocks for blocks in each)
    ]
    yield from setting
    for title, blocks in zip(titles, each, strict=True):
        own = [block for block in blocks if block not in (*setting, *notes)]
        yield heading(title)
        yield from own[:-1] if own[-1] == Line("") else own
    yield from gap_after(own[-1])
    yield from notes


class AboutPrompts(AboutModel[AnyRow]):
    """A mean over one prompt or more. `_contrast_text` is the first one's contrast."""

    metric: str
    prompts: int
    first: First
    skipped: list[Skip]
    _contrast_text: str | None

    def _first_target(self) -> str:
        target, versus = self.first["target"], self.first["versus"]
        if not target:
            return "set to the KL divergence" if self.metric == "kl" else "set by your function"
        sides = f"{target} versus {versus}" if versus else target
        return sides if self.metric == "logit" else f"{sides} ({self.metric})"

    def _preamble(self) -> Iterator[TextBlock]:
        line, prompt = self.first["line"], self.first["prompt"]
        yield Line(
            f"{self.model}, {plural(self.prompts, 'prompt')}. Line {line_words(line)} was read as:"
        )
        yield Line(
            f"{quote(clipped(prompt, _FIRST_SHOWN))}, with the target {self._first_target()}"
        )

    def _note_lines(self) -> Iterator[TextBlock]:
        for skip in self.skipped[:_SKIPS_SHOWN]:
            yield Line(f"Skipped line {line_words(skip['line'])}: {skip['cause'].splitlines()[0]}")
        if len(self.skipped) > _SKIPS_SHOWN:
            yield Line(f"Skipped {len(self.skipped) - _SKIPS_SHOWN:,} more. The JSON lists them.")
        yield from super()._note_lines()

    def _subject(self) -> Iterator[str]:
        many, prompt = self.prompts > 1, _clipped(self.first["prompt"])
        yield (
            f"Mean of {self.prompts:,} prompts. The first: {prompt}"
            if many
            else f"Prompt: {prompt}"
        )
        if self._contrast_text:
            yield f"{'Its contrast' if many else 'Contrast'}: {_clipped(self._contrast_text)}"
        yield from self._how_run()
        yield f"{'Its target' if many else 'Target'}: {self._first_target()}"

    def _how_run(self) -> Iterator[str]:
        """For a caption, if the prompts were not run just as they were given."""
        yield from ()

    def _averaged(self, measure: str) -> str:
        return f"mean {measure}" if self.prompts > 1 else measure


class AboutMeanPaths(AboutPrompts[AnyRow]):
    """The mean of each prompt's exact paths."""

    mlp: str
    contrast: str | None
    length: float | None
    total: float
    interval: list[float] | None
    constant: float
    error: float

    def _preamble(self) -> Iterator[TextBlock]:
        yield from super()._preamble()
        if self.contrast is not None:
            way = "with" if self._difference.edit else "against"
            yield Line(f"{way} the contrast {quote(clipped(self.contrast, _FIRST_SHOWN))}")
        yield from map(Line, self._difference.sentences)

    def _subject(self) -> Iterator[str]:
        yield from super()._subject()
        if self.length:
            length = signed(self.length, self.total)
            yield f"Of the difference, {length} is length: having more or fewer tokens."

    def _length_line(self) -> Iterator[TextBlock]:
        if self.length:
            yield Line(
                f"Some pairs differ in length. {length_sentence(self.length, self.total, mean=True)}"
            )

    def _totals(self, checked: str) -> list[list[Cell]]:
        """The last lines of a table of means. `checked` says which prompts the error is of."""
        interval = interval_text(self.interval)
        error: list[Cell] = [Formatted(self.error, ".0e"), f"{ERROR}: the largest among {checked}"]
        if self._contrasted:
            return [
                *own_change(self.constant, self.total),
                [self.total, DIFFERENCE, interval],
                error,
            ]
        return [[self.constant, CONSTANT], [self.total, "total (measured)", interval], error]

    def _exactness(self) -> str:
        how = " shares of the difference between its two runs"
        if not self._contrasted:
            how = f", with its attention patterns, norm divisors and any {_GATES} held"
        return f"Each prompt's values are exact{how}. The intervals are estimates."

    def _method(self) -> list[str]:
        return ["a contrast" if self._contrasted else "a frozen run", _BRIEF_VIEWS[self.mlp]]

    def _measure(self) -> str:
        return self._averaged(f"part of the {'difference' if self._contrasted else 'target'}")


def experts_notes(model: Loaded) -> list[str]:
    """For a question about all neurons."""
    mlps = sum(block.mlp is not None for block in model.weights.blocks)
    if len(model.weights.neuron_counts()) == mlps:
        return []
    return ["Layers with experts are left whole, as pathsum does not tell their neurons apart."]


def capped_target(run: LinearRun) -> float | None:
    """The target after a softcap. In a frozen run, the paths add up to its value before."""
    case = run.case
    if run.target.attending:
        return run.target.attending.capped
    if not run.model.weights.softcap or case.direction is not None or run.contrasted:
        return None
    if run.target.firing or case.metric != "logit" or case.stretch:
        return None
    logits = exact(run.model.weights.logits(run.readout.stream(run.trace)[0, case.reads]))
    return float(metric_values(case, run.readout.tokens[0], logits, logits))


def _clipped(text: str) -> str:
    return quote(clipped(text, _LONGEST_PROMPT))


def _dictionary_line(facts: DictionaryFacts, total: float) -> Line:
    layer = facts["layer"]
    what = (
        f"L{layer}F* are the {facts['features']:,} features of {facts['name']} ({facts['active']:,} "
        f"active), which stand in for {facts['site']}."
    )
    if facts["error"] is None:
        return Line(f"{what} No path to this target starts at them.")
    return Line(
        f"{what} What they fail to reconstruct is L{layer}error: {facts['unexplained']:.0%} of the "
        f"variance (measured), and {signed(facts['error'], total)} of the target (exact)."
    )


def skips_of(skipped: Sequence[tuple[int, str]]) -> list[Skip]:
    return [Skip(line=line, cause=cause) for line, cause in sorted(skipped)]


def no_prompts(skipped: Sequence[tuple[int, str]]) -> PathsumError:
    if not skipped:
        return PathsumError("There are no prompts. Give at least one.")
    line, cause = min(skipped)
    if len(skipped) == 1:
        return PathsumError(f"The only row cannot be used. {cause}")
    return PathsumError(f"None of the {len(skipped):,} rows can be used. Line {line}: {cause}")
