"""What a run asks of each prompt, and the outcomes of one chunk of prompts."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pathsum.answers.about import target_words
from pathsum.answers.means import sides_of
from pathsum.answers.outcomes import answer_each
from pathsum.api import arguments, workers
from pathsum.api.cases import case_of, linear_run
from pathsum.api.contrasts import NO_FUNCTIONS, check_contrast
from pathsum.api.dictionaries import dictionaries_of, target_unit
from pathsum.api.whole_outcomes import joined
from pathsum.datasets.questions import Question
from pathsum.datasets.run_format import SKIPPED, Outcome
from pathsum.dictionaries.dictionary import Dictionary
from pathsum.errors import PathsumError
from pathsum.linearised.cases import Case, batches
from pathsum.linearised.features import with_dictionaries
from pathsum.linearised.firing import firing_target
from pathsum.linearised.run import LinearRun
from pathsum.linearised.units import Unit
from pathsum.linearised.whole_answers import steps_of
from pathsum.model.loading import Loaded
from pathsum.paths.sets import PathSet
from pathsum.progress import track

_TOKENS_AT_ONCE = 1024
# A GPU spends a small batch waiting for the next operation, so it gets as much as fills this.
_BYTES_AT_ONCE_ON_A_GPU = 4e9
_STORED_OPTIONS = ("target", "versus", "contrast", "at", "mlp", "raw", "bos", "chat")
_NO_MODEL_YET = workers.Wanted(("", None, "", ""))


@dataclass(frozen=True)
class Job:
    """What is asked of every row. With a chunk of rows and a model, it is all that a worker needs."""

    question: Question
    pairs: bool
    unit: Unit | None  # a neuron or a feature that is the target
    dictionaries: tuple[Dictionary, ...]
    by: tuple[str, ...] = ()
    sums: tuple[str, ...] = ()
    top: int | None = None
    matching: str | None = None
    query: str | None = None
    key: str | None = None
    source: int | str | None = None
    rows: Sequence[Question] = ()
    model: workers.Wanted = _NO_MODEL_YET

    @property
    def options(self) -> dict[str, Any]:
        asked = {key: arguments.plain(getattr(self.question, key)) for key in _STORED_OPTIONS}
        # A run that uses none of these is stored without them, so that those already stored still match.
        if self.contrasted:
            asked |= {
                "pairs": self.pairs,
                "blank": self.question.blank,
                "metric": self.question.metric,
            }
        more = {
            "matching": self.matching,
            "query": self.query,
            "key": self.key,
            "source": self.source,
            "layer": self.question.layer,
            "unit": self.unit and str(self.unit),
        }
        asked |= {option: value for option, value in more.items() if value is not None}
        return asked | {"by": self.by, "sums": self.sums, "top": self.top}

    @property
    def contrasted(self) -> bool:
        return self.pairs or self.question.blank is not None

    def case(self, model: Loaded, row: Question) -> Case:
        question = self.question.of(row)
        if not self.pairs:
            question = replace(question, contrast=None)
        elif question.contrast is None:
            raise PathsumError(
                "It has no contrast. Add one to its row, or give `contrast=` for all."
            )
        case = case_of(model, question)
        check_contrast(case)
        return case

    def notes_on(self, rows: Sequence[Question]) -> list[str]:
        if self.contrasted or all(row.contrast is None for row in rows):
            return []
        return ["The rows' contrasts were not used. `pairs=True` expands the differences."]


def job_of(model: Loaded, question: Question, pairs: Any, dictionary: Any) -> Job:
    """The part of a job that `run` and `graph` share, checked."""
    pairs, contrast, blank, at = map(
        arguments.plain, (pairs, question.contrast, question.blank, question.at)
    )
    if not isinstance(pairs, bool):
        raise PathsumError(f"pairs is {str(pairs)[:80]!r}, but it must be True or False.")
    pairs = pairs or contrast is not None
    if pairs and blank is not None:
        raise PathsumError(
            "`blank=` makes its own contrasts. Leave out `pairs=True` and `contrast=`."
        )
    if callable(question.metric):
        raise PathsumError(NO_FUNCTIONS)
    if question.metric != "logit" and not pairs and blank is None:
        raise PathsumError(
            f"The metric {question.metric} is not linear in the logits, so on single prompts it is "
            "no sum of paths. Its change within a pair is: give `pairs=True` or `blank=`."
        )
    dictionaries = dictionaries_of(model, dictionary)
    unit = target_unit(model, question, dictionaries)
    target = None if unit else question.target
    question = replace(question, target=target, contrast=contrast, blank=blank, at=at)
    return Job(question, pairs, unit, dictionaries)


def outcomes_of(job: Job, model: Loaded) -> list[Outcome]:
    revision = job.model.origin[1] or ""
    blank = Outcome(revision, model.revision or "", 0, "", "", "", None, None, None, [])
    outcomes, cases = [], []
    for row in job.rows:
        try:
            cases += steps_of(model.vocabulary, job.case(model, row))
        except PathsumError as error:
            outcomes.append(skipped(blank, row.line, str(error)))
    for batch in track(list(batches(cases, _tokens_at_once(model, job, cases))), "Batches"):
        outcomes += _answer(model, job, batch, blank)
    return joined(model, cases, outcomes)


def _tokens_at_once(model: Loaded, job: Job, cases: Sequence[Case]) -> int:
    if job.query or job.key or not cases:
        return 1  # A head's attention is explained for one prompt at a time.
    tokens, weights = _TOKENS_AT_ONCE, model.weights
    if weights.device.type != "cpu":
        longest = max(len(case.ids) for case in cases)
        bytes_a_token = max(1, weights.run_bytes(longest) // longest)
        tokens = max(tokens, int(_BYTES_AT_ONCE_ON_A_GPU // bytes_a_token))
    return tokens // 2 if job.contrasted else tokens


def _answer(model: Loaded, job: Job, cases: Sequence[Case], blank: Outcome) -> list[Outcome]:
    """A batch that is refused, for one prompt's fault or for its size, is tried again in halves."""
    try:
        paths = PathSet(aimed(linear_run(model, cases), job))
        _check_finite(model, paths.run.target.totals.tolist())
        answers = list(answer_each(paths, job.matching, job.by, job.sums, job.top))
        _check_finite(model, (value for answer in answers for _, _, value in answer.rows))
    except PathsumError as refusal:
        if len(cases) == 1:
            return [skipped(blank, cases[0].line, str(refusal))]
        paths = None  # so that its memory is free for the halves
    if paths is None:
        halves = cases[: len(cases) // 2], cases[len(cases) // 2 :]
        return [outcome for half in halves for outcome in _answer(model, job, half, blank)]
    run, prompts = paths.run, {row.line: row.prompt for row in job.rows}
    totals, constants = run.target.totals.tolist(), run.target.constants.tolist()
    outcomes = []
    for n, (case, answer) in enumerate(zip(cases, answers, strict=True)):
        prompt = prompts[case.line]
        target, versus = sides_as_read(run, n)
        outcome = blank._replace(
            line=case.line,
            prompt=prompt if isinstance(prompt, str) else "".join(case.tokens),
            target=target,
            versus=versus,
            total=totals[n],
            constant=constants[n],
            error=answer.error,
            rows=answer.rows,
        )
        outcomes.append(outcome)
    return outcomes


def sides_as_read(run: LinearRun, prompt: int) -> tuple[str, str]:
    """The target and the versus of one prompt of a batch, in words."""
    if run.target.attending:
        return target_words(run), ""
    if run.target.firing:
        return str(run.target.firing.unit), ""
    case = run.cases[prompt]
    target, versus = sides_of(run.model, case, run.readout.tokens[prompt])
    if run.readout.lens and target:
        target += f" at layer {case.layer}"
    return target, versus


def _check_finite(model: Loaded, numbers: Iterable[float | None]) -> None:
    """One such number would spoil every mean, and the check on its stored row."""
    if not math.isfinite(sum(filter(None, numbers))):
        raise PathsumError(f"{model.name} gives numbers that are not finite. Check its weights.")


def aimed(run: LinearRun, job: Job) -> LinearRun:
    run = with_dictionaries(run, job.dictionaries)
    if job.unit:
        return run.aimed_at(firing_target(run, job.unit, run.case.position))
    if not (head := job.query or job.key):
        return run
    margin = arguments.margin(run, head, None, job.source)
    return run.aimed_at(margin.target("Q" if job.query else "K"))


def skipped(like: Outcome, line: int, cause: str) -> Outcome:
    return Outcome(*like[:2], line, "", "", "", None, None, None, [(SKIPPED, cause, None)])
