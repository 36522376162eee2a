"""Activations and covectors for many prompts, as one tensor."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Unpack

from jaxtyping import Float
from torch import Tensor

from pathsum.asking.rows import Many
from pathsum.budget import Cost
from pathsum.errors import PathsumError
from pathsum.many.batches import Batches
from pathsum.many.question import MeanOptions, Question, takes_options
from pathsum.model.cases import CHANGED, ONLY, Aligned, Case, Named, PartOf
from pathsum.model.forward import cost_of_passes
from pathsum.model.loading import Loaded
from pathsum.model.units import LOGITS
from pathsum.paths.sets import PathSet
from pathsum.progress import announce
from pathsum.questions.about import no_prompts
from pathsum.questions.jobs import Job, job_of, read_for
from pathsum.questions.tensors import Tensors, parse_tensor
from pathsum.text import plural


@takes_options
def activations(
    model: Loaded,
    prompts: Many,
    site: str,
    *,
    second_run: bool = False,
    **options: Unpack[MeanOptions],
) -> Float[Tensor, "prompt *shape"]:
    """`Expansion.activation` for every prompt, in their order, on the CPU. The rest is as in `run`.

    Args:
        site: With positions that have one size in every prompt, such as "R6@-1" or "M5@subject.last".
        second_run: Give those of each row's contrast, or of the other of any two runs.
    """
    question, (_, where) = Question(**options), parse_tensor(site)
    span = where.where if isinstance(where, PartOf) else where
    at_changes = span in (Named(CHANGED), Aligned(CHANGED + ONLY))
    uses_pairs = second_run or question.has_contrast or question.edit or at_changes
    if question.pairs is None and not (uses_pairs or question.blank is not None):
        question = replace(question, pairs=False)
    model, job = job_of(model, question)

    def read(tensors: Tensors) -> list[Tensor]:
        return tensors.activations(site, contrast=second_run)

    return _stacked(model, replace(job, reads_no_target=True), prompts, site, read)


@takes_options
def covectors(
    model: Loaded, prompts: Many, site: str, **options: Unpack[MeanOptions]
) -> Float[Tensor, "prompt *shape"]:
    """`Expansion.covector` for every prompt, each for its own target. Otherwise as `activations`."""
    model, job = job_of(model, Question(**options))
    return _stacked(model, job, prompts, site, lambda tensors: tensors.covectors(site))


def _stacked(
    model: Loaded, job: Job, prompts: Many, site: str, read: Callable[[Tensors], list[Tensor]]
) -> Tensor:
    job, rows = read_for(model, job, prompts, by=())
    cases = job.named_cases(model, rows.questions, rows.skipped)
    if not cases:
        raise no_prompts(rows.skipped)
    _check_whole(rows.skipped)
    if cases[1:] and {case.ids[: case.length] for case in cases} == {cases[0].ids[:1]}:
        raise PathsumError(
            "Every row's prompt is the same one token, as in a file of whole sentences. Name the "
            'column to run, as in `columns="prompt=sentence_good"`.'
        )

    def work(model: Loaded, some: Sequence[Case]) -> dict[int, Tensor]:
        found = read(Tensors(PathSet(job.run(model, some))))
        return {case.line: x.cpu() for case, x in zip(some, found, strict=True)}

    # One prompt first, so that a slip in the site's name is not taken for a fault of every row.
    first = work(model, cases[:1])[cases[0].line]
    job_name = f"{site} for {plural(len(cases), 'prompt')}"
    Cost(0, len(cases) * first.nbytes, first.device).check(
        job_name, "Name fewer layers or positions."
    )
    announce(job_name, cost_of_passes(model.weights, sum(case.size for case in cases)).seconds)
    stacked = first.new_empty(len(cases), *first.shape)
    places = {case.line: n for n, case in enumerate(cases)}
    stacked[0] = first
    batches = job.batches(model, cases[1:], rows.skipped)
    name, _ = parse_tensor(site)
    if name.ports == "A" or name.kind == LOGITS.kind:  # These take no padding, and much room.
        batches = Batches(model, cases[1:], 1, rows.skipped)
    for found in batches.each("Batches", work):
        _check_whole(rows.skipped)
        for line, x in found.items():
            if x.shape != first.shape:
                raise PathsumError(
                    f"{site} has the shape {list(first.shape)} on line {cases[0].line}, and "
                    f"{list(x.shape)} on line {line}. Name one position, as in @-1 or @subject.last."
                )
            stacked[places[line]] = x
    _check_whole(rows.skipped)
    return stacked


def _check_whole(skipped: Sequence[tuple[int, str]]) -> None:
    """A row that was left out would put every later one against the wrong label."""
    if skipped:
        line, cause = min(skipped)
        raise PathsumError(f"Every row must be used, and line {line} cannot be. {cause}")
