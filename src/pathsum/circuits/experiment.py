"""Interventions on any number of prompts, a batch at a time, in flat memory."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.budget import Cost, free_memory
from pathsum.circuits import patching, scores
from pathsum.circuits.patching import generate
from pathsum.circuits.scores import estimated_scores
from pathsum.edits.graph import Graph
from pathsum.edits.replacements import Ablation, Replacement, means_of
from pathsum.edits.sites import Place, Site
from pathsum.linear.run import LinearRun, contrast, freeze
from pathsum.linear.targets import uncapped_target
from pathsum.many.batches import Batches, Done, Spread
from pathsum.model.cases import Case, shared_names
from pathsum.model.forward import Trace, cost_of_passes, record
from pathsum.model.loading import Loaded
from pathsum.progress import announce
from pathsum.text import plural

# Edges keep a vector for every sender and receiver at each position, so their batches are small.
_ROWS = 256
# How many times over those vectors, and each position's scores, are held at the peak.
_COPIES = 4

# The final normed stream of a batch when only one circuit is kept, of edges or of neurons.
Keeping = Callable[["Batch", Tensor], Float[Tensor, "prompt pos d"]]


class KeptTargets(NamedTuple):
    """Each prompt's target with only a circuit kept, and its KL divergence from the whole model."""

    targets: Float[Tensor, "prompt"]
    divergences: Float[Tensor, "prompt"]

    def on(self, prompts: list[int]) -> "KeptTargets":
        return KeptTargets(self.targets[prompts], self.divergences[prompts])


def check_room(model: Loaded, graph: Graph, cases: Sequence[Case], *, edges: bool) -> None:
    """Batches shrink to fit, down to one prompt."""
    weights, longest = model.weights, max(case.size for case in cases)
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
        return self.ablation.on(self.run.real)

    def contrast(self) -> LinearRun:
        run = contrast(self.model, [replace(case, view="step") for case in self.cases])
        if run.case.metric != "logit":
            return run
        # Experiments measure a logit before any softcap, as a frozen run does.
        return run.aimed_at(uncapped_target(run.rules, run.readout))

    def keeping_edges(self, keep: Tensor) -> Float[Tensor, "prompt pos d"]:
        return patching.kept(self.run, self.graph, keep, self.replacement)

    def pooled(
        self, values: Float[Tensor, "prompt pos *unit"], numbers: Mapping[int | str, int] | None
    ) -> Float[Tensor, "place *unit"]:
        """Added up by the `numbers` of their positions' names, or as they stand."""
        length, rows = self.cases[0].size, range(values.shape[1])
        places = [numbers[case.aligned[n]] if numbers else n for case in self.cases for n in rows]
        sums = values.new_zeros(len(numbers) if numbers else length, *values.shape[2:])
        return sums.index_add_(0, torch.tensor(places, device=sums.device), values.flatten(0, 1))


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
        # No row is skipped once it has begun, as each pass must have a value for every line.
        self._spread, self._batches = (
            spread,
            Batches(model, cases, min(_ROWS, fitting), None, spread),
        )
        planned = self._batches.planned()
        in_the_order_run = [case for batch in planned for case in batch]
        self.lines = [case.line for case in in_the_order_run]
        self.contents = [case.content for case in in_the_order_run]
        self._names = shared_names(cases)
        # One batch is kept from pass to pass. More than one would make memory grow with the file.
        self._held = Batch(model, cases, ablation) if len(planned) == 1 else None

    @property
    def prompts(self) -> int:
        """One that was given no contrast is run against several."""
        return len(set(self.lines))

    @property
    def names(self) -> Sequence[int | str]:
        """Of the positions that scores are given at. Prompts that line up count from their end."""
        case = self.cases[0]
        return self._names or [*range(-case.length, 0), *case.aligned[case.length :]]

    @property
    def end(self) -> int:
        """The number of the name at which the first prompt's target is read."""
        case = self.cases[0]
        return self._names.index(case.aligned[case.position]) if self._names else case.position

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
        """The same on some of the prompts. Means and names stay those of all."""
        if set(self.lines) <= set(lines):
            return self
        cases = [case for case in self.cases if case.line in lines]
        part = Experiment(self.model, self.graph, cases, self.ablation, self._spread)
        part._names = self._names
        return part

    def patch(
        self, sites: Sequence[Site]
    ) -> tuple[Float[Tensor, "prompt"], Float[Tensor, "site kind prompt"]]:
        """The targets, and each site's effects."""

        def work(batch: Batch) -> tuple[Tensor, Tensor]:
            effects = patching.effects(batch.run, batch.graph, sites, batch.replacement)
            return patching.targets(batch.run), effects

        totals, changes = zip(*self.each("Patching prompts", work), strict=True)
        return torch.cat(totals), torch.cat(changes, -1)

    def generate(self, site: Site | None, count: int) -> list[tuple[int, ...]]:
        def work(batch: Batch) -> list[tuple[int, ...]]:
            return generate(batch.model, batch.cases, batch.graph, batch.ablation, site, count)

        return [tokens for some in self.each("Generating", work) for tokens in some]

    def scores(self) -> Float[Tensor, "place receiver sender"]:
        """Each edge's mean score."""
        exact = self.exact

        def scores_of(batch: Batch) -> Tensor:
            if exact:
                return scores.edge_scores(batch.contrast(), batch.graph)
            return estimated_scores(batch.run, batch.graph, batch.replacement)

        return self.mean_by_position("Scoring edges", scores_of)

    def mean_by_position(
        self, job: str, values_of: Callable[[Batch], Tensor]
    ) -> Float[Tensor, "place *unit"]:
        """At each of its `names`."""
        numbers = self._names and {name: number for number, name in enumerate(self._names)}
        each = self.each(job, lambda batch: batch.pooled(values_of(batch), numbers or None))
        return reduce(torch.Tensor.add_, each).to(self.model.weights.device) / len(self.lines)

    def measure(
        self, circuits: Sequence[Tensor], keeping: Keeping = Batch.keeping_edges
    ) -> tuple[Float[Tensor, "prompt"], list[KeptTargets]]:
        """The whole model's targets, and what each circuit makes of them."""

        def work(batch: Batch) -> tuple[Tensor, Tensor]:
            run, found = batch.run, []
            for keep in circuits:
                normed = keeping(batch, keep)
                both = patching.targets(run, normed), patching.divergence(run, normed)
                found.append(torch.stack(both))
            return patching.targets(run), torch.stack(found)

        totals, found = zip(*self.each("Measuring circuits", work), strict=True)
        measured = [KeptTargets(*both) for both in torch.cat(found, -1)]
        return torch.cat(totals), measured

    def contrast_share(self, keep: Tensor) -> float:
        """The share of the difference from the contrast that is on paths whose every edge is kept."""

        def work(batch: Batch) -> tuple[float, float]:
            run = batch.contrast()
            within = scores.sum_within(run, batch.graph, keep.to(run.device))
            return float(within), float(run.target.totals.sum())

        within, whole = zip(*self.each("Summing paths", work), strict=True)
        return sum(within) / sum(whole)

    def check_time(self, sites: Sequence[Site], generated: int) -> None:
        """A file may take long, but no one prompt of it."""
        weights, longest = self.model.weights, max(case.size for case in self.cases)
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

    def each(self, job: str, work: Callable[[Batch], Done]) -> Iterator[Done]:
        held, ablation = self._held, self.ablation

        def on_cases(model: Loaded, cases: Sequence[Case]) -> Done:
            if held and len(cases) == len(held.cases):
                return work(held)
            return work(Batch(model, cases, ablation))

        return self._batches.each(job, on_cases)


def means_over(
    model: Loaded, texts: Iterable[Sequence[int]], parts: Iterable[Place]
) -> dict[Place, Tensor]:
    def trace_of(model: Loaded, cases: Sequence[Case]) -> Trace:
        return record(model.weights, model.embed([case.ids for case in cases]))

    batches = Batches(model, [Case(tuple(ids), (), 0) for ids in texts], _ROWS)
    return means_of(batches.each("Taking means", trace_of), parts)
