"""Patching and the search for a circuit, over any number of prompts in flat memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from pathsum.budget import Cost
from pathsum.circuits import discovery, patching, replacements
from pathsum.circuits.graph import Graph
from pathsum.circuits.replacements import Replacement
from pathsum.circuits.sites import Site
from pathsum.linearised.cases import Case, batches
from pathsum.linearised.run import LinearRun, freeze
from pathsum.model.forward import HOLDS
from pathsum.model.loading import Loaded
from pathsum.progress import track

# Edges keep a vector for every sender and receiver at each position, so their batches are small.
_ROWS = 256
_FEWEST_EDGES = 100


class Trial(NamedTuple):
    """A circuit on the real model. Faithfulness is undefined if its edges make no difference."""

    edges: int
    kept: float
    faithfulness: float | None


@dataclass(frozen=True)
class Circuit:
    """Means over the prompts. The scores count positions back from the end of each one."""

    keep: Bool[Tensor, "receiver sender"]
    scores: Float[Tensor, "back receiver sender"]
    total: float
    empty: float
    path_sum: float
    curve: list[Trial]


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
        # One batch is kept from pass to pass. More than one would make memory grow with the file.
        self._held: list[tuple[LinearRun, Replacement]] = []

    @property
    def first_target(self) -> tuple[int, ...]:
        if self._held:
            return self._held[0][0].readout.tokens[0]
        return self.cases[0].target or freeze(self.model, self.cases[:1]).readout.tokens[0]

    def patch(self, sites: Sequence[Site]) -> tuple[float, Float[Tensor, "site kind prompt"]]:
        """The mean target, and each site's effects."""
        changes, total = [], 0.0
        for run, replacement in self._runs("Patching prompts"):
            changes.append(patching.effects(run, self.graph, sites, replacement))
            total += float(run.target.totals.sum())
        return total / len(self.cases), torch.cat(changes, -1)

    def circuit(self, size: int | None, faithfulness: float, given: Tensor | None) -> Circuit:
        """The circuit given, or one of this size, or else the first that is this faithful."""
        graph, longest = self.graph, max(len(case.ids) for case in self.cases)

        def scores_of(run: LinearRun, replacement: Replacement) -> Tensor:
            scores = discovery.edge_scores(run, graph, replacement).flip(0)
            return torch.cat([scores, scores.new_zeros(longest - run.length, *scores.shape[1:])])

        def own_paths(run: LinearRun, _: Replacement) -> Tensor:
            return patching.kept(run, graph, keep, replacements.zeros(run), HOLDS).sum()

        scores = self._mean(scores_of, "Scoring")
        total = float(self._mean(lambda run, _: run.target.totals.sum(), "Running"))
        empty, curve = self._kept(~graph.edges), []
        for keep in self._ladder(scores.sum(0), size) if given is None else [given]:
            kept = self._kept(keep)
            share = (kept - empty) / (total - empty) if abs(total - empty) > 1e-4 else None
            curve.append(Trial(int(keep.sum()), kept, share))
            if share is None or share >= faithfulness:
                break
        return Circuit(keep, scores, total, empty, float(self._mean(own_paths, "Summing")), curve)

    def _ladder(self, scores: Tensor, size: int | None) -> Iterator[Tensor]:
        """The circuit of the size given, or else ever larger ones."""
        growing, edges = discovery.grow(self.graph, scores), list[tuple[int, int]]()
        wanted = size or _FEWEST_EDGES
        while more := list(islice(growing, wanted - len(edges))):
            edges += more
            yield discovery.mask_of(self.graph, edges)
            wanted = size or 2 * wanted

    def _kept(self, keep: Tensor) -> float:
        def kept(run: LinearRun, replacement: Replacement) -> Tensor:
            return patching.kept(run, self.graph, keep, replacement).sum()

        return float(self._mean(kept, "Measuring"))

    def _mean(self, summed: Callable[[LinearRun, Replacement], Tensor], job: str) -> Tensor:
        return torch.as_tensor(sum(summed(*pair) for pair in self._runs(job))) / len(self.cases)

    def _runs(self, job: str) -> Iterator[tuple[LinearRun, Replacement]]:
        if self._held:
            yield from self._held
            return
        replacer = self._replacer
        for cases in track(self._batches, job):
            run = freeze(self.model, cases)
            replacement = replacer(run)
            if len(self._batches) == 1:
                self._held = [(run, replacement)]
            yield run, replacement

    @cached_property
    def _replacer(self) -> Callable[[LinearRun], Replacement]:
        if self.ablation == "mean":
            batches = track(self._batches, "Taking means")
            return replacements.Means(
                replacements.contrasts(self.model, cases) for cases in batches
            )
        if self.ablation == "zero":
            return replacements.zeros
        return lambda run: replacements.contrasts(self.model, run.cases)
