"""Patched edges: a receiver sees some senders replaced, and the others as they are.

Most receivers see the same stream: the real one, or outside a circuit, the one with every sender
replaced. Only those that differ from it get one of their own, and only their senders are held.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor

from pathsum.budget import free_memory
from pathsum.edits.graph import Graph
from pathsum.edits.replacements import Written
from pathsum.edits.sites import Place, Site
from pathsum.model.forward import UnitValues
from pathsum.model.maps import EVERYWHERE, At
from pathsum.model.mixer import Reading
from pathsum.model.runs import Run
from pathsum.model.units import Unit

_SHARE_OF_MEMORY = 1 / 32


class EdgeCuts(NamedTuple):
    """The edges that are cut, out of some senders. If they are `kept`, all others are cut instead.

    A share between 0 and 1 cuts or keeps part of an edge, and can take a gradient.
    """

    senders: list[int]
    shares: Shaped[Tensor, "*rows receiver some"]
    kept: bool = False

    @classmethod
    def of(cls, run: Run, graph: Graph, site: Site) -> "EdgeCuts | None":
        if site.keep is not None:
            return cls.keeping(graph, site.keep)
        if not site.edges:
            return None
        senders = sorted({graph.senders[place.unit] for place, _ in site.edges})
        placed = any(place.where for place, _ in site.edges)
        rows = (len(run.cases), run.length) if placed else ()
        mask = graph.edges.new_zeros(*rows, len(graph.receivers), len(senders))
        for place, receivers in site.edges:
            where = place.mask(run)[..., None] if placed else True
            mask[..., receivers, bisect_left(senders, graph.senders[place.unit])] |= where
        return cls(senders, mask)

    @classmethod
    def keeping(cls, graph: Graph, keep: Shaped[Tensor, "receiver sender"]) -> "EdgeCuts":
        """As whichever are fewer: the edges that are kept, or the others."""
        shares = keep.to(graph.edges.device) * graph.edges
        kept = shares.is_floating_point() or bool(2 * shares.sum() < graph.edges.sum())
        shares = shares if kept else graph.edges & ~shares
        senders = shares.any(0).nonzero()[:, 0]
        return cls(senders.tolist(), shares[:, senders], kept)

    def into_logits(self, graph: Graph) -> Bool[Tensor, "*rows sender"]:
        listed = graph.edges.new_zeros(*self.shares.shape[:-2], len(graph.senders))
        listed[..., self.senders] = self.shares[..., -1, :]
        return ~listed if self.kept else listed


class Sent:
    """What some senders add to the stream, each apart, in the order that they run.

    That is a stream for each. With no room for them all, heads are multiplied out at each use.
    """

    def __init__(
        self, count: int, stream: Float[Tensor, "prompt pos d"], *, gradients: bool = False
    ) -> None:
        self.count, self._gradients = 0, gradients
        self._terms: list[tuple[slice, Sequence[Written], list[int]]] = []
        self._kept: Tensor | None = None
        if gradients or self.held(count * stream.nbytes, stream.device):
            self._kept = stream.new_empty(0 if gradients else count, *stream.shape)

    @staticmethod
    def held(size: int, device: torch.device) -> int:
        """All of so many bytes, or none."""
        return size if size < _SHARE_OF_MEMORY * free_memory(device) else 0

    def add(self, terms: Sequence[Written], units: list[int]) -> None:
        """Some units of a sublayer, which each send the sum of their terms."""
        own = slice(self.count, self.count + len(units))
        if self._kept is None:
            self._terms.append((own, terms, units))
        elif self._gradients:  # They need these joined, and not written over.
            self._kept = torch.cat([self._kept, vectors_of(terms, units)])
        else:
            self._kept[own] = vectors_of(terms, units)
        self.count = own.stop

    def first(
        self, count: int, at: At = EVERYWHERE
    ) -> Iterator[tuple[slice, Float[Tensor, "sender prompt pos d"]]]:
        """Those senders, some at a time."""
        if self._kept is not None:
            kept = self._kept if count == len(self._kept) else self._kept[:count]
            yield slice(0, count), kept if at.every_row else kept[:, *at]
        for own, terms, units in self._terms:
            if own.stop <= count:
                yield own, vectors_of(terms, units, at)


def vectors_of(
    terms: Sequence[Written], units: list[int], at: At = EVERYWHERE
) -> Float[Tensor, "unit prompt pos d"]:
    every = len(units) == terms[0].inner.shape[-2]
    first, *others = (term.outputs(slice(None) if every else units, at) for term in terms)
    return sum(others, first).movedim(-2, 0).flatten(1, -3)


class EdgePatch:
    """Follows a forward pass, and gives each receiver what it is to see."""

    def __init__(self, run: Run, graph: Graph, cuts: EdgeCuts) -> None:
        self.graph, self.sublayers, self.cuts, self.weights = (
            graph,
            graph.sublayers,
            cuts,
            run.model.weights,
        )
        shares, stream = cuts.shares.detach(), run.trace.start.output
        self._sent = Sent(len(cuts.senders), stream, gradients=cuts.shares.requires_grad)
        # What replacing every sender so far would add, by their number, with the layer of the last.
        self._all_replaced: dict[int, tuple[int, Tensor]] = {0: (0, torch.zeros_like(stream))}
        self._lent = {own.visible for unit, own in graph.sublayers.items() if unit.port}
        by_receiver = shares.movedim(-2, 0).flatten(1)
        like_last = (by_receiver == by_receiver.roll(1, 0)).all(1) & (not cuts.shares.requires_grad)
        self._differs, self._like_last = torch.stack([by_receiver.any(1), like_last]).tolist()

    def wants(self, sublayer: Unit) -> bool:
        """A lean run may come to a sublayer again."""
        senders = self.sublayers[sublayer].senders
        waiting = bisect_left(self.cuts.senders, senders.stop) > self._sent.count
        return waiting or (self.cuts.kept and senders.stop > max(self._all_replaced))

    def send(self, sublayer: Unit, change: Sequence[Written]) -> None:
        """What replacing each of a sublayer's units would add."""
        senders = self.sublayers[sublayer].senders
        listed = self.cuts.senders[self._sent.count : bisect_left(self.cuts.senders, senders.stop)]
        if listed:
            self._sent.add(change, [number - senders.start for number in listed])
        if self.cuts.kept:
            after = sum(
                (term.total() for term in change), self._replaced(senders.start, sublayer.layer)
            )
            needed = {senders.start, *self._lent}
            self._all_replaced = {
                n: known for n, known in self._all_replaced.items() if n in needed
            }
            self._all_replaced[senders.stop] = sublayer.layer, after

    def input_cut(self, mlp: Unit) -> Shaped[Tensor, "*rows"] | None:
        """The share that is cut of the edge from the input into an MLP."""
        if self.cuts.senders[:1] != [0]:
            return self.cuts.shares.new_ones(()) if self.cuts.kept else None
        share = self.cuts.shares[..., self.sublayers[mlp].receivers.start, 0]
        return 1 - share.to(self.weights.dtype) if self.cuts.kept else share

    def read(self, sublayer: Unit, stream: Tensor) -> Reading:
        receivers, _, visible, layer = self.sublayers[sublayer]
        if self.cuts.kept:
            stream = stream + self._replaced(visible, layer)
        every = range(receivers.start, receivers.stop)
        numbers = [number for number in every if self._differs[number]]
        if not numbers:
            return Reading(stream)
        if all(self._like_last[number] for number in every[1:]):
            return Reading(self._seen_by(numbers[:1], sublayer, stream)[0])
        streams = self._seen_by(numbers, sublayer, stream)
        return Reading(
            stream, {n - every.start: own for n, own in zip(numbers, streams, strict=True)}
        )

    def _replaced(self, senders: int, layer: int) -> Tensor:
        written, vectors = self._all_replaced[senders]
        carried = self.weights.carried(written, layer)
        return vectors if carried == 1 else vectors * carried

    def _seen_by(self, receivers: list[int], sublayer: Unit, common: Tensor) -> Tensor:
        shares = self.cuts.shares[..., receivers, :].to(common.dtype)
        shares, visible = (
            self.graph.carried(shares, sublayer, self.cuts.senders),
            self.sublayers[sublayer].visible,
        )
        streams = common
        for senders, vectors in self._sent.first(bisect_left(self.cuts.senders, visible)):
            changes = torch.einsum("...rs,s...d->r...d", shares[..., senders], vectors)
            changes = changes.reshape(len(changes), *common.shape)
            streams = streams - changes if self.cuts.kept else streams + changes
        return streams


class NeuronEdges:
    """Follows a forward pass, and patches the edges that have neurons at one end or both."""

    def __init__(self, run: Run, graph: Graph, edges: Sequence[tuple[Place, Place]]) -> None:
        self.run, self.graph, self.edges = run, graph, edges
        # What each sender's replacement would add, once the sender has run.
        self.sent: dict[Place, Float[Tensor, "prompt pos d"]] = {}
        self._variants: list[range] = []

    def senders_in(self, sublayer: Unit) -> set[Place]:
        return {sender for sender, _ in self.edges if sender.unit.sublayer == sublayer}

    def read(self, sublayer: Unit, reading: Reading) -> Reading:
        """An MLP whose neurons see different streams is run on each, along one more axis."""
        edges = [edge for edge in self.edges if edge[1].unit.sublayer == sublayer.whole]
        if any(receiver.is_member for _, receiver in edges):
            return Reading(self._for_each_variant(sublayer.layer, edges, reading.stream))
        (receivers, _, _, layer), senders_of = self.graph.sublayers[sublayer], defaultdict(list)
        for sender, receiver in edges:
            for number in receiver.receivers(self.graph):
                if receivers.start <= number < receivers.stop:
                    senders_of[number - receivers.start].append(sender)
        own = dict(reading.own)
        for number, senders in senders_of.items():
            own[number] = own.get(number, reading.stream) + self._added(senders, layer)
        if sublayer.kind == "head":
            return Reading(reading.stream, own)
        return Reading(own.get(0, reading.stream))

    def joined(self, neurons: UnitValues) -> UnitValues:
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
            streams.append(stream + self._added(senders, layer))
        return torch.stack(streams)

    def _added(self, senders: Sequence[Place], layer: int) -> Tensor | int:
        carried = self.run.model.weights.carried
        return sum(
            self.sent[sender] * carried(sender.unit.layer, layer)
            for sender in dict.fromkeys(senders)
        )


def disjoint(ranges: Sequence[range]) -> list[range]:
    """The same numbers, in ranges that lie wholly inside or outside each of these."""
    ends = sorted({end for each in ranges for end in (each.start, each.stop)})
    return [range(a, b) for a, b in pairwise(ends) if any(a in each for each in ranges)]
