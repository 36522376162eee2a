"""The sum of all paths, taken through the linear stages. It checks the measured total.

With no pattern to keep to, there is one stream. So an MLP's bias can travel with it, where alone it
would cost half of the MLP again.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from pathsum.errors import PathsumError
from pathsum.linear.branches import Branch
from pathsum.linear.run import LinearRun
from pathsum.linear.stages import Source, Stage, Walk, with_own_bias
from pathsum.linear.targets import exact
from pathsum.model.loading import Loaded
from pathsum.model.maps import At
from pathsum.model.transformer import Transformer
from pathsum.model.units import INPUT, PARTS, Unit
from pathsum.paths.automaton import Automaton


def whole_stream(run: LinearRun) -> Float[Tensor, "prompt pos d"]:
    total = _Total(run, run.live_stages, run.everywhere)
    total.walk(run.live_stages, "Summing paths")
    return total.stream


def check_rounding(model: Loaded, errors: Tensor, sizes: Tensor) -> None:
    """Refuse an error that has lost over half the digits of the terms that were added up."""
    precision = torch.finfo(model.weights.dtype)
    # The probability of a long answer can be so small that its covector underflows.
    allowed = sizes * precision.eps**0.5 + precision.tiny / precision.eps
    if not (errors.abs() <= allowed).all():
        raise PathsumError(
            f"The paths of {model.name} miss the measured total by {errors.abs().max():.2g}, which is "
            "far beyond rounding, so no value is given. If its weights have changed since it was "
            "loaded, load it again. Otherwise load it in float64, and report this if it stays."
        )


def stepless_sums(run: LinearRun) -> Float[Tensor, "prompt"]:
    """The sum of the paths that take no step. They never leave the rows that the target reads."""
    stages = []
    for stage in run.stages:
        sources = tuple(source for source in stage.sources if not stage.is_stepped(source))
        stages.append(replace(stage, steps=(), sources=sources))
    total = _Total(run, stages, run.read)
    total.walk(stages)
    return exact(total.stream * run.target.covectors).sum((1, 2))


class _Total(Walk[Tensor]):
    def __init__(self, run: LinearRun, stages: Sequence[Stage], at: At) -> None:
        self.at = at
        self.stream = run.zeros(len(run.cases), run.length, run.width)[:, at.positions]
        self.with_bias = with_own_bias(stages)

    def read(self, branch: Branch) -> Float[Tensor, "prompt pos d"]:
        """What the branch adds to the stream."""
        if branch in self.with_bias:
            return branch.reader.affine(self.stream, self.at)
        mixed = branch.mixing.forward(branch.read(self.stream, self.at), self.at.prompts)
        return branch.write(mixed, self.at)

    def carry(self, wire: Branch) -> None:
        self.stream += self.read(wire)

    def write(self, branch: Branch, read: Tensor) -> None:
        self.stream += read

    def enter(self, source: Source) -> None:
        if source.bias_of not in self.with_bias and (found := source.vectors(self.at)) is not None:
            self.stream += found


# Python's own integers, whose last axis is the position. Counts overflow any fixed width.
Counts = NDArray[np.object_]


def path_count(run: LinearRun, automaton: Automaton) -> int:
    """The number of matching paths in the first prompt."""
    counter = _Counter(run, automaton)
    counter.walk(run.stages)
    accepted = counter.counts[np.flatnonzero(automaton.accepts)]
    return int(accepted[:, run.target.rows.tolist()].sum())


def model_path_count(weights: Transformer, view: str, length: int) -> int:
    """How many paths reach the last of `length` tokens. It needs no run, and no weights."""
    counts = np.ones(length, dtype=object)
    entering = []
    for layer, block in enumerate(weights.blocks):
        entering.append(counts)
        read = entering[block.mixer.layer_read(layer, "V")]
        written = block.mixer.heads * _within_reach(read, block.mixer.window or length)
        if block.mlp and view == "step":
            written = written + (counts if block.parallel else counts + written)
        counts = counts + written + (block.mlp is not None and view == "source")
    return int(counts[-1])


class _Counter(Walk[Counts]):
    def __init__(self, run: LinearRun, automaton: Automaton) -> None:
        self.automaton, self.rows = automaton, np.arange(run.length)
        self.counts: Counts = np.zeros((automaton.states + 1, run.length), dtype=object)
        # The prompt's own rows see every row before them, and one of several answers' may not.
        case, first = run.case, run.alignment.first
        self.line = [position - first for position in case.in_line[first:]]
        self.answers = slice(
            case.length - first, (case.length if case.stretch else case.shown) - first
        )
        self.back = run.distances(self.answers).cpu().numpy()
        self.entered: set[Unit] = set()

    def read(self, branch: Branch) -> Counts:
        return self.counts[:-1].copy()

    def carry(self, wire: Branch) -> None:
        pass

    def write(self, branch: Branch, read: Counts) -> None:
        table = self.automaton.table(branch.units)[:, 0].cpu().numpy()
        reached = [self._reached(read, reach) for reach in branch.mixing.reaches]
        for numbers, _ in self.automaton.alike[branch.units]:
            arriving = reached[numbers.start // branch.units.count] * len(numbers)
            np.add.at(self.counts, (table[..., numbers.start], self.rows), arriving)

    def _reached(self, counts: Counts, reach: int) -> Counts:
        reached = counts.copy()
        reached[:, self.line] = _within_reach(counts[:, self.line], reach)
        reached[:, self.answers] = counts @ ((self.back >= 0) & (self.back < reach)).T
        return reached

    def enter(self, source: Source) -> None:
        # All the biases at a position are one source, and so may be the three parts of input.
        as_input = source.unit in PARTS and INPUT in self.automaton.layerless
        unit = INPUT if as_input else source.unit
        if unit not in self.entered:
            self.entered.add(unit)
            self.counts[self.automaton.starts[source.unit][0], self.rows] += self._members(source)

    def _members(self, source: Source) -> Counts | int:
        """Every neuron counts, as it does as a step. A feature counts where it is active."""
        if source.basis is None:
            return 1
        if source.unit.kind != "feature":
            return len(source.basis.numbers)
        active = source.basis.amounts[self.automaton.run.at()].count_nonzero(-1)
        return np.array(active.tolist(), dtype=object)


def _within_reach(counts: Counts, reach: int) -> Counts:
    running = np.cumsum(counts, -1)
    running[..., reach:] = running[..., reach:] - running[..., :-reach]
    return running
