"""What a run asks of each prompt, and the outcomes of one chunk of prompts."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pathsum.api import arguments, workers
from pathsum.api.cases import case_of, linear_run
from pathsum.api.chats import is_chat
from pathsum.api.contrasts import KL_NEEDS_TWO, NO_FUNCTIONS, check_contrast
from pathsum.api.dictionaries import dictionaries_of, target_unit
from pathsum.api.reading import Many, read_many
from pathsum.api.whole_answers import sides_of
from pathsum.dictionaries.dictionary import Dictionary
from pathsum.errors import PathsumError
from pathsum.linear.members import firing_target, with_dictionaries
from pathsum.linear.run import LinearRun
from pathsum.many.columns import Columns
from pathsum.many.prompts import Prompts
from pathsum.many.question import Question
from pathsum.many.run_format import SKIPPED, Outcome
from pathsum.model.cases import Case, batches
from pathsum.model.loading import Loaded
from pathsum.model.units import Unit
from pathsum.paths.sets import PathSet
from pathsum.progress import track
from pathsum.questions.about import prompt_text, sides_in_words, target_words
from pathsum.questions.outcomes import answer_each

_TOKENS_AT_ONCE = 1024
# A GPU spends a small batch waiting for the next operation, so it gets as much as fills this.
_BYTES_AT_ONCE_ON_A_GPU = 4e9
_STORED_OPTIONS = ("target", "versus", "contrast", "at", "mlp", "raw", "bos", "chat")
_NO_MODEL_YET = workers.Wanted(("", None, "", ""))


@dataclass(frozen=True)
class Job:
    """What is asked of every row. With a chunk of rows and a model, it is all that a worker needs."""

    question: Question
    unit: Unit | None  # a neuron or a feature that is the target
    dictionaries: tuple[Dictionary, ...]
    pairs: bool = False
    by: tuple[str, ...] = ()
    sums: tuple[str, ...] = ()
    top: int | None = None
    matching: str | None = None
    query: str | None = None
    key: str | None = None
    source: int | str | None = None
    rows: Sequence[Question] = ()
    model: workers.Wanted = _NO_MODEL_YET

    def options(self, model: Loaded) -> dict[str, Any]:
        """A stored run is known by these, so each way to ask for the same thing gives the same."""
        question, vocabulary = self.question, model.vocabulary
        asked = {key: arguments.plain(getattr(question, key)) for key in _STORED_OPTIONS}
        if question.target is not None or question.versus is not None:
            asked |= _in_ids(model, question)
        if vocabulary.bos is not None and not vocabulary.adds_bos and not is_chat(question.chat):
            asked["bos"] = False
        # A run that uses none of these is stored without them, so that those already stored still match.
        if self.contrasted:
            asked |= {"pairs": self.pairs, "blank": question.blank}
        if self.contrasted or question.measured != "logit":
            asked["metric"] = question.measured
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
            raise PathsumError("It has no contrast, and other rows do.")
        if not self.measures_answers:
            # The row's answers only name positions, however many tokens they have.
            case = case_of(model, replace(question, raw=False, metric=None))
            case = replace(case.unanswered(), metric="logit")
        else:
            case = case_of(model, question)
        check_contrast(case)
        return case

    @property
    def measures_answers(self) -> bool:
        return not (self.unit or self.query or self.key)


def job_of(model: Loaded, question: Question, dictionary: Any) -> Job:
    """The part of a job that `run` and `graph` share, checked."""
    contrast, blank, at = map(arguments.plain, (question.contrast, question.blank, question.at))
    if callable(question.metric):
        raise PathsumError(NO_FUNCTIONS)
    dictionaries = dictionaries_of(model, dictionary)
    unit = target_unit(model, question, dictionaries)
    target = None if unit else question.target
    question = replace(question, target=target, contrast=contrast, blank=blank, at=at)
    return Job(question, unit, dictionaries)


def read_for(
    model: Loaded,
    job: Job,
    prompts: Many,
    pairs: Any,
    columns: Columns | None,
    multi_token: str | None,
) -> tuple[Job, Prompts]:
    """The rows, and the job with what they settle: whether it is on pairs, and its metric."""
    question, pairs = job.question, arguments.plain(pairs)
    if not isinstance(pairs, bool | None):
        raise PathsumError(f"pairs is {str(pairs)[:80]!r}, but it must be True or False.")
    if question.blank is not None and (pairs or question.contrast is not None):
        raise PathsumError(
            "`blank=` makes its own contrasts. Leave out `pairs=True` and `contrast=`."
        )
    if pairs is False and question.contrast is not None:
        raise PathsumError("`pairs=False` asks for frozen runs, so leave out that or `contrast=`.")
    prompts = Path(prompts) if isinstance(prompts, str) else prompts
    read = read_many(
        model, prompts, question, columns, multi_token, attending=not job.measures_answers
    )
    has_contrasts = read.has_contrasts or question.contrast is not None
    if pairs and read.questions and not has_contrasts:
        raise PathsumError("No row has a contrast. Give `contrast=`, or a column of them.")
    if read.questions:
        question = replace(question, metric=question.of(read.questions[0]).measured)
    paired = has_contrasts and question.blank is None and pairs is not False
    job = replace(job, question=question, pairs=paired)
    if question.metric == "kl" and not job.contrasted:
        raise PathsumError(KL_NEEDS_TWO)
    return job, read


def _in_ids(model: Loaded, question: Question) -> dict[str, Any]:
    """An answer of one token is stored as its id, and a longer one as a list of them."""
    if arguments.is_direction(question.target):
        return {}
    sides = sides_of(model, question)
    target, versus = ([ids if ids[1:] else ids[0] for ids in side] for side in sides[:2])
    if sides.weights:
        return {"target": dict(zip(map(str, target), sides.weights, strict=True))}
    return {"target": target or None, "versus": versus or None}


def outcomes_of(job: Job, model: Loaded) -> list[Outcome]:
    revision = job.model.origin[1] or ""
    blank = Outcome(revision, model.revision or "", 0, "", "", "", None, None, None, [])
    outcomes, cases = [], []
    for row in job.rows:
        try:
            cases.append(job.case(model, row))
        except PathsumError as error:
            outcomes.append(skipped(blank, row.line, str(error)))
    for batch in track(list(batches(cases, _tokens_at_once(model, job, cases))), "Batches"):
        outcomes += _answer(model, job, batch, blank)
    return outcomes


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
            prompt=prompt
            if isinstance(prompt, str)
            else prompt_text(model, case.ids[: case.length]),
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
    target, versus = sides_in_words(run.model, case, run.readout.tokens[prompt])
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
