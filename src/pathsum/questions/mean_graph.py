"""The mean graph of many prompts. One pass over them chooses the nodes, and another joins them.

Groups that a path could enter twice take a third.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Unpack

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.asking.rows import Many
from pathsum.budget import Cost
from pathsum.dictionaries.fit import check_fit
from pathsum.draw.blocks import Cell, TextBlock, note
from pathsum.draw.diagram import TokenLine
from pathsum.errors import PathsumError
from pathsum.linear.run import LinearRun
from pathsum.many.means import dominance, interval_of
from pathsum.many.question import (
    MeanOptions,
    Question,
    takes_options,
)
from pathsum.model.cases import ANSWER, ONLY, Aligned, Case
from pathsum.model.forward import cost_of_passes
from pathsum.model.loading import Loaded
from pathsum.paths.edges import WAYS
from pathsum.paths.sets import PathSet
from pathsum.paths.through import Covectors
from pathsum.progress import announce
from pathsum.questions.about import (
    AboutMeanPaths,
    AboutModel,
    First,
    length_of,
    no_prompts,
    skips_of,
)
from pathsum.questions.flows import Flows, GraphPlace, NodeSizes, aligned_positions, covectors_of
from pathsum.questions.graph import INSIDE, OUTSIDE, AboutGraph, add_tests, check_sizes, chosen
from pathsum.questions.graph_nodes import NodeRow, Pooled
from pathsum.questions.graph_words import EMBEDDINGS
from pathsum.questions.groups import GroupsLike, groups_of
from pathsum.questions.jobs import Job, contrast_text, job_of, read_for, sides_as_read
from pathsum.questions.table_parts import interval_text
from pathsum.questions.tested import Test, check_testable
from pathsum.questions.words import metric_name, prompt_text
from pathsum.text import plural

# For each token, in forward passes: two runs and a pass back, twice over, and two passes forwards.
_PASSES = 8


class PromptTotals(NamedTuple):
    """What the prompts of a mean have in common, and each one's line and totals."""

    case: Case
    first: First
    contrast: str | None
    lines: list[int]
    totals: Float[Tensor, "prompt"]
    constants: Float[Tensor, "prompt"]
    errors: Float[Tensor, "prompt"]
    lengths: Float[Tensor, "prompt"]
    skipped: list[tuple[int, str]]


class MeanGraph(AboutGraph, AboutMeanPaths[NodeRow]):
    def __init__(
        self, model: Loaded, measured: PromptTotals, pooled: Pooled, notes: Sequence[str]
    ) -> None:
        flows = pooled.flows
        AboutModel.__init__(self, model, (), notes)
        self.mlp, self.metric = measured.case.view, metric_name(measured.case.metric)
        self.prompts, self.first = len(measured.lines), measured.first
        self._noise = measured.case.noise and measured.case.noise.times
        self.contrast = self._contrast_text = measured.contrast
        self._difference = flows.difference
        self.edit, self.contrast_model = flows.difference
        self.length = (
            float(measured.lengths.mean()) if measured.case.contrast and not self.edit else None
        )
        self.total = float(measured.totals.mean())
        self.interval = interval_of(measured.totals, flows.contents)
        self.constant = float(measured.constants.mean())
        self.error = max(measured.errors.tolist(), key=abs)
        self._take_rows(pooled)
        self.inside_interval = interval_of(
            measured.totals.new_tensor(flows.insides), flows.contents
        )
        self.rest = self.total - self.constant - self.inside
        self.skipped = skips_of(measured.skipped)
        totals = list(zip(measured.lines, measured.totals.tolist(), strict=True))
        self.notes += dominance(totals, "total")

    def _blocks(self) -> Iterator[TextBlock]:
        yield from self._preamble()
        yield from self._length_line()
        footer: list[list[Cell]] = [
            [self.inside, INSIDE, interval_text(self.inside_interval)],
            [self.rest, f"rest: {OUTSIDE}"],
            *self._totals("the prompts"),
        ]
        yield from self._body(footer, many=self.prompts > 1)
        yield note(
            f"{self._exactness()} The nodes were chosen on the same "
            "prompts. A position is known by its name, or else counts from the end."
        )
        yield from self._note_lines()

    def _picture_rows(self) -> list[TokenLine]:
        lines = []
        for facts in self.positions:
            position, word, example = facts["position"], facts["word"], facts["example"]
            remark = f"e.g. {example}" if example and not word else None
            apart = str(position).removesuffix(ONLY) == ANSWER.name
            lines.append(TokenLine(position, word, remark, apart=apart))
        return lines

    def _change_at(self, position: GraphPlace) -> str:
        return EMBEDDINGS if self.contrast_model else "the contrasts have other tokens"


@takes_options
def graph(
    model: Loaded,
    prompts: Many,
    *,
    top: int = 20,
    neurons: int = 0,
    groups: GroupsLike = None,
    test: bool = False,
    **options: Unpack[MeanOptions],
) -> MeanGraph:
    """The mean of many prompts' graphs, with confidence intervals.

    `top`, `neurons`, `groups` and `test` are as in `Expansion.graph`, and the other arguments are as
    in `run`. Positions are matched across prompts by their names, or else counted from the end.
    """
    check_sizes(top, neurons)
    model, job = job_of(model, Question(**options))
    check_testable(test, edited=bool(job.site), attending=False)
    job, read = read_for(model, job, prompts)
    cases = job.named_cases(model, read.questions, read.skipped)
    if not cases:
        raise no_prompts(read.skipped)
    check_fit(model, job.dictionaries, cases[0].unanswered().ids)
    given = groups_of(groups, model.weights, job.dictionaries, cases[0], aligned_positions)
    _check_cost(model, cases, 2 * top + neurons, job)
    batches = job.batches(model, cases, read.skipped)

    def both_ways(model: Loaded, cases: Sequence[Case]) -> tuple[PathSet, Covectors]:
        paths = PathSet(job.run(model, cases))
        return paths, covectors_of(paths, neurons)

    def runs(description: str) -> Iterator[tuple[PathSet, Covectors]]:
        yield from batches.each(description, both_ways)
        if not batches.cases:
            raise no_prompts(read.skipped)

    sizes = NodeSizes(aligned_positions)
    for _, covectors in runs("Choosing nodes"):
        sizes.add(covectors)
    flows = Flows(chosen(sizes, top, neurons, given), aligned_positions)
    lines, found = list[int](), []
    for paths, covectors in runs("Summing edges"):
        run, target = paths.run, paths.run.target
        flows.add(covectors)
        if not lines:
            first, contrast = _as_read(run)
            read.notes += [note for code in run.codes for note in code.notes]
        lines += [case.line for case in run.cases]
        found.append(torch.stack([target.totals, target.constants, paths.errors, length_of(run)]))
    totals, constants, errors, lengths = torch.cat(found, 1)
    case = batches.cases[0]
    measured = PromptTotals(
        case, first, contrast, lines, totals, constants, errors, lengths, read.skipped
    )
    pooled = Pooled(flows, given, Aligned)

    def repeated(model: Loaded, cases: Sequence[Case]) -> list[Tensor]:
        return pooled.sums_of_repeated(PathSet(job.run(model, cases)))

    if pooled.repeated:
        sums = list(batches.each("Summing groups", repeated))
        if len(batches.cases) < len(lines):  # The edges already hold that prompt.
            raise PathsumError(f"The groups cannot be summed. {read.skipped[-1][1]}")
        pooled.count_once(sums)
    result = MeanGraph(model, measured, pooled, read.notes)
    if test:
        add_tests(result, Test(model, batches.cases, job.dictionaries, job.unit))
    return result


def _check_cost(model: Loaded, cases: Sequence[Case], nodes: int, job: Job) -> None:
    memory = job.run_bytes(model, max(cases, key=lambda case: case.size))
    weights, work = model.weights, f"A graph of {plural(len(cases), 'prompt')}"
    rows = sum(_PASSES * case.size + nodes for case in cases)
    announce(work, cost_of_passes(weights, rows).seconds)
    # Each prompt's edges are kept in float64, for the intervals of groups, and copied twice.
    edges = 3 * 8 * len(cases) * nodes**2 * len(WAYS)
    Cost(0, edges, torch.device("cpu")).check(work, "Use fewer prompts, or a lower `top=`.")
    Cost(0, memory, weights.device).check(work, "Shorten the prompts.")


def _as_read(run: LinearRun) -> tuple[First, str | None]:
    """The run's first prompt, and its contrast."""
    case, (target, versus) = run.case, sides_as_read(run, 0)
    own = slice(case.has_bos, case.length)
    prompt = prompt_text(run.model, case.ids[own])
    first = First(line=case.line, prompt=prompt, target=target, versus=versus)
    return first, contrast_text(run, 0)
