"""Interventions on any number of prompts, a batch at a time, in flat memory."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.budget import Cost
from pathsum.circuits import edges, patching, replacements
from pathsum.circuits.gradients import estimated_scores
from pathsum.circuits.graph import Graph
from pathsum.circuits.replacements import Replacement
from pathsum.circuits.sites import Site
from pathsum.linearised.cases import Case, batches
from pathsum.linearised.metrics import uncapped_target
from pathsum.linearised.run import LinearRun, contrast, freeze
from pathsum.model.forward import HOLDS
from pathsum.model.loading import Loaded
from pathsum.progress import announce, track
from pathsum.text import plural

# Edges keep a vector for every sender and receiver at each position, so their batches are small.
_ROWS = 256


class Measured(NamedTuple):
    """Each prompt's target with some edges ablated, and its KL divergence from the whole model."""

    targets: Float[Tensor, "prompt"]
    divergences: Float[Tensor, "prompt"]


def check_room(model: Loaded, graph: Graph, cases: Sequence[Case], *, edges: bool) -> None:
    weights, longest = model.weights, max(len(case.ids) for case in cases)
    vectors = 4 * (len(graph.receivers) + len(graph.senders)) if edges else 0
    rows = max(longest, min(_ROWS, 4 * longest * len(cases)))
    memory = rows * vectors * weights.width * weights.dtype.itemsize
    cost = Cost(0, memory + 3 * weights.run_bytes(longest), weights.device)
    cost.check(f"This experiment on {longest:,} tokens", "Use shorter prompts.")


class Experiment:
    def __init__(self, model: Loaded, graph: Graph, cases: Sequence[Case], ablation: str) -> None:
        self.model, self.graph, self.cases, self.ablation = model, graph, cases, ablation
        self._batches = list(batches(cases, _ROWS))
        self.lines = [case.line for batch in self._batches for case in batch]  # in the order run
        # One batch is kept from pass to pass. More than one would make memory grow with the file.
        self._held: list[tuple[LinearRun, Replacement]] = []

    @property
    def exact(self) -> bool:
        """Whether its edges can be scored as sums of paths."""
        return self.ablation == "contrast" and not callable(self.cases[0].metric)

    @property
    def first_target(self) -> tuple[int, ...]:
        if self._held:
            return self._held[0][0].readout.tokens[0]
        return self.cases[0].target or freeze(self.model, self.cases[:1]).readout.tokens[0]

    def part(self, lines: Collection[int]) -> "Experiment":
        """The same on some of the prompts. Means stay those of all."""
        if set(self.lines) <= set(lines):
            return self
        cases = [case for case in self.cases if case.line in lines]
        part = Experiment(self.model, self.graph, cases, self.ablation)
        part.replacer = self.replacer
        return part

    def patch(
        self, sites: Sequence[Site]
    ) -> tuple[Float[Tensor, "prompt"], Float[Tensor, "site kind prompt"]]:
        """The targets, and each site's effects."""
        self._check_time(sites)
        totals, changes = [], []
        for run, replacement in self._runs("Patching prompts"):
            changes.append(patching.effects(run, self.graph, sites, replacement))
            totals.append(patching.targets(run))
        return torch.cat(totals), torch.cat(changes, -1)

    def scores(self) -> Float[Tensor, "back receiver sender"]:
        """Each edge's mean score, with positions counted back from the end of each prompt."""
        graph, weights = self.graph, self.model.weights
        longest = max(len(case.ids) for case in self.cases)
        total = graph.edges.new_zeros(longest, *graph.edges.shape, dtype=weights.dtype)
        if self.exact:
            each = (edges.edge_scores(run, graph) for run in self._contrasts("Scoring edges"))
        else:
            each = (
                estimated_scores(run, graph, other) for run, other in self._runs("Scoring edges")
            )
        for scores in each:
            total[: len(scores)] += scores.flip(0)
        return total / len(self.cases)

    def measure(self, circuits: Sequence[Tensor]) -> tuple[Float[Tensor, "prompt"], list[Measured]]:
        """The whole model's targets, and what each circuit makes of them."""
        totals, found = [], []
        for run, replacement in self._runs("Measuring circuits"):
            totals.append(patching.targets(run))
            streams = (patching.kept(run, self.graph, keep, replacement) for keep in circuits)
            pairs = [(patching.targets(run, x), patching.divergence(run, x)) for x in streams]
            found.append(torch.stack([torch.stack(pair) for pair in pairs]))
        return torch.cat(totals), [Measured(*each) for each in torch.cat(found, -1)]

    def frozen_sum(self, keep: Tensor) -> float:
        """The mean of the constant and the frozen paths whose every edge is kept."""
        total = 0.0
        for run, _ in self._runs("Summing frozen paths"):
            normed = patching.kept(run, self.graph, keep, replacements.zeros(run), HOLDS)
            total += float(patching.targets(run, normed).sum())
        return total / len(self.cases)

    def contrast_share(self, keep: Tensor) -> float:
        """The share of the difference from the contrast that is on paths whose every edge is kept."""
        within = whole = 0.0
        for run in self._contrasts("Summing paths"):
            within += float(edges.sum_within(run, self.graph, keep))
            whole += float(run.target.totals.sum())
        return within / whole

    def _check_time(self, sites: Sequence[Site]) -> None:
        """Each site runs its later layers twice. A file may take long, but no one prompt of it."""
        weights, lengths = self.model.weights, [len(case.ids) for case in self.cases]
        layers = sum(len(weights.blocks) - max(site.first_layer, 0) for site in sites)
        row = 4 * layers * weights.layer_size

        def cost(rows: int) -> Cost:
            return Cost(rows * row, 0, weights.device)

        job = f"Patching {plural(len(sites), 'site')}"
        cost(max(lengths)).check(
            f"{job} on {max(lengths):,} tokens", "Name fewer, or shorten the prompt."
        )
        announce(f"{job} in {plural(len(lengths), 'prompt')}", cost(sum(lengths)).seconds)

    def _contrasts(self, job: str) -> Iterator[LinearRun]:
        for cases in track(self._batches, job):
            run = contrast(self.model, [replace(case, view="step") for case in cases])
            # Experiments measure a logit before any softcap, as a frozen run does.
            if run.case.metric == "logit":
                run = run.aimed_at(uncapped_target(run.rules, run.readout))
            yield run

    def _runs(self, job: str) -> Iterator[tuple[LinearRun, Replacement]]:
        if self._held:
            yield from self._held
            return
        replacer = self.replacer
        for cases in track(self._batches, job):
            run = freeze(self.model, cases)
            replacement = replacer(run)
            if len(self._batches) == 1:
                self._held = [(run, replacement)]
            yield run, replacement

    @cached_property
    def replacer(self) -> Callable[[LinearRun], Replacement]:
        if self.ablation == "mean":
            batches = track(self._batches, "Taking means")
            return replacements.Means(
                replacements.contrasts(self.model, cases) for cases in batches
            )
        if self.ablation == "zero":
            return replacements.zeros
        return lambda run: replacements.contrasts(self.model, run.cases)
