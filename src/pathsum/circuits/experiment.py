"""Interventions on any number of prompts, a batch at a time, in flat memory."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.budget import Cost, free_memory
from pathsum.circuits import edges, patching
from pathsum.circuits.costs import cost_of_passes
from pathsum.circuits.generation import generate
from pathsum.circuits.gradients import estimated_scores
from pathsum.circuits.graph import Graph
from pathsum.circuits.replacements import Ablation, Replaced, Replacement, Zeros, means_of
from pathsum.circuits.sites import Site
from pathsum.linearised.cases import Case, batches
from pathsum.linearised.metrics import uncapped_target
from pathsum.linearised.run import LinearRun, contrast, freeze
from pathsum.model.forward import HOLDS, record
from pathsum.model.loading import Loaded
from pathsum.progress import announce, track
from pathsum.text import plural

# Edges keep a vector for every sender and receiver at each position, so their batches are small.
_ROWS = 256
# How many times over those vectors, and each position's scores, are held at the peak.
_COPIES = 4

Done = TypeVar("Done")

# The final normed stream of a batch when only one circuit is kept, of edges or of neurons.
Keeping = Callable[["Batch", Tensor], Float[Tensor, "prompt pos d"]]


class Measured(NamedTuple):
    """Each prompt's target with only a circuit kept, and its KL divergence from the whole model."""

    targets: Float[Tensor, "prompt"]
    divergences: Float[Tensor, "prompt"]

    def on(self, prompts: list[int]) -> "Measured":
        return Measured(self.targets[prompts], self.divergences[prompts])


def check_room(model: Loaded, graph: Graph, cases: Sequence[Case], *, edges: bool) -> None:
    """Batches shrink to fit, down to one prompt."""
    weights, longest = model.weights, max(len(case.ids) for case in cases)
    memory = 3 * weights.run_bytes(longest)
    if edges:
        memory += longest * edge_bytes(model, graph)
    Cost(0, memory, weights.device).check(
        f"This experiment on {longest:,} tokens", "Use shorter prompts."
    )


def edge_bytes(model: Loaded, graph: Graph) -> int:
    """The memory that each token takes in a pass that tells every edge apart."""
    vectors = (len(graph.receivers) + len(graph.senders)) * model.weights.width
    return _COPIES * (vectors + graph.edges.numel()) * model.weights.dtype.itemsize


class Batch:
    """Some prompts of one length, whose runs are made when they are first needed."""

    def __init__(self, model: Loaded, cases: Sequence[Case], ablation: Ablation) -> None:
        self.model, self.cases, self.ablation = model, cases, ablation
        self.graph = Graph(model.weights)

    @cached_property
    def run(self) -> LinearRun:
        return freeze(self.model, self.cases)

    @cached_property
    def replacement(self) -> Replacement:
        return self.ablation.on(self.run)

    def contrast(self) -> LinearRun:
        run = contrast(self.model, [replace(case, view="step") for case in self.cases])
        if run.case.metric != "logit":
            return run
        # Experiments measure a logit before any softcap, as a frozen run does.
        return run.aimed_at(uncapped_target(run.rules, run.readout))

    def keeping_edges(self, keep: Tensor) -> Float[Tensor, "prompt pos d"]:
        return patching.kept(self.run, self.graph, keep, self.replacement)

    def counted_back(self, by_position: Float[Tensor, "pos *unit"]) -> Float[Tensor, "back *unit"]:
        """From the prompt's last position backwards. An answer's own positions count as that one."""
        backwards, last = by_position.flip(0), _answer_length(self.cases[0]) + 1
        return torch.cat([backwards[:last].sum(0, keepdim=True), backwards[last:]])


# Does some work on each batch of cases elsewhere, and gives the results in order.
Spread = Callable[[Callable[[Batch], Any], Ablation, list[Sequence[Case]]], Iterator[Any]]


class Experiment:
    """Some prompts, and what replaces whatever is removed from them.

    The work that it hands out must not refer to it, as that may be sent to another process.
    """

    def __init__(
        self,
        model: Loaded,
        graph: Graph,
        cases: Sequence[Case],
        ablation: Ablation,
        spread: Spread | None = None,
    ) -> None:
        self.model, self.graph, self.cases, self.ablation = model, graph, cases, ablation
        fitting = free_memory(model.weights.device) // (2 * edge_bytes(model, graph))
        self._spread, self._batches = spread, _batches(cases, min(_ROWS, fitting))
        self.lines = [case.line for batch in self._batches for case in batch]  # in the order run
        # One batch is kept from pass to pass. More than one would make memory grow with the file.
        self._held = Batch(model, cases, ablation) if len(self._batches) == 1 else None

    @property
    def prompts(self) -> int:
        """One that was given no contrast is run against several."""
        return len(set(self.lines))

    @property
    def exact(self) -> bool:
        """Whether its edges can be scored as sums of paths."""
        return self.ablation.kind == "contrast" and not callable(self.cases[0].metric)

    @property
    def first_target(self) -> tuple[int, ...]:
        if self._held:
            return self._held.run.readout.tokens[0]
        return self.cases[0].target or freeze(self.model, self.cases[:1]).readout.tokens[0]

    def part(self, lines: Collection[int]) -> "Experiment":
        """The same on some of the prompts. Means stay those of all."""
        if set(self.lines) <= set(lines):
            return self
        cases = [case for case in self.cases if case.line in lines]
        return type(self)(self.model, self.graph, cases, self.ablation, self._spread)

    def patch(
        self, sites: Sequence[Site]
    ) -> tuple[Float[Tensor, "prompt"], Float[Tensor, "site kind prompt"]]:
        """The targets, and each site's effects."""

        def work(batch: Batch) -> tuple[Tensor, Tensor]:
            effects = patching.effects(batch.run, batch.graph, sites, batch.replacement)
            return patching.targets(batch.run), effects

        totals, changes = zip(*self.each("Patching prompts", work), strict=True)
        return self.by_row(torch.cat(totals)), self.by_row(torch.cat(changes, -1))

    def generate(self, site: Site | None, count: int) -> list[tuple[int, ...]]:
        def work(batch: Batch) -> list[tuple[int, ...]]:
            return generate(batch.run, batch.graph, batch.ablation, site, count)

        return [tokens for some in self.each("Generating", work) for tokens in some]

    def scores(self) -> Float[Tensor, "back receiver sender"]:
        """Each edge's mean score, with positions counted back from the end of each prompt."""
        exact = self.exact

        def scores_of(batch: Batch) -> Tensor:
            if exact:
                return edges.edge_scores(batch.contrast(), batch.graph)
            return estimated_scores(batch.run, batch.graph, batch.replacement)

        return self.mean_by_position("Scoring edges", scores_of, self.graph.edges.shape)

    def mean_by_position(
        self, job: str, sums_of: Callable[[Batch], Tensor], shape: Sequence[int]
    ) -> Float[Tensor, "back *unit"]:
        """`sums_of` adds up a batch's prompts, at each of its last so many positions."""
        weights = self.model.weights
        longest = max(len(case.ids) - _answer_length(case) for case in self.cases)
        total = torch.zeros(longest, *shape, dtype=weights.dtype, device=weights.device)
        for sums in self.each(job, lambda batch: batch.counted_back(sums_of(batch))):
            total[: len(sums)] += sums.to(total.device)
        return total / len(self.lines)

    def measure(
        self, circuits: Sequence[Tensor], keeping: Keeping = Batch.keeping_edges
    ) -> tuple[Float[Tensor, "prompt"], list[Measured]]:
        """The whole model's targets, and what each circuit makes of them."""

        def work(batch: Batch) -> tuple[Tensor, Tensor]:
            run, found = batch.run, []
            for keep in circuits:
                normed = keeping(batch, keep)
                both = patching.targets(run, normed), patching.divergence(run, normed)
                found.append(torch.stack(both))
            return patching.targets(run), torch.stack(found)

        totals, found = zip(*self.each("Measuring circuits", work), strict=True)
        measured = [Measured(*both) for both in self.by_row(torch.cat(found, -1))]
        return self.by_row(torch.cat(totals)), measured

    def frozen_sum(self, keep: Tensor) -> float:
        """The mean of the constant and the frozen paths whose every edge is kept."""

        def work(batch: Batch) -> float:
            normed = patching.kept(batch.run, batch.graph, keep, Zeros(batch.run), HOLDS)
            return float(patching.targets(batch.run, normed).sum())

        return sum(self.each("Summing frozen paths", work)) / len(self.lines)

    def contrast_share(self, keep: Tensor) -> float:
        """The share of the difference from the contrast that is on paths whose every edge is kept."""

        def work(batch: Batch) -> tuple[float, float]:
            run = batch.contrast()
            within = edges.sum_within(run, batch.graph, keep.to(run.device))
            return float(within), float(run.target.totals.sum())

        within, whole = zip(*self.each("Summing paths", work), strict=True)
        return sum(within) / sum(whole)

    def check_time(self, sites: Sequence[Site], generated: int) -> None:
        """A file may take long, but no one prompt of it."""
        weights, longest = self.model.weights, max(len(case.ids) for case in self.cases)
        layers = max(len(weights.blocks), 1)
        # Each site runs its later layers twice. Each token that it generates takes three runs.
        passes = sum(2 * (1 - max(site.first_layer, 0) / layers) + 3 * generated for site in sites)
        job = f"Patching {plural(len(sites), 'site')}"
        cost = cost_of_passes(weights, passes * longest)
        cost.check(f"{job} on {longest:,} tokens", "Name fewer, or shorten the prompt.")
        self.announce(f"{job} in", passes * self.prompts)

    def announce(self, job: str, passes: float, edges: int = 0) -> None:
        """Say if a job will take minutes. It is so many forward passes of one average prompt."""
        tokens = passes * sum(len(case.ids) for case in self.cases) / self.prompts
        cost = cost_of_passes(self.model.weights, tokens, edges=edges)
        announce(f"{job} {plural(self.prompts, 'prompt')}", cost.seconds)

    def by_row(self, values: Float[Tensor, "*batch case"]) -> Float[Tensor, "*batch prompt"]:
        """From a value for each case that was run to one for each of its `lines`."""
        return values

    def each(self, job: str, work: Callable[[Batch], Done]) -> Iterator[Done]:
        if self._held:
            return iter([work(self._held)])
        if self._spread:
            done = self._spread(work, self.ablation, self._batches)
        else:
            done = (work(Batch(self.model, cases, self.ablation)) for cases in self._batches)
        return track(done, job, len(self._batches))


def _batches(cases: Sequence[Case], rows: int) -> list[Sequence[Case]]:
    """The prompts of a batch all end at one position, though some of an answer may follow."""
    alike = defaultdict(list)
    for case in cases:
        alike[_answer_length(case)].append(case)
    return [batch for some in alike.values() for batch in batches(some, rows)]


def _answer_length(case: Case) -> int:
    """How many tokens of a whole answer follow its prompt."""
    return len(case.ids) - len((case.written or case).ids)


def with_means(model: Loaded, cases: Sequence[Case], spots: Iterable[Replaced]) -> Ablation:
    """Means are those of the contrasts, for prompts that have them."""
    each = track(list(batches(cases, _ROWS)), "Taking means")
    ids = ([case.contrast or case.ids for case in some] for some in each)
    return Ablation(
        "mean", means=means_of((record(model.weights, model.embed(i)) for i in ids), spots)
    )
