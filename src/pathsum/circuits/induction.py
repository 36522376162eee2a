"""Heads that look back in a set way, found on random tokens that are then repeated."""

from collections import Counter
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.circuits.attention import KEY, Look
from pathsum.errors import PathsumError
from pathsum.frozen.run import freeze
from pathsum.frozen.units import Unit
from pathsum.model.tokens import Vocabulary
from pathsum.model.transformer import Trace, Transformer, forward
from pathsum.paths.splits import last_writers

SCORES = ("induction", "previous", "duplicate")
INDUCTION_HEAD = 0.4

_SEQUENCES, _LONGEST = 4, 50
_LOOKS = 6


@dataclass(frozen=True)
class Behaviour:
    """`feeders` gives, for each induction head, the head that adds most to its keys' margin."""

    scores: list[Float[Tensor, "score head"]]  # by layer
    feeders: dict[Unit, tuple[Unit, float]]
    period: int


def behaviour(weights: Transformer, vocabulary: Vocabulary, seed: int) -> Behaviour:
    start = [] if vocabulary.bos is None else [vocabulary.bos]
    period = min(_LONGEST, (weights.context - len(start)) // 2, vocabulary.size - len(start))
    if period < 2:
        raise PathsumError("This model has too few tokens or positions for a repeated sequence.")
    random = torch.Generator("cpu").manual_seed(seed)
    runs = []
    for _ in range(_SEQUENCES):
        shuffled = torch.randperm(vocabulary.size, generator=random, device="cpu").tolist()
        ids = [token for token in shuffled[: period + 1] if token not in start][:period]
        trace = forward(weights, weights.embed_tokens(start + ids + ids))
        runs.append([_scores(layer.pattern, period) for layer in trace.attention])
    scores = [torch.stack(layer).mean(0) for layer in zip(*runs, strict=True)]
    induction_heads = [
        Unit("head", layer, head)
        for layer in range(1, len(scores))
        for head in (scores[layer][0] >= INDUCTION_HEAD).nonzero()[:, 0].tolist()
        if head not in dict(weights.blocks[layer].attention.given)
    ]
    return Behaviour(
        scores, {head: _feeder(trace, head, period) for head in induction_heads}, period
    )


def _scores(pattern: Float[Tensor, "head pos pos"], period: int) -> Float[Tensor, "score head"]:
    """Mean attention at a set distance: in the second copy, or for `previous`, in both."""
    looks = [(period - 1, period), (1, 2 * period - 1), (period, period)]
    return torch.stack([pattern.diagonal(-back, 1, 2)[:, -last:].mean(-1) for back, last in looks])


def _feeder(trace: Trace, head: Unit, period: int) -> tuple[Unit, float]:
    length, attention = len(trace.embeddings), trace.attention[head.layer]
    # The places where it looks most as an induction head should.
    looks = attention.pattern[head.head].diagonal(1 - period)[-period:].topk(min(_LOOKS, period))
    margins: Counter[Unit] = Counter()
    for to in (looks.indices + length - period).tolist():
        target = Look(attention, head, to, to - period + 1).target(KEY)
        writers = last_writers(freeze(trace, [""] * length, "source", target))
        margins.update({unit: value for unit, value in writers.items() if unit.kind == "head"})
    feeder, margin = margins.most_common(1)[0]
    return feeder, margin / len(looks.indices)
