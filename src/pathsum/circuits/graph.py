"""The model as a graph. Senders write to the stream, and receivers read it.

The senders are the input, each head and each MLP. The receivers are each head's query, key and
value, each MLP, and the logits. Both are numbered in the order that the model runs, so a
receiver's possible senders are all those below some number.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Bool
from torch import Tensor

from pathsum.linearised.units import INPUT, LOGITS, Unit, Units
from pathsum.model.attention import PORTS
from pathsum.model.forward import Sublayer
from pathsum.model.transformer import Transformer


class Group(NamedTuple):
    """A sublayer's receivers and senders, and how many senders its receivers can see."""

    receivers: slice
    senders: slice
    visible: int


class Graph:
    def __init__(self, weights: Transformer) -> None:
        self.senders: dict[Unit, int] = {}
        self.receivers: dict[Unit, int] = {}
        self.groups: dict[Sublayer, Group] = {}
        self._add([], [INPUT], 0)
        for layer, block in enumerate(weights.blocks):
            before, heads = len(self.senders), block.attention.heads
            self._add([*Units("head", layer, heads, PORTS)], [*Units("head", layer, heads)], before)
            if block.mlp:
                mlp = [Unit("mlp", layer)]
                self._add(mlp, mlp, before if block.parallel else len(self.senders))
        self._add([LOGITS], [], len(self.senders))
        shape = len(self.receivers), len(self.senders)
        self.edges: Bool[Tensor, "receiver sender"]
        self.edges = torch.zeros(shape, dtype=torch.bool, device=weights.device)
        for group in self.groups.values():
            self.edges[group.receivers, : group.visible] = True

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

        group = Group(numbered(receivers, self.receivers), numbered(senders, self.senders), visible)
        self.groups[(senders or receivers)[0].sublayer] = group
