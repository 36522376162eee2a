"""The contrast run: each nonlinearity is replaced by its secant between two prompts.

The difference of the two streams is then an exact linear function of the difference of the inputs,
with nothing held fixed. Biases and positions cancel. So do all rows before the first changed token,
and the stream starts there.
"""

from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.linear.branches import (
    Branch,
    ByPattern,
    Inner,
    Mixing,
    Moments,
    Pulled,
    ToHeads,
    mlp_branch,
)
from pathsum.linear.secants import (
    change,
    logarithmic_mean,
    mean,
    neurons_secant,
    norm_secant,
    secant,
)
from pathsum.linear.stages import Linearised, Measured, Rules, Source
from pathsum.model.attention import AttentionTrace, given_rows, raw_scores, softmax_inputs
from pathsum.model.forward import MlpTrace, Trace
from pathsum.model.linear import FrozenNorm
from pathsum.model.maps import At, Beside, Chain, Deferred, Map, Scale
from pathsum.model.mlp import ExpertsTrace, Route, Routed, busy_experts
from pathsum.model.units import ROUTING, TOKEN


class Contrast(Rules):
    """The trace has both runs along its first axis."""

    def __init__(self, trace: Trace, first_changed: int) -> None:
        self.trace = trace
        self.positions = range(first_changed, trace.start.input.shape[-2])
        self._rows = slice(first_changed, None)
        # A secant is costly, and serves both the whole MLP and its neurons.
        self._activations: dict[int, Map] = {}

    def explained(self, x: Float[Tensor, "2 prompt pos n"]) -> Float[Tensor, "prompt _ n"]:
        return change(x[:, :, self._rows])

    def norm(self, norm: FrozenNorm) -> Map:
        return norm_secant(norm, self._rows)

    def port(self, trace: AttentionTrace, port: str) -> Map:
        return Chain(trace.weights.ports[port][0], self.after_matrix(trace, port))

    def after_matrix(self, trace: AttentionTrace, port: str) -> Map:
        weights, after, clamp = trace.weights, trace.ports[port], None
        if after.unclamped is not None:
            clamp = Scale(secant(weights.clamped, after.unclamped[:, :, self._rows]))
        to_heads = ToHeads(trace, port, self.positions)
        return Chain(self.norm(after.norm), clamp, to_heads)

    def activations(self, layer: int) -> Map:
        if layer not in self._activations:
            self._activations[layer] = neurons_secant(self.trace.neurons(layer), self._rows)
        return self._activations[layer]

    def offset(self, affine: Map, at: At) -> None:
        return None

    def biases(self, writer: Map) -> tuple[Source, ...]:
        return ()

    def inputs(self) -> tuple[Source, ...]:
        return (Source.of(TOKEN, self.explained(self.trace.start.output)),)

    def heads(self, layer: int) -> Linearised:
        trace = self.trace.attention(layer)
        weights, mixing = trace.weights, SecantAttention(trace, self._rows)
        reader = Chain(
            self.norm(trace.norm), Beside([self.port(trace, port) for port in weights.ports])
        )
        writer = Chain(weights.output, self.norm(trace.out_norm))

        def read(at: At) -> Tensor:
            ports = trace.queries.transpose(-3, -2), trace.keys.transpose(-3, -2), trace.values
            return torch.cat([change(x[:, :, self._rows][:, *at]) for x in ports], -2)

        def mixed(at: At) -> Tensor:
            return mixing.forward(read(At(at.prompts)), at.prompts)[..., at.positions, :, :]

        units = weights.receivers(layer)
        branch = Branch(units, weights.head_width, reader, mixing, writer)
        return Linearised(branch, (), Measured(read, mixed))

    def mlp(self, layer: int) -> Linearised:
        trace = self.trace.mlps[layer]
        out_norm, output = self.norm(trace.out_norm), self.explained(trace.output)
        sources: tuple[Source, ...] = ()
        if isinstance(trace.neurons, ExpertsTrace):
            neurons, routing = self._experts(trace, trace.neurons)
            routing = out_norm.forward(routing)
            sources, output = (Source.of(ROUTING, routing),), output - routing
        else:
            neurons = Chain(self.activations(layer), trace.neurons.weights.output)

        def written(at: At) -> Tensor:
            return output[at].unsqueeze(-2)

        whole = Chain(self.norm(trace.norm), neurons, out_norm)
        branch = mlp_branch(layer, whole, len(self.positions), self.trace.weights.width)
        return Linearised(branch, sources, Measured(written, written))

    def _experts(
        self, trace: MlpTrace, routed: ExpertsTrace
    ) -> tuple[Map, Float[Tensor, "prompt pos d"]]:
        """Each expert that either run chose is run on both, and its share joins it by the product rule.

        A choice of experts jumps, so no path leads to the change in the shares. That is a source.
        """
        experts, read = routed.held.weights, trace.norm.affine(trace.stream)[:, :, self._rows]
        routes, routing = [], torch.zeros_like(read[0])
        for expert, served in busy_experts(routed.sent[:, :, self._rows].any(0)):
            outputs, neurons = experts.experts[expert].fire(read[:, served][:, None])
            shares = routed.shares[:, :, self._rows, expert, None][:, served][:, None]
            routing[served] += (change(shares) * mean(outputs))[0]
            own = Chain(
                neurons_secant(neurons, slice(None)), neurons.weights.output, Scale(mean(shares))
            )
            routes.append(Route.of(own, served))
        return Routed(experts, routes), routing


# How a change in a head's queries, keys or values changes what it writes.
#
# With bars for means over the two runs, L the logarithmic mean of the two patterns, and
# u[i, j] = L[i, j] (v̄[j] - the mean of v̄ weighted by L[i]), a head at i gets
#
#     through V    the sum over j of  Ā[i, j] Δv[j]
#     through K    the sum over j of  (q̄[i] · Δk[j]) u[i, j]
#     through Q    the sum over j of  (Δq[i] · k̄[j]) u[i, j]
#
# Rows before the first changed token are the same in both runs. They are attended to, and so they are
# among the j of u and k̄, but no change is read from them or written to them.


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
        self._by_row = Deferred(partial(_secant_rows, trace, rows))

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

    def moments(self, moments: Moments, prompt: int) -> Moments:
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
