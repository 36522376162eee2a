"""The few neurons that carry a contrast: ranked by their paths, and judged on the real model.

A neuron is in or out at all positions. Those that are out take their replacement, and the heads
run freely on the stream that results.
"""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from pathsum.circuits import patching
from pathsum.circuits.experiment import Batch, Experiment
from pathsum.circuits.hooks import Cuts, Patch
from pathsum.circuits.search import (
    HELPING_WEIGHTS,
    MOST_TO_CHOOSE_BY,
    PASSES_TO_SCORE,
    Trial,
    held_out,
    nearest,
    trials,
    weighed,
)
from pathsum.linearised.sites import neurons_spot
from pathsum.paths.sets import PathSet
from pathsum.paths.through import by_neuron, through_each_neuron

# All of a model's neurons, layer after layer.
Mask = Bool[Tensor, "neuron"]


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


def find_neurons(experiment: Experiment, top: int, holdout: float | None) -> NeuronCircuit:
    held, others = held_out(experiment, holdout)
    sizes = [size for size in _round_numbers(top) if size < top] + [top]
    _announce(experiment, len(others), len(held), len(sizes))
    scores = experiment.part(set(others)).mean_by_position("Scoring neurons", _scores).cpu()
    shares = scores.sum(0)
    rankings = [each.topk(top).indices for each in weighed(shares, shares.sum())]
    choosing = experiment.part(set(others[:MOST_TO_CHOOSE_BY]))
    tried = trials(choosing, [_mask(shares, ranking) for ranking in rankings], keeping=_keeping)
    ranked = rankings[nearest(tried)]
    judges = experiment.part(set(held or others))
    masks = [_mask(shares, ranked[:size]) for size in sizes]
    found = trials(judges, [*masks, *(~mask for mask in masks)], keeping=_keeping)
    kept, removed = found[: len(masks)], found[len(masks) :]
    return NeuronCircuit(ranked, scores, list(map(Size, kept, removed)), judges)


def _scores(batch: Batch) -> Float[Tensor, "prompt row neuron"]:
    """The sum of all paths through each neuron."""
    found = through_each_neuron(by_neuron(PathSet(batch.contrast())))
    layers = sorted(found, key=lambda shares: shares.layer)
    return torch.cat([shares.values for shares in layers], -1)


def _keeping(batch: Batch, keep: Mask) -> Float[Tensor, "prompt pos d"]:
    counts = batch.model.weights.neuron_counts()
    by_layer = (~keep).to(batch.run.device).split(list(counts.values()))
    cuts = Cuts(dict(zip(map(neurons_spot, counts), by_layer, strict=True)))
    return patching.rerun(batch.run, Patch(batch.graph, batch.replacement, cuts))


def _mask(shares: Float[Tensor, "neuron"], chosen: Int[Tensor, "some"]) -> Mask:
    return torch.zeros_like(shares, dtype=torch.bool).index_fill_(0, chosen, True)


def _round_numbers(most: int) -> list[int]:
    return [step * 10**power for power in range(len(str(most))) for step in (1, 3)]


def _announce(experiment: Experiment, choosing: int, held: int, sizes: int) -> None:
    besides = 3  # Measuring also runs the prompt, its contrast and no neurons at all.
    scoring = PASSES_TO_SCORE * choosing
    weighing = (len(HELPING_WEIGHTS) + besides) * min(choosing, MOST_TO_CHOOSE_BY)
    judging = (2 * sizes + besides) * (held or choosing)
    experiment.announce("Neurons for", scoring + weighing + judging)
