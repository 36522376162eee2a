"""One layer of attention heads: its weights, and what a run leaves behind."""

from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.model.linear import NO_NORM, FrozenNorm, Linear, Norm
from pathsum.model.rotary import Rotary


@dataclass(frozen=True, eq=False)
class Attention:
    """Keys and values may have fewer heads than queries; neighbouring queries then share them."""

    query: Linear
    key: Linear
    value: Linear
    output: Linear
    heads: int
    scale: float
    norm: Norm = NO_NORM
    out_norm: Norm = NO_NORM
    rotary: Rotary | None = None
    window: int | None = None
    # Shortformer positions: added to what queries and keys read, never to the stream.
    positions: Float[Tensor, "context d"] | None = None
    # Patterns that replace the softmax, by head.
    given: tuple[tuple[int, Float[Tensor, "_ _"]], ...] = ()

    @property
    def head_width(self) -> int:
        return self.query.weight.shape[1] // self.heads

    @property
    def group(self) -> int:
        """How many query heads share one key and value head."""
        return self.query.weight.shape[1] // self.key.weight.shape[1]

    @property
    def position_kinds(self) -> list[str]:
        kinds = {"rotary": self.rotary, "shortformer": self.positions, "window": self.window}
        return [kind for kind, setting in kinds.items() if setting is not None]

    @cached_property
    def value_bias(self) -> Float[Tensor, "head r"] | None:
        offset = self.value.offset(self.norm)
        return None if offset is None else self.by_head(offset)

    @cached_property
    def output_bias(self) -> Float[Tensor, "d"] | None:
        """The output for a zero stream. Each row of a pattern sums to one, so no run changes it."""
        if self.value_bias is None:
            return self.output.bias
        return self.output.affine(self.value_bias.flatten())

    def by_head_transposed(self, g: Float[Tensor, "*batch head r"]) -> Float[Tensor, "*batch wide"]:
        shared = g if self.group == 1 else g.unflatten(-2, (-1, self.group)).sum(-2)
        return shared.flatten(-2)

    def by_head(self, x: Float[Tensor, "*batch wide"]) -> Float[Tensor, "*batch head r"]:
        """Queries, keys or values cut into heads, with shared heads repeated."""
        x = x.unflatten(-1, (-1, self.head_width))
        return x if x.shape[-2] == self.heads else x.repeat_interleave(self.group, -2)


@dataclass(frozen=True, eq=False)
class AttentionTrace:
    weights: Attention
    norm: FrozenNorm
    queries: Float[Tensor, "head pos r"]
    keys: Float[Tensor, "head pos r"]
    values: Float[Tensor, "pos head r"]
    pattern: Float[Tensor, "head pos pos"]
    out_norm: FrozenNorm


def attend(
    weights: Attention,
    x: Float[Tensor, "pos d"],
    divisors: AttentionTrace | None = None,
    patterns: AttentionTrace | None = None,
) -> tuple[Float[Tensor, "pos d"], AttentionTrace]:
    """What the layer adds to the stream x. Divisors and patterns may come from another run."""
    norm = divisors.norm if divisors else weights.norm.freeze(x)
    read = norm.affine(x)
    located = read if weights.positions is None else read + weights.positions[: len(x)]
    queries = weights.by_head(weights.query.affine(located)).transpose(0, 1)
    keys = weights.by_head(weights.key.affine(located)).transpose(0, 1)
    if weights.rotary:
        queries, keys = weights.rotary.turn(queries), weights.rotary.turn(keys)
    pattern = patterns.pattern if patterns else _pattern(weights, queries, keys)
    values = weights.by_head(weights.value.affine(read))
    mixed = (pattern @ values.transpose(0, 1)).transpose(0, 1)
    output = weights.output.affine(mixed.flatten(-2))
    out_norm = divisors.out_norm if divisors else weights.out_norm.freeze(output)
    trace = AttentionTrace(weights, norm, queries, keys, values, pattern, out_norm)
    return out_norm.affine(output), trace


def _pattern(
    weights: Attention, queries: Float[Tensor, "head pos r"], keys: Float[Tensor, "head pos r"]
) -> Float[Tensor, "head pos pos"]:
    length = queries.shape[1]
    hidden = queries.new_full((length, length), -torch.inf)
    mask = (
        hidden.triu(1) if weights.window is None else hidden.triu(1) + hidden.tril(-weights.window)
    )
    scores = torch.baddbmm(mask, queries, keys.transpose(1, 2), alpha=weights.scale)
    # In place: at long prompts, touching fresh memory costs more than the softmax does.
    pattern = torch.softmax(scores, -1, out=scores)
    for head, given in weights.given:
        pattern[head] = given[:length, :length]
    return pattern
