"""One layer of attention heads: its weights, and what a run leaves behind."""

from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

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

    @property
    def bias_varies(self) -> bool:
        """A sink or a clamp lets a different share of the value bias through at each position."""
        return self.value_bias is not None and (self.sinks is not None or bool(self.clamp))

    def without_bias(self, mixed: Float[Tensor, "*batch head r"]) -> Float[Tensor, "*batch head r"]:
        """Mixed values less their bias, unless that varies."""
        return mixed if self.value_bias is None else mixed - self.by_head(self.value_bias)

    def output_by_head(self, dtype: torch.dtype) -> Float[Tensor, "head r d"]:
        return self.output.weight.to(dtype).unflatten(0, (self.heads, -1))

    def by_head(self, x: Float[Tensor, "*batch wide"]) -> Float[Tensor, "*batch head r"]:
        """Queries, keys or values cut into heads, with shared heads repeated."""
        x = x.unflatten(-1, (-1, self.head_width))
        return x if x.shape[-2] == self.heads else x.repeat_interleave(self.group, -2)

    def by_head_transposed(self, g: Float[Tensor, "*batch head r"]) -> Float[Tensor, "*batch wide"]:
        shared = g if self.group == 1 else g.unflatten(-2, (-1, self.group)).sum(-2)
        return shared.flatten(-2)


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
    queries: Float[Tensor, "*batch head pos r"]
    keys: Float[Tensor, "*batch head pos r"]
    values: Float[Tensor, "*batch pos head r"]
    mixed: Float[Tensor, "*batch pos head r"]
    out_norm: FrozenNorm

    @cached_property
    def pattern(self) -> Float[Tensor, "*batch head pos pos"]:
        """Worked out when it is first read, as many questions need only a row of it."""
        return find_pattern(self.weights, self.queries, self.keys)

    def pattern_rows(self, at: At) -> Float[Tensor, "head dst src"]:
        if at is EVERYWHERE or "pattern" in self.__dict__:
            return self.pattern[:, at]
        return find_pattern(self.weights, self.queries, self.keys, at)


def attend(
    weights: Attention,
    x: Float[Tensor, "*batch pos d"],
    patterns: AttentionTrace | None = None,
    divisors: AttentionTrace | None = None,
    gates: AttentionTrace | None = None,
) -> tuple[Float[Tensor, "*batch pos d"], AttentionTrace]:
    """What the layer adds to the stream x. Patterns, divisors and gates may be another run's."""
    read, norm = weights.norm.apply(x, divisors.norm if divisors else None)
    shapings, shaped = [], []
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
    if patterns:
        queries, keys = patterns.queries, patterns.keys
    mixed = mix(weights, queries, keys, values)
    output = weights.output.affine(mixed.flatten(-2))
    output, out_norm = weights.out_norm.apply(output, divisors.out_norm if divisors else None)
    trace = AttentionTrace(weights, norm, tuple(shapings), queries, keys, values, mixed, out_norm)
    return output, trace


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


def mix(
    weights: Attention,
    queries: Float[Tensor, "*batch head pos r"],
    keys: Float[Tensor, "*batch head pos r"],
    values: Float[Tensor, "*batch pos head r"],
) -> Float[Tensor, "*batch pos head r"]:
    """The values, weighted by attention. A plain softmax needs no pattern to be built."""
    by_head = values.transpose(-3, -2)
    windowed = weights.window is not None and weights.window < queries.shape[-2]
    if windowed or weights.softcap or weights.slopes or weights.given or weights.sinks is not None:
        return (find_pattern(weights, queries, keys) @ by_head).transpose(-3, -2)
    # The fused kernel takes exactly four axes.
    q, k, v = (x.reshape(-1, *x.shape[-3:]) for x in (queries, keys, by_head))
    mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=weights.scale)
    return mixed.view(by_head.shape).transpose(-3, -2)


def find_pattern(
    weights: Attention,
    queries: Float[Tensor, "*batch head pos r"],
    keys: Float[Tensor, "*batch head pos r"],
    at: At = EVERYWHERE,
) -> Float[Tensor, "*batch head dst pos"]:
    # In place where it can be: at long prompts, touching fresh memory costs more than the softmax.
    positions = torch.arange(queries.shape[-2], device=queries.device)
    back = positions[at, None] - positions
    scores = (queries[..., at, :] * weights.scale) @ keys.mT
    if weights.softcap:
        scores = scores.div_(weights.softcap).tanh_().mul(weights.softcap)
    if weights.slopes:
        scores -= scores.new_tensor(weights.slopes)[:, None, None] * back
    hidden = (back < 0) | (back >= (weights.window or len(positions)))
    scores += scores.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
    if weights.sinks is not None:
        left_by_sink = (scores.logsumexp(-1, True) - weights.sinks[:, None, None]).sigmoid()
        return scores.softmax(-1) * left_by_sink
    if scores.requires_grad:
        pattern = scores.softmax(-1).clone()
    else:
        pattern = torch.softmax(scores, -1, out=scores)
    for head, given in weights.given:
        pattern[..., head, :, :] = given[: len(positions), : len(positions)][at]
    return pattern


def _pieces(x: Tensor, norm: Norm) -> Tensor:
    return x.unflatten(-1, (1, -1) if norm.gain is None else (-1, len(norm.gain)))
