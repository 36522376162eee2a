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
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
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
from pathsum.model.attention import Attention, AttentionTrace
from pathsum.model.maps import EVERYWHERE, At, Deferred, Map
from pathsum.model.mixer import MixerTrace
from pathsum.model.positions import Tile
from pathsum.model.runs import Alignment
from pathsum.model.softmax import Softmax, by_rows
from pathsum.model.units import QKV

_LENGTH_WORTH_SORTING = 128
# So many numbers for each head are worth keeping, as most questions take several passes.
_MOST_KEPT = 1 << 18
_COLUMNS_IN_A_CACHE = 8192  # of a tile, over all of its heads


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
        return Pulled(self.trace.pattern_rows(rows).permute(1, 2, 0)[places], g[:, None])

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
    """What a port's matrix gives, as each head gets it: shared ones repeated, and turned by rotary."""

    trace: MixerTrace
    port: str
    alignment: Alignment

    def forward(self, x: Float[Tensor, "*rows _"], at: At = EVERYWHERE) -> Tensor:
        return self.turned(self.trace.weights.by_head(x, self.port), at).flatten(-2)

    def transpose(self, g: Float[Tensor, "*rows _"], at: At = EVERYWHERE) -> Tensor:
        weights = self.trace.weights
        heads = self.turned(g.unflatten(-1, (weights.heads, -1)), at, back=True)
        sharing = g.shape[-1] // weights.ports[self.port][0].shape[1]
        return (heads.unflatten(-2, (-1, sharing)).sum(-2) if sharing > 1 else heads).flatten(-2)

    def turned(
        self, x: Float[Tensor, "*batch pos head r"], at: At, *, back: bool = False
    ) -> Float[Tensor, "*batch pos head r"]:
        weights, order = self.trace.weights, self.trace.order
        rotary = weights.rotary if isinstance(weights, Attention) else None
        if self.port not in "QK" or rotary is None:
            return x
        tokens = torch.arange(order.length, device=x.device)[self.alignment.index][at.positions]
        turned = rotary.turn(x.transpose(-3, -2), order, At(at.prompts, tokens), back=back)
        return turned.transpose(-3, -2)


class _Secant(NamedTuple):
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

    @classmethod
    def between(cls, trace: AttentionTrace, prompts: int | slice) -> "_Means":
        scaled = (
            mean(x[:, prompts]).mul_(trace.weights.scale) for x in (trace.queries, trace.keys)
        )
        queries, keys = (x.transpose(-3, -2) for x in scaled)
        return cls(queries, keys, mean(trace.values[:, prompts]))

    def of(self, tile: Tile) -> "_Means":
        seen = (x[..., tile.columns, :, :] for x in self[1:])
        return _Means(self.queries[..., tile.rows, :, :], *seen)


class SecantAttention(Mixing):
    """Its units are every head's Q, then every head's K, then every head's V."""

    def __init__(self, trace: AttentionTrace, rows: slice) -> None:
        self.trace, self.rows, self._length = trace, rows, rows.stop - rows.start
        self._tiles = trace.order.tiles(rows, trace.weights.window, trace.keys.device)
        self._by_row = Deferred(partial(_secant_rows, trace, rows), self._length)
        self._kept: list[_Secant] = []

    @property
    def reaches(self) -> tuple[int, ...]:
        reach = self.trace.weights.window or self.trace.keys.shape[-2]
        return 1, reach, reach

    def forward(self, x: Inner, prompts: int | slice) -> Inner:
        found = x.new_empty(x.shape)
        for heads, means, tiles in self._passes(prompts):
            own = list(map(self._by_position, _ports(x, heads)))
            for tile, softmax in tiles:
                assert isinstance(tile.rows, slice)
                rows = slice(tile.rows.start - self.rows.start, tile.rows.stop - self.rows.start)
                for port, mixed in zip(
                    _ports(found, heads), _mixed(softmax, tile, means, own), strict=True
                ):
                    port[..., rows, :, :] = mixed
        return found

    def forward_at(self, x: Inner, at: At) -> Float[Tensor, "*rows unit r"]:
        if at.every_position:
            return self.forward(x, at.prompts)
        tile, means = _tile_at(self.trace, self.rows, at), _Means.between(self.trace, at.prompts)
        return torch.cat(_mixed(self._softmax(at), tile, means, _ports(self._by_position(x))), -2)

    def transpose(self, g: Inner, prompts: int | slice) -> Inner:
        found = g.new_empty(g.shape)
        for heads, means, tiles in self._passes(prompts):
            q, k, v = map(self._by_position, _ports(g, heads))
            on_queries, on_keys, on_values = sums = [torch.zeros_like(q) for _ in QKV]
            # Unless a pattern tells the ports apart, they have one covector. A GPU is not asked.
            same = g.is_cpu and torch.equal(q, k)
            for tile, softmax in tiles:
                (rows, columns, _), own = tile, means.of(tile)
                on_scores = softmax.transpose(_products(q[..., rows, :, :], own.values))
                on_queries[..., rows, :, :] = _to_rows(on_scores, own.keys)
                if not same:
                    on_scores = softmax.transpose(_products(k[..., rows, :, :], own.values))
                on_keys[..., columns, :, :] += _to_sources(on_scores, own.queries)
                on_values[..., columns, :, :] += _to_sources(softmax.pattern, v[..., rows, :, :])
            for port, own_sums in zip(_ports(found, heads), sums, strict=True):
                port.copy_(own_sums[..., self.rows, :, :])
        return found

    def pull(self, g: Float[Tensor, "tail unit r"], at: At) -> Pulled:
        (q, k, v), (distinct, places) = _ports(g), _distinct(at, self._length)
        softmax = _Secant(*(x[:, places] for x in self._softmax(distinct) if x is not None))
        means = _Means.between(self.trace, at.prompts).of(_tile_at(self.trace, self.rows, at))
        on_queries = _to_rows(softmax.transpose(_products(q, means.values)), means.keys)
        on_keys = softmax.transpose(_products(k, means.values))
        by_key, by_value = (x[..., self.rows].permute(1, 2, 0) for x in (on_keys, softmax.pattern))
        rows = torch.arange(self._length, device=g.device)
        own_row = (rows[at.positions, None] == rows)[..., None].expand_as(by_value)
        weights = torch.cat([own_row, by_key, by_value], -1)
        return Pulled(weights, torch.cat([on_queries, means.queries, v], -2)[:, None])

    def moments(self, moments: SecondMoments, prompt: int) -> SecondMoments:
        moments = functional.pad(moments, (*[0] * 6, self.rows.start, 0))
        found = torch.empty_like(moments)
        for heads, means, tiles in self._passes(prompt):
            for tile, softmax in tiles:
                mixed = _mixed_moments(softmax, tile, means, _ports(moments, heads, -3))
                for port, own in zip(_ports(found, heads, -3), mixed, strict=True):
                    port[:, tile.rows] = own
        return found[:, self.rows]

    def _by_position(self, x: Tensor) -> Tensor:
        return functional.pad(x, (0, 0, 0, 0, self.rows.start, 0)) if self.rows.start else x

    def _passes(
        self, prompts: int | slice
    ) -> Iterator[tuple[slice, _Means, Iterable[tuple[Tile, _Secant]]]]:
        """Some heads at a time, with their tiles."""
        trace, length = self.trace, self.trace.order.length
        if len(self._tiles) == 1:
            yield (
                slice(None),
                _Means.between(trace, prompts),
                [(self._tiles[0], self._softmax(At(prompts)))],
            )
        elif self._length * length <= _MOST_KEPT:
            self._kept = self._kept or [_secant(trace, tile) for tile in self._tiles]
            own = (_Secant(*(x[prompts] for x in each if x is not None)) for each in self._kept)
            yield slice(None), _Means.between(trace, prompts), zip(self._tiles, own, strict=True)
        else:
            count = (
                max(1, _COLUMNS_IN_A_CACHE // length) if trace.keys.is_cpu else trace.weights.heads
            )
            for heads in (slice(n, n + count) for n in range(0, trace.weights.heads, count)):
                some = replace(
                    trace,
                    queries=trace.queries[..., heads, :, :].contiguous(),
                    keys=trace.keys[..., heads, :, :].contiguous(),
                    values=trace.values[..., heads, :]
                    .transpose(-3, -2)
                    .contiguous()
                    .transpose(-3, -2),
                )
                softmax, tiles = trace.weights.softmax.of(heads), self._tiles
                secants = (_secant(some, tile._replace(prompts=prompts), softmax) for tile in tiles)
                yield heads, _Means.between(some, prompts), zip(tiles, secants, strict=True)

    def _softmax(self, at: At) -> _Secant:
        """Over all columns. A single tile is kept."""
        if len(self._tiles) > 1:
            return _secant(self.trace, _tile_at(self.trace, self.rows, at))
        return _Secant(*(x.transpose(-3, -2) for x in self._by_row[at]))


def _ports(x: Tensor, heads: slice = slice(None), axis: int = -2) -> list[Tensor]:
    """The Q, the K and the V of some heads, from an axis of units."""
    return [port.movedim(axis, 0)[heads].movedim(0, axis) for port in x.chunk(len(QKV), axis)]


def _mixed(softmax: _Secant, tile: Tile, means: _Means, ports: list[Tensor]) -> list[Tensor]:
    (q, k, v), own = ports, means.of(tile)
    by_query = _products(q[..., tile.rows, :, :], own.keys)
    by_query = _to_rows(softmax.forward(by_query), own.values)
    by_key = _products(own.queries, k[..., tile.columns, :, :])
    by_key = _to_rows(softmax.forward(by_key), own.values)
    return [by_query, by_key, _to_rows(softmax.pattern, v[..., tile.columns, :, :])]


def _mixed_moments(
    softmax: _Secant, tile: Tile, means: _Means, ports: list[Tensor]
) -> list[Tensor]:
    (q, k, v), own = ports, means.of(tile)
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
    return [by_query, by_key, _moments(softmax.pattern, v, tile)]


def _tile_at(trace: AttentionTrace, rows: slice, at: At) -> Tile:
    if at.every_position:
        return Tile(rows, prompts=at.prompts)
    tokens = torch.arange(trace.order.length, device=trace.keys.device)[rows]
    return Tile(tokens[at.positions], prompts=at.prompts)


def _secant_rows(trace: AttentionTrace, rows: slice, at: At) -> tuple[Tensor, ...]:
    """With the rows before the heads, where `Deferred` looks for them."""
    softmax = _secant(trace, _tile_at(trace, rows, at))
    return tuple(x.transpose(-3, -2) for x in softmax if x is not None)


def _secant(trace: AttentionTrace, tile: Tile, softmax: Softmax | None = None) -> _Secant:
    """A trace of only some heads comes with their `softmax`."""
    softmax = softmax or trace.weights.softmax
    scores = softmax.scores(trace.queries[:, tile.prompts], trace.keys[:, tile.prompts], tile)
    gains, sources = secant(softmax.capped, scores) if softmax.softcap else None, scores.shape[-1]
    # Minus infinity in both runs would leave their difference undefined.
    scores = softmax.inputs(trace.order, scores, tile, torch.finfo(scores.dtype).min / 4)
    log_patterns = torch.log_softmax(scores, -1, out=scores)
    shares = logarithmic_share(change(log_patterns))
    # On a CPU, exp is thirty times slower where its result is too small to hold. exp2 is not.
    pattern = mean(log_patterns.mul_(math.log2(math.e)).exp2_())
    # A sink takes its share of the weights, and has no value and no score that can change.
    totals = shares.mul_(pattern).sum(-1, keepdim=True)
    pattern, shares = pattern[..., :sources], shares[..., :sources]
    softmax.put_given(trace.order, tile, pattern)
    for head, _ in softmax.given:
        shares[..., head, :, :] = 0
    return _Secant(pattern, shares, totals, gains)
