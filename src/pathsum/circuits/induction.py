"""Heads that look back in a set way, found on random tokens that are then repeated."""

from collections import Counter
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.circuits.margins import Margin
from pathsum.errors import PathsumError
from pathsum.linearised.cases import Case
from pathsum.linearised.run import LinearRun, freeze
from pathsum.linearised.units import Unit
from pathsum.model.loading import Loaded
from pathsum.paths.sets import PathSet
from pathsum.paths.splits import last_writers

SCORES = ("induction", "previous", "duplicate")
INDUCTION_HEAD = 0.4

_SEQUENCES, _LONGEST = 4, 50
_PLACES = 6


@dataclass(frozen=True)
class Behaviour:
    """`feeders` gives, for each induction head, the head that adds most to its keys' margin."""

    scores: list[Float[Tensor, "score head"]]  # by layer
    feeders: dict[Unit, tuple[Unit, float]]
    period: int


def behaviour(model: Loaded, seed: int) -> Behaviour:
    weights, vocabulary = model.weights, model.vocabulary
    start = [] if vocabulary.bos is None else [vocabulary.bos]
    period = min(_LONGEST, (weights.context - len(start)) // 2, vocabulary.size - len(start))
    if period < 2:
        raise PathsumError("This model has too few tokens or positions for a repeated sequence.")
    random = torch.Generator("cpu").manual_seed(seed)
    runs = []
    for _ in range(_SEQUENCES):
        shuffled = torch.randperm(vocabulary.size, generator=random, device="cpu").tolist()
        ids = [token for token in shuffled[: period + 1] if token not in start][:period]
        # Only its attention is read, so any target will do.
        case = Case((*start, *ids, *ids), (), position=0, target=(0,), view="source")
        run = freeze(model, [case])
        runs.append([_scores(layer.pattern[0], period) for layer in run.trace.attention])
    scores = [torch.stack(layer).mean(0) for layer in zip(*runs, strict=True)]
    induction_heads = [
        Unit("head", layer, head)
        for layer in range(1, len(scores))
        for head in (scores[layer][0] >= INDUCTION_HEAD).nonzero()[:, 0].tolist()
        if head not in dict(weights.blocks[layer].attention.given)
    ]
    return Behaviour(scores, {head: _feeder(run, head, period) for head in induction_heads}, period)


def _scores(pattern: Float[Tensor, "head pos pos"], period: int) -> Float[Tensor, "score head"]:
    """Mean attention at a set distance: in the second copy, or for `previous`, in both."""
    looks = [(period - 1, period), (1, 2 * period - 1), (period, period)]
    return torch.stack([pattern.diagonal(-back, 1, 2)[:, -last:].mean(-1) for back, last in looks])


def _feeder(run: LinearRun, head: Unit, period: int) -> tuple[Unit, float]:
    # The places where it looks most as an induction head should.
    pattern = run.trace.attention[head.layer].pattern[0, head.number]
    places = pattern.diagonal(1 - period)[-period:].topk(min(_PLACES, period)).indices
    margins: Counter[Unit] = Counter()
    for to in (places + run.length - period).tolist():
        target = Margin(run, head, to, to - period + 1).target("K")
        writers = last_writers(PathSet(run.aimed_at(target)))
        margins.update({unit: value for unit, value in writers.items() if unit.kind == "head"})
    feeder, margin = margins.most_common(1)[0]
    return feeder, margin / len(places)
