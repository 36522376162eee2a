"""Interventions on the real model, each beside the same intervention on the frozen one."""

from collections.abc import Collection, Sequence
from itertools import groupby

import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor

from pathsum.circuits.graph import Graph
from pathsum.circuits.replacements import Replacement, Written, written_in
from pathsum.circuits.sites import Place, Site
from pathsum.linearised.metrics import metric_values
from pathsum.linearised.run import LinearRun
from pathsum.linearised.targets import exact
from pathsum.model.attention import PORTS
from pathsum.model.forward import EMBEDDING, HOLDS, Hooks, Sublayer, SublayerTrace, forward
from pathsum.progress import track

_ROWS_AT_ONCE = 1024


def rerun(
    run: LinearRun, hooks: Hooks, hold: Collection[str] = (), first_layer: int = -1
) -> Float[Tensor, "*experiment prompt pos d"]:
    """The final normed stream under some hooks. Layers before `first_layer` are taken as they were."""
    x = run.trace.stream(first_layer)
    return forward(run.model.weights, x, hooks, run.trace, hold, first_layer)


def targets(
    run: LinearRun, normed: Float[Tensor, "*batch prompt pos d"] | None = None
) -> Float[Tensor, "*batch prompt"]:
    """Each prompt's metric, for a final normed stream or else for the run's own."""
    own = run.trace.end.output
    normed = own if normed is None else normed
    if run.case.metric == "logit":
        return run.readout.measure(normed)
    logits, whole = (
        exact(run.model.weights.logits(x[..., run.case.position, :])) for x in (normed, own)
    )
    each = zip(run.cases, run.readout.tokens, logits.unbind(-2), whole, strict=True)
    return torch.stack([metric_values(*one) for one in each], -1)


class Patch(Hooks):
    """`nodes` says which outputs are replaced, and `edges` which receivers see a replacement.

    An edge may also be replaced by a share between 0 and 1, which can take a gradient.
    """

    def __init__(
        self,
        graph: Graph,
        replacement: Replacement,
        nodes: Bool[Tensor, "experiment prompt pos sender"] | None,
        edges: Shaped[Tensor, "*batch receiver sender"] | None,
    ) -> None:
        self.groups, self.replacement = graph.groups, replacement
        self.nodes, self.edges = nodes, edges
        # What each sender's replacement would add. A gradient needs these joined, not written over.
        stream = replacement[EMBEDDING].inner.squeeze(-2)
        senders = 0 if edges is None or edges.requires_grad else len(graph.senders)
        self.differences: Float[Tensor, "sender prompt pos d"]
        self.differences = stream.new_zeros(senders, *stream.shape)

    def read(self, sublayer: Sublayer, stream: Tensor) -> Tensor:
        receivers, _, visible = self.groups[sublayer]
        if self.edges is None or not self.edges[..., receivers, :].any():
            return stream[None]
        edges = self.edges[..., receivers, :visible].to(stream.dtype)
        seen = self.differences if visible == len(self.differences) else self.differences[:visible]
        changes = torch.einsum("...rs,s...d->r...d", edges, seen)
        return stream + changes.reshape(len(changes), *stream.shape)

    def write(self, sublayer: Sublayer, inner: Tensor) -> Tensor:
        senders = self.groups[sublayer].senders
        if self.nodes is None or not self.nodes[..., senders].any():
            return inner
        return torch.where(self.nodes[..., senders, None], self.replacement[sublayer].inner, inner)

    def ran(self, sublayer: Sublayer, trace: SublayerTrace) -> None:
        senders = self.groups[sublayer].senders
        if self.edges is None or sublayer not in self.replacement:
            return
        if self.edges.requires_grad:
            self.differences = torch.cat([self.differences, self._difference(sublayer, trace)])
        elif self.edges[..., senders].any():
            self.differences[senders] = self._difference(sublayer, trace)

    def _difference(self, sublayer: Sublayer, trace: SublayerTrace) -> Tensor:
        difference = self.replacement[sublayer].outputs() - Written.by(trace).outputs()
        return difference.movedim(-2, 0).flatten(1, -3)


class Along(Hooks):
    """A change at a path's start is seen only along the path. All else sees the run as it was."""

    def __init__(self, run: LinearRun, path: Sequence[Place], replacement: Replacement) -> None:
        self.run, self.clean, self.start = run, written_in(run.trace), path[0].unit
        self.steps = {place.unit.sublayer: place for place in path[1:]}
        self.change = self.entering = self._change_at(path[0], replacement[self.start.sublayer])

    def read(self, sublayer: Sublayer, stream: Tensor) -> Tensor:
        trace, (kind, layer) = self.run.trace, sublayer
        if kind == "mlp":
            parallel = trace.weights.blocks[layer].parallel
            return (trace.mlps[layer].stream + (self.entering if parallel else self.change))[None]
        if kind != "head":
            return (trace.end.input + self.change)[None]
        self.entering, clean = self.change, trace.stream(layer)
        if sublayer not in self.steps:
            return clean[None]
        place = self.steps[sublayer]
        streams = clean.repeat(len(PORTS), trace.attention[layer].weights.heads, 1, 1, 1)
        for port in place.ports or "V":
            streams[PORTS.index(port), place.unit.head] += self.change
        return streams.flatten(0, 1)

    def ran(self, sublayer: Sublayer, trace: SublayerTrace) -> None:
        if sublayer in self.steps:
            self.change = self._change_at(self.steps[sublayer], Written.by(trace))
        elif sublayer.kind == "mlp" and self._carries(sublayer.layer):
            moved = Written.by(trace).inner - self.clean[sublayer].inner
            self.change = self.change + moved.squeeze(-2)

    def _carries(self, layer: int) -> bool:
        """Whether the change passes through this layer's MLP on its way."""
        if self.run.case.view != "carry":
            return False
        if self.run.model.weights.blocks[layer].parallel:
            return layer > self.start.layer and Sublayer("head", layer) not in self.steps
        return (layer, True) > self.start.depth

    def _change_at(self, place: Place, written: Written) -> Float[Tensor, "prompt pos d"]:
        changes = written.outputs() - self.clean[place.unit.sublayer].outputs()
        where = place.mask(self.run.cases, self.run.device)
        return changes[:, :, max(place.unit.head, 0)] * where[..., None]


def effects(
    run: LinearRun, graph: Graph, sites: Sequence[Site], replacement: Replacement
) -> Float[Tensor, "site kind prompt"]:
    """The change in each target: through the direct edge alone, when frozen, and as measured."""
    direct, position = _direct_effects(run, replacement), run.case.position
    before, found = targets(run), dict[int, Tensor]()
    if run.case.metric != "logit":  # Only a logit is a sum of what goes straight to it.
        direct = direct * torch.nan
    for some in track(_together(run, sites), "Patching"):
        site = sites[some[0]]
        hooks: list[Hooks]
        if site.path:
            hooks = [Along(run, site.path, replacement) for _ in range(2)]
            straight = direct.new_full((1, len(run.cases)), torch.nan)
        else:
            nodes = _node_masks(run, graph, [sites[index] for index in some])
            edges = _edge_mask(run, graph, site)
            hooks = [Patch(graph, replacement, nodes, edges)] * 2
            cut = nodes if edges is None else nodes | edges[..., -1, :]
            straight = (cut[:, :, position] * direct).sum(-1)
        changes = []
        for each, hold in zip(hooks, (HOLDS, ()), strict=True):
            after = targets(run, rerun(run, each, hold, site.first_layer))
            changes.append((after - before).expand_as(straight))
        found |= zip(some, torch.stack([exact(straight), *changes], 1), strict=True)
    return torch.stack([found[index] for index in range(len(sites))])


def kept(
    run: LinearRun,
    graph: Graph,
    keep: Shaped[Tensor, "receiver sender"],
    replacement: Replacement,
    hold: Collection[str] = (),
) -> Float[Tensor, "prompt pos d"]:
    """The final normed stream when every edge outside a circuit carries the replacement."""
    cut = graph.edges * (1 - keep.to(run.model.weights.dtype))
    return rerun(run, Patch(graph, replacement, None, cut), hold)


def divergence(run: LinearRun, normed: Float[Tensor, "prompt pos d"]) -> Float[Tensor, "prompt"]:
    """The KL divergence of another stream's prediction from the run's own, in nats."""
    both = torch.stack([run.trace.end.output, normed])[:, :, run.case.position]
    own, other = exact(run.model.weights.logits(both)).log_softmax(-1)
    return (own.exp() * (own - other)).sum(-1)


def _together(run: LinearRun, sites: Sequence[Site]) -> list[list[int]]:
    """Sites that replace only outputs are run side by side, from the first layer that they change."""
    plain = [n for n, site in enumerate(sites) if site.nodes and not site.edges]
    plain.sort(key=lambda n: sites[n].first_layer)
    size = max(1, _ROWS_AT_ONCE // (len(run.cases) * run.length))
    layers = [list(group) for _, group in groupby(plain, lambda n: sites[n].first_layer)]
    groups = [
        layer[start : start + size] for layer in layers for start in range(0, len(layer), size)
    ]
    return groups + [[n] for n in sorted(set(range(len(sites))) - set(plain))]


def _node_masks(run: LinearRun, graph: Graph, sites: Sequence[Site]) -> Tensor:
    masks = graph.edges.new_zeros(len(sites), len(run.cases), run.length, len(graph.senders))
    for mask, site in zip(masks, sites, strict=True):
        for place in site.nodes:
            mask[..., graph.senders[place.unit]] |= place.mask(run.cases, run.device)
    return masks


def _edge_mask(run: LinearRun, graph: Graph, site: Site) -> Tensor | None:
    if site.keep is not None:
        return graph.edges & ~site.keep
    if not site.edges:
        return None
    mask = graph.edges.new_zeros(len(run.cases), run.length, *graph.edges.shape)
    for place, receivers in site.edges:
        where = place.mask(run.cases, run.device)
        mask[:, :, receivers, graph.senders[place.unit]] |= where[..., None]
    return mask


def _direct_effects(run: LinearRun, replacement: Replacement) -> Float[Tensor, "prompt sender"]:
    changes = [
        (replacement[sublayer].outputs() - written.outputs())[:, run.case.position]
        for sublayer, written in written_in(run.trace).items()
    ]
    return (torch.cat(changes, 1) * run.target.covectors).sum(-1)
