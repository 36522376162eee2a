"""Softmax attention made linear: with its pattern held, or by its secant between two runs.

With bars for means over the two runs, L the logarithmic mean of the two patterns, and
u[i, j] = L[i, j] (v̄[j] - the mean of v̄ weighted by L[i]), a head at i gets

    through V    the sum over j of  Ā[i, j] Δv[j]
    through K    the sum over j of  (q̄[i] · Δk[j]) u[i, j]
    through Q    the sum over j of  (Δq[i] · k̄[j]) u[i, j]

Rows before the first changed token are the same in both runs. They are attended to, and so they are
among the j of u and k̄, but no change is read from them or written to them.

Both kinds of attention take the rows i a tile at a time.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from pathsum.linear.branches import Inner, Mixing, Pulled, SecondMoments
from pathsum.linear.secants import (
    change,
    logarithmic_share,
    mean,
    secant,
)
from pathsum.model.attention import AttentionTrace, by_rows, put_given, raw_scores, softmax_inputs
from pathsum.model.maps import EVERYWHERE, At, Deferred, Map
from pathsum.model.positions import Tile
from pathsum.model.runs import Alignment

_LENGTH_WORTH_SORTING = 128
# So many numbers for each head are worth keeping, as most questions take several passes.
_MOST_KEPT = 1 << 18


@dataclass(frozen=True, eq=False)
class HeldPattern(Mixing):
    trace: AttentionTrace

    @property
    def reaches(self) -> tuple[int, ...]:
        return (self.trace.weights.window or self.trace.keys.shape[-2],)

    def forward(self, x: Inner, prompts: int | slice) -> Inner:
        return self.trace.weighted(x, prompts)

    def transpose(self, g: Inner, prompts: int | slice) -> Inner:
        found = torch.zeros_like(g)
        for tile, pattern in self.trace.patterns(prompts):
            found[..., tile.columns, :, :] += _to_sources(pattern, g[..., tile.rows, :, :])
        return found

    def pull(self, g: Float[Tensor, "tail unit r"], at: At) -> Pulled:
        rows, places = _distinct(at, self.trace.order.length)
        return Pulled(self.trace.pattern_rows(rows).permute(1, 2, 0)[places], g)

    def moments(self, moments: SecondMoments, prompt: int) -> SecondMoments:
        tiles = self.trace.patterns(prompt)
        return by_rows((_moments(pattern, moments, tile) for tile, pattern in tiles), 1)


def _to_rows(weights: Float[Tensor, "*prompt head dst src"], x: Tensor) -> Tensor:
    return torch.einsum("...hij,...jhr->...ihr", weights, x)


def _to_sources(weights: Float[Tensor, "*prompt head dst src"], g: Tensor) -> Tensor:
    return torch.einsum("...hij,...ihr->...jhr", weights, g)


def _products(rows: Tensor, sources: Tensor) -> Float[Tensor, "*batch head dst src"]:
    return torch.einsum("...ihr,...jhr->...hij", rows, sources)


def _moments(pattern: Float[Tensor, "head dst src"], moments: Tensor, tile: Tile) -> Tensor:
    return torch.einsum("hij,sjhab->sihab", pattern.square(), moments[:, tile.columns])


def _distinct(at: At, length: int) -> tuple[At, slice | Tensor]:
    """Many tails stand at the same few rows, and in a long prompt a row is costly."""
    if isinstance(at.positions, slice) or length <= _LENGTH_WORTH_SORTING:
        return at, slice(None)
    rows, places = torch.unique(at.positions, return_inverse=True)
    return At(at.prompts, rows), places


@dataclass(frozen=True, eq=False)
class ToHeads(Map):
    """Queries, keys or values as each head gets them: shared ones repeated, and turned by rotary."""

    trace: AttentionTrace
    port: str
    alignment: Alignment

    def forward(self, x: Float[Tensor, "*rows wide"], at: At = EVERYWHERE) -> Tensor:
        return self.turned(self.trace.weights.by_head(x), at).flatten(-2)

    def transpose(self, g: Float[Tensor, "*rows wide"], at: At = EVERYWHERE) -> Tensor:
        weights = self.trace.weights
        heads = self.turned(g.unflatten(-1, (weights.heads, -1)), at, back=True)
        if self.port != "Q" and weights.queries_per_key > 1:
            heads = heads.unflatten(-2, (-1, weights.queries_per_key)).sum(-2)
        return heads.flatten(-2)

    def turned(
        self, x: Float[Tensor, "*batch pos head r"], at: At, *, back: bool = False
    ) -> Float[Tensor, "*batch pos head r"]:
        rotary, order = self.trace.weights.rotary, self.trace.order
        if self.port == "V" or rotary is None:
            return x
        tokens = torch.arange(order.length, device=x.device)[self.alignment.index][at.positions]
        turned = rotary.turn(x.transpose(-3, -2), order, At(at.prompts, tokens), back=back)
        return turned.transpose(-3, -2)


class _Softmax(NamedTuple):
    """The secant of a tile. L is `shares`, which with a sink's adds up to `totals`.

    `gains` are the slopes of any softcap.
    """

    pattern: Float[Tensor, "*prompt head dst src"]
    shares: Float[Tensor, "*prompt head dst src"]
    totals: Float[Tensor, "*prompt head dst 1"]
    gains: Float[Tensor, "*prompt head dst src"] | None = None

    def forward(self, scores: Tensor) -> Tensor:
        """From a change in the scores, which is overwritten, to that in the pattern."""
        return self._centred(scores if self.gains is None else scores.mul_(self.gains))

    def transpose(self, g: Tensor) -> Tensor:
        return self._centred(g) if self.gains is None else self._centred(g).mul_(self.gains)

    def _centred(self, x: Tensor) -> Tensor:
        x *= self.shares
        return x.addcmul_(self.shares, x.sum(-1, keepdim=True) / self.totals, value=-1)


class _Means(NamedTuple):
    """Over the two runs, at every position. The queries and the keys each have the scale."""

    queries: Float[Tensor, "*prompt pos head r"]
    keys: Float[Tensor, "*prompt pos head r"]
    values: Float[Tensor, "*prompt pos head r"]

    def of(self, tile: Tile) -> "_Means":
        seen = (x[..., tile.columns, :, :] for x in self[1:])
        return _Means(self.queries[..., tile.rows, :, :], *seen)


class SecantAttention(Mixing):
    """Its units are every head's Q, then every head's K, then every head's V."""

    def __init__(self, trace: AttentionTrace, rows: slice) -> None:
        self.trace, self.rows = trace, rows
        self._tiles = trace.order.tiles(rows, trace.weights.window, trace.keys.device)
        self._by_row = Deferred(partial(_secant_rows, trace, rows), rows.stop - rows.start)
        small = (rows.stop - rows.start) * trace.order.length <= _MOST_KEPT
        self._kept: dict[int, _Softmax] | None = {} if small else None

    @property
    def reaches(self) -> tuple[int, ...]:
        reach = self.trace.weights.window or self.trace.keys.shape[-2]
        return 1, reach, reach

    def forward(self, x: Inner, prompts: int | slice) -> Inner:
        means, x = self._means(prompts), self._by_position(x)
        return by_rows(_mixed(softmax, tile, means, x) for tile, softmax in self._each(prompts))

    def forward_at(self, x: Inner, at: At) -> Float[Tensor, "*rows unit r"]:
        """Only some rows of the result."""
        if at.every_position:
            return self.forward(x, at.prompts)
        tile = _tile_at(self.trace, self.rows, at)
        return _mixed(
            self._softmax(at), tile, self._means(at.prompts, once=True), self._by_position(x)
        )

    def transpose(self, g: Inner, prompts: int | slice) -> Inner:
        means, (q, k, v) = self._means(prompts), self._by_position(g).chunk(3, -2)
        found = g.new_zeros(*g.shape[:-3], self.trace.order.length, *g.shape[-2:])
        on_queries, on_keys, on_values = found.chunk(3, -2)
        # Unless a pattern tells the ports apart, they have one covector. A GPU would wait to be asked.
        same = g.is_cpu and torch.equal(q, k)
        for tile, softmax in self._each(prompts):
            (rows, columns, _), own = tile, means.of(tile)
            on_scores = softmax.transpose(_products(q[..., rows, :, :], own.values))
            on_queries[..., rows, :, :] = _to_rows(on_scores, own.keys)
            if not same:
                on_scores = softmax.transpose(_products(k[..., rows, :, :], own.values))
            on_keys[..., columns, :, :] += _to_sources(on_scores, own.queries)
            on_values[..., columns, :, :] += _to_sources(softmax.pattern, v[..., rows, :, :])
        return found[..., self.rows, :, :]

    def pull(self, g: Float[Tensor, "tail unit r"], at: At) -> Pulled:
        (q, k, v), length = g.chunk(3, -2), self.rows.stop - self.rows.start
        distinct, places = _distinct(at, length)
        softmax = _Softmax(*(x[:, places] for x in self._softmax(distinct) if x is not None))
        means = self._means(at.prompts, once=True).of(_tile_at(self.trace, self.rows, at))
        on_queries = _to_rows(softmax.transpose(_products(q, means.values)), means.keys)
        on_keys = softmax.transpose(_products(k, means.values))
        by_key, by_value = (x[..., self.rows].permute(1, 2, 0) for x in (on_keys, softmax.pattern))
        rows = torch.arange(length, device=g.device)
        own_row = (rows[at.positions, None] == rows)[..., None].expand_as(by_value)
        weights = torch.cat([own_row, by_key, by_value], -1)
        return Pulled(weights, torch.cat([on_queries, means.queries, v], -2))

    def moments(self, moments: SecondMoments, prompt: int) -> SecondMoments:
        means, moments = (
            self._means(prompt),
            functional.pad(moments, (*[0] * 6, self.rows.start, 0)),
        )
        tiles = self._each(prompt)
        return by_rows(
            (_mixed_moments(softmax, tile, means, moments) for tile, softmax in tiles), 1
        )

    def _by_position(self, x: Inner) -> Tensor:
        return functional.pad(x, (0, 0, 0, 0, self.rows.start, 0)) if self.rows.start else x

    def _means(self, prompts: int | slice, *, once: bool = False) -> _Means:
        trace = self.trace
        queries, keys = (
            mean(x[:, prompts]).mul_(trace.weights.scale) for x in (trace.queries, trace.keys)
        )
        values = mean(trace.values[:, prompts])
        if len(self._tiles) > 1 and not once:  # Each is read again for every tile, and by head.
            queries, keys = queries.contiguous(), keys.contiguous()
            values = values.transpose(-3, -2).contiguous().transpose(-3, -2)
        return _Means(queries.transpose(-3, -2), keys.transpose(-3, -2), values)

    def _each(self, prompts: int | slice) -> Iterator[tuple[Tile, _Softmax]]:
        if len(self._tiles) == 1:
            yield self._tiles[0], self._softmax(At(prompts))
            return
        for number, tile in enumerate(self._tiles):
            if self._kept is None:
                yield tile, _secant(self.trace, tile._replace(prompts=prompts))
                continue
            if number not in self._kept:
                self._kept[number] = _secant(self.trace, tile)
            yield tile, _Softmax(*(x[prompts] for x in self._kept[number] if x is not None))

    def _softmax(self, at: At) -> _Softmax:
        """Over all columns. A single tile is kept."""
        if len(self._tiles) > 1:
            return _secant(self.trace, _tile_at(self.trace, self.rows, at))
        return _Softmax(*(x.transpose(-3, -2) for x in self._by_row[at]))


def _mixed(softmax: _Softmax, tile: Tile, means: _Means, x: Tensor) -> Tensor:
    (q, k, v), own = x.chunk(3, -2), means.of(tile)
    by_query = _products(q[..., tile.rows, :, :], own.keys)
    by_query = _to_rows(softmax.forward(by_query), own.values)
    by_key = _products(own.queries, k[..., tile.columns, :, :])
    by_key = _to_rows(softmax.forward(by_key), own.values)
    return torch.cat([by_query, by_key, _to_rows(softmax.pattern, v[..., tile.columns, :, :])], -2)


def _mixed_moments(softmax: _Softmax, tile: Tile, means: _Means, moments: Tensor) -> Tensor:
    (q, k, v), own = moments.chunk(3, -3), means.of(tile)
    by_query, by_key = (torch.empty_like(q[:, tile.rows]) for _ in "QK")
    centres = _to_rows(softmax.shares / softmax.totals, own.values)
    slopes = softmax.shares if softmax.gains is None else softmax.shares * softmax.gains
    # One head at a time, as u has a vector for every pair of positions.
    for head in range(len(slopes)):
        queries, keys, values = (x[:, head] for x in own)
        u = slopes[head, :, :, None] * (values - centres[:, head, None])
        from_query = keys.T @ u
        by_query[:, :, head] = from_query.mT @ q[:, tile.rows, head] @ from_query
        squares = torch.einsum("ia,sjab,ib->sij", queries, k[:, tile.columns, head], queries)
        by_key[:, :, head] = (u * squares.clamp_(min=0)[..., None]).mT @ u
    return torch.cat([by_query, by_key, _moments(softmax.pattern, v, tile)], -3)


def _tile_at(trace: AttentionTrace, rows: slice, at: At) -> Tile:
    if at.every_position:
        return Tile(rows, prompts=at.prompts)
    tokens = torch.arange(trace.order.length, device=trace.keys.device)[rows]
    return Tile(tokens[at.positions], prompts=at.prompts)


def _secant_rows(trace: AttentionTrace, rows: slice, at: At) -> tuple[Tensor, ...]:
    """With the rows before the heads, where `Deferred` looks for them."""
    softmax = _secant(trace, _tile_at(trace, rows, at))
    return tuple(x.transpose(-3, -2) for x in softmax if x is not None)


def _secant(trace: AttentionTrace, tile: Tile) -> _Softmax:
    weights = trace.weights
    scores = raw_scores(weights, trace.queries[:, tile.prompts], trace.keys[:, tile.prompts], tile)
    gains, sources = secant(weights.capped, scores) if weights.softcap else None, scores.shape[-1]
    # Minus infinity in both runs would leave their difference undefined.
    scores = softmax_inputs(weights, trace.order, scores, tile, torch.finfo(scores.dtype).min / 4)
    log_patterns = torch.log_softmax(scores, -1, out=scores)
    shares = logarithmic_share(change(log_patterns))
    # On a CPU, exp is thirty times slower where its result is too small to hold. exp2 is not.
    pattern = mean(log_patterns.mul_(math.log2(math.e)).exp2_())
    # A sink takes its share of the weights, and has no value and no score that can change.
    totals = shares.mul_(pattern).sum(-1, keepdim=True)
    pattern, shares = pattern[..., :sources], shares[..., :sources]
    put_given(weights, trace.order, tile, pattern)
    for head, _ in weights.given:
        shares[..., head, :, :] = 0
    return _Softmax(pattern, shares, totals, gains)
