"""What is expanded for a prompt, or for each of many, as `expand`, `run` and `graph` share it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pathsum.asking import arguments
from pathsum.asking.ablations import (
    ablation_for,
    check_in_the_run,
    notes_on_patching,
    replaced_parts,
    site_to_edit,
    with_contrast_model,
    with_means,
)
from pathsum.asking.cases import (
    KL_NEEDS_TWO,
    NO_FUNCTIONS,
    case_of,
    check_contrast,
    check_edit_acts,
    linear_run,
)
from pathsum.asking.dictionaries import dictionaries_of, target_unit
from pathsum.asking.rows import Many, read_many
from pathsum.budget import Cost
from pathsum.dictionaries.dictionary import Dictionary
from pathsum.dictionaries.fit import check_fit
from pathsum.edits.edited import Edit
from pathsum.edits.replacements import MEANS
from pathsum.edits.sites import Site
from pathsum.errors import PathsumError
from pathsum.linear.members import aimed_at_firing, with_dictionaries
from pathsum.linear.run import LinearRun, runs_held
from pathsum.many.batches import Batches, Skipped, tokens_at_once, usable_cases
from pathsum.many.prompts import Prompts
from pathsum.many.question import Question
from pathsum.model.cases import Case, narrowed_names
from pathsum.model.forward import cost_of_passes
from pathsum.model.loading import Loaded
from pathsum.model.memory import run_bytes
from pathsum.model.units import Unit
from pathsum.paths.splits import OWN_POSITION, STREAM_KEYS
from pathsum.progress import announce
from pathsum.questions.attention import margin_of
from pathsum.questions.words import prompt_text, sides_in_words, target_words


@dataclass(frozen=True)
class Job:
    """What is asked of every row. It is sent to a cluster's workers."""

    question: Question
    dictionaries: tuple[Dictionary, ...]  # those that start paths
    site: Site | None
    # In place of an answer, the target may be a neuron or a feature, or a head's attention.
    unit: Unit | None
    query: str | None = None
    key: str | None = None
    source: int | str | None = None
    edit: Edit | None = None  # of the site, once the rows have settled what replaces it
    reads_no_target: bool = False  # Only its activations are wanted.
    narrowed: frozenset[int | str] = frozenset()  # the `narrowed_names` of all the rows

    @property
    def has_contrasts(self) -> bool:
        return self.question.pairs or self.question.blank is not None

    @property
    def measures_answers(self) -> bool:
        return not (self.unit or self.query or self.key or self.reads_no_target)

    def contrasted(self, model: Loaded) -> bool:
        return bool(self.has_contrasts or self.site or model.other)

    def runs_held(self, model: Loaded, case: Case) -> int:
        apart, has_contrast = bool(self.site or model.other), case.contrast is not None
        replaced = bool(self.edit and self.edit.ablation.kind == "contrast")
        return runs_held(contrasted=apart or has_contrast, apart=apart, replaced=replaced)

    def run_bytes(self, model: Loaded, case: Case) -> int:
        stacked = 2 if self.site or model.other else 0
        return run_bytes(model.weights, case.size, self.runs_held(model, case), stacked)

    def batches(
        self, model: Loaded, cases: Sequence[Case], skipped: Skipped, *, padded: bool = True
    ) -> Batches:
        # A head's attention is explained for one prompt at a time.
        singly = self.query or self.key or not cases
        tokens = 1 if singly else tokens_at_once(model, cases, self.runs_held(model, cases[0]))
        # A neuron is read at one position of all prompts, and a dictionary is judged on every row.
        padded &= not (self.unit or singly or self.dictionaries)
        return Batches(model, cases, tokens, skipped, padded=padded)

    def with_edit(
        self, model: Loaded, cases: Callable[[], Sequence[Case]], *, has_contrast: bool
    ) -> "Job":
        """The `cases` are only needed for means."""
        if self.site is None or self.edit:
            return self
        ablation = ablation_for(model, [self.site], self.question, has_contrast=has_contrast)
        named = list(dict.fromkeys(filter(None, (place.dictionary for place in self.site.places))))
        if (named or ablation.kind in MEANS) and (usable := cases()):
            check_fit(model, named, usable[0].ids[: usable[0].length])
            ablation = with_means(model, ablation, usable, replaced_parts([self.site]))
        return replace(self, edit=Edit(self.site, ablation))

    def case(self, model: Loaded, row: Question) -> Case:
        question, by_tokens = self.question.of(row), not (self.site or model.other)
        needs_contrast = by_tokens or (self.edit and self.edit.ablation.kind == "contrast")
        if not question.pairs:
            question = replace(question, contrast=None)
        elif not question.has_contrast and needs_contrast:
            raise PathsumError("It has no contrast, and other rows do.")
        if not self.measures_answers:
            # The row's answers only name positions, however many tokens they have.
            case = case_of(model, replace(question, raw=False, metric=None))
            case = replace(case.unanswered(), metric="logit")
        else:
            case = case_of(model, question)
        check_contrast(case, by_tokens=by_tokens)
        return replace(case, narrowed=self.narrowed) if self.narrowed else case

    def named_cases(self, model: Loaded, rows: Sequence[Question], skipped: Skipped) -> list[Case]:
        """A row whose names for positions are no good is skipped too."""
        return usable_cases(rows, lambda row: self.case(model, row).with_names(), skipped)

    def run(self, model: Loaded, cases: Sequence[Case]) -> LinearRun:
        run = with_dictionaries(linear_run(model, cases, self.edit), self.dictionaries)
        if self.unit:
            return aimed_at_firing(run, self.unit, run.case.position)
        if head := self.query or self.key:
            return margin_of(run, head, None, self.source).aimed("Q" if self.query else "K")
        return run

    def run_one(self, model: Loaded, case: Case) -> LinearRun:
        """Of a prompt that was given alone."""
        job = self.with_edit(model, lambda: [case], has_contrast=False)
        if job.site:
            check_in_the_run([job.site], case)
        weights, work = model.weights, f"A run of {case.size:,} tokens"
        Cost(0, job.run_bytes(model, case), weights.device).check(work, "Shorten the prompt.")
        rows = min(job.runs_held(model, case), 2) * case.size
        announce(work, cost_of_passes(weights, rows, length=case.size).seconds)
        check_fit(model, job.dictionaries, case.ids[: case.length])
        if job.edit and job.edit.ablation.kind == "contrast":
            case = replace(case, notes=(*case.notes, *notes_on_patching([case])))
        run = job.run(model, [case])
        check_edit_acts(run, case.reads)
        return run


def job_of(model: Loaded, question: Question) -> tuple[Loaded, Job]:
    """The model comes back beside any contrast model."""
    if callable(question.metric):
        raise PathsumError(NO_FUNCTIONS)
    dictionaries = dictionaries_of(model, question.dictionary)
    model = with_contrast_model(model, question)
    site, dictionaries = site_to_edit(model, question, dictionaries)
    unit = target_unit(model, question, dictionaries)
    target = None if unit else question.target
    question = replace(question, target=target, dictionary=None, contrast_model=None)
    return model, Job(question, dictionaries, site, unit)


def read_for(
    model: Loaded, job: Job, prompts: Many, by: tuple[str, ...] = (OWN_POSITION,)
) -> tuple[Job, Prompts]:
    """The rows, and the job with what they settle: whether it is on pairs, its metric and its edit.

    If results are divided `by` position, the rows also settle how the positions' names are spelt.
    """
    stored = ("contrast", "blank", "at", "pairs")
    plain = {option: arguments.plain(getattr(job.question, option)) for option in stored}
    question, pairs = replace(job.question, **plain), plain["pairs"]
    if not isinstance(pairs, bool | None):
        raise PathsumError(f"pairs is {str(pairs)[:80]!r}, but it must be True or False.")
    if question.blank is not None and (pairs or question.has_contrast):
        raise PathsumError(
            "`blank=` makes its own contrasts. Leave out `pairs=True` and `contrast=`."
        )
    if pairs is False and question.has_contrast:
        raise PathsumError("`pairs=False` asks for frozen runs, so leave out that or `contrast=`.")
    prompts = Path(prompts) if isinstance(prompts, str) else prompts
    read = read_many(model, prompts, question, attending=not job.measures_answers)
    has_contrasts = read.has_contrasts or question.has_contrast
    if pairs and read.questions and not has_contrasts:
        raise PathsumError("No row has a contrast. Give `contrast=`, or a column of them.")
    if read.questions:
        question = replace(question, metric=question.of(read.questions[0]).measured)
    if model.other and has_contrasts:
        read.notes.append(
            "Both models ran on each row's prompt. The rows' contrasts were not used."
        )
    paired = has_contrasts and question.blank is None and pairs is not False and not model.other
    job = replace(job, question=replace(question, pairs=paired))
    if question.metric == "kl" and not job.contrasted(model):
        raise PathsumError(KL_NEEDS_TWO)
    cases = partial(usable_cases, read.questions, partial(job.case, model), [])
    job = job.with_edit(model, cases, has_contrast=paired)
    if paired and job.edit and job.edit.ablation.kind == "contrast":
        read.notes += notes_on_patching(cases())
    if "token" in by or OWN_POSITION in by:
        named = job.named_cases(model, read.questions, [])
        job = replace(job, narrowed=narrowed_names(named, parts=by == STREAM_KEYS))
    return job, read


def contrast_text(run: LinearRun, prompt: int) -> str | None:
    """Of one prompt of a batch. Under an edit, it is where the replacement came from."""
    case = run.cases[prompt]
    ids = ((case.original or case) if run.edit else case).contrast_ids
    return prompt_text(run.model, ids[case.has_bos :]) if ids else None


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
