"""The two ends of a path: tails, which lead to the target, and inputs, which have taken no step.

A tail is worth one covector at one position, so following it back costs a single row.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jaxtyping import Float, Int
from torch import Tensor

from pathsum.frozen.branches import Branch
from pathsum.frozen.run import FrozenRun, Stage
from pathsum.frozen.units import INPUT, PARTS, Node, Unit
from pathsum.model.linear import EVERYWHERE, At


@dataclass(frozen=True, eq=False, slots=True)
class Tail:
    """The last steps of a path, the first of which reads `position`.

    `worth` is a covector on that step's values. With no steps, it is the target's own.
    """

    steps: tuple[Node, ...]
    position: int
    branch: Branch | None
    worth: Tensor

    @property
    def head(self) -> int:
        """Which of the branch's units the first step is."""
        return max(self.steps[0].unit.head, 0) if self.steps else 0

    def longer(self, branch: Branch, head: int, source: int, worth: Float[Tensor, "r"]) -> "Tail":
        return Tail((Node(branch.units[head], self.position), *self.steps), source, branch, worth)


@dataclass(frozen=True)
class Level:
    """The tails that can go on at a stage, and what the stream after that stage is worth to each."""

    stage: Stage
    tails: list[int]
    positions: Int[Tensor, "tail"]
    covectors: Float[Tensor, "tail d"]


def roots(run: FrozenRun) -> list[Tail]:
    ends = zip(run.target.positions.tolist(), run.target.covectors, strict=True)
    return [Tail((), position, None, covector) for position, covector in ends]


def descend(run: FrozenRun, tails: Sequence[Tail]) -> Iterator[Level]:
    """Carry the tails back along the wire to the first stage, all together."""
    waiting: dict[Branch | None, list[int]] = {}
    for index, tail in enumerate(tails):
        waiting.setdefault(tail.branch, []).append(index)
    positions = run.index([tail.position for tail in tails])
    covectors = run.zeros(len(tails), run.trace.weights.width)
    active = waiting.get(None, [])
    for index in active:
        covectors[index] = tails[index].worth
    for stage in reversed(run.stages):
        if active:
            g, at = covectors[active], positions[active]
            yield Level(stage, active, at, g)
            for branch in stage.branches:
                if branch.carried:
                    worth = branch.write_transposed(g, at)
                    covectors[active] += branch.values_transposed(worth, at)
        for branch in stage.branches:
            if joining := waiting.get(branch):
                inner = run.zeros(len(joining), len(branch.units), branch.width)
                for row, index in enumerate(joining):
                    inner[row, tails[index].head] = tails[index].worth
                covectors[joining] = branch.values_transposed(inner, positions[joining])
                active = active + joining


def inputs(
    run: FrozenRun, parts: Sequence[Unit], at: At = EVERYWHERE
) -> dict[Branch | None, Tensor]:
    """The values that each branch reads from input that has taken no step: [part, pos, head, r].

    Under None is what the target reads, as one head that is as wide as the stream.
    """
    x = run.zeros(len(parts), *run.trace.embeddings[at].shape)
    found: dict[Branch | None, Tensor] = {}
    for stage in run.stages:
        entered = x
        for branch in stage.branches:
            if branch.carried:
                x = x + branch.write(branch.values(entered, at), at)
            else:
                found[branch] = branch.values(entered, at)
        for source in stage.sources:
            if source.unit in PARTS and (vectors := source.vectors(at)) is not None:
                x[parts.index(INPUT if INPUT in parts else source.unit)] += vectors
    found[None] = x.unsqueeze(-2)
    return found
