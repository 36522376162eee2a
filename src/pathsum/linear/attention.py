"""Softmax attention made linear: with its pattern held, or by its secant between two runs.

With bars for means over the two runs, L the logarithmic mean of the two patterns, and
u[i, j] = L[i, j] (v̄[j] - the mean of v̄ weighted by L[i]), a head at i gets

    through V    the sum over j of  Ā[i, j] Δv[j]
    through K    the sum over j of  (q̄[i] · Δk[j]) u[i, j]
    through Q    the sum over j of  (Δq[i] · k̄[j]) u[i, j]

Rows before the first changed token are the same in both runs. They are attended to, and so they are
among the j of u and k̄, but no change is read from them or written to them.
"""

from abc import abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.linear.branches import Inner, Mixing, Pulled, SecondMoments
from pathsum.linear.secants import (
    logarithmic_mean,
    mean,
    secant,
)
from pathsum.model.attention import AttentionTrace, given_rows, raw_scores, softmax_inputs
from pathsum.model.maps import EVERYWHERE, At, Deferred, Map
from pathsum.model.runs import Alignment


class ByPattern(Mixing):
    """Values, weighted by an attention pattern."""

    @abstractmethod
    def pattern(self, at: At) -> Float[Tensor, "*prompt head dst src"]: ...

    def forward(self, x: Inner, prompts: int | slice) -> Inner:
        return torch.einsum("...hij,...jhr->...ihr", self.pattern(At(prompts)), x)

    def transpose(self, g: Inner, prompts: int | slice) -> Inner:
        return torch.einsum("...hij,...ihr->...jhr", self.pattern(At(prompts)), g)

    def pull(self, g: Float[Tensor, "tail unit r"], at: At) -> Pulled:
        return Pulled(self.pattern(at).permute(1, 2, 0), g)

    def moments(self, moments: SecondMoments, prompt: int) -> SecondMoments:
        return torch.einsum("hij,sjhab->sihab", self.pattern(At(prompt)).square(), moments)


@dataclass(frozen=True, eq=False)
class HeldPattern(ByPattern):
    trace: AttentionTrace

    @property
    def reaches(self) -> tuple[int, ...]:
        return (self.trace.weights.window or self.trace.keys.shape[-2],)

    def pattern(self, at: At) -> Float[Tensor, "*prompt head dst src"]:
        return self.trace.pattern_rows(at)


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
        turned = rotary.turn(x.transpose(-3, -2), order, tokens, back=back)
        return turned.transpose(-3, -2)


class _Softmax(NamedTuple):
    """u[i, j] = slopes[i, j] (values[j] - centres[i]). The slopes hold the scale and any softcap."""

    pattern: Float[Tensor, "*prompt head dst _"]
    slopes: Float[Tensor, "*prompt head dst src"]
    centres: Float[Tensor, "*prompt head dst r"]
    queries: Float[Tensor, "*prompt head dst r"]
    keys: Float[Tensor, "*prompt head src r"]
    values: Float[Tensor, "*prompt head src r"]

    def moved_by(self, scores: Float[Tensor, "*batch head dst _"]) -> Tensor:
        """What a change in the scores of the last sources does to the heads' outputs."""
        last = slice(-scores.shape[-1], None)
        shares = scores.mul_(self.slopes[..., last])
        moved = torch.einsum("...hij,...hjr->...hir", shares, self.values[..., last, :])
        return moved.addcmul_(shares.sum(-1, keepdim=True), self.centres, value=-1).transpose(
            -3, -2
        )

    def on_scores(self, g: Float[Tensor, "*batch dst head r"], sources: slice) -> Tensor:
        """The transpose: a covector on the heads' outputs, as one on their scores."""
        g = g.transpose(-3, -2)
        along = torch.einsum("...hir,...hjr->...hij", g, self.values[..., sources, :])
        return along.sub_((g * self.centres).sum(-1, keepdim=True)).mul_(self.slopes[..., sources])


class _MeanPattern(ByPattern):
    """The values' way, at the rows that the softmax was taken for."""

    def __init__(self, softmax: _Softmax) -> None:
        self._pattern = softmax.pattern

    @property
    def reaches(self) -> tuple[int, ...]:
        return (self._pattern.shape[-1],)

    def pattern(self, at: At) -> Float[Tensor, "*prompt head dst src"]:
        return self._pattern


class SecantAttention(Mixing):
    """Its units are every head's Q, then every head's K, then every head's V."""

    def __init__(self, trace: AttentionTrace, rows: slice) -> None:
        self.trace, self.rows = trace, rows
        self._by_row = Deferred(partial(_secant_rows, trace, rows), rows.stop - rows.start)

    @property
    def reaches(self) -> tuple[int, ...]:
        reach = self.trace.weights.window or self.trace.keys.shape[-2]
        return 1, reach, reach

    def forward(self, x: Inner, prompts: int | slice) -> Inner:
        softmax, (q, k, v) = self._softmax(At(prompts)), x.chunk(3, -2)
        by_query = softmax.moved_by(torch.einsum("...ihr,...hjr->...hij", q, softmax.keys))
        by_key = softmax.moved_by(torch.einsum("...hir,...jhr->...hij", softmax.queries, k))
        return torch.cat([by_query, by_key, _MeanPattern(softmax).forward(v, prompts)], -2)

    def transpose(self, g: Inner, prompts: int | slice) -> Inner:
        softmax, (q, k, v) = self._softmax(At(prompts)), g.chunk(3, -2)
        queries = torch.einsum(
            "...hij,...hjr->...ihr", softmax.on_scores(q, slice(None)), softmax.keys
        )
        keys = torch.einsum(
            "...hij,...hir->...jhr", softmax.on_scores(k, self.rows), softmax.queries
        )
        return torch.cat([queries, keys, _MeanPattern(softmax).transpose(v, prompts)], -2)

    def pull(self, g: Float[Tensor, "tail unit r"], at: At) -> Pulled:
        softmax, (q, k, v) = self._softmax(at), g.chunk(3, -2)
        by_value = _MeanPattern(softmax).pull(v, at)
        on_queries = softmax.on_scores(q, slice(None)) @ softmax.keys
        rows = torch.arange(by_value.weights.shape[1], device=g.device)
        own_row = (rows[at.positions, None] == rows)[..., None].expand_as(by_value.weights)
        weights = [own_row, softmax.on_scores(k, self.rows).permute(1, 2, 0), by_value.weights]
        covectors = [on_queries.transpose(0, 1), softmax.queries.transpose(0, 1), v]
        return Pulled(torch.cat(weights, -1), torch.cat(covectors, -2))

    def moments(self, moments: SecondMoments, prompt: int) -> SecondMoments:
        softmax, (q, k, v) = self._softmax(At(prompt)), moments.chunk(3, -3)
        by_query, by_key = torch.empty_like(q), torch.empty_like(k)
        # One head at a time, as u has a vector for every pair of positions.
        for head, (_, slopes, centres, queries, keys, values) in enumerate(
            zip(*softmax, strict=True)
        ):
            u = slopes[..., None] * (values - centres[:, None])
            from_query = keys.T @ u
            by_query[:, :, head] = from_query.mT @ q[:, :, head] @ from_query
            squares = torch.einsum("ia,sjab,ib->sij", queries, k[:, :, head], queries).clamp_(min=0)
            by_key[:, :, head] = (u[:, self.rows] * squares[..., None]).mT @ u[:, self.rows]
        return torch.cat([by_query, by_key, _MeanPattern(softmax).moments(v, prompt)], -3)

    def _softmax(self, at: At) -> _Softmax:
        pattern, slopes, centres, queries = (x.transpose(-3, -2) for x in self._by_row[at])
        keys, values = mean(self.trace.keys[:, at.prompts]), mean(self.trace.values[:, at.prompts])
        return _Softmax(pattern, slopes, centres, queries, keys, values.transpose(-3, -2))


def _secant_rows(
    trace: AttentionTrace, rows: slice, at: At
) -> tuple[Float[Tensor, "*prompt dst head _"], ...]:
    """The pattern, slopes, centres and queries of a `_Softmax`, at some of the run's rows."""
    weights, length = trace.weights, trace.keys.shape[-2]
    queries, keys = trace.queries[:, at.prompts], trace.keys[:, at.prompts]
    values = mean(trace.values[:, at.prompts]).transpose(-3, -2)
    positions = torch.arange(length, device=keys.device)[rows][at.positions]
    scores = raw_scores(weights, queries, keys, positions)
    scale = weights.scale * secant(weights.capped, scores) if weights.softcap else weights.scale
    log_patterns = softmax_inputs(weights, trace.order, scores, positions).log_softmax(-1)
    # A sink takes its share of the weights, and has no value and no score that can change.
    shares = logarithmic_mean(log_patterns)
    centres = shares[..., :length] @ values / shares.sum(-1, keepdim=True)
    slopes = shares[..., :length].mul_(scale)
    pattern = mean(log_patterns[..., :length][..., rows].exp())
    for head, given in weights.given:
        pattern[..., head, :, :] = given_rows(given, trace.order, positions)[:, rows]
        slopes[..., head, :, :] = 0
    by_head = pattern, slopes, centres, mean(queries[..., positions, :])
    return tuple(x.transpose(-3, -2) for x in by_head)
