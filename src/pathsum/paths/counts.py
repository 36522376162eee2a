"""How many paths there are: the same recursion as their sum, with one for every value."""

import numpy as np
from numpy.typing import NDArray

from pathsum.linearised.branches import Branch
from pathsum.linearised.run import LinearRun
from pathsum.linearised.stages import Source, Walk
from pathsum.linearised.units import INPUT, PARTS, Unit
from pathsum.model.transformer import Transformer
from pathsum.paths.automaton import Automaton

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
    for block in weights.blocks:
        attention = block.attention
        written = attention.heads * _within_reach(counts, attention.window or length)
        if block.mlp and view == "step":
            written = written + (counts if block.parallel else counts + written)
        counts = counts + written + (block.mlp is not None and view == "source")
    return int(counts[-1])


class _Counter(Walk[Counts]):
    def __init__(self, run: LinearRun, automaton: Automaton) -> None:
        self.automaton, self.rows = automaton, np.arange(run.length)
        self.counts: Counts = np.zeros((automaton.states + 1, run.length), dtype=object)
        # The prompt's own rows see every row before them, and an answer's may not.
        self.answers = slice(run.length - len(run.case.parents), None)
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
        reached = _within_reach(counts, reach)
        reached[:, self.answers] = counts @ ((self.back >= 0) & (self.back < reach)).T
        return reached

    def enter(self, source: Source) -> None:
        # All the biases at a position are one source, and so may be the three parts of input.
        as_input = source.unit in PARTS and INPUT in self.automaton.gathered
        unit = INPUT if as_input else source.unit
        if unit not in self.entered:
            self.entered.add(unit)
            self.counts[self.automaton.starts[source.unit][0], self.rows] += self._members(source)

    def _members(self, source: Source) -> Counts | int:
        """Every neuron counts, as it does as a step. A feature counts where it is active."""
        if source.basis is None:
            return 1
        if source.unit.kind == "neuron":
            return len(source.basis.numbers)
        active = source.basis.amounts[self.automaton.run.at()].count_nonzero(-1)
        return np.array(active.tolist(), dtype=object)


def _within_reach(counts: Counts, reach: int) -> Counts:
    running = np.cumsum(counts, -1)
    running[..., reach:] = running[..., reach:] - running[..., :-reach]
    return running
