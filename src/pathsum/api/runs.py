"""The same questions over a file of prompts: in this process or on a cluster, and resumably."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pathsum.answers.about import target_words
from pathsum.answers.means import Means, Revisions, Tally, no_prompts, sides_of
from pathsum.answers.outcomes import answer_each
from pathsum.api import arguments, workers
from pathsum.api.cases import case_of, linear_run
from pathsum.api.contrasts import NO_FUNCTIONS, check_contrast
from pathsum.datasets import cluster
from pathsum.datasets.prompts import Prompts
from pathsum.datasets.questions import Question
from pathsum.datasets.store import SKIPPED, Outcome, Store
from pathsum.errors import PathsumError
from pathsum.linearised.cases import Case, batches
from pathsum.linearised.run import LinearRun
from pathsum.model.loading import Loaded
from pathsum.paths.sets import PathSet
from pathsum.progress import track

CHUNK = 64
_ROWS = 1024
_STORED_OPTIONS = ("target", "versus", "contrast", "at", "mlp", "raw", "bos", "chat")


@dataclass(frozen=True)
class Job:
    """What is asked of every row. With a chunk of rows and a model, it is all that a worker needs."""

    question: Question
    by: tuple[str, ...]
    sums: tuple[str, ...]
    top: int | None
    pairs: bool
    matching: str | None
    query: str | None
    key: str | None
    source: int | str | None
    rows: Sequence[Question] = ()
    model: workers.Origin = ("", None, "", "")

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


def run(
    model: Loaded,
    prompts: Prompts,
    job: Job,
    revisions: Sequence[str],
    output: Path | None,
    client: Any,
) -> Means:
    if not prompts.questions:
        raise no_prompts(prompts.skipped)
    if (client is not None or revisions) and model.origin is None:
        raise PathsumError("A cluster or revisions need a model that was loaded by name or folder.")
    if callable(job.question.metric):
        raise PathsumError(NO_FUNCTIONS)
    if not job.contrasted and job.question.metric != "logit":
        raise PathsumError(
            f"The metric {job.question.metric} is not linear in the logits, so on single prompts it is "
            "no sum of paths. Its change within a pair is: give `pairs=True` or `blank=`."
        )
    if not job.contrasted and any(row.contrast is not None for row in prompts.questions):
        prompts.notes.append(
            "The rows' contrasts were not used. `pairs=True` expands the differences."
        )
    in_memory = (model.name, None, "", str(model.weights.dtype))
    name, own_revision, device, dtype = model.origin or in_memory
    names = list(revisions) or [own_revision or ""]
    chunks = [prompts.questions[n : n + CHUNK] for n in range(0, len(prompts.questions), CHUNK)]
    jobs = [
        replace(job, rows=rows, model=(name, revision or None, device, dtype))
        for revision in names
        for rows in chunks
    ]
    options = job.options | {"prompts": prompts.digest, "revisions": names, "dtype": dtype}
    options["weights"] = None if revisions else model.fingerprint
    store = Store(output, model.name, options) if output else None
    tallies = {revision: Tally() for revision in names}
    for outcome in _outcomes(model, jobs, prompts, store, client, len(chunks)):
        tallies[outcome.revision].add(outcome)
    if store and not store.finished:
        if all(tally.first for tally in tallies.values()):
            store.finish(len(jobs))
        else:
            store.discard()
    results = [Means(model, t, prompts.notes, job.question, job.by) for t in tallies.values()]
    return Revisions(names, results) if len(names) > 1 else results[0]


def _outcomes(
    model: Loaded,
    jobs: list[Job],
    prompts: Prompts,
    store: Store | None,
    client: Any,
    per_revision: int,
) -> Iterator[Outcome]:
    if store and store.finished:
        yield from store.outcomes()
        return
    waiting = []
    for number, job in enumerate(jobs):
        if store and (saved := store.load(number)) is not None:
            yield from saved
        else:
            waiting.append((number, job))
    with cluster.connected(client) as connection:
        here = ((number, _work(job, model)) for number, job in waiting)
        done = here if connection is None else cluster.spread(connection, _work, waiting)
        for number, outcomes in track(done, f"Chunks of {CHUNK} prompts", len(waiting)):
            if number % per_revision == 0:
                outcomes += [_skipped(outcomes[0], *skip) for skip in prompts.skipped]
            outcomes.sort(key=lambda outcome: outcome.line)
            if store:
                store.save(number, outcomes)
            yield from outcomes


def _work(job: Job, model: Loaded | None = None) -> list[Outcome]:
    if model is None or model.origin not in (None, job.model):
        model = workers.loaded(job.model)
    blank = Outcome(job.model[1] or "", model.revision or "", 0, "", "", "", None, None, None, [])
    outcomes, cases = [], []
    for row in job.rows:
        try:
            cases.append(job.case(model, row))
        except PathsumError as error:
            outcomes.append(_skipped(blank, row.line, str(error)))
    # Each prompt has a margin of its own.
    rows = 1 if job.query or job.key else _ROWS // 2 if job.contrasted else _ROWS
    for batch in batches(cases, rows):
        outcomes += _answer(model, job, batch, blank)
    return outcomes


def _answer(model: Loaded, job: Job, cases: Sequence[Case], blank: Outcome) -> list[Outcome]:
    """A batch that is refused, for one prompt's fault or for its size, is tried again in halves."""
    try:
        paths = PathSet(_aimed(linear_run(model, cases), job))
        answers = list(answer_each(paths, job.matching, job.by, job.sums, job.top))
    except PathsumError as refusal:
        if len(cases) == 1:
            return [_skipped(blank, cases[0].line, str(refusal))]
        paths = None  # so that its memory is free for the halves
    if paths is None:
        halves = cases[: len(cases) // 2], cases[len(cases) // 2 :]
        return [outcome for half in halves for outcome in _answer(model, job, half, blank)]
    run, prompts = paths.run, {row.line: row.prompt for row in job.rows}
    outcomes = []
    for n, (case, answer) in enumerate(zip(cases, answers, strict=True)):
        text = prompts[case.line] if isinstance(prompts[case.line], str) else "".join(case.tokens)
        sides = sides_of(model, case, run.readout.tokens[n])
        if run.target.attending:
            sides = target_words(run), ""
        values = float(run.target.totals[n]), float(run.target.constants[n])
        outcomes.append(Outcome(*blank[:2], case.line, text, *sides, *values, *answer))
    return outcomes


def _aimed(run: LinearRun, job: Job) -> LinearRun:
    if not (head := job.query or job.key):
        return run
    margin = arguments.margin(run, head, None, job.source)
    return run.aimed_at(margin.target("Q" if job.query else "K"))


def _skipped(like: Outcome, line: int, cause: str) -> Outcome:
    return Outcome(*like[:2], line, "", "", "", None, None, None, [(SKIPPED, cause, None)])
