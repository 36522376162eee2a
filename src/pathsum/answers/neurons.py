"""A circuit of neurons, and how faithful its largest few are."""

from bisect import bisect_right
from itertools import accumulate
from typing import TypedDict

from pathsum.answers.about import experts_notes
from pathsum.answers.circuits import LocatedRow, faithfulness_interval, located
from pathsum.answers.experiments import AboutExperiment
from pathsum.circuits.experiment import Experiment
from pathsum.circuits.neurons import NeuronCircuit, Size
from pathsum.datasets.prompts import Prompts
from pathsum.linearised.units import Unit


class NeuronRow(LocatedRow):
    """Its value is the mean of all paths through it. Its position is where most of that is."""

    layer: int
    number: int


class SizeMeasured(TypedDict):
    """With only these neurons kept, and then with only these removed."""

    neurons: int
    kept: float
    faithfulness: float | None
    interval: list[float] | None
    kl: float
    removed: float
    lost: float | None


class FoundNeurons(AboutExperiment[NeuronRow]):
    """Everything measured is on the prompts that were held out, or on all if `held_out` is 0."""

    def __init__(self, experiment: Experiment, read: Prompts, circuit: NeuronCircuit) -> None:
        judges, whole = circuit.judges, circuit.sizes[-1].kept
        super().__init__(judges, read, whole.totals, ())
        self.notes += experts_notes(experiment.model)
        self.prompts = experiment.prompts
        self.held_out = 0 if judges is experiment else len(set(judges.contents))
        self.empty = float(whole.empty.targets.mean())
        self.empty_kl = float(whole.empty.divergences.mean())
        self.curve = list(map(_measured, circuit.sizes))
        self.faithfulness = whole.faithfulness
        counts = experiment.model.weights.neuron_counts()
        self.neurons = sum(counts.values())
        # The scores have every layer's neurons, end to end.
        layers, starts = list(counts), list(accumulate(counts.values(), initial=0))
        scores = circuit.scores[:, circuit.ranked]
        values, places = scores.sum(0).tolist(), scores.abs().argmax(0).tolist()
        rows = []
        for index, value, place in zip(circuit.ranked.tolist(), values, places, strict=True):
            block = bisect_right(starts, index) - 1
            layer, number = layers[block], index - starts[block]
            unit = Unit("neuron", layer, number)
            rows.append(
                NeuronRow(unit, value, layer=layer, number=number, **located(experiment, place))
            )
        self.rows = tuple(rows)


def _measured(size: Size) -> SizeMeasured:
    kept, left = size.kept, size.removed.faithfulness
    return SizeMeasured(
        neurons=int(kept.keep.sum()),
        kept=float(kept.kept.targets.mean()),
        faithfulness=kept.faithfulness,
        interval=faithfulness_interval(kept),
        kl=float(kept.kept.divergences.mean()),
        removed=float(size.removed.kept.targets.mean()),
        lost=None if left is None else 1 - left,
    )
