"""What each of some single paths adds to the stream where the target is read."""

from collections.abc import Sequence

from jaxtyping import Float
from torch import Tensor

from pathsum.frozen.run import FrozenRun
from pathsum.frozen.units import INPUT, PARTS, Node


def path_vectors(
    run: FrozenRun, paths: Sequence[tuple[Node, ...]]
) -> tuple[Float[Tensor, "path d"], Float[Tensor, "path"]]:
    """Each path's vector, and its weight: the product of the attention on its way. One row each."""
    x, weights = run.zeros(len(paths), run.trace.weights.width), run.zeros(len(paths)) + 1
    at, taken = run.index([path[0].position for path in paths]), [1] * len(paths)
    for stage in run.stages:
        entered, were = x.clone(), at.clone()
        for branch in sorted(stage.branches, key=lambda branch: not branch.carried):
            if branch.carried:
                x += branch.write(branch.values(entered, were), were)
                continue
            rows = [
                n for n, p in enumerate(paths) if p[taken[n] :] and p[taken[n]].unit in branch.units
            ]
            if not rows:
                continue
            steps = [paths[n][taken[n]] for n in rows]
            heads = run.index([branch.units.index(step.unit) for step in steps])
            to, own = run.index([step.position for step in steps]), run.index(range(len(rows)))
            attention = branch.pattern(to)[heads, own, were[rows]]
            mixed = run.zeros(len(rows), len(branch.units), branch.width)
            mixed[own, heads] = (
                branch.values(entered[rows], were[rows])[own, heads] * attention[:, None]
            )
            x[rows], at[rows] = branch.write(mixed, to), to
            weights[rows] *= attention
            taken = [count + (n in rows) for n, count in enumerate(taken)]
        for source in stage.sources:
            names = (source.unit, INPUT) if source.unit in PARTS else (source.unit,)
            rows = [n for n, path in enumerate(paths) if taken[n] == 1 and path[0].unit in names]
            if rows and (vectors := source.vectors(at[rows])) is not None:
                x[rows] += vectors
    return x, weights
