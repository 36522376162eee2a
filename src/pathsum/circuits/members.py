"""Patching inside an MLP or a dictionary: neurons, their edges, and features."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from pathsum.circuits.graph import Graph
from pathsum.circuits.places import Place
from pathsum.circuits.replacements import Features, Replacement
from pathsum.dictionaries.codes import Code, encode
from pathsum.dictionaries.dictionary import Dictionary
from pathsum.linearised.run import LinearRun
from pathsum.linearised.sites import neurons_spot, writer
from pathsum.model.forward import Sublayer
from pathsum.model.linear import FrozenNorm
from pathsum.model.products import matmul
from pathsum.model.spots import DIVIDED, NORMED, Activation, Spot, activation

# Some features, and the experiments and positions in which they are replaced.
FeatureCut = tuple[range, Bool[Tensor, "*experiment prompt pos"]]


def feature_change(
    code: Code, cuts: Sequence[FeatureCut], replacement: Replacement
) -> Float[Tensor, "*any pos out"]:
    """What replacing some features adds to the vectors. The others, and the error, stay as they are."""
    dictionary, change = code.dictionary, torch.zeros_like(code.vectors)
    # Ranges that overlap are cut apart, so that no feature is replaced twice.
    for piece in disjoint([numbers for numbers, _ in cuts]):
        where = torch.stack([mask for numbers, mask in cuts if piece.start in numbers]).any(0)
        now = code.dense(piece).unsqueeze(-1)
        moved = (replacement.value(Features(dictionary, piece), now) - now).squeeze(-1)
        columns = moved.flatten(0, -2).any(0).nonzero()[:, 0]
        directions = dictionary.coder.directions(columns + piece.start)
        change = change + matmul(moved[..., columns], directions) * code.scales * where[..., None]
    return change


def disjoint(ranges: Sequence[range]) -> list[range]:
    """The same numbers, in ranges that lie wholly inside or outside each of these."""
    ends = sorted({end for each in ranges for end in (each.start, each.stop)})
    return [range(a, b) for a, b in pairwise(ends) if any(a in each for each in ranges)]


def neuron_change(
    run: LinearRun, place: Place, replacement: Replacement, now: Activation, *, frozen: bool
) -> Float[Tensor, "*batch pos d"]:
    """What replacing some neurons adds to the stream."""
    spot = neurons_spot(place.unit.layer)
    moved = (replacement.value(spot, now) - now).squeeze(-1)
    chosen = torch.zeros_like(moved)
    chosen[..., place.units] = moved[..., place.units]
    chosen = chosen * place.mask(run.cases, run.device)[..., None]
    return _in_stream(run, spot, now.squeeze(-1), chosen, frozen=frozen)


def change_alone(
    run: LinearRun, place: Place, replacement: Replacement, *, frozen: bool
) -> Float[Tensor, "prompt pos d"]:
    """What replacing some neurons or features adds to the stream, in a run that is otherwise whole."""
    if (dictionary := place.dictionary) is None:
        now = activation(run.trace, neurons_spot(place.unit.layer))
        return neuron_change(run, place, replacement, now, frozen=frozen)
    code = replacement.untouched.code(dictionary)
    cut = range(place.units.start, place.units.stop), place.mask(run.cases, run.device)
    change = feature_change(code, [cut], replacement)
    return _in_stream(run, dictionary.writes, code.vectors, change, frozen=frozen)


def _in_stream(
    run: LinearRun,
    spot: Spot,
    now: Float[Tensor, "*batch pos wide"],
    change: Tensor,
    *,
    frozen: bool,
) -> Float[Tensor, "*batch pos d"]:
    """What a change at a spot adds to the stream. On the real model, a norm on the way responds."""
    held = writer(run.rules, spot)
    if frozen:
        return held.forward(change)

    def written(x: Tensor) -> Tensor:
        for each in held.maps:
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
            sublayer, part = dictionary.reads
            if mlp and sublayer.layer == layer and part in (DIVIDED, NORMED):
                norm = mlp.norm.bare if part == DIVIDED else mlp.norm
                self._read[dictionary], _ = norm.apply(stream)

    def write(self, spot: Spot, inner: Activation) -> Activation:
        # A stream is reconstructed before it is read, so an earlier layer's dictionary comes first.
        for dictionary in sorted(self.cuts, key=lambda each: each.writes != spot):
            if spot == dictionary.reads:
                self._read[dictionary] = inner.flatten(-2)
            if spot == dictionary.writes:
                read, cuts = self._read[dictionary], self.cuts[dictionary]
                vectors = inner.flatten(-2)
                rows = torch.broadcast_shapes(read.shape[:-1], vectors.shape[:-1])
                read, vectors = read.expand(*rows, -1), vectors.expand(*rows, -1)
                change = feature_change(encode(dictionary, read, vectors), cuts, self.replacement)
                inner = inner + change.unflatten(-1, inner.shape[-2:])
        return inner


class NeuronEdges:
    """Follows a forward pass, and patches the edges that have neurons at one end or both."""

    def __init__(self, run: LinearRun, graph: Graph, edges: Sequence[tuple[Place, Place]]) -> None:
        self.run, self.graph, self.edges = run, graph, edges
        # What each sender's replacement would add, once the sender has run.
        self.sent: dict[Place, Float[Tensor, "prompt pos d"]] = {}
        self._variants: list[range] = []

    def senders_in(self, sublayer: Sublayer) -> set[Place]:
        return {sender for sender, _ in self.edges if sender.unit.sublayer == sublayer}

    def read(self, sublayer: Sublayer, streams: Tensor) -> Float[Tensor, "receiver *batch pos d"]:
        """An MLP whose neurons see different streams is run on each, along one more axis."""
        edges = [edge for edge in self.edges if edge[1].unit.sublayer == sublayer]
        if not edges:
            return streams
        if any(receiver.is_member for _, receiver in edges):
            return self._for_each_variant(sublayer.layer, edges, streams[0])[None]
        group = self.graph.groups[sublayer].receivers
        senders_of = defaultdict(list)
        for sender, receiver in edges:
            for number in receiver.receivers(self.graph):
                senders_of[number - group.start].append(sender)
        streams = streams.expand(group.stop - group.start, *streams.shape[1:]).clone()
        for number, senders in senders_of.items():
            streams[number] += self._added(senders)
        return streams

    def joined(self, neurons: Activation) -> Activation:
        """Each neuron's activation from the stream that it sees."""
        variants, self._variants = self._variants, []
        if not variants:
            return neurons
        pieces = [neurons[n, ..., own.start : own.stop, :] for n, own in enumerate(variants)]
        return torch.cat(pieces, -2)

    def _for_each_variant(
        self, layer: int, edges: Sequence[tuple[Place, Place]], stream: Tensor
    ) -> Float[Tensor, "variant *batch pos d"]:
        """A variant is a range of neurons that all see the same senders replaced."""
        every = range(self.run.model.weights.neurons(layer).count)
        reached = [(sender, every[to.units] if to.is_member else every) for sender, to in edges]
        self._variants = disjoint([every, *(neurons for _, neurons in reached)])
        streams = []
        for variant in self._variants:
            senders = [sender for sender, neurons in reached if variant.start in neurons]
            streams.append(stream + self._added(senders))
        return torch.stack(streams)

    def _added(self, senders: Sequence[Place]) -> Tensor | int:
        return sum(self.sent[sender] for sender in dict.fromkeys(senders))
