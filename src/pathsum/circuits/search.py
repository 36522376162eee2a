"""Choose a circuit by measuring candidates on the real model, and judge it on prompts held out.

By size alone, a few large edges that work against the task crowd out the many small ones that carry
it. So edges that help are counted several times over, and how many times is settled by measuring.
An edge's score for the KL divergence is added, so that the rest of the prediction is kept too.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from pathsum.circuits import patching
from pathsum.circuits.experiment import Batch, Experiment, Keeping, KeptTargets, Scores
from pathsum.circuits.holdout import Holdout, held_out
from pathsum.circuits.refining import refine
from pathsum.edits.graph import grown
from pathsum.edits.hooks import Cuts, Patch
from pathsum.model.units import neurons_of
from pathsum.paths.sets import PathSet
from pathsum.paths.through import by_neuron, through_each_unit

FAITHFUL = 0.8
_FIRST_WEIGHTS, _STEPS = (1.0, 3.0, 9.0), (3**0.5, 3**0.25)
WEIGHTS_TRIED = len(_FIRST_WEIGHTS) + 2 * len(_STEPS)
# At this faithfulness, or past this miss, a finer weight would change nothing that matters.
_NEAR, _HOPELESS = 0.98, 1.5
_SMALLER = (8, 4, 2)  # A circuit of a given size is also judged at these fractions of it.
_FEWEST_EDGES, _LARGEST_SHARE = 100, 0.05
MOST_TO_CHOOSE_BY = 48
PASSES_TO_SCORE = 4  # the prompt and its contrast, and a pass back that costs about two
# Below this, the edges make no difference, and a share of it means nothing.
_LEAST_DIFFERENCE = 1e-4
_TIE = 1e-5

EdgeMask = Bool[Tensor, "receiver sender"]


@dataclass(frozen=True)
class Trial:
    """One circuit on some prompts: the whole model's targets, those with no edges, and its own."""

    keep: Bool[Tensor, "*edge_or_neuron"]
    totals: Float[Tensor, "prompt"]
    empty: KeptTargets
    kept: KeptTargets
    contents: list[Hashable]  # A prompt that was given several contrasts counts as copies.

    @property
    def difference(self) -> float:
        return float((self.totals - self.empty.targets).mean())

    @property
    def faithfulness(self) -> float | None:
        recovered = float((self.kept.targets - self.empty.targets).mean())
        return recovered / self.difference if abs(self.difference) > _LEAST_DIFFERENCE else None

    @property
    def miss(self) -> float:
        """How far it is from the whole model, in the target and in KL. With no edges, each gives 1."""
        divergence = self.kept.divergences.mean() / self.empty.divergences.mean().clamp(min=1e-9)
        return abs(1 - (self.faithfulness or 0)) + float(divergence)

    def within(self, faithfulness: float) -> bool:
        """Overshooting is a miss too."""
        return self.faithfulness is None or abs(1 - self.faithfulness) <= 1 - faithfulness + 1e-9

    def on(self, prompts: Sequence[int]) -> "Trial":
        index = list(prompts)
        empty, kept = self.empty.on(index), self.kept.on(index)
        return Trial(self.keep, self.totals[index], empty, kept, [self.contents[n] for n in index])


class Wanted(NamedTuple):
    """A circuit that is given, or one of this size, or else the first that is this faithful."""

    given: EdgeMask | None = None
    size: int | None = None
    faithfulness: float | None = None
    refine_steps: int = 0
    holdout: Holdout = None


class Circuit(NamedTuple):
    """`judged` is on all prompts. The scores and the curve are from those that were not held out.

    `by_edge` has the scores of the edges that are kept.
    """

    judged: Trial
    held_out: Trial | None
    scores: Scores
    curve: list[Trial]
    stopped_short: bool
    smaller: Sequence[Trial] = ()  # on the prompts held out


def find_circuit(experiment: Experiment, wanted: Wanted) -> Circuit:
    held, others = held_out(experiment.cases, wanted.holdout if wanted.given is None else 0)
    _announce(experiment, wanted, len(others))
    training = experiment.part(set(others))
    if wanted.given is not None:
        (judged,) = trials(experiment, [wanted.given])
        return Circuit(judged, None, training.scores(wanted.given), [judged], stopped_short=False)
    placed = training.edges_by_position
    scores = training.scores(placed)
    choosing = training.part(set(others[:MOST_TO_CHOOSE_BY]))
    curve, strengths = ladder(choosing, scores.total, wanted)
    reached = wanted.size is not None or curve[-1].within(wanted.faithfulness or FAITHFUL)
    best = curve[-1] if reached else curve[nearest(curve)]
    if wanted.refine_steps and best.faithfulness is not None:
        scales = abs(best.difference), float(best.empty.divergences.mean())
        learnt = refine(training, strengths, best.keep, scales, wanted.refine_steps)
        both = [best, *trials(choosing, [learnt], best)]
        best = both[nearest(both)]
    judged = best if choosing is experiment else trials(experiment, [best.keep])[0]
    judges = judged.on(_where(experiment.lines, set(held))) if held else None
    if placed.any():
        scores = scores._replace(by_edge=scores.by_edge[:, judged.keep[placed]])
    else:
        scores = training.scores(judged.keep)
    size, smaller = int(best.keep.sum()), []
    masks = [trial.keep for trial in curve if trial.keep.sum() < size]
    if wanted.size:
        masks = [grown(experiment.graph, strengths, size // n) for n in _SMALLER if size >= n]
    if held and masks:
        smaller = trials(experiment.part(set(held)), masks)
    return Circuit(judged, judges, scores, curve, stopped_short=not reached, smaller=smaller)


def trials(
    experiment: Experiment,
    circuits: Sequence[Tensor],
    known: Trial | None = None,
    keeping: Keeping = Batch.keeping_edges,
) -> list[Trial]:
    """A trial that is `known` on the same prompts spares measuring the empty circuit again."""
    if known:
        totals, found = experiment.measure(circuits, keeping)
        empty = known.empty
    else:
        nothing = torch.zeros_like(circuits[0])
        totals, (empty, *found) = experiment.measure([nothing, *circuits], keeping)
    return [
        Trial(keep, totals, empty, kept, experiment.contents)
        for keep, kept in zip(circuits, found, strict=True)
    ]


def nearest(tried: Sequence[Trial]) -> int:
    """Which is most like the whole model."""
    misses = [trial.miss for trial in tried]
    # Circuits that differ only in idle edges tie, and rounding should not choose between them.
    return next(n for n, miss in enumerate(misses) if not miss > min(misses) + _TIE)


def _announce(experiment: Experiment, wanted: Wanted, choosing: int) -> None:
    """The time if every size is tried."""
    edges = int(experiment.graph.edges.sum())
    sizes = 0 if wanted.given is not None else len(list(_sizes(edges, wanted)))
    scoring = PASSES_TO_SCORE * (choosing + min(choosing, MOST_TO_CHOOSE_BY))
    weighing = sizes * (WEIGHTS_TRIED + 2 * (1 + len(_STEPS))) * min(choosing, MOST_TO_CHOOSE_BY)
    judging = 10 * experiment.prompts
    experiment.announce("A circuit for", scoring + weighing + judging, edges)


def weighed(scores: Tensor, difference: Float[Tensor, ""], weight: float) -> Tensor:
    """The scores' sizes, with those that help counted so many times over."""
    return scores.abs() * torch.where(scores * difference.sign() > 0, weight, 1)


def best_weight(measure: Callable[[list[float]], list[Trial]]) -> tuple[float, Trial]:
    """A search in the weight's logarithm, for the circuit that is most like the whole model.

    Each round tries where faithfulness should pass 1, or else either side of the best so far.
    """
    tried = dict(zip(_FIRST_WEIGHTS, measure(list(_FIRST_WEIGHTS)), strict=True))

    def best() -> float:
        return list(tried)[nearest(list(tried.values()))]

    for step in _STEPS:
        if tried[best()].within(_NEAR) or tried[best()].miss > _HOPELESS:
            break
        gaps = sorted((weight, (trial.faithfulness or 0) - 1) for weight, trial in tried.items())
        weights = [
            low * (high / low) ** (below / (below - above))
            for (low, below), (high, above) in pairwise(gaps)
            if below * above < 0
        ]
        weights = weights[:2] or [each for each in (best() / step, best() * step) if each > 1]
        tried |= zip(weights, measure(weights), strict=True)
    return best(), tried[best()]


def _for_the_prediction(experiment: Experiment, difference: Float[Tensor, ""]) -> Tensor | float:
    """What each edge does to the whole prediction, on the scale of the target's difference."""
    plain = all(case.direction is None and case.metric != "kl" for case in experiment.cases)
    if not (experiment.exact and plain):
        return 0.0
    scores = experiment.by_divergence().scores(torch.zeros_like(experiment.graph.edges)).total
    whole = scores[-1].sum().abs()
    return scores.abs() * difference.abs() / whole if whole > _LEAST_DIFFERENCE else 0.0


def ladder(experiment: Experiment, scores: Tensor, wanted: Wanted) -> tuple[list[Trial], Tensor]:
    """The best circuit of each size tried, and the strengths that gave the last."""
    graph, curve, known = experiment.graph, list[Trial](), list[Trial]()
    # The edges into the logits add up to the difference, so their sum says which sign helps.
    difference = scores[-1].sum()
    besides = _for_the_prediction(experiment, difference)

    def strengths(weight: float) -> Tensor:
        return weighed(scores, difference, weight) + besides

    def measure(size: int, weights: list[float]) -> list[Trial]:
        circuits = [grown(graph, strengths(weight), size) for weight in weights]
        known[:] = trials(experiment, circuits, next(iter(known), None))
        return list(known)

    for size in _sizes(int(graph.edges.sum()), wanted):
        weight, best = best_weight(partial(measure, size))
        curve.append(best)
        if best.within(wanted.faithfulness or FAITHFUL):
            break
    return curve, strengths(weight)


def _sizes(edges: int, wanted: Wanted) -> Iterator[int]:
    """Doubling. Unless a faithfulness was asked for, it stops at a small share of all edges."""
    size = wanted.size or _FEWEST_EDGES
    yield size
    while wanted.size is None and size < edges:
        size *= 2
        if wanted.faithfulness is None and size > max(_LARGEST_SHARE * edges, 4 * _FEWEST_EDGES):
            return
        yield size


def _where(lines: Sequence[int], chosen: Collection[int]) -> list[int]:
    return [index for index, line in enumerate(lines) if line in chosen]


# All of a model's neurons, layer after layer.
NeuronMask = Bool[Tensor, "neuron"]


class Size(NamedTuple):
    """The best neurons of one number: kept alone, and removed alone."""

    kept: Trial
    removed: Trial


class NeuronCircuit(NamedTuple):
    """The scores are from the prompts that chose, and the sizes are measured on `judges`."""

    ranked: Int[Tensor, "top"]
    scores: Float[Tensor, "place neuron"]
    sizes: list[Size]
    judges: Experiment


def find_neurons(
    experiment: Experiment, top: int, holdout: Holdout, given: Sequence[int] = ()
) -> NeuronCircuit:
    """The few neurons that carry a contrast: ranked by their paths, and judged on the real model.

    A neuron is in or out at all positions. Those that are out take their replacement, and the heads
    run freely on the stream that results. Neurons that are `given` keep their order.
    """
    held, others = held_out(experiment.cases, 0 if given else holdout)
    sizes = [size for size in _round_numbers(top) if size < top] + [top]
    _announce_neurons(experiment, len(others), len(held), len(sizes))
    scores = experiment.part(set(others)).mean_by_position("Scoring neurons", _scores).cpu()
    shares = scores.sum(0)
    choosing = experiment.part(set(others[:MOST_TO_CHOOSE_BY]))

    def ranking(weight: float) -> Int[Tensor, "top"]:
        return weighed(shares, shares.sum(), weight).topk(top).indices

    def measure(weights: list[float]) -> list[Trial]:
        return trials(
            choosing, [_mask(shares, ranking(each)) for each in weights], keeping=_keeping
        )

    ranked = torch.tensor(given[:top], device="cpu") if given else ranking(best_weight(measure)[0])
    judges = experiment.part(set(held or others))
    masks = [_mask(shares, ranked[:size]) for size in sizes]
    found = trials(judges, [*masks, *(~mask for mask in masks)], keeping=_keeping)
    kept, removed = found[: len(masks)], found[len(masks) :]
    return NeuronCircuit(ranked, scores, list(map(Size, kept, removed)), judges)


def _scores(batch: Batch) -> Float[Tensor, "prompt pos neuron"]:
    """The sum of all paths through each neuron."""
    run = batch.contrast()
    found = through_each_unit(by_neuron(PathSet(run)), ["neuron"])
    layers = sorted(found, key=lambda shares: shares.layer)
    return run.alignment.by_position(torch.cat([shares.values for shares in layers], -1), 1)


def _keeping(batch: Batch, keep: NeuronMask) -> Float[Tensor, "prompt pos d"]:
    counts = batch.model.weights.neuron_counts()
    by_layer = (~keep).to(batch.run.device).split(list(counts.values()))
    cuts = Cuts(dict(zip(map(neurons_of, counts), by_layer, strict=True)))
    return patching.rerun(batch.run, Patch(batch.graph, batch.replacement, cuts))


def _mask(shares: Float[Tensor, "neuron"], chosen: Int[Tensor, "some"]) -> NeuronMask:
    return torch.zeros_like(shares, dtype=torch.bool).index_fill_(0, chosen, True)


def _round_numbers(most: int) -> list[int]:
    return [step * 10**power for power in range(len(str(most))) for step in (1, 3)]


def _announce_neurons(experiment: Experiment, choosing: int, held: int, sizes: int) -> None:
    besides = 3  # Measuring also runs the prompt, its contrast and no neurons at all.
    scoring = PASSES_TO_SCORE * choosing
    weighing = (WEIGHTS_TRIED + besides * (1 + len(_STEPS))) * min(choosing, MOST_TO_CHOOSE_BY)
    judging = (2 * sizes + besides) * (held or choosing)
    experiment.announce("Neurons for", scoring + weighing + judging)
