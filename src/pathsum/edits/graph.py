"""The model as a graph. Senders write to the stream, and receivers read it.

The senders are the input, each head and each MLP. The receivers are each port of each head,
each MLP, and the logits. Both are numbered in the order that the model runs, so a
receiver's possible senders are all those below some number.
"""

import heapq
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from pathsum.model.transformer import Transformer
from pathsum.model.units import INPUT, LOGITS, Unit


class SublayerNumbers(NamedTuple):
    """A sublayer's receivers and senders, and how many senders its receivers can see."""

    receivers: slice
    senders: slice
    visible: int


class Graph:
    def __init__(self, weights: Transformer) -> None:
        self.senders: dict[Unit, int] = {}
        self.receivers: dict[Unit, int] = {}
        self.sublayers: dict[Unit, SublayerNumbers] = {}
        self._add([], [INPUT], 0)
        for layer, block in enumerate(weights.blocks):
            before = len(self.senders)
            self._add([*block.mixer.receivers(layer)], [*block.mixer.senders(layer)], before)
            if block.mlp:
                mlp = [Unit("mlp", layer)]
                self._add(mlp, mlp, before if block.parallel else len(self.senders))
        self._add([LOGITS], [], len(self.senders))
        shape = len(self.receivers), len(self.senders)
        self.edges: Bool[Tensor, "receiver sender"]
        self.edges = torch.zeros(shape, dtype=torch.bool, device=weights.device)
        for own in self.sublayers.values():
            self.edges[own.receivers, : own.visible] = True

    def mask(self, edges: Sequence[tuple[int, int]]) -> Bool[Tensor, "receiver sender"]:
        """Of some edges, each given as its receiver and its sender."""
        mask = torch.zeros_like(self.edges)
        mask[[receiver for receiver, _ in edges], [sender for _, sender in edges]] = True
        return mask

    def _add(self, receivers: list[Unit], senders: list[Unit], visible: int) -> None:
        def numbered(units: list[Unit], numbers: dict[Unit, int]) -> slice:
            first = len(numbers)
            numbers.update((unit, number) for number, unit in enumerate(units, first))
            return slice(first, len(numbers))

        own = SublayerNumbers(
            numbered(receivers, self.receivers), numbered(senders, self.senders), visible
        )
        self.sublayers[(senders or receivers)[0].sublayer] = own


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
