"""What a family of paths adds up to, and how many paths it has."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from pathsum.frozen.run import FrozenRun
from pathsum.frozen.units import BIAS, PARTS, TOKEN
from pathsum.model.transformer import Transformer
from pathsum.paths.automaton import Automaton
from pathsum.paths.flow import allowed_positions, final_streams
from pathsum.paths.plan import make_plan

# Python's own integers, one for each position. Counts overflow any fixed width.
Counts = NDArray[np.object_]


def path_sum(run: FrozenRun, automaton: Automaton) -> float:
    """The sum of the matching paths, taken through the frozen stages."""
    plan = make_plan(run, automaton, backward=False)
    plan.cost.check("This sum", "Use a simpler pattern or a shorter prompt.")
    read = final_streams(plan)[:, run.target.positions]
    return float((read * run.target.covectors).cpu().double().sum())


def path_count(run: FrozenRun, automaton: Automaton) -> int:
    """The number of matching paths: the same recursion as their sum, with one for every value."""
    plan = make_plan(run, automaton, backward=False)
    counts: dict[object, Counts] = {}
    for leg in plan.legs:
        after = {key: counts.get(key, _zeros(run.length)) for key in leg.after}
        for branch, moves in zip(leg.stage.branches, leg.moves, strict=True):
            if branch.carried or not moves:
                continue
            heads: dict[tuple[int, int], NDArray[np.int64] | int] = defaultdict(int)
            allowed = allowed_positions(plan, leg, branch, moves).long().cpu().numpy()
            for move, where in zip(moves, allowed, strict=True):
                heads[move.before, move.after] = heads[move.before, move.after] + where
            for (before, onward), how_many in heads.items():
                within = _within_reach(counts[leg.before[before]], branch.reach)
                after[leg.after[onward]] = after[leg.after[onward]] + within * how_many
        for source, stream in leg.entries:
            # All the biases at a position are one source, and so are the three parts of input.
            again = source.unit == BIAS and leg.stage is not run.stages[0]
            merged = source.unit in PARTS and source.unit != TOKEN and automaton.parts != PARTS
            if not again and not merged:
                key = leg.after[stream]
                after[key] = after[key] + (np.array(automaton.start(source.unit)) == key.state)
        counts = dict(after.items())
    return sum(
        int(count[end]) for count in counts.values() for end in run.target.positions.tolist()
    )


def model_path_count(weights: Transformer, view: str, length: int) -> int:
    """How many paths reach the last of `length` tokens. It needs no run, and no weights."""
    counts = _zeros(length) + 1
    for block in weights.blocks:
        attention = block.attention
        written = attention.heads * _within_reach(counts, attention.window or length)
        if block.mlp and view == "step":
            written = written + (counts if block.parallel else counts + written)
        counts = counts + written + (block.mlp is not None and view == "source")
    return int(counts[-1])


def _zeros(length: int) -> Counts:
    return np.zeros(length, dtype=object)


def _within_reach(counts: Counts, reach: int) -> Counts:
    running = np.cumsum(counts)
    return running - np.concatenate([_zeros(min(reach, len(counts))), running[:-reach]])
