"""A run's prompts in numbered chunks, each of which is worked out, stored, or read back."""

import math
from collections import ChainMap, Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from pathsum.asking.arguments import is_chat
from pathsum.errors import PathsumError
from pathsum.many import cluster, resuming, workers
from pathsum.many.batches import Skipped, usable_cases
from pathsum.many.prompts import Prompts
from pathsum.many.question import Question
from pathsum.many.run_format import (
    PATH,
    SKIPPED,
    Outcome,
    RowKey,
    read_key,
)
from pathsum.many.store import Store
from pathsum.many.workers import ModelId
from pathsum.model.cases import Case
from pathsum.model.fingerprint import fingerprint
from pathsum.model.loading import Loaded
from pathsum.model.runs import not_finite
from pathsum.paths.listed import values_of
from pathsum.paths.sets import PathSet
from pathsum.progress import track
from pathsum.questions.jobs import Job, sides_as_read
from pathsum.questions.outcomes import Breakdown, Candidates, answer_each
from pathsum.questions.words import prompt_text

Done = TypeVar("Done")


class _Chunk(NamedTuple):
    model: ModelId
    rows: Sequence[Question]


class Chunks:
    """Each model's prompts, in numbered chunks. The first has the rows that could not be read."""

    def __init__(
        self,
        model: Loaded,
        prompts: Prompts,
        job: Job,
        breakdown: Breakdown,
        models: list[ModelId],
        notes: list[str],
        size: int,
    ) -> None:
        self.model, self.prompts, self.job, self.notes = model, prompts, job, notes
        self.size, first = size, models[0]
        self.fingerprints = [first.fingerprint, *([first.other.fingerprint] if first.other else [])]
        self.breakdown = breakdown
        self.commits = {wanted.revision: wanted.commit for wanted in models}
        starts = range(0, len(prompts.questions), size)
        self.chunks = [
            _Chunk(wanted, prompts.questions[start : start + size])
            for wanted in models
            for start in starts
        ]
        self.unread = dict.fromkeys(range(0, len(self.chunks), len(starts)), prompts.skipped)

    def outcomes(self, store: Store | None, client: Any) -> Generator[Outcome, None, None]:
        if store is None:
            yield from self._all(None, client)
        elif store.finished:
            if not store.finished.numbered:
                self.notes.append(resuming.unchecked_rows(store.path, prompts_known=True))
            lines = (line for number in range(len(self.chunks)) for line in self._lines(number))
            whole = resuming.of_every_line(store.finished.outcomes(), lines, store.path)
            yield from self._of_this_model(whole, store)
            store.tidy()
        else:
            usable = False
            for outcome in self._all(store, client):
                usable = usable or outcome.total is not None
                yield outcome
            if usable:
                store.finish(len(self.chunks))
            else:
                store.folder.clear()

    def _all(self, store: Store | None, client: Any) -> Iterator[Outcome]:
        """Paths take two passes: one to find each prompt's, and one to value some on every prompt."""
        found: dict[int, list[Outcome]] = {}
        first_pass = self._answered(found, store, client)
        if not self.breakdown.searched:
            yield from first_pass
            return
        candidates = Candidates(self.breakdown)
        for outcome in first_pass:
            candidates.add(outcome)
        outcomes_of = store.as_it_was if store else found.pop
        yield from self._valued(candidates.names(), outcomes_of, store, client)

    def _answered(
        self, found: dict[int, list[Outcome]], store: Store | None, client: Any
    ) -> Iterator[Outcome]:
        """With no store, `found` keeps the chunks that a second pass will need."""
        waiting = dict(enumerate(self.chunks))
        if store:
            yield from self._of_this_model(self._saved(waiting, store), store)
        work = partial(_outcomes_of, self.job, self.breakdown)
        for number, outcomes in self._worked(work, waiting, "Chunks of", store, client):
            outcomes += [_skipped(outcomes[0], *skip) for skip in self.unread.get(number, ())]
            outcomes.sort(key=lambda outcome: outcome.line)
            if store:
                store.save(number, outcomes)
            elif self.breakdown.searched:
                found[number] = outcomes
            yield from outcomes

    def _valued(
        self, names: list[str], outcomes_of: Callable[[int], Any], store: Store | None, client: Any
    ) -> Iterator[Outcome]:
        waiting = dict(enumerate(self.chunks))
        for number in list(waiting) if store else ():
            outcomes = outcomes_of(number)
            if all(one.total is None or one.names(PATH) == names for one in outcomes):
                del waiting[number]
                yield from outcomes
        keys, work = [read_key(PATH, name) for name in names], partial(_values, self.job, names)
        for number, values in self._worked(
            work, waiting, "Valuing paths in chunks of", store, client
        ):
            outcomes = outcomes_of(number)
            for one in outcomes:
                if one.total is not None and one.line in values:
                    one.rows[:] = [row for row in one.rows if row[0].question != PATH]
                    one.rows.extend(zip(keys, values[one.line], strict=True))
            if store:
                store.save(number, outcomes)
            yield from outcomes

    def _saved(self, waiting: dict[int, _Chunk], store: Store) -> Iterator[Outcome]:
        """The chunks that are done, each of which is taken out of `waiting`."""
        for number in list(waiting):
            saved = store.load(number) or []
            if Counter((one.revision, one.line) for one in saved) == Counter(self._lines(number)):
                del waiting[number]
                yield from saved

    def _worked(
        self,
        work: Callable[[Loaded, _Chunk], Done],
        waiting: dict[int, _Chunk],
        doing: str,
        store: Store | None,
        client: Any,
    ) -> Iterator[tuple[int, Done]]:
        with cluster.connected(client) as connection:
            done: Iterator[tuple[int, Done]]
            if connection is None:
                done = ((number, self._work_here(work, one)) for number, one in waiting.items())
            else:
                tasks = (
                    partial(workers.on_model, one.model, work, one) for one in waiting.values()
                )
                done = cluster.spread(connection, zip(waiting, tasks, strict=True))
            yield from track(done, f"{doing} {self.size} prompts", len(waiting))
        for model, began in zip(self.model.both, self.fingerprints, strict=False):
            if store and began and began != fingerprint(model):
                store.take_back()
                raise PathsumError(
                    f"The weights of {model.name} changed while the run lasted, so what it did is "
                    "not kept. Run it again, and leave them as they are until it ends."
                )

    def _work_here(self, work: Callable[[Loaded, _Chunk], Done], chunk: _Chunk) -> Done:
        if self.model.origin in (None, chunk.model.origin):
            return work(self.model, chunk)
        return workers.on_model(chunk.model, work, chunk)

    def _of_this_model(self, outcomes: Iterator[Outcome], store: Store) -> Iterator[Outcome]:
        if not store.setting.sampled:
            return resuming.of_these_commits(outcomes, self.commits, store.place)
        # A chat template that writes the date gives other totals on another day.
        template = self.model.vocabulary.template if is_chat(self.job.question.chat) else None
        dated = template is not None and "strftime_now" in template.source
        total_of = None if dated else self._total_of
        return resuming.spot_checked(outcomes, total_of, store.place, self.notes)

    def _total_of(self, line: int) -> float:
        rows = [row for row in self.prompts.questions if row.line == line]
        if not rows:
            raise PathsumError("It has no prompt.")
        case = self.job.case(self.model, rows[0])
        return float(self.job.run(self.model, [case]).target.totals)

    def _lines(self, number: int) -> list[tuple[str, int]]:
        """The revision and line of each outcome of a chunk."""
        chunk = self.chunks[number]
        lines = [row.line for row in chunk.rows] + [line for line, _ in self.unread.get(number, ())]
        return [(chunk.model.revision, line) for line in lines]


def _outcomes_of(job: Job, breakdown: Breakdown, model: Loaded, chunk: _Chunk) -> list[Outcome]:
    empty = Outcome(chunk.model.revision, model.revision or "", 0, "", "", "", None, None, None, [])
    prompts = {row.line: row.prompt for row in chunk.rows}

    def answer(model: Loaded, cases: Sequence[Case]) -> list[Outcome]:
        run = job.run(model, cases)
        totals, constants = run.target.totals.tolist(), run.target.constants.tolist()
        _check_finite(model, totals)
        answers = list(answer_each(PathSet(run), breakdown))
        _check_finite(model, (value for one in answers for _, value in one.rows))
        outcomes = []
        for n, (case, (error, rows)) in enumerate(zip(cases, answers, strict=True)):
            prompt = prompts[case.line]
            target, versus = sides_as_read(run, n)
            if not isinstance(prompt, str):
                prompt = prompt_text(model, case.ids[: case.length])
            read = empty._replace(line=case.line, prompt=prompt, target=target, versus=versus)
            outcomes.append(
                read._replace(total=totals[n], constant=constants[n], error=error, rows=rows)
            )
        return outcomes

    skipped: Skipped = []
    cases = usable_cases(chunk.rows, partial(job.case, model), skipped)
    # A search's random signs depend on the length of the batch.
    batches = job.batches(model, cases, skipped, padded=not breakdown.searched)
    outcomes = list(chain.from_iterable(batches.each("Batches", answer)))
    model.check_files()  # before these are stored
    return outcomes + [_skipped(empty, *skip) for skip in skipped]


def _values(job: Job, names: list[str], model: Loaded, chunk: _Chunk) -> dict[int, list[float]]:
    """Of some paths, by line."""

    def values(model: Loaded, cases: Sequence[Case]) -> dict[int, list[float]]:
        paths = PathSet(job.run(model, cases))
        return {case.line: values_of(paths.only(n), names) for n, case in enumerate(cases)}

    cases = usable_cases(chunk.rows, partial(job.case, model), [])
    found = dict(ChainMap(*job.batches(model, cases, []).each("Batches", values)))
    model.check_files()
    return found


def _check_finite(model: Loaded, numbers: Iterable[float | None]) -> None:
    """One such number would spoil every mean, and the check on its stored row."""
    if not math.isfinite(sum(filter(None, numbers))):
        raise not_finite(model)


def _skipped(like: Outcome, line: int, cause: str) -> Outcome:
    return Outcome(*like[:2], line, "", "", "", None, None, None, [(RowKey(SKIPPED, cause), None)])
