"""What is expanded for each of many prompts, as `run` and `graph` share it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pathsum.asking import arguments
from pathsum.asking.cases import KL_NEEDS_TWO, NO_FUNCTIONS, case_of, check_contrast, linear_run
from pathsum.asking.dictionaries import dictionaries_of, target_unit
from pathsum.asking.rows import Many, read_many
from pathsum.dictionaries.dictionary import Dictionary
from pathsum.errors import PathsumError
from pathsum.linear.members import firing_target, with_dictionaries
from pathsum.linear.run import LinearRun
from pathsum.many.prompts import Prompts
from pathsum.many.question import Question
from pathsum.model.cases import Case
from pathsum.model.loading import Loaded
from pathsum.model.units import Unit
from pathsum.questions.attention import margin_of
from pathsum.questions.words import sides_in_words, target_words


@dataclass(frozen=True)
class Job:
    """What is asked of every row. It is sent to a cluster's workers."""

    question: Question
    dictionaries: tuple[Dictionary, ...]
    # In place of an answer, the target may be a neuron or a feature, or a head's attention.
    unit: Unit | None
    query: str | None = None
    key: str | None = None
    source: int | str | None = None

    @property
    def contrasted(self) -> bool:
        return self.question.pairs or self.question.blank is not None

    @property
    def measures_answers(self) -> bool:
        return not (self.unit or self.query or self.key)

    def case(self, model: Loaded, row: Question) -> Case:
        question = self.question.of(row)
        if not question.pairs:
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

    def run(self, model: Loaded, cases: Sequence[Case]) -> LinearRun:
        run = with_dictionaries(linear_run(model, cases), self.dictionaries)
        if self.unit:
            return run.aimed_at(firing_target(run, self.unit, run.case.position))
        if head := self.query or self.key:
            margin = margin_of(run, head, None, self.source)
            return run.aimed_at(margin.target("Q" if self.query else "K"))
        return run


def job_of(model: Loaded, question: Question) -> Job:
    if callable(question.metric):
        raise PathsumError(NO_FUNCTIONS)
    dictionaries = dictionaries_of(model, question.dictionary)
    unit = target_unit(model, question, dictionaries)
    stored = ("contrast", "blank", "at", "pairs")
    plain = {option: arguments.plain(getattr(question, option)) for option in stored}
    question = replace(question, target=None if unit else question.target, dictionary=None, **plain)
    return Job(question, dictionaries, unit)


def read_for(model: Loaded, job: Job, prompts: Many) -> tuple[Job, Prompts]:
    """The rows, and the job with what they settle: whether it is on pairs, and its metric."""
    question, pairs = job.question, job.question.pairs
    if not isinstance(pairs, bool | None):
        raise PathsumError(f"pairs is {str(pairs)[:80]!r}, but it must be True or False.")
    if question.blank is not None and (pairs or question.contrast is not None):
        raise PathsumError(
            "`blank=` makes its own contrasts. Leave out `pairs=True` and `contrast=`."
        )
    if pairs is False and question.contrast is not None:
        raise PathsumError("`pairs=False` asks for frozen runs, so leave out that or `contrast=`.")
    prompts = Path(prompts) if isinstance(prompts, str) else prompts
    read = read_many(model, prompts, question, attending=not job.measures_answers)
    has_contrasts = read.has_contrasts or question.contrast is not None
    if pairs and read.questions and not has_contrasts:
        raise PathsumError("No row has a contrast. Give `contrast=`, or a column of them.")
    if read.questions:
        question = replace(question, metric=question.of(read.questions[0]).measured)
    paired = has_contrasts and question.blank is None and pairs is not False
    job = replace(job, question=replace(question, pairs=paired))
    if question.metric == "kl" and not job.contrasted:
        raise PathsumError(KL_NEEDS_TWO)
    return job, read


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
