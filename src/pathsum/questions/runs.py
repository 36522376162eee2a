"""The same questions over a file of prompts: in this process or on a cluster, and resumably."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from pathsum.asking import arguments
from pathsum.asking.answers import sides_of
from pathsum.asking.arguments import is_chat
from pathsum.asking.dictionaries import notes_on, stored_as
from pathsum.asking.rows import Many
from pathsum.edits.replacements import MEANS
from pathsum.errors import PathsumError, check_count
from pathsum.grammar.parser import parse
from pathsum.many import resuming
from pathsum.many.batches import usable_cases
from pathsum.many.prompts import Prompts
from pathsum.many.question import (
    MeanOptions,
    Question,
    takes_options,
)
from pathsum.many.run_format import (
    ARRAYS,
    NARROWED,
    Outcome,
    Setting,
    not_a_run,
)
from pathsum.many.run_tables import SUFFIXES, FinishedRun
from pathsum.many.store import SUFFIX, PartialRun, Store, storing
from pathsum.many.workers import ModelId
from pathsum.model import loading
from pathsum.model.fingerprint import fingerprint
from pathsum.model.loading import Loaded
from pathsum.paths.listed import can_stand, is_path
from pathsum.paths.search import MOST_PATHS
from pathsum.paths.splits import MEMBER_KEYS, parse_keys
from pathsum.progress import track
from pathsum.questions.about import no_prompts
from pathsum.questions.chunks import Chunks
from pathsum.questions.jobs import Job, job_of, read_for
from pathsum.questions.means import Means, means_of
from pathsum.questions.outcomes import Breakdown
from pathsum.questions.two_runs import edit_facts

# Stored runs depend on this. A stopped one knows its chunks by their numbers.
_CHUNK = 64
# A batch has prompts from one chunk. In a larger chunk, more are of about one length.
_UNSTORED_CHUNK = 512
_MOST_NEURONS, _MOST_MEAN_PATHS = 100_000, 1000
_STORED_OPTIONS = ("target", "versus", "contrast", "at", "mlp", "raw", "bos", "chat")


@takes_options
def run(
    model: Loaded,
    prompts: Many,
    *,
    by: str | None = None,
    sums: Sequence[str] = (),
    top: int | None = None,
    mean_top: int | None = None,
    matching: str | None = None,
    query: str | None = None,
    key: str | None = None,
    source: int | str | None = None,
    output: str | os.PathLike[str] | None = None,
    revisions: Sequence[str] = (),
    client: Any = None,
    **options: Unpack[MeanOptions],
) -> Means:
    """Expand many prompts, and give means with confidence intervals. The default is by head.

    Arguments that are not listed are as in `expand`, and apply to each row in place of its own.

    Args:
        prompts: A file's name, a data frame, or a list of texts or of dicts with prompt, target,
            versus and contrast.
        by: One or two keys to split by, as in `Expansion.split`.
        sums: Patterns to sum. They may use named positions, as in "input@target > ...".
        top: Find this many of each prompt's largest paths, and list those that recur.
        mean_top: List this many `mean_paths`, whose means over all prompts are largest. They are
            sought among as many of each prompt's own largest.
        output: A .parquet or .csv file for every prompt's rows. A stopped run resumes from it.
        revisions: Run each of these revisions of the model in turn.
        client: A Dask client, or a scheduler's address.
        pairs: Expand the difference between each prompt and its own contrast, which is the default
            if the rows have any. False makes a frozen run of each.
        contrast: One contrast for all prompts.
        blank: Or else expand each prompt against itself with this blanked, as in `expand`.
        edit: Or else each prompt's edited run against its plain one. Any contrasts then give the
            replacements, and a mean is over all rows.
        contrast_model: Or else each prompt in this model against another, as in `expand`.
        matching: Keep the split and the largest paths to this pattern.
        query: Explain this head's attention instead, by the paths into its query.
        key: Or by the paths into its keys.
        source: What that head looks at, such as "@target". The default is each prompt's strongest.
        columns: What the columns mean, as in {"prompt": "sentence", "target": "good"}.
        multi_token: Count answers of several tokens as a "whole", or by the "first" token at which
            the target and the versus part.
        layer: The logit lens, as in `expand`. The target may also be a neuron or a feature.
        dictionary: As in `expand`. The paths from each one's error are summed too.
    """
    sums, revisions = _each_once(sums), _each_once(revisions)
    for pattern in sums if matching is None else (*sums, matching):
        parse(pattern)
    if top is not None:
        check_count("top", top, MOST_PATHS)
    if mean_top is not None:
        check_count("mean_top", mean_top, _MOST_MEAN_PATHS)
    splits = by is not None or not (sums or top or mean_top)
    keys = parse_keys([by or "head"], matching) if splits else ()
    _check_storable(model, keys)
    model, job = job_of(model, Question(**options))
    job, read = read_for(model, _on_attention(model, job, query, key, source), prompts, keys)
    if not read.questions:
        raise no_prompts(read.skipped)
    if (client is not None or revisions) and not all(each.origin for each in model.both):
        raise PathsumError("A cluster or revisions need a model that was loaded by name or folder.")
    if revisions and job.edit and job.edit.ablation.kind in MEANS:
        raise PathsumError(
            "Means are of one set of weights. Give another `ablation=`, or one revision."
        )
    named = job.site and any(place.dictionary for place in job.site.places)
    if revisions and (job.dictionaries or named):
        raise PathsumError("A dictionary is for one set of weights. Give it, or several revisions.")
    file = None if output is None else Path(output)
    breakdown = Breakdown(keys, sums, top, matching, mean_top, _lacking(model, read, job, sums))
    return _means(model, read, job, breakdown, revisions, file, client)


def open_run(path: str | os.PathLike[str]) -> Means:
    """The means of a run that `Model.run` stored, with its `options` and whether it is `finished`.

    Args:
        path: The .parquet or .csv file. Or the folder OUTPUT.partial of a run that has stopped or is
            still going, for the prompts that are done so far.
    """
    if not isinstance(path, str | os.PathLike):
        raise PathsumError(f"A stored run is opened by its path, not by a {type(path).__name__}.")
    place = Path(path)
    if os.path.isdir(place):
        return _unfinished(PartialRun(place))
    if not os.path.isfile(place):
        if os.path.isdir(f"{place}{SUFFIX}"):
            raise PathsumError(
                f"The run of {place} has not finished. Its own command resumes it. For the prompts "
                f"that are done so far, open {place}{SUFFIX}."
            )
        raise PathsumError(f"There is no file {place}. Give the output of a run.")
    if place.suffix.lower() not in SUFFIXES:
        raise PathsumError(f"{place} is not a stored run, which ends in {' or '.join(SUFFIXES)}.")
    run = FinishedRun(place)
    notes = [] if run.numbered else [resuming.unchecked_rows(place, prompts_known=False)]
    result = means_of(run.setting, run.outcomes(), notes)
    result.finished, result.options = True, run.setting.options
    return result


def _unfinished(folder: PartialRun) -> Means:
    setting, chunks = folder.read(), folder.chunks()
    notes = [] if folder.checked else [resuming.unchecked_rows(folder.path, prompts_known=True)]

    def outcomes() -> Iterator[Outcome]:
        usable = False
        for chunk in chunks:
            for outcome in folder.load(chunk) or ():
                if outcome.revision not in setting.options["revisions"]:
                    raise not_a_run(folder.path, f"chunk {chunk} is from another run")
                usable = usable or outcome.total is not None
                yield outcome
        if not usable:
            raise PathsumError(
                f"{folder.path} has no prompt's results yet. Let its run go on first."
            )

    result = means_of(setting, outcomes(), notes)
    result.finished, result.options = False, setting.options
    return result


def _lacking(model: Loaded, prompts: Prompts, job: Job, sums: Sequence[str]) -> tuple[str, ...]:
    """A path that some prompts lack counts as zero there, as it does among the mean paths."""
    if not (paths := list(filter(is_path, sums))):
        return ()
    cases = usable_cases(prompts.questions, partial(job.case, model), [])
    return tuple(name for name in paths if len({can_stand(name, case) for case in cases}) > 1)


def _each_once(texts: str | Sequence[str]) -> tuple[str, ...]:
    return (texts,) if isinstance(texts, str) else tuple(dict.fromkeys(texts))


def _on_attention(
    model: Loaded, job: Job, query: str | None, key: str | None, source: int | str | None
) -> Job:
    """The job with a head's attention as its target, if a head is named."""
    head = key if query is None else query
    if (query is not None and key is not None) or (source is not None and head is None):
        raise PathsumError("Give one of `query=` and `key=`. A source goes with either.")
    if head is None:
        return job
    if job.unit or job.question.layer is not None:
        raise PathsumError(
            "A head's attention is the target, so it takes no other, and no `layer=`."
        )
    if job.question.measured != "logit":
        raise PathsumError("A head's attention has no metric. Leave out `metric=`.")
    head, source = str(arguments.head(model, head)), arguments.plain(source)
    return (
        replace(job, query=head, source=source) if query else replace(job, key=head, source=source)
    )


def _check_storable(model: Loaded, keys: tuple[str, ...]) -> None:
    """A run keeps a row for each neuron of each prompt."""
    if "neuron" not in keys:
        return
    count = sum(model.weights.neuron_counts().values())
    if len(keys) > 1 or count > _MOST_NEURONS:
        raise PathsumError(
            f"A run splits by neuron alone, and for at most {_MOST_NEURONS:,} of them. This model has "
            f"{count:,}. `neurons` ranks any number over a file of pairs, with their positions."
        )


def _means(
    model: Loaded,
    prompts: Prompts,
    job: Job,
    breakdown: Breakdown,
    revisions: Sequence[str],
    output: Path | None,
    client: Any,
) -> Means:
    in_memory = (model.name, None, "", str(model.weights.dtype))
    name, own_revision, device, dtype = model.origin or in_memory
    names = list(revisions) or [own_revision or ""]
    options = _stored_options(model, prompts, job, breakdown)
    prompts.unequal_pairs = bool(output) and _has_unequal_pairs(model, prompts, job)
    options |= {"prompts": prompts.digest, "revisions": names, "dtype": dtype}
    options |= _arrays(prompts)
    options["weights"] = None if revisions else model.fingerprint
    own = None
    if not revisions and (output or client is not None):
        own = fingerprint(model)
        options["fingerprint"] = own._asdict()
    other = ModelId.of_other(model) if revisions or output or client is not None else None
    if other and other.fingerprint:
        options["contrast_fingerprint"] = other.fingerprint._asdict()
    in_edit = dict.fromkeys(place.dictionary for place in job.site.places) if job.site else ()
    if output and (dictionaries := [*job.dictionaries, *filter(None, in_edit)]):
        options["dictionaries"] = list(map(stored_as, dictionaries))
    notes = [*model.notes, *prompts.notes, *_notes_on_dictionaries(model, prompts, job)]
    labels = {each.layer: each.labels for each in job.dictionaries}
    with storing(output, model.name, options) if output else nullcontext() as store:
        models = [ModelId((name, one or None, device, dtype), own, other=other) for one in names]
        if revisions:
            models = [
                _pinned(model, one, store, notes) for one in track(models, "Finding revisions")
            ]
        chunk = _chunk_size(breakdown, alone=store is None and client is None)
        outcomes = Chunks(model, prompts, job, breakdown, models, notes, chunk).outcomes(
            store, client
        )
        with closing(outcomes):
            return means_of(Setting(model.name, options), outcomes, notes, labels)


def _stored_options(
    model: Loaded, prompts: Prompts, job: Job, breakdown: Breakdown
) -> dict[str, Any]:
    """A stored run is known by these, so each way to ask for the same thing gives the same."""
    question, vocabulary = job.question, model.vocabulary
    asked = {key: arguments.plain(getattr(question, key)) for key in _STORED_OPTIONS}
    if question.target is not None or question.versus is not None:
        asked |= _stored_sides(model, question)
    texts = (
        text for row in map(question.of, prompts.questions) for text in (row.prompt, row.contrast)
    )
    plain_text = any(isinstance(text, str) for text in texts) and not is_chat(question.chat)
    if plain_text and vocabulary.bos is not None and not vocabulary.adds_bos:
        asked["bos"] = False
    # A run that uses none of these is stored without them, so that those already stored still match.
    if job.has_contrasts:
        asked |= {"pairs": question.pairs, "blank": question.blank}
    if job.contrasted(model) or question.measured != "logit":
        asked["metric"] = question.measured
    more = {
        "matching": breakdown.matching,
        "query": job.query,
        "key": job.key,
        "source": job.source,
        "layer": question.layer,
        "noise": question.noise and [question.noise, question.seed or 0],
        "mean_top": breakdown.mean_top,
        "lacking": breakdown.lacking or None,
        NARROWED: sorted(map(str, job.narrowed)) or None,
        "unit": job.unit and str(job.unit),
        "edit": job.edit and edit_facts(job.edit),
        "contrast_model": model.other and model.other.name,
    }
    asked |= {option: value for option, value in more.items() if value is not None}
    # A prompt that lacks a typed middle is skipped. Runs stored without this counted it as zero.
    typed = [breakdown.sums, *map(asked.get, ("matching", "blank", "edit"))]
    if ".middle" in str(typed):
        asked["needs_middle"] = True
    return asked | {"by": breakdown.by, "sums": breakdown.sums, "top": breakdown.top}


def _stored_sides(model: Loaded, question: Question) -> dict[str, Any]:
    """As ids, with a list for an answer of several. With `multi_token`, format 2 has them as given."""
    if arguments.is_direction(question.target):
        return {}
    sides = sides_of(model, question)
    target, versus = ([ids if ids[1:] else ids[0] for ids in side] for side in sides[:2])
    if sides.weights:
        return {"target": dict(zip(map(str, target), sides.weights, strict=True))}
    if question.multi_token:
        target, versus = (
            [] if side is None else arguments.plain(arguments.listed_tokens(side))
            for side in (question.target, question.versus)
        )
    return {"target": target or None, "versus": versus or None}


def _has_unequal_pairs(model: Loaded, prompts: Prompts, job: Job) -> bool:
    if not job.question.pairs:
        return False
    for row in prompts.questions:
        with suppress(PathsumError):
            if job.case(model, row).slots:
                return True
    return False


def _chunk_size(breakdown: Breakdown, *, alone: bool) -> int:
    """A chunk's rows are all held at once, and some splits have thousands for each prompt."""
    many_rows = any(key in (*MEMBER_KEYS, "path", "token") for key in breakdown.by)
    return _UNSTORED_CHUNK if alone and not many_rows else _CHUNK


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


def _pinned(model: Loaded, wanted: ModelId, store: Store | None, notes: list[str]) -> ModelId:
    """A revision is known by its commit, which takes no weights to find."""
    if wanted.origin == model.origin:
        return wanted._replace(commit=model.revision)
    try:
        return wanted._replace(commit=loading.load(*wanted.origin, download_weights=False).revision)
    except PathsumError as error:
        if not (store and store.finished):
            raise
        notes.append(f"Revision {wanted.revision} may have moved since it was stored. {error}")
        return wanted
