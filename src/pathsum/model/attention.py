"""One layer of attention heads: its weights, and what a run leaves behind."""

from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.model.linear import EVERYWHERE, NO_NORM, At, FrozenNorm, Linear, Norm, clamp_gate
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
    # Each norms one head at a time, or all of them together, as the size of its gain says.
    query_norm: Norm = NO_NORM
    key_norm: Norm = NO_NORM
    clamp: float | None = None  # on queries, keys and values
    rotary: Rotary | None = None
    window: int | None = None
    softcap: float | None = None
    slopes: tuple[float, ...] | None = None  # ALiBi
    sinks: Float[Tensor, "head"] | None = None  # a score that takes attention and gives nothing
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
        kinds = {
            "rotary": self.rotary,
            "ALiBi": self.slopes,
            "shortformer": self.positions,
            f"a window of {self.window}": self.window,
        }
        return [kind for kind, setting in kinds.items() if setting is not None]

    @cached_property
    def value_bias(self) -> Float[Tensor, "wide"] | None:
        return self.value.offset(self.norm)

    @cached_property
    def output_bias(self) -> Float[Tensor, "d"] | None:
        """The output for a zero stream, if each row of the pattern sums to one."""
        if self.value_bias is None:
            return self.output.bias
        return self.output.affine(self.by_head(self.value_bias).flatten())

    def by_head(self, x: Float[Tensor, "*batch wide"]) -> Float[Tensor, "*batch head r"]:
        """Queries, keys or values cut into heads, with shared heads repeated."""
        x = x.unflatten(-1, (-1, self.head_width))
        return x if x.shape[-2] == self.heads else x.repeat_interleave(self.group, -2)

    def by_head_transposed(self, g: Float[Tensor, "*batch head r"]) -> Float[Tensor, "*batch wide"]:
        shared = g if self.group == 1 else g.unflatten(-2, (-1, self.group)).sum(-2)
        return shared.flatten(-2)

    def visible(self, length: int, like: Tensor) -> Float[Tensor, "dst src"]:
        """Zero where a position can be read, and minus infinity where it cannot."""
        hidden = like.new_full((length, length), -torch.inf)
        return hidden.triu(1) if self.window is None else hidden.triu(1) + hidden.tril(-self.window)


@dataclass(frozen=True, eq=False)
class Shaping:
    """The norm and the clamp that follow the query, key or value matrix, both frozen.

    The norm's input is cut into pieces as wide as its gain.
    """

    norm: FrozenNorm
    kept: Float[Tensor, "*rows wide"] | None  # the share of each entry that the clamp leaves

    def forward(self, x: Tensor, at: At = EVERYWHERE) -> Tensor:
        return self._clamped(self.norm.forward(_pieces(x, self.norm.norm), at).flatten(-2), at)

    def affine(self, x: Tensor, at: At = EVERYWHERE) -> Tensor:
        return self._clamped(self.norm.affine(_pieces(x, self.norm.norm), at).flatten(-2), at)

    def transpose(self, g: Tensor, at: At = EVERYWHERE) -> Tensor:
        return self.norm.transpose(_pieces(self._clamped(g, at), self.norm.norm), at).flatten(-2)

    def _clamped(self, x: Tensor, at: At) -> Tensor:
        return x if self.kept is None else x * self.kept[at]


@dataclass(frozen=True, eq=False)
class AttentionTrace:
    """`shapings` are those of the queries, the keys and the values."""

    weights: Attention
    norm: FrozenNorm
    shapings: tuple[Shaping, ...]
    queries: Float[Tensor, "head pos r"]
    keys: Float[Tensor, "head pos r"]
    values: Float[Tensor, "pos head r"]
    pattern: Float[Tensor, "head pos pos"]
    out_norm: FrozenNorm


def attend(
    weights: Attention,
    x: Float[Tensor, "pos d"],
    patterns: AttentionTrace | None = None,
    divisors: AttentionTrace | None = None,
    gates: AttentionTrace | None = None,
) -> tuple[Float[Tensor, "pos d"], AttentionTrace]:
    """What the layer adds to the stream x. Patterns, divisors and gates may be another run's."""
    norm = divisors.norm if divisors else weights.norm.freeze(x)
    read, shapings, shaped = norm.affine(x), [], []
    for index in range(3):
        projected = project(weights, index, read)
        shaping = find_shaping(weights, index, projected)
        shaping = Shaping(
            divisors.shapings[index].norm if divisors else shaping.norm,
            gates.shapings[index].kept if gates else shaping.kept,
        )
        shapings.append(shaping)
        shaped.append(weights.by_head(shaping.affine(projected)))
    queries, keys, values = turned(weights, shaped[0]), turned(weights, shaped[1]), shaped[2]
    pattern = patterns.pattern if patterns else find_pattern(weights, queries, keys)
    mixed = (pattern @ values.transpose(0, 1)).transpose(0, 1)
    output = weights.output.affine(mixed.flatten(-2))
    out_norm = divisors.out_norm if divisors else weights.out_norm.freeze(output)
    trace = AttentionTrace(weights, norm, tuple(shapings), queries, keys, values, pattern, out_norm)
    return out_norm.affine(output), trace


def project(
    weights: Attention, which: int, read: Float[Tensor, "*batch pos d"]
) -> Float[Tensor, "*batch pos wide"]:
    """The normed stream through the query (0), key (1) or value (2) matrix."""
    if which < 2 and weights.positions is not None:
        read = read + weights.positions[: read.shape[-2]]
    return (weights.query, weights.key, weights.value)[which].affine(read)


def find_shaping(weights: Attention, which: int, projected: Float[Tensor, "*rows wide"]) -> Shaping:
    norm = (weights.query_norm, weights.key_norm, NO_NORM)[which]
    shaping = Shaping(norm.freeze(_pieces(projected, norm)), None)
    if weights.clamp is None:
        return shaping
    return Shaping(shaping.norm, clamp_gate(shaping.affine(projected).abs(), weights.clamp))


def turned(
    weights: Attention, x: Float[Tensor, "*batch pos head r"]
) -> Float[Tensor, "*batch head pos r"]:
    x = x.transpose(-3, -2)
    return weights.rotary.turn(x) if weights.rotary else x


def find_pattern(
    weights: Attention,
    queries: Float[Tensor, "*batch head pos r"],
    keys: Float[Tensor, "*batch head pos r"],
) -> Float[Tensor, "*batch head pos pos"]:
    # All in place: at long prompts, touching fresh memory costs more than the softmax does.
    length = queries.shape[-2]
    scores = (queries * weights.scale) @ keys.mT
    if weights.softcap:
        scores = scores.div_(weights.softcap).tanh_().mul(weights.softcap)
    if weights.slopes:
        positions = torch.arange(length, device=scores.device)
        scores += scores.new_tensor(weights.slopes)[:, None, None] * (
            positions - positions[:, None]
        )
    scores += weights.visible(length, scores)
    kept = None
    if weights.sinks is not None:
        kept = torch.sigmoid(scores.logsumexp(-1) - weights.sinks[:, None])
    reuse = kept is None and not scores.requires_grad
    pattern = torch.softmax(scores, -1, out=scores) if reuse else scores.softmax(-1)
    if kept is not None:
        pattern = pattern * kept[..., None]
    if weights.given:
        pattern = pattern.clone()
        for head, given in weights.given:
            pattern[..., head, :, :] = given[:length, :length]
    return pattern


def _pieces(x: Tensor, norm: Norm) -> Tensor:
    return x.unflatten(-1, (1, -1) if norm.gain is None else (-1, len(norm.gain)))
