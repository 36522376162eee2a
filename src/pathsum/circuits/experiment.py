"""Interventions on any number of prompts, a batch at a time, in flat memory."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial, reduce
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from pathsum.budget import Cost
from pathsum.circuits import patching, scores
from pathsum.circuits.patching import generate
from pathsum.circuits.scores import Scored, estimated_scores
from pathsum.edits.edges import Sent
from pathsum.edits.graph import Graph
from pathsum.edits.replacements import Ablation, Replacement, means_of
from pathsum.edits.sites import Place, Site
from pathsum.linear.run import LinearRun, contrast, freeze
from pathsum.linear.targets import uncapped_target
from pathsum.many.batches import Batches, Done, Spread, tokens_at_once
from pathsum.model.cases import Case, shared_names
from pathsum.model.forward import cost_of_passes
from pathsum.model.generating import rows_to_generate
from pathsum.model.loading import Loaded
from pathsum.model.memory import run_bytes
from pathsum.model.runs import Run
from pathsum.progress import announce
from pathsum.text import plural

# A batch holds its prompts' run, its replacements', and both again as a contrast.
_RUNS = 4
# How many times over a layer's receivers have their streams or their covectors at the peak.
_COPIES = 4
_MOST_SCORES = 1 << 26  # by position, for every edge

# The final normed stream of a batch when only one circuit is kept, of edges or of neurons.
Keeping = Callable[["Batch", Tensor], Float[Tensor, "prompt pos d"]]


class KeptTargets(NamedTuple):
    """Each prompt's target with only a circuit kept, and its KL divergence from the whole model."""

    targets: Float[Tensor, "prompt"]
    divergences: Float[Tensor, "prompt"]

    def on(self, prompts: list[int]) -> "KeptTargets":
        return KeptTargets(self.targets[prompts], self.divergences[prompts])


class Scores(NamedTuple):
    """Means over the prompts. `by_sender` has the squares of each one's edges' scores, added up."""

    total: Float[Tensor, "receiver sender"]
    by_sender: Float[Tensor, "place sender"]
    by_edge: Float[Tensor, "place some"]


def check_room(
    model: Loaded, cases: Sequence[Case], *, edges: bool, gradients: bool = False
) -> None:
    """Batches shrink to fit, down to one prompt."""
    longest = max(case.size for case in cases)
    memory = experiment_bytes(model, longest, edges=edges, gradients=gradients)
    Cost(0, memory, model.weights.device).check(
        f"This experiment on {longest:,} tokens", "Use shorter prompts."
    )


def experiment_bytes(model: Loaded, length: int, *, edges: bool, gradients: bool = False) -> int:
    """Exact scores take a layer's receivers at some rows at a time, and gradients at all rows."""
    weights = model.weights
    if not edges:
        return run_bytes(weights, length, _RUNS // 2)
    row = weights.width * weights.dtype.itemsize
    receivers = max((len(block.mixer.receivers(0)) for block in weights.blocks), default=1)
    received = (
        _COPIES * receivers * row * (length if gradients else min(length, scores.ROWS_AT_ONCE))
    )
    senders = 1 + sum(block.mixer.heads + 1 for block in weights.blocks)
    sent = (
        Sent.held(senders * length * row, weights.device) or 2 * len(weights.blocks) * length * row
    )
    return run_bytes(weights, length, _RUNS) + received + sent


class Batch:
    """Some prompts, whose runs are made when they are first needed."""

    def __init__(self, model: Loaded, cases: Sequence[Case], ablation: Ablation) -> None:
        self.model, self.cases, self.ablation = model, cases, ablation
        self.graph = Graph(model.weights)

    @cached_property
    def run(self) -> LinearRun:
        return freeze(self.model, self.cases, _RUNS)

    @cached_property
    def replacement(self) -> Replacement:
        return self.ablation.on(self.run.real)

    def contrast(self) -> LinearRun:
        run = contrast(self.model, [replace(case, view="step") for case in self.cases], _RUNS)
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
        # Padding has no value, and may count as any place.
        names = (case.aligned[n if n < case.size else 0] for case in self.cases for n in rows)
        places = [numbers[name] for name in names] if numbers else [*rows] * len(self.cases)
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
        firing: Place | None = None,
    ) -> None:
        self.firing = firing  # a neuron or a feature that `patch` measures in place of the targets
        self.model, self.graph, self.cases, self.ablation = model, graph, cases, ablation
        # No row is skipped once it has begun, as each pass must have a value for every line.
        self._spread, self._batches = (
            spread,
            Batches(model, cases, tokens_at_once(model, cases, _RUNS), None, spread),
        )
        planned = self._batches.planned()
        self._most_rows = max(len(some) * max(case.size for case in some) for some in planned)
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

    def by_divergence(self) -> "Experiment":
        """The same prompts, with the KL divergence as their metric."""
        cases = [replace(case, metric="kl") for case in self.cases]
        return Experiment(self.model, self.graph, cases, self.ablation, self._spread)

    def patch(
        self, sites: Sequence[Site], *, only_measured: bool = False
    ) -> tuple[Float[Tensor, "prompt"], Float[Tensor, "site kind prompt"]]:
        """The targets, and each site's effects."""

        firing = self.firing

        def work(batch: Batch) -> tuple[Tensor, Tensor]:
            gauge = patching.Gauge(batch.run, firing, only_measured)
            return gauge.untouched(), patching.effects(gauge, batch.graph, sites, batch.replacement)

        totals, changes = zip(*self.each("Patching prompts", work), strict=True)
        return torch.cat(totals), torch.cat(changes, -1)

    def generate(self, site: Site | None, count: int) -> list[tuple[int, ...]]:
        def work(batch: Batch) -> list[tuple[int, ...]]:
            return generate(batch.model, batch.cases, batch.graph, batch.ablation, site, count)

        return [tokens for some in self.each("Generating", work) for tokens in some]

    @property
    def edges_by_position(self) -> Bool[Tensor, "receiver sender"]:
        """All of them if there is room for their scores at every position, or else none."""
        edges = self.graph.edges
        return edges & (max(self._most_rows, len(self.names)) * int(edges.sum()) <= _MOST_SCORES)

    def scores(self, edges: Bool[Tensor, "receiver sender"]) -> Scores:
        """Some `edges` also get theirs by position."""
        exact, numbers, listed = self.exact, self._numbers, edges.nonzero().cpu()

        def scores_of(batch: Batch) -> list[Tensor]:
            if exact:
                each = scores.edge_scores(batch.contrast(), batch.graph)
            else:
                each = estimated_scores(batch.run, batch.graph, batch.replacement)
            total, *by_position = _tallied(batch, each, listed)
            return [total, *(batch.pooled(values, numbers) for values in by_position)]

        return Scores(*self._mean("Scoring edges", scores_of))

    def mean_by_position(
        self, job: str, values_of: Callable[[Batch], Tensor]
    ) -> Float[Tensor, "place *unit"]:
        """At each of its `names`."""
        numbers = self._numbers
        return self._mean(job, lambda batch: [batch.pooled(values_of(batch), numbers)])[0]

    @property
    def _numbers(self) -> dict[int | str, int] | None:
        return {name: number for number, name in enumerate(self._names)} if self._names else None

    def _mean(self, job: str, sums_of: Callable[[Batch], list[Tensor]]) -> list[Tensor]:
        """The batches are added up where they are, which is on the device unless in a cluster."""
        sums = reduce(lambda a, b: list(map(Tensor.add_, a, b)), self.each(job, sums_of))
        return [each.to(self.model.weights.device) / len(self.lines) for each in sums]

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
        # Each site runs its later layers twice, and generates in up to three runs side by side.
        passes = sum(2 * (1 - max(site.first_layer, 0) / layers) for site in sites)
        if generated:
            passes += 3 * len(sites) * rows_to_generate(longest, generated) / longest
        job = f"Patching {plural(len(sites), 'site')}"
        cost = cost_of_passes(weights, passes * longest, length=longest)
        cost.check(f"{job} on {longest:,} tokens", "Name fewer, or shorten the prompt.")
        self.announce(f"{job} in", passes * self.prompts)

    def announce(self, job: str, passes: float, edges: int = 0) -> None:
        """Say if a job will take minutes. It is so many forward passes of one average prompt."""
        tokens = passes * sum(len(case.ids) for case in self.cases) / self.prompts
        length = sum(case.size for case in self.cases) // len(self.cases)
        cost = cost_of_passes(self.model.weights, tokens, length=length, edges=edges)
        announce(f"{job} {plural(self.prompts, 'prompt')}", cost.seconds)

    def each(self, job: str, work: Callable[[Batch], Done]) -> Iterator[Done]:
        held, ablation = self._held, self.ablation

        def on_cases(model: Loaded, cases: Sequence[Case]) -> Done:
            if held and len(cases) == len(held.cases):
                return work(held)
            return work(Batch(model, cases, ablation))

        return self._batches.each(job, on_cases)


def _tallied(batch: Batch, each: Iterable[Scored], edges: Int[Tensor, "some 2"]) -> list[Tensor]:
    """The parts of `Scores`, with an axis for the prompts and their positions in place of places."""
    weights, shape = batch.model.weights, batch.graph.edges.shape
    zeros = partial(torch.zeros, dtype=weights.dtype, device=weights.device)
    rows = len(batch.cases), max(case.size for case in batch.cases)
    total, by_sender, by_edge = zeros(shape), zeros(*rows, shape[1]), zeros(*rows, len(edges))
    into, (receiver, sender) = edges[:, 0].contiguous(), edges.to(weights.device).T
    for positions, receivers, values in each:
        senders, ends = slice(values.shape[-1]), into.new_tensor([receivers.start, receivers.stop])
        own = slice(*torch.searchsorted(into, ends).tolist())
        total[receivers, senders] += values.sum((0, 1))
        by_sender[:, positions, senders] += values.square().sum(2)
        by_edge[:, positions, own] = values[:, :, receiver[own] - receivers.start, sender[own]]
    return [total, by_sender, by_edge]


def check_room_for_neurons(model: Loaded, cases: Sequence[Case]) -> None:
    """Each has a score at every position, by layer, then all together, and then by place."""
    weights, longest = model.weights, max(case.size for case in cases)
    scored = 3 * longest * sum(weights.neuron_counts().values()) * weights.dtype.itemsize
    Cost(0, run_bytes(weights, longest, 2) + scored, weights.device).check(
        f"Scoring every neuron at {longest:,} tokens", "Use shorter prompts."
    )


def means_over(
    model: Loaded, cases: Sequence[Case], parts: Iterable[Place], names: Mapping[int | str, int]
) -> dict[Place, Tensor]:
    """Over each case's contrast, or else its prompt."""

    def run_of(model: Loaded, cases: Sequence[Case]) -> Run:
        run = Run(model, cases)
        run.trace.finish()  # Here, a batch that does not fit is tried in halves.
        return run

    texts = [replace(case, ids=case.contrast or case.ids) for case in map(Case.unanswered, cases)]
    batches = Batches(model, texts, tokens_at_once(model, texts, _RUNS), padded=False)
    return means_of(batches.each("Taking means", run_of), parts, names)
