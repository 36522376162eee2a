"""Rows of the vocabulary: what a run predicts, and which tokens a vector pushes up or down."""

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.draw.blocks import Line, TextBlock
from pathsum.linear.run import LinearRun
from pathsum.model.tokens import Vocabulary
from pathsum.questions.result import Row
from pathsum.text import quote

VECTORS_AT_ONCE = 256  # Each makes a row as long as the vocabulary.


class TokenRow(Row):
    id: int


def top_tokens(
    vocabulary: Vocabulary, values: Float[Tensor, "row vocab"], most: int
) -> list[list[TokenRow]]:
    """For each row of values, its largest."""
    top = values[:, : vocabulary.size].topk(min(most, vocabulary.size))
    return [
        [TokenRow(vocabulary.label(n), value, id=n) for n, value in zip(ids, largest, strict=True)]
        for ids, largest in zip(top.indices.tolist(), top.values.tolist(), strict=True)
    ]


def logits_of(run: LinearRun, position: int) -> Float[Tensor, "*runs vocab"]:
    at = run.at(slice(position, position + 1))
    return run.rules.runs.measure(lambda trace: trace.logits(at))[..., 0, :]


def predictions(run: LinearRun, logits: Float[Tensor, "vocab"], most: int) -> list[TokenRow]:
    """The likeliest tokens, with their probabilities as values."""
    return top_tokens(run.model.vocabulary, logits.softmax(-1)[None], most)[0]


def centred_logits(run: LinearRun, vectors: Float[Tensor, "term d"]) -> Float[Tensor, "term vocab"]:
    """What each vector in the final stream adds to every logit, less the mean."""
    normed = run.rules.norm(run.trace.end.norm).forward(vectors, run.at(run.target.rows))
    logits = run.trace.weights.unembed.forward(normed)
    return logits - logits.mean(-1, keepdim=True)


def up_and_down(
    run: LinearRun, vector: Float[Tensor, "d"], most: int
) -> tuple[list[TokenRow], list[TokenRow]]:
    up, down = pushes(run, torch.stack([vector, -vector]), most)
    return up, [TokenRow(row.name, -row.value, id=row.id) for row in down]


def pushes(run: LinearRun, vectors: Float[Tensor, "term d"], most: int) -> list[list[TokenRow]]:
    """The tokens that each vector pushes up most: none, unless the target is read in one prediction."""
    if not run.reads_one_prediction:
        return [[] for _ in vectors]
    return [
        [row for row in largest if row.value > 0]
        for some in vectors.split(VECTORS_AT_ONCE)
        for largest in top_tokens(run.model.vocabulary, centred_logits(run, some), most)
    ]


def pushed(up: Sequence[Row], down: Sequence[Row]) -> Iterator[TextBlock]:
    for way, rows in (("up", up), ("down", down)):
        yield Line([f"It pushes {way} most:", *(quote(row.name) for row in rows)])


def tokens_of(rows: Sequence[Row]) -> str:
    return " ".join(quote(row.name) for row in rows)
