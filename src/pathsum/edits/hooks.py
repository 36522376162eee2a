"""The hooks that make each kind of site's change."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from pathsum.dictionaries.dictionary import Code, Dictionary, encode
from pathsum.edits.edges import EdgeCuts, EdgePatch, NeuronEdges, disjoint, vectors_of
from pathsum.edits.graph import Graph
from pathsum.edits.replacements import Replacement, Written
from pathsum.edits.sites import Place, Site
from pathsum.model.cases import Where
from pathsum.model.comparing import difference
from pathsum.model.forward import Hooks, SublayerTrace, UnitValues, activation
from pathsum.model.linear import FrozenNorm
from pathsum.model.maps import Chain
from pathsum.model.mixer import Blocked, Reading
from pathsum.model.precision import matmul
from pathsum.model.runs import Run
from pathsum.model.units import (
    ADDED,
    DIVIDED,
    INPUT,
    NEURONS,
    NORMED,
    PER_LAYER,
    UNNORMED,
    Unit,
    neurons_of,
)

# Some features, and the experiments and positions in which they are replaced.
FeatureCut = tuple[range, Bool[Tensor, "*experiment prompt pos"]]


@dataclass
class Cuts:
    """What is replaced, in some experiments that run side by side."""

    nodes: dict[Unit, Bool[Tensor, "*experiment prompt pos unit"]] = field(default_factory=dict)
    blocked: dict[Unit, dict[Where, Blocked]] = field(default_factory=dict)
    edges: EdgeCuts | None = None
    neuron_edges: Sequence[tuple[Place, Place]] = ()
    features: dict[Dictionary, list[FeatureCut]] = field(default_factory=dict)
    # Heads that write what they did in the untouched run, whatever was changed inside them.
    restored: dict[Unit, Bool[Tensor, "experiment prompt pos head"]] = field(default_factory=dict)

    @classmethod
    def of(cls, run: Run, graph: Graph, sites: Sequence[Site]) -> "Cuts":
        """Only a site that runs alone may have edges."""
        cuts = cls(edges=EdgeCuts.of(run, graph, sites[0]), neuron_edges=sites[0].neuron_edges)
        shape = len(sites), len(run.cases), run.length
        for number, site in enumerate(sites):
            if head := site.only_at:
                nowhere = head.mask(run).new_zeros(*shape, _count_beside(run, head))
                restored = cuts.restored.setdefault(head.unit.sublayer, nowhere)
                restored[number, :, :, head.unit.number] = ~head.mask(run)
            for place in site.nodes:
                where, units = place.mask(run), _count_beside(run, place)
                if place.ignores is not None:
                    blocked = cuts.blocked.setdefault(place.unit.sublayer, {})
                    if place.ignores not in blocked:
                        sources = Place(place.unit, (place.ignores,)).mask(run.seen)
                        blocked[place.ignores] = where.new_zeros(*shape, units).mT, sources
                    blocked[place.ignores][0][number, :, place.unit.number] |= where
                if place.dictionary:
                    mask = where.new_zeros(shape)
                    mask[number] = where
                    cuts.features.setdefault(place.dictionary, []).append((place.numbers, mask))
                    continue
                for part, *_ in place.parts:
                    if part not in cuts.nodes:
                        cuts.nodes[part] = where.new_zeros(*shape, units)
                    cuts.nodes[part][number, :, :, place.units] |= where[..., None]
        return cuts

    def alone(self) -> "Cuts":
        """Those of one site, with no axis of experiments."""
        return replace(
            self,
            nodes={part: mask[0] for part, mask in self.nodes.items()},
            blocked={
                part: {where: (heads[0], sources) for where, (heads, sources) in each.items()}
                for part, each in self.blocked.items()
            },
            features={
                dictionary: [(numbers, mask[0]) for numbers, mask in cuts]
                for dictionary, cuts in self.features.items()
            },
        )


def _count_beside(run: Run, place: Place) -> int:
    """How many units its sublayer has."""
    weights, layer = run.model.weights, place.unit.layer
    if place.unit.kind == "neuron":
        return weights.neurons(layer).count
    return weights.blocks[layer].mixer.heads if place.unit.kind == "head" else 1


class Patch(Hooks):
    def __init__(
        self, graph: Graph, replacement: Replacement, cuts: Cuts, *, frozen: bool = False
    ) -> None:
        self.frozen = frozen
        self.replacement, self.cuts = replacement, cuts
        self.edges = None if cuts.edges is None else EdgePatch(replacement.run, graph, cuts.edges)
        self.features = FeaturePatch(cuts.features, replacement)
        self.neuron_edges = NeuronEdges(replacement.run, graph, cuts.neuron_edges)

    def read(self, sublayer: Unit, stream: Tensor) -> Reading:
        reading = self.edges.read(sublayer, stream) if self.edges else Reading(stream)
        if sublayer.kind == "mlp":
            self.features.mlp_reads(sublayer.layer, reading.stream)
        return self.neuron_edges.read(sublayer, reading)._replace(
            inside=[part for part in "KA" if sublayer.at(part) in self.cuts.nodes],
            blocked=list(self.cuts.blocked.get(sublayer, {}).values()),
        )

    def write(self, part: Unit, inner: Tensor) -> Tensor:
        if part.port == PER_LAYER:
            return self._per_layer(part, inner)
        if part.port == NEURONS:
            inner = self.neuron_edges.joined(inner)
        if part.kind == "head" and part.port in (UNNORMED, ADDED) and part.whole in self.cuts.nodes:
            inner = self._by_their_own_weights(part, inner)
        if part in self.cuts.nodes:
            replaced = self.replacement.value(Place(part), inner)
            inner = torch.where(self.cuts.nodes[part][..., None], replaced, inner)
        if part in self.cuts.restored:
            untouched = activation(self.replacement.run.trace, part.at("O"))
            inner = torch.where(self.cuts.restored[part][..., None], untouched, inner)
        inner = self.features.write(part, inner)
        if part.port == NEURONS:
            self._send_from_neurons(part.whole, inner)
        return inner

    def _per_layer(self, part: Unit, inner: UnitValues) -> UnitValues:
        """A token's embedding for a layer is part of the input, and of its edge into that MLP."""
        if INPUT in self.cuts.nodes:
            replaced = self.replacement.value(Place(part), inner)
            inner = torch.where(self.cuts.nodes[INPUT][..., None], replaced, inner)
        share = self.edges.input_cut(part.whole) if self.edges else None
        if share is None:
            return inner
        return inner + share[..., None, None] * (self.replacement.value(Place(part), inner) - inner)

    def _by_their_own_weights(self, part: Unit, inner: UnitValues) -> UnitValues:
        """Heads from another model bring their rows of its output matrix, and an equal share each of
        the change in its bias and in the norm after it."""
        own = self.replacement.run.model.weights.blocks[part.layer].mixer
        other, heads = self.replacement.mixer(part.layer), self.cuts.nodes[part.whole]
        if other is own:
            return inner
        count = heads.sum(-1)[..., None, None]
        if part.port == ADDED:
            theirs, _ = other.out_norm.apply(self._unnormed)
            same = other.out_norm is own.out_norm
            return inner if same else inner + count * (theirs - inner) / own.heads
        if other.output is not own.output:
            mixed = self.replacement.value(Place(part.whole), inner) * heads[..., None]
            inner = (
                inner
                - difference(own.output, other.output).forward(mixed.flatten(-2))[..., None, :]
            )
        if own.output.bias is not None and other.output.bias is not None:
            inner = inner + count * (other.output.bias - own.output.bias) / own.heads
        self._unnormed: Tensor = inner
        return inner

    def _send_from_neurons(self, sublayer: Unit, neurons: Tensor) -> None:
        run = self.replacement.run
        for sender in self.neuron_edges.senders_in(sublayer):
            if sender.is_member:
                change = neuron_change(run, sender, self.replacement, neurons, frozen=self.frozen)
                self.neuron_edges.sent[sender] = change.flatten(0, -3)

    def ran(self, sublayer: Unit, trace: SublayerTrace) -> None:
        run = self.replacement.run
        for sender in self.neuron_edges.senders_in(sublayer):
            if not sender.is_member:
                (change,) = vectors_of(self._change(sublayer, trace), [sender.units.start])
                where = sender.mask(run)
                self.neuron_edges.sent[sender] = change * where[..., None]
        if self.edges and self.edges.wants(sublayer):
            self.edges.send(sublayer, self._change(sublayer, trace))

    def _change(self, sublayer: Unit, trace: SublayerTrace) -> list[Written]:
        now = Written.by(trace)
        return self.replacement.written(sublayer, now).less(now)


class Along(Hooks):
    """A change at a path's start is seen only along the path. All else sees the run as it was."""

    def __init__(
        self, run: Run, path: Sequence[Place], replacement: Replacement, *, frozen: bool
    ) -> None:
        self.run, self.start, self.replacement = run, path[0], replacement
        self.steps = {place.unit.sublayer: place for place in path[1:]}
        if self.start.is_member:
            self.change = change_alone(run, self.start, replacement, frozen=frozen)
        else:
            sublayer = self.start.unit.sublayer
            replaced = replacement.written(sublayer, self._clean(sublayer))
            self.change = self._change_at(self.start, replaced)
        # The change as it entered each layer, and whether it is still the input's own.
        self.entered, self.stepped = {self.start.depth[0]: self.change}, False

    def read(self, sublayer: Unit, stream: Tensor) -> Reading:
        trace, (kind, layer, _, lent) = self.run.trace, sublayer
        if kind == "mlp":
            stream = trace.mlps[layer].stream
            if sublayer not in self.steps and not self._carries(layer):
                return Reading(stream)
            return Reading(
                stream
                + (self.entered[layer] if trace.weights.blocks[layer].parallel else self.change)
            )
        if kind != "head":
            return Reading(trace.end.input + self._entering(len(trace.weights.blocks)))
        mixer = trace.weights.blocks[layer].mixer
        read = mixer.layer_read(layer, lent[:1])
        clean, change = trace.stream(read), self._entering(read)
        if (place := self.steps.get(sublayer.whole)) is None:
            return Reading(clean)
        own = [port for port in mixer.ports if mixer.layer_read(layer, port) == read]
        ports = [own.index(port) for port in place.ports or "V" if port in own]
        return Reading(
            clean, {port * mixer.heads + place.unit.number: clean + change for port in ports}
        )

    def _entering(self, layer: int) -> Tensor:
        if layer > (latest := max(self.entered)):
            self.entered = {
                n: x for n, x in self.entered.items() if n in self.run.model.weights.lenders
            }
            self.change = self.entered[layer] = self.change * self.run.model.weights.carried(
                latest, layer
            )
        return self.entered.get(layer, self.change)

    def write(self, part: Unit, inner: Tensor) -> Tensor:
        step = self.steps.get(part.whole)
        if part.port == PER_LAYER and self._embeds(part.whole):
            replaced = self.replacement.value(Place(part), inner)
            return torch.where(self.start.mask(self.run)[..., None, None], replaced, inner)
        if part.port != NEURONS or step is None or not step.is_member:
            return inner
        neurons = activation(self.run.trace, part)
        neurons[..., step.units, :] = inner[..., step.units, :]
        return neurons

    def ran(self, sublayer: Unit, trace: SublayerTrace) -> None:
        if sublayer in self.steps:
            self.change = self._change_at(self.steps[sublayer], Written.by(trace))
            self.stepped = True
        elif sublayer.kind == "mlp" and (self._carries(sublayer.layer) or self._embeds(sublayer)):
            moved = Written.by(trace).inner - self._clean(sublayer).inner
            self.change = self.change + moved.squeeze(-2)

    def _embeds(self, mlp: Unit) -> bool:
        """Whether the input enters beside this MLP too, by a per-layer embedding, on the path's way."""
        waiting = self.start.unit == INPUT and not self.stepped and mlp not in self.steps
        return (
            waiting
            and self.run.cases[0].view != "source"
            and bool(self.run.model.weights.per_layer)
        )

    def _carries(self, layer: int) -> bool:
        """Whether the change passes through this layer's MLP on its way."""
        if self.run.cases[0].view != "carry":
            return False
        if self.run.model.weights.blocks[layer].parallel:
            return (layer, 0) > self.start.depth and Unit("head", layer) not in self.steps
        return (layer, 1) > self.start.depth

    def _clean(self, sublayer: Unit) -> Written:
        return Written.at(self.run.trace, sublayer)

    def _change_at(self, place: Place, written: Written) -> Float[Tensor, "prompt pos d"]:
        terms = written.less(self._clean(place.unit.sublayer))
        (change,) = vectors_of(terms, [0 if place.is_member else place.units.start])
        return change * place.mask(self.run)[..., None]


def feature_change(
    code: Code, cuts: Sequence[FeatureCut], replacement: Replacement
) -> Float[Tensor, "*any pos out"]:
    """What replacing some features adds to the vectors. The others, and the error, stay as they are."""
    dictionary, change = code.dictionary, torch.zeros_like(code.vectors)
    # Ranges that overlap are cut apart, so that no feature is replaced twice.
    for piece in disjoint([numbers for numbers, _ in cuts]):
        where = torch.stack([mask for numbers, mask in cuts if piece.start in numbers]).any(0)
        now = code.dense(piece).unsqueeze(-1)
        first = Unit("feature", dictionary.layer, piece.start)
        features = Place(first, size=len(piece), dictionary=dictionary)
        moved = (replacement.value(features, now) - now).squeeze(-1)
        columns = moved.flatten(0, -2).any(0).nonzero()[:, 0]
        directions = dictionary.coder.directions(columns + piece.start)
        change = change + matmul(moved[..., columns], directions) * code.scales * where[..., None]
    return change


def neuron_change(
    run: Run, place: Place, replacement: Replacement, now: UnitValues, *, frozen: bool
) -> Float[Tensor, "*batch pos d"]:
    """What replacing some neurons adds to the stream."""
    part = neurons_of(place.unit.layer)
    moved = (replacement.value(Place(part), now) - now).squeeze(-1)
    chosen = torch.zeros_like(moved)
    chosen[..., place.units] = moved[..., place.units]
    chosen = chosen * place.mask(run)[..., None]
    return _in_stream(run, part, now.squeeze(-1), chosen, frozen=frozen)


def change_alone(
    run: Run, place: Place, replacement: Replacement, *, frozen: bool
) -> Float[Tensor, "prompt pos d"]:
    """What replacing some neurons or features adds to the stream, in a run that is otherwise whole."""
    if (dictionary := place.dictionary) is None:
        now = activation(run.trace, neurons_of(place.unit.layer))
        return neuron_change(run, place, replacement, now, frozen=frozen)
    code = replacement.untouched.code(dictionary)
    cut = place.numbers, place.mask(run)
    change = feature_change(code, [cut], replacement)
    return _in_stream(run, dictionary.writes, code.vectors, change, frozen=frozen)


def _in_stream(
    run: Run,
    part: Unit,
    now: Float[Tensor, "*batch pos wide"],
    change: Tensor,
    *,
    frozen: bool,
) -> Float[Tensor, "*batch pos d"]:
    """What a change at a part adds to the stream. On the real model, a norm on the way responds."""
    maps = run.trace.writer(part)
    if frozen:
        return Chain(*maps).forward(change)

    def written(x: Tensor) -> Tensor:
        for each in maps:
            x = each.norm.apply(x)[0] if isinstance(each, FrozenNorm) else each.affine(x)
        return x

    return written(now + change) - written(now)


class FeaturePatch:
    """Follows a forward pass, and replaces features where their dictionary writes."""

    def __init__(self, cuts: dict[Dictionary, list[FeatureCut]], replacement: Replacement) -> None:
        self.cuts, self.replacement = cuts, replacement
        self._read: dict[Dictionary, Tensor] = {}  # what each transcoder has seen go in

    def mlp_reads(self, layer: int, stream: Float[Tensor, "*batch pos d"]) -> None:
        mlp = self.replacement.run.model.weights.blocks[layer].mlp
        for dictionary in self.cuts:
            reads = dictionary.reads
            if mlp and reads.layer == layer and reads.port in (DIVIDED, NORMED):
                norm = mlp.norm.bare if reads.port == DIVIDED else mlp.norm
                self._read[dictionary], _ = norm.apply(stream)

    def write(self, part: Unit, inner: UnitValues) -> UnitValues:
        # A stream is reconstructed before it is read, so an earlier layer's dictionary comes first.
        for dictionary in sorted(self.cuts, key=lambda each: each.writes != part):
            if part == dictionary.reads:
                self._read[dictionary] = inner.flatten(-2)
            if part == dictionary.writes:
                read, cuts = self._read[dictionary], self.cuts[dictionary]
                vectors = inner.flatten(-2)
                rows = torch.broadcast_shapes(read.shape[:-1], vectors.shape[:-1])
                read, vectors = read.expand(*rows, -1), vectors.expand(*rows, -1)
                change = feature_change(encode(dictionary, read, vectors), cuts, self.replacement)
                inner = inner + change.unflatten(-1, inner.shape[-2:])
        return inner
