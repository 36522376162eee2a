"""The hooks that make each kind of site's change."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor

from pathsum.circuits.graph import Graph
from pathsum.circuits.replacements import Replacement, Spot, Written
from pathsum.circuits.sites import Place, Site
from pathsum.linearised.run import LinearRun
from pathsum.model.attention import PORTS
from pathsum.model.forward import UNEMBEDDING, Hooks, Sublayer, SublayerTrace


@dataclass
class Cuts:
    """What is replaced, in some experiments that run side by side.

    An edge may also be replaced by a share between 0 and 1, which can take a gradient.
    """

    nodes: dict[Spot, Bool[Tensor, "experiment prompt pos unit"]] = field(default_factory=dict)
    blocked: dict[Sublayer, Bool[Tensor, "experiment prompt dst head src"]] = field(
        default_factory=dict
    )
    edges: Shaped[Tensor, "*batch receiver sender"] | None = None

    @classmethod
    def of(cls, run: LinearRun, graph: Graph, sites: Sequence[Site]) -> "Cuts":
        """Only a site that runs alone may have edges."""
        cuts, shape = (
            cls(edges=_edge_mask(run, graph, sites[0])),
            (len(sites), len(run.cases), run.length),
        )
        for number, site in enumerate(sites):
            for place in site.nodes:
                kind, layer, head, _ = place.unit
                units = run.model.weights.blocks[layer].attention.heads if kind == "head" else 1
                where = place.mask(run.cases, run.device)
                if place.ignores is not None:
                    empty = where.new_zeros(*shape, units, run.length)
                    sources = Place(place.unit, (place.ignores,)).mask(run.cases, run.device)
                    blocked = cuts.blocked.setdefault(place.unit.sublayer, empty)
                    blocked[number, :, :, head] |= where[:, :, None] & sources[:, None]
                for spot in place.spots:
                    if spot not in cuts.nodes:
                        cuts.nodes[spot] = where.new_zeros(*shape, units)
                    cuts.nodes[spot][number, :, :, max(head, 0)] |= where
        return cuts


def _edge_mask(run: LinearRun, graph: Graph, site: Site) -> Tensor | None:
    if site.keep is not None:
        return graph.edges & ~site.keep.to(run.device)
    if not site.edges:
        return None
    mask = graph.edges.new_zeros(len(run.cases), run.length, *graph.edges.shape)
    for place, receivers in site.edges:
        where = place.mask(run.cases, run.device)
        mask[:, :, receivers, graph.senders[place.unit]] |= where[..., None]
    return mask


class Patch(Hooks):
    def __init__(self, graph: Graph, replacement: Replacement, cuts: Cuts) -> None:
        self.groups, self.replacement, self.cuts = graph.groups, replacement, cuts
        # What each sender's replacement would add. A gradient needs these joined, not written over.
        stream, edges = replacement.run.trace.start.output, cuts.edges
        senders = 0 if edges is None or edges.requires_grad else len(graph.senders)
        self.differences: Float[Tensor, "sender prompt pos d"]
        self.differences = stream.new_zeros(senders, *stream.shape)

    def read(self, sublayer: Sublayer, stream: Tensor) -> Tensor:
        receivers, _, visible = self.groups[sublayer]
        if self.cuts.edges is None or not self.cuts.edges[..., receivers, :].any():
            return stream[None]
        edges = self.cuts.edges[..., receivers, :visible].to(stream.dtype)
        seen = self.differences if visible == len(self.differences) else self.differences[:visible]
        changes = torch.einsum("...rs,s...d->r...d", edges, seen)
        return stream + changes.reshape(len(changes), *stream.shape)

    def looks_inside(self, sublayer: Sublayer) -> bool:
        inside = any(Spot(sublayer, part) in self.cuts.nodes for part in ("K", "A"))
        return inside or sublayer in self.cuts.blocked

    def write(self, sublayer: Sublayer, inner: Tensor, part: str = "") -> Tensor:
        if part == "scores" and sublayer in self.cuts.blocked:
            return torch.where(self.cuts.blocked[sublayer], -torch.inf, inner)
        spot = Spot(sublayer, part)
        if spot not in self.cuts.nodes:
            return inner
        return torch.where(
            self.cuts.nodes[spot][..., None], self.replacement.value(spot, inner), inner
        )

    def ran(self, sublayer: Sublayer, trace: SublayerTrace) -> None:
        edges, senders = self.cuts.edges, self.groups[sublayer].senders
        if edges is None or sublayer == UNEMBEDDING:
            return
        if edges.requires_grad:
            self.differences = torch.cat([self.differences, self._difference(sublayer, trace)])
        elif edges[..., senders].any():
            self.differences[senders] = self._difference(sublayer, trace)

    def _difference(self, sublayer: Sublayer, trace: SublayerTrace) -> Tensor:
        now = Written.by(trace)
        difference = self.replacement.written(sublayer, now).outputs() - now.outputs()
        return difference.movedim(-2, 0).flatten(1, -3)


class Along(Hooks):
    """A change at a path's start is seen only along the path. All else sees the run as it was."""

    def __init__(self, run: LinearRun, path: Sequence[Place], replacement: Replacement) -> None:
        self.run, self.start = run, path[0].unit
        self.steps = {place.unit.sublayer: place for place in path[1:]}
        replaced = replacement.written(self.start.sublayer, self._clean(self.start.sublayer))
        self.change = self.entering = self._change_at(path[0], replaced)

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
            moved = Written.by(trace).inner - self._clean(sublayer).inner
            self.change = self.change + moved.squeeze(-2)

    def _carries(self, layer: int) -> bool:
        """Whether the change passes through this layer's MLP on its way."""
        if self.run.case.view != "carry":
            return False
        if self.run.model.weights.blocks[layer].parallel:
            return layer > self.start.layer and Sublayer("head", layer) not in self.steps
        return (layer, True) > self.start.depth

    def _clean(self, sublayer: Sublayer) -> Written:
        return Written.at(self.run.trace, sublayer)

    def _change_at(self, place: Place, written: Written) -> Float[Tensor, "prompt pos d"]:
        changes = written.outputs() - self._clean(place.unit.sublayer).outputs()
        where = place.mask(self.run.cases, self.run.device)
        return changes[:, :, max(place.unit.head, 0)] * where[..., None]
