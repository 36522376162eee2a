"""The same questions over a file of prompts: in this process or on a cluster, and resumably."""

import hashlib
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from pathsum.api import resuming, workers
from pathsum.api.cases import linear_run
from pathsum.api.chats import is_chat
from pathsum.api.dictionaries import notes_on, stored_as
from pathsum.api.jobs import Job, aimed, outcomes_of, skipped
from pathsum.api.opening import unchecked_rows
from pathsum.errors import PathsumError
from pathsum.many import cluster
from pathsum.many.prompts import Prompts
from pathsum.many.run_format import ARRAYS, Outcome, Setting
from pathsum.many.store import Store, storing
from pathsum.model import loading
from pathsum.model.fingerprint import fingerprint
from pathsum.model.loading import Loaded
from pathsum.paths.splits import MEMBER_KEYS
from pathsum.progress import track
from pathsum.questions.about import no_prompts
from pathsum.questions.means import Means, means_of

# Stored runs depend on this. A stopped one knows its chunks by their numbers.
CHUNK = 64
# A batch has prompts of one length from one chunk. Larger chunks fill batches where lengths vary.
_UNSTORED_CHUNK = 512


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
    if revisions and job.dictionaries:
        raise PathsumError("A dictionary is for one set of weights. Give it, or several revisions.")
    in_memory = (model.name, None, "", str(model.weights.dtype))
    name, own_revision, device, dtype = model.origin or in_memory
    names = list(revisions) or [own_revision or ""]
    options = job.options(model) | {"prompts": prompts.digest, "revisions": names, "dtype": dtype}
    options |= _arrays(prompts)
    options["weights"] = None if revisions else model.fingerprint
    own = None
    if not revisions and (output or client is not None):
        own = fingerprint(model)
        options["fingerprint"] = own._asdict()
    if output and job.dictionaries:
        options["dictionaries"] = list(map(stored_as, job.dictionaries))
    notes = [*model.notes, *prompts.notes, *_notes_on_dictionaries(model, prompts, job)]
    labels = {each.layer: each.labels for each in job.dictionaries}
    with storing(output, model.name, options) if output else nullcontext() as store:
        models = [workers.Wanted((name, one or None, device, dtype), own) for one in names]
        if revisions:
            models = [
                _pinned(model, one, store, notes) for one in track(models, "Finding revisions")
            ]
        chunk = _chunk_size(job, alone=store is None and client is None)
        outcomes = _Run(model, prompts, job, models, notes, chunk).outcomes(store, client)
        with closing(outcomes):
            return means_of(Setting(model.name, options), outcomes, notes, labels)


def _chunk_size(job: Job, *, alone: bool) -> int:
    """A chunk's rows are all held at once, and some splits have thousands for each prompt."""
    many_rows = any(key in (*MEMBER_KEYS, "path", "token") for key in job.by)
    return _UNSTORED_CHUNK if alone and not many_rows else CHUNK


def _notes_on_dictionaries(model: Loaded, prompts: Prompts, job: Job) -> list[str]:
    """From the first row that can be run."""
    if not job.dictionaries:
        return []
    for row in prompts.questions:
        try:
            case = job.case(model, row)
        except PathsumError:
            continue
        return notes_on(model, job.dictionaries, case)
    return []


def _arrays(prompts: Prompts) -> dict[str, str]:
    """The prompts' digest sees an array as it prints, which leaves out the middle of a long one."""
    texts = (text for row in prompts.questions for text in (row.prompt, row.contrast))
    digest, arrays = hashlib.sha256(), [text for text in texts if hasattr(text, "tolist")]
    for array in arrays:
        digest.update(ascii(array.tolist()).encode())
    return {ARRAYS: digest.hexdigest()[:16]} if arrays else {}


def _pinned(
    model: Loaded, wanted: workers.Wanted, store: Store | None, notes: list[str]
) -> workers.Wanted:
    """A revision is known by its commit, which takes no weights to find."""
    if wanted.origin == model.origin:
        return wanted._replace(commit=model.revision)
    try:
        return wanted._replace(commit=loading.load(*wanted.origin, download_weights=False).revision)
    except PathsumError as error:
        if not (store and store.finished):
            raise
        notes.append(f"Revision {wanted.origin[1]} may have moved since it was stored. {error}")
        return wanted


class _Run:
    """Each model's prompts, in numbered chunks. The first has the rows that could not be read."""

    def __init__(
        self,
        model: Loaded,
        prompts: Prompts,
        job: Job,
        models: list[workers.Wanted],
        notes: list[str],
        chunk: int,
    ) -> None:
        self.model, self.prompts, self.job, self.notes = model, prompts, job, notes
        self.fingerprint, self.chunk = models[0].fingerprint, chunk
        self.commits = {wanted.origin[1] or "": wanted.commit for wanted in models}
        starts = range(0, len(prompts.questions), chunk)
        self.jobs = [
            replace(job, rows=prompts.questions[start : start + chunk], model=wanted)
            for wanted in models
            for start in starts
        ]
        self.unread = dict.fromkeys(range(0, len(self.jobs), len(starts)), prompts.skipped)

    def outcomes(self, store: Store | None, client: Any) -> Generator[Outcome, None, None]:
        waiting = dict(enumerate(self.jobs))
        if store is None:
            yield from self._worked(waiting, None, client)
        elif store.finished:
            if not store.finished.numbered:
                self.notes.append(unchecked_rows(store.path, prompts_known=True))
            lines = (line for number in waiting for line in self._lines(number))
            whole = resuming.of_every_line(store.finished.outcomes(), lines, store.path)
            yield from self._of_this_model(whole, store)
            store.tidy()
        else:
            usable, saved = False, self._of_this_model(self._saved(waiting, store), store)
            for outcome in chain(saved, self._worked(waiting, store, client)):
                usable = usable or outcome.total is not None
                yield outcome
            if usable:
                store.finish(len(self.jobs))
            else:
                store.folder.clear()

    def _saved(self, waiting: dict[int, Job], store: Store) -> Iterator[Outcome]:
        """The chunks that are done, each of which is taken out of `waiting`."""
        for number in list(waiting):
            saved = store.load(number) or []
            if Counter((one.revision, one.line) for one in saved) == Counter(self._lines(number)):
                del waiting[number]
                yield from saved

    def _worked(
        self, waiting: dict[int, Job], store: Store | None, client: Any
    ) -> Iterator[Outcome]:
        with cluster.connected(client) as connection:
            done: Iterator[tuple[int, list[Outcome]]]
            if connection is None:
                done = ((number, _work(job, self.model)) for number, job in waiting.items())
            else:
                done = workers.spread(connection, _work, waiting.items())
            for number, outcomes in track(done, f"Chunks of {self.chunk} prompts", len(waiting)):
                outcomes += [skipped(outcomes[0], *skip) for skip in self.unread.get(number, ())]
                outcomes.sort(key=lambda outcome: outcome.line)
                if store:
                    store.save(number, outcomes)
                yield from outcomes
        if store and self.fingerprint and self.fingerprint != fingerprint(self.model):
            store.take_back()
            raise PathsumError(
                f"The weights of {self.model.name} changed while the run lasted, so what it did is "
                "not kept. Run it again, and leave them as they are until it ends."
            )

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
        run = linear_run(self.model, [self.job.case(self.model, rows[0])])
        return float(aimed(run, self.job).target.totals)

    def _lines(self, number: int) -> list[tuple[str, int]]:
        """The revision and line of each outcome of a chunk."""
        job = self.jobs[number]
        lines = [row.line for row in job.rows] + [line for line, _ in self.unread.get(number, ())]
        return [(job.model.origin[1] or "", line) for line in lines]


def _work(job: Job, model: Loaded | None = None) -> list[Outcome]:
    if model is None or model.origin not in (None, job.model.origin):
        model = workers.loaded(job.model)
    outcomes = outcomes_of(job, model)
    model.check_files()  # before these are stored
    return outcomes
