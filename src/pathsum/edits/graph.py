"""The model as a graph. Senders write to the stream, and receivers read it.

The senders are the input, each head and each MLP. The receivers are each port of each head,
each MLP, and the logits. Both are numbered in the order that the model runs, so a
receiver's possible senders are all those below some number.
"""

import heapq
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from pathsum.model.transformer import Transformer
from pathsum.model.units import INPUT, LENT, LOGITS, Unit


class SublayerNumbers(NamedTuple):
    """A sublayer's receivers and senders, and how many senders its receivers can see."""

    receivers: slice
    senders: slice
    visible: int
    layer: int  # whose stream they read


class Graph:
    """Ports that read an earlier layer's stream count as a sublayer of their own, with no senders."""

    def __init__(self, weights: Transformer) -> None:
        self.senders: dict[Unit, int] = {}
        self.receivers: dict[Unit, int] = {}
        self.sublayers: dict[Unit, SublayerNumbers] = {}
        self.weights, layers = weights, len(weights.blocks)
        self._add(INPUT, [], [INPUT], 0, 0)
        for layer, block in enumerate(weights.blocks):
            heads, mixer, before = Unit("head", layer), block.mixer, len(self.senders)
            ports = [
                unit
                for unit in mixer.receivers(layer)
                if mixer.layer_read(layer, unit.port) == layer
            ]
            self._add(heads, ports, [*mixer.senders(layer)], before, layer)
            if lender := mixer.lender:
                lent = [unit for unit in mixer.receivers(layer) if unit.port in LENT]
                visible = self.sublayers[Unit("head", lender.layer)].visible
                self._add(heads.at(LENT), lent, [], visible, lender.layer)
            if block.mlp:
                mlp = Unit("mlp", layer)
                self._add(mlp, [mlp], [mlp], before if block.parallel else len(self.senders), layer)
        self._add(LOGITS, [LOGITS], [], len(self.senders), layers)
        shape = len(self.receivers), len(self.senders)
        self.edges: Bool[Tensor, "receiver sender"]
        self.edges = torch.zeros(shape, dtype=torch.bool, device=weights.device)
        for own in self.sublayers.values():
            self.edges[own.receivers, : own.visible] = True

    @property
    def writers(self) -> list[Unit]:
        """The sublayers that have senders."""
        return [
            unit for unit, own in self.sublayers.items() if own.senders.start < own.senders.stop
        ]

    def carried(self, x: Tensor, sublayer: Unit, senders: Sequence[int]) -> Tensor:
        """x, whose last axis is some senders, times the share of each that reaches a sublayer."""
        if not self._is_scaled:
            return x
        units, read = list(self.senders), self.sublayers[sublayer].layer
        return x * x.new_tensor([self.weights.carried(units[n].layer, read) for n in senders])

    @cached_property
    def _is_scaled(self) -> bool:
        return any(block.scale != 1 for block in self.weights.blocks)

    def mask(self, edges: Sequence[tuple[int, int]]) -> Bool[Tensor, "receiver sender"]:
        """Of some edges, each given as its receiver and its sender."""
        mask = torch.zeros_like(self.edges)
        mask[[receiver for receiver, _ in edges], [sender for _, sender in edges]] = True
        return mask

    def _add(
        self, name: Unit, receivers: list[Unit], senders: list[Unit], visible: int, layer: int
    ) -> None:
        def numbered(units: list[Unit], numbers: dict[Unit, int]) -> slice:
            first = len(numbers)
            numbers.update((unit, number) for number, unit in enumerate(units, first))
            return slice(first, len(numbers))

        self.sublayers[name] = SublayerNumbers(
            numbered(receivers, self.receivers), numbered(senders, self.senders), visible, layer
        )


def grow(graph: Graph, strengths: Float[Tensor, "receiver sender"]) -> Iterator[tuple[int, int]]:
    """Every edge, as receiver and sender: always the strongest whose receiver leads to the logits."""
    readers: dict[int, list[int]] = {}
    for receiver, number in graph.receivers.items():
        readers.setdefault(graph.senders.get(receiver.whole, -1), []).append(number)
    sizes, visible = strengths.tolist(), graph.edges.sum(1).tolist()
    waiting: list[tuple[float, int, int]] = []
    sender = -1  # the logits
    while True:
        for number in readers.pop(sender, ()):
            for earlier in range(visible[number]):
                heapq.heappush(waiting, (-sizes[number][earlier], number, earlier))
        if not waiting:
            return
        _, number, sender = heapq.heappop(waiting)
        yield number, sender


def grown(graph: Graph, strengths: Tensor, size: int) -> Bool[Tensor, "receiver sender"]:
    """The first `size` edges of `grow`."""
    return graph.mask(list(islice(grow(graph, strengths), size)))
