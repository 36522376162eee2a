"""The same questions over a file of prompts: in this process or on a cluster, and resumably."""

import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from pathsum.api import arguments
from pathsum.api.cases import Asking, labels
from pathsum.circuits.batches import Batch, Case, batches
from pathsum.datasets import cluster
from pathsum.datasets.prompts import Example, Prompts
from pathsum.datasets.store import SKIPPED, Outcome, Store
from pathsum.errors import PathsumError
from pathsum.frozen.run import freeze
from pathsum.model import loading
from pathsum.model.loading import Loaded
from pathsum.paths import meaning
from pathsum.progress import track
from pathsum.report import largest
from pathsum.report.families import sum_result
from pathsum.report.result import Result
from pathsum.report.runs import REST, SPLIT, SUM, TOP, Tally, no_prompts, revisions_result
from pathsum.report.splits import split_result
from pathsum.report.subject import Subject, about
from pathsum.report.terms import terms_result

CHUNK = 64
_ROWS = 1024
_LOADING = threading.Lock()
_NAMED_POSITION = re.compile(r""""(?:\\.|[^"\\])*"|@([A-Za-z_]\w*)""")


@dataclass(frozen=True)
class Questions:
    asking: Asking
    by: tuple[str, ...]
    sums: tuple[str, ...]
    top: int | None
    mlp: str


@dataclass(frozen=True)
class Job:
    """One chunk of prompts on one revision: all that a worker needs."""

    model: tuple[str, str | None, str, str]  # name, revision, device, dtype
    questions: Questions
    examples: Sequence[Example]


def run(
    model: Loaded,
    prompts: Prompts,
    questions: Questions,
    revisions: Sequence[str],
    output: Path | None,
    client: Any,
) -> Result:
    if not prompts.examples:
        raise no_prompts(prompts.skipped)
    if (client is not None or revisions) and model.origin is None:
        raise PathsumError("A cluster or revisions need a model that was loaded by name or folder.")
    in_memory = (model.name, None, "", str(model.weights.dtype))
    name, own_revision, device, dtype = model.origin or in_memory
    names = list(revisions) or [own_revision or ""]
    chunks = [prompts.examples[n : n + CHUNK] for n in range(0, len(prompts.examples), CHUNK)]
    jobs = [
        Job((name, r or None, device, dtype), questions, some) for r in names for some in chunks
    ]
    options: dict[str, Any] = asdict(questions) | {
        "prompts": prompts.digest,
        "revisions": names,
        "dtype": dtype,
    }
    options |= {"weights": model.fingerprint if not revisions else None, **options.pop("asking")}
    store = Store(output, model.name, options) if output else None
    tallies = {revision: Tally() for revision in names}
    for outcome in _outcomes(model, jobs, prompts, store, client, len(chunks)):
        tallies[outcome.revision].add(outcome)
    if store and not store.finished:
        if all(tally.first for tally in tallies.values()):
            store.finish(len(jobs))
        else:
            store.discard()
    facts = about(model, prompts.notes) | {"mlp": questions.mlp, "by": list(questions.by)}
    results = [tally.result(facts) for tally in tallies.values()]
    return revisions_result(names, results) if len(names) > 1 else results[0]


def with_positions(pattern: str, places: dict[str, int] | None) -> str:
    """The pattern with each named position as its number. With no places, any number will do."""

    def number(match: re.Match[str]) -> str:
        if match[1] and places is not None and match[1].lower() not in places:
            raise PathsumError(f"It has no position named {match[1]}. Add a column at_{match[1]}.")
        return f"@{places[match[1].lower()] if places else 0}" if match[1] else match[0]

    return _NAMED_POSITION.sub(number, pattern)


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


@lru_cache(maxsize=1)
def _load(name: str, revision: str | None, device: str, dtype: str) -> Loaded:
    return loading.load(name, revision, device, dtype)


def _work(job: Job, model: Loaded | None = None) -> list[Outcome]:
    if model is None or model.origin not in (None, job.model):
        with _LOADING:  # A worker's threads share one copy.
            model = _load(*job.model)
    blank = Outcome(job.model[1] or "", model.revision or "", 0, "", "", "", None, None, None, [])
    outcomes, cases, examples = [], [], {example.line: example for example in job.examples}
    for example in job.examples:
        try:
            cases.append(job.questions.asking.case(model, example))
        except PathsumError as error:
            outcomes.append(_skipped(blank, example.line, str(error)))
    for batch in batches(model.weights, model.vocabulary.size, cases, _ROWS):
        outcomes += _answer(model, batch, job.questions, examples, blank)
    return outcomes


def _answer(
    model: Loaded, batch: Batch, questions: Questions, examples: dict[int, Example], blank: Outcome
) -> Iterator[Outcome]:
    plain = (questions.by, questions.sums, questions.top) == (("head",), (), None)
    writers = batch.last_writers(questions.mlp) if plain else None
    table = {str(unit): values.tolist() for unit, values in (writers or {}).items()}
    totals, constants = batch.totals.tolist(), batch.constants.tolist()
    for index, case in enumerate(batch.cases):
        example, error = examples[case.line], None
        try:
            if writers:
                rows = [(SPLIT, name, values[index]) for name, values in table.items()]
                rows.append(
                    (REST, REST, totals[index] - constants[index] - sum(row[2] for row in rows))
                )
            # The error costs a pass through the frozen stages, so one prompt a batch has it checked.
            if not writers or not index:
                subject = _subject(model, batch, index, questions.mlp)
                error = totals[index] - constants[index] - subject.all_paths
            if not writers:
                rows = list(_rows(subject, questions, _places(case, example)))
        except PathsumError as refusal:
            yield _skipped(blank, case.line, str(refusal))
            continue
        text = example.prompt if isinstance(example.prompt, str) else "".join(case.tokens)
        sides = labels(model, batch.targets[index]), labels(model, case.versus)
        yield Outcome(
            *blank[:2], case.line, text, *sides, totals[index], constants[index], error, rows
        )


def _subject(model: Loaded, batch: Batch, index: int, view: str) -> Subject:
    case, trace = batch.cases[index], batch.pick(batch.trace, index)
    aim = arguments.logit_aim(
        model, case.position, [*batch.targets[index]], [*case.versus], case.raw
    )
    return Subject(
        model, case.ids, case.position, aim, freeze(trace, case.tokens, view, aim.on(trace)), ()
    )


def _rows(
    subject: Subject, questions: Questions, places: dict[str, int]
) -> Iterator[tuple[str, str, float]]:
    aligned = partial(_aligned, places=places, length=len(subject.ids))
    results = []
    if questions.by:
        by_path = questions.by == ("path",)
        results.append(
            terms_result(subject, None, None)
            if by_path
            else split_result(subject, questions.by, None, None)
        )
        yield from ((SPLIT, aligned(row.name), row.value) for row in results[-1])
    if questions.sums:
        patterns = [subject.matching(with_positions(text, places)) for text in questions.sums]
        results.append(sum_result(subject, patterns))
        yield from (
            (SUM, text, row.value) for text, row in zip(questions.sums, results[-1], strict=True)
        )
    if questions.top:
        results.append(largest.top(subject, questions.top, None, None))
        yield from ((TOP, aligned(row.name), row.value) for row in results[-1])
    if results[0].rest is not None:
        yield REST, REST, results[0].rest


def _places(case: Case, example: Example) -> dict[str, int]:
    """The file's own named positions, then where the target and versus stand in the prompt."""
    places = {}
    for name, where in example.places.items():
        if re.fullmatch(r"\s*-?[0-9]{1,9}\s*", where):
            places[name] = meaning.position_index(int(where), len(case.ids))
        else:
            token = where if where in case.tokens else " " + where.strip()
            places[name] = min(meaning.positions(token, case.tokens))
    for name, tokens in (("target", case.target), ("versus", case.versus)):
        found = [position for position, token in enumerate(case.ids) if (token,) == tokens]
        for count, position in enumerate(found, 1):
            places.setdefault(name + str(count) * (count > 1), position)
    return places


def _aligned(name: str, places: dict[str, int], length: int) -> str:
    """Positions by name where they have one, and else from the end. Position 0 stays itself."""
    named = {0: "0", **{position: place for place, position in reversed(places.items())}}
    return re.sub(r"@(\d+)", lambda m: f"@{named.get(int(m[1]), int(m[1]) - length)}", name)


def _skipped(like: Outcome, line: int, cause: str) -> Outcome:
    return Outcome(*like[:2], line, "", "", "", None, None, None, [(SKIPPED, cause, None)])
