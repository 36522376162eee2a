"""The hooks that make each kind of site's change."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor

from pathsum.circuits.graph import Graph
from pathsum.circuits.members import (
    FeatureCut,
    FeaturePatch,
    NeuronEdges,
    change_alone,
    neuron_change,
)
from pathsum.circuits.places import Place
from pathsum.circuits.replacements import Replacement, Written
from pathsum.circuits.sites import Site
from pathsum.dictionaries.dictionary import Dictionary
from pathsum.linearised.run import LinearRun
from pathsum.model.attention import PORTS
from pathsum.model.forward import NEURONS, UNEMBEDDING, Hooks, Sublayer, SublayerTrace
from pathsum.model.spots import Spot, activation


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
    neuron_edges: Sequence[tuple[Place, Place]] = ()
    features: dict[Dictionary, list[FeatureCut]] = field(default_factory=dict)

    @classmethod
    def of(cls, run: LinearRun, graph: Graph, sites: Sequence[Site]) -> "Cuts":
        """Only a site that runs alone may have edges."""
        cuts = cls(edges=_edge_mask(run, graph, sites[0]), neuron_edges=sites[0].neuron_edges)
        shape = len(sites), len(run.cases), run.length
        for number, site in enumerate(sites):
            for place in site.nodes:
                where, units = place.mask(run.cases, run.device), _count_beside(run, place)
                if place.ignores is not None:
                    sublayer = place.unit.sublayer
                    if sublayer not in cuts.blocked:
                        cuts.blocked[sublayer] = where.new_zeros(*shape, units, run.length)
                    sources = Place(place.unit, (place.ignores,)).mask(run.cases, run.device)
                    blocked = cuts.blocked[sublayer]
                    blocked[number, :, :, place.unit.number] |= where[:, :, None] & sources[:, None]
                for spot in place.spots:
                    if isinstance(spot, Spot):
                        if spot not in cuts.nodes:
                            cuts.nodes[spot] = where.new_zeros(*shape, units)
                        cuts.nodes[spot][number, :, :, place.units] |= where[..., None]
                    else:
                        mask = where.new_zeros(shape)
                        mask[number] = where
                        cuts.features.setdefault(spot.dictionary, []).append((spot.numbers, mask))
        return cuts


def _count_beside(run: LinearRun, place: Place) -> int:
    """How many units share its spot."""
    weights, layer = run.model.weights, place.unit.layer
    if place.unit.kind == "neuron":
        return weights.neurons(layer).count
    return weights.blocks[layer].attention.heads if place.unit.kind == "head" else 1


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
    def __init__(
        self, graph: Graph, replacement: Replacement, cuts: Cuts, *, frozen: bool = False
    ) -> None:
        self.frozen = frozen
        self.groups, self.replacement, self.cuts = graph.groups, replacement, cuts
        # What each sender's replacement would add. A gradient needs these joined, not written over.
        stream, edges = replacement.run.trace.start.output, cuts.edges
        senders = 0 if edges is None or edges.requires_grad else len(graph.senders)
        self.differences: Float[Tensor, "sender prompt pos d"]
        self.differences = stream.new_zeros(senders, *stream.shape)
        # Which receivers and which senders have an edge that is cut.
        self.cut_into, self.cut_from = [False] * len(graph.receivers), [False] * len(graph.senders)
        if edges is not None:
            cut = edges.reshape(-1, *graph.edges.shape).any(0)
            self.cut_into, self.cut_from = cut.any(1).tolist(), cut.any(0).tolist()
        self.features = FeaturePatch(cuts.features, replacement)
        self.neuron_edges = NeuronEdges(replacement.run, graph, cuts.neuron_edges)

    def read(self, sublayer: Sublayer, stream: Tensor) -> Tensor:
        streams = self._by_receiver(sublayer, stream)
        if sublayer.kind == "mlp":
            self.features.mlp_reads(sublayer.layer, streams[0])
        return self.neuron_edges.read(sublayer, streams)

    def _by_receiver(self, sublayer: Sublayer, stream: Tensor) -> Tensor:
        receivers, _, visible = self.groups[sublayer]
        if self.cuts.edges is None or not any(self.cut_into[receivers]):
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
        if part == NEURONS:
            inner = self.neuron_edges.joined(inner)
        if spot in self.cuts.nodes:
            replaced = self.replacement.value(spot, inner)
            inner = torch.where(self.cuts.nodes[spot][..., None], replaced, inner)
        inner = self.features.write(spot, inner)
        if part == NEURONS:
            self._send_from_neurons(sublayer, inner)
        return inner

    def _send_from_neurons(self, sublayer: Sublayer, neurons: Tensor) -> None:
        run = self.replacement.run
        for sender in self.neuron_edges.senders_in(sublayer):
            if sender.is_member:
                change = neuron_change(run, sender, self.replacement, neurons, frozen=self.frozen)
                self.neuron_edges.sent[sender] = change.flatten(0, -3)

    def ran(self, sublayer: Sublayer, trace: SublayerTrace) -> None:
        run = self.replacement.run
        for sender in self.neuron_edges.senders_in(sublayer):
            if not sender.is_member:
                change = self._difference(sublayer, trace)[sender.units.start]
                where = sender.mask(run.cases, run.device)
                self.neuron_edges.sent[sender] = change * where[..., None]
        edges, senders = self.cuts.edges, self.groups[sublayer].senders
        if edges is None or sublayer == UNEMBEDDING:
            return
        if edges.requires_grad:
            self.differences = torch.cat([self.differences, self._difference(sublayer, trace)])
        elif any(self.cut_from[senders]):
            self.differences[senders] = self._difference(sublayer, trace)

    def _difference(self, sublayer: Sublayer, trace: SublayerTrace) -> Tensor:
        now = Written.by(trace)
        difference = self.replacement.written(sublayer, now).outputs() - now.outputs()
        return difference.movedim(-2, 0).flatten(1, -3)


class Along(Hooks):
    """A change at a path's start is seen only along the path. All else sees the run as it was."""

    def __init__(
        self, run: LinearRun, path: Sequence[Place], replacement: Replacement, *, frozen: bool
    ) -> None:
        self.run, self.start = run, path[0]
        self.steps = {place.unit.sublayer: place for place in path[1:]}
        if self.start.is_member:
            self.change = change_alone(run, self.start, replacement, frozen=frozen)
        else:
            sublayer = self.start.unit.sublayer
            replaced = replacement.written(sublayer, self._clean(sublayer))
            self.change = self._change_at(self.start, replaced)
        self.entering = self.change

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
            streams[PORTS.index(port), place.unit.number] += self.change
        return streams.flatten(0, 1)

    def write(self, sublayer: Sublayer, inner: Tensor, part: str = "") -> Tensor:
        step = self.steps.get(sublayer)
        if part != NEURONS or step is None or not step.is_member:
            return inner
        neurons = activation(self.run.trace, Spot(sublayer, part))
        neurons[..., step.units, :] = inner[..., step.units, :]
        return neurons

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
            return (layer, 0) > self.start.depth and Sublayer("head", layer) not in self.steps
        return (layer, 1) > self.start.depth

    def _clean(self, sublayer: Sublayer) -> Written:
        return Written.at(self.run.trace, sublayer)

    def _change_at(self, place: Place, written: Written) -> Float[Tensor, "prompt pos d"]:
        changes = written.outputs() - self._clean(place.unit.sublayer).outputs()
        where = place.mask(self.run.cases, self.run.device)
        return changes[:, :, 0 if place.is_member else place.units.start] * where[..., None]
