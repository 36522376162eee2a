"""The model as a graph. Senders write to the stream, and receivers read it.

The senders are the input, each head and each MLP. The receivers are each head's query, key and
value, each MLP, and the logits. Both are numbered in the order that the model runs, so a
receiver's possible senders are all those below some number.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Bool
from torch import Tensor

from pathsum.frozen.units import INPUT, Unit
from pathsum.model.transformer import Transformer

LOGITS = Unit("logits")
KINDS = ("Q", "K", "V")


class Receiver(NamedTuple):
    unit: Unit
    kind: str = ""  # for a head, one of KINDS

    def __str__(self) -> str:
        return f"{self.unit}:{self.kind}" if self.kind else str(self.unit)


class Group(NamedTuple):
    """Receivers that read the same stream, what their units send, and how many senders precede them."""

    receivers: slice
    senders: slice
    visible: int


@dataclass(frozen=True, eq=False)
class Graph:
    senders: dict[Unit, int]
    receivers: dict[Receiver, int]
    attention: list[Group]
    mlps: list[Group | None]
    logits: Group
    device: torch.device

    @cached_property
    def groups(self) -> list[Group]:
        layers = zip(self.attention, self.mlps, strict=True)
        return [*(group for layer in layers for group in layer if group), self.logits]

    @cached_property
    def edges(self) -> Bool[Tensor, "receiver sender"]:
        edges = torch.zeros(
            len(self.receivers), len(self.senders), dtype=torch.bool, device=self.device
        )
        for group in self.groups:
            edges[group.receivers, : group.visible] = True
        return edges


def graph_of(weights: Transformer) -> Graph:
    senders, receivers = [INPUT], list[Receiver]()

    def add(units: list[Unit], kinds: tuple[str, ...], visible: int) -> Group:
        first_receiver, first_sender = len(receivers), len(senders)
        receivers.extend(Receiver(unit, kind) for kind in kinds for unit in units)
        senders.extend(unit for unit in units if unit != LOGITS)
        return Group(
            slice(first_receiver, len(receivers)), slice(first_sender, len(senders)), visible
        )

    attention, mlps = [], []
    for layer, block in enumerate(weights.blocks):
        before = len(senders)
        heads = [Unit("head", layer, head) for head in range(block.attention.heads)]
        attention.append(add(heads, KINDS, before))
        visible = before if block.parallel else len(senders)
        mlps.append(add([Unit("mlp", layer)], ("",), visible) if block.mlp else None)
    logits = add([LOGITS], ("",), len(senders))
    sender_numbers = {unit: number for number, unit in enumerate(senders)}
    receiver_numbers = {receiver: number for number, receiver in enumerate(receivers)}
    return Graph(sender_numbers, receiver_numbers, attention, mlps, logits, weights.device)
