"""The mean graph of many prompts. One pass over them chooses the nodes, and another joins them."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from pathsum.api.arguments import Blank, Prompt, TargetLike, Tokens
from pathsum.api.cases import linear_run
from pathsum.api.groups import GroupsLike, check_sizes, groups_of
from pathsum.api.jobs import Job, aimed, job_of, read_for, sides_as_read
from pathsum.api.reading import Many
from pathsum.budget import Cost
from pathsum.dictionaries.fit import check_fit
from pathsum.errors import PathsumError
from pathsum.linear.run import LinearRun
from pathsum.many.columns import Columns
from pathsum.many.prompts import Prompts
from pathsum.many.question import Question
from pathsum.model.cases import Case, batches
from pathsum.model.chat import Chat
from pathsum.model.forward import cost_of_passes
from pathsum.model.loading import Loaded
from pathsum.paths.edges import WAYS
from pathsum.paths.sets import PathSet
from pathsum.progress import announce, track
from pathsum.questions.about import First, no_prompts, prompt_text
from pathsum.questions.flows import Flows, NodeSizes, aligned_positions, covectors_of
from pathsum.questions.graph import MeanGraph, PromptTotals, chosen
from pathsum.text import plural

_ROWS = 512
# For each token, in forward passes: two runs and a pass back, twice over, and two passes forwards.
_PASSES = 8


class MeanGraphs:
    """A part of `Model`."""

    _loaded: Loaded

    def graph(
        self,
        prompts: Many,
        *,
        top: int = 20,
        neurons: int = 0,
        groups: GroupsLike = None,
        target: TargetLike | None = None,
        versus: Tokens | None = None,
        at: int | str = -1,
        mlp: str = "carry",
        raw: bool = False,
        bos: bool = True,
        chat: Chat = False,
        layer: int | None = None,
        pairs: bool | None = None,
        contrast: Prompt | None = None,
        blank: Blank | None = None,
        metric: str | None = None,
        dictionary: Any = None,
        columns: Columns | None = None,
        multi_token: str | None = None,
    ) -> MeanGraph:
        """The mean of many prompts' graphs, with confidence intervals.

        `top`, `neurons` and `groups` are as in `Expansion.graph`, and the other arguments are as in
        `run`. Positions are matched across prompts by their names, or else counted from the end.
        """
        check_sizes(top, neurons)
        model = self._loaded
        question = Question(
            None,
            target,
            versus,
            contrast,
            at=at,
            mlp=mlp,
            raw=raw,
            bos=bos,
            chat=chat,
            layer=layer,
            blank=blank,
            metric=metric,
        )
        job = job_of(model, question, dictionary)
        job, read = read_for(model, job, prompts, pairs, columns, multi_token)
        runs = _Runs(model, read, job)
        given = groups_of(groups, model.weights, job.dictionaries, runs.cases[0], aligned_positions)
        runs.check_cost(2 * top + neurons)
        sizes = NodeSizes(aligned_positions)
        for run in runs.each("Choosing nodes"):
            sizes.add(covectors_of(PathSet(run), neurons))
        flows = Flows(chosen(sizes, top, neurons, given), aligned_positions)
        return MeanGraph(model, runs.measure(flows, neurons), flows, given, runs.notes)


class _Runs:
    """The rows that can be used, as linear runs of a batch each."""

    def __init__(self, model: Loaded, read: Prompts, job: Job) -> None:
        self.model, self.job = model, job
        self.notes, self.skipped = list(read.notes), list(read.skipped)
        self.cases: list[Case] = []
        for row in read.questions:
            try:
                self.cases.append(job.case(model, row))
            except PathsumError as error:
                self.skipped.append((row.line, str(error)))
        if not self.cases:
            raise no_prompts(self.skipped)
        check_fit(model, job.dictionaries, self.cases[0].unanswered().ids)

    def check_cost(self, nodes: int) -> None:
        weights, job = self.model.weights, f"A graph of {plural(len(self.cases), 'prompt')}"
        rows = sum(_PASSES * len(case.ids) + nodes for case in self.cases)
        announce(job, cost_of_passes(weights, rows).seconds)
        # Each prompt's edges are kept in float64, for the intervals of groups, and copied twice.
        edges = 3 * 8 * len(self.cases) * nodes**2 * len(WAYS)
        Cost(0, edges, torch.device("cpu")).check(job, "Use fewer prompts, or a lower `top=`.")
        longest = max(len(case.ids) for case in self.cases)
        Cost(0, 2 * weights.run_bytes(longest), weights.device).check(job, "Shorten the prompts.")

    def each(self, description: str) -> Iterator[LinearRun]:
        for batch in track(list(batches(self.cases, _ROWS)), description):
            yield from self._runs(batch)
        if not self.cases:
            raise no_prompts(self.skipped)

    def _runs(self, batch: Sequence[Case]) -> list[LinearRun]:
        """A batch that is refused is tried again one by one, and the rows at fault are dropped."""
        try:
            return [aimed(linear_run(self.model, batch), self.job)]
        except PathsumError as error:
            if len(batch) > 1:
                return [run for case in batch for run in self._runs([case])]
            self.cases.remove(batch[0])
            self.skipped.append((batch[0].line, str(error)))
            return []

    def measure(self, flows: Flows, neurons: int) -> PromptTotals:
        lines, found = list[int](), []
        for run in self.each("Summing edges"):
            paths, target = PathSet(run), run.target
            flows.add(covectors_of(paths, neurons), run.case.position)
            if not lines:
                first, contrast = _as_read(run)
                self.notes += [note for code in run.codes for note in code.notes]
            lines += [case.line for case in run.cases]
            found.append(torch.stack([target.totals, target.constants, paths.errors]))
        totals, constants, errors = torch.cat(found, 1)
        case = self.cases[0]
        return PromptTotals(case, first, contrast, lines, totals, constants, errors, self.skipped)


def _as_read(run: LinearRun) -> tuple[First, str | None]:
    """The run's first prompt, and its contrast."""
    case, (target, versus) = run.case, sides_as_read(run, 0)
    own = slice(case.has_bos, case.length)
    prompt = prompt_text(run.model, case.ids[own])
    first = First(line=case.line, prompt=prompt, target=target, versus=versus)
    return first, prompt_text(run.model, case.contrast[own]) if case.contrast else None
