"""Attention and MLPs as linear maps of one shape, each with its transpose.

    x  --read-->  [pos, unit, r]  --mix-->  [pos, unit, r]  --write-->  what is added to x

A unit is a head, or a head's port. An MLP is one unit as wide as the stream, which reads only its
own position. Any leading axes are a batch.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from pathsum.linearised.mixing import InPlace, Mixing
from pathsum.linearised.units import Units
from pathsum.model.attention import AttentionTrace
from pathsum.model.maps import EVERYWHERE, At, Chain, Map


@dataclass(frozen=True, eq=False)
class Branch:
    units: Units
    width: int  # of what one unit reads
    reader: Map
    mixing: Mixing
    writer: Map  # The ports of a head are added up before it.

    @property
    def size(self) -> int:
        """How many weights one position passes through, those of the mixing included."""
        mixed = sum(self.mixing.reaches) * self.units.count * self.width
        return self.reader.size + mixed + self.writer.size

    def read(self, x: Float[Tensor, "*rows d"], at: At) -> Float[Tensor, "*rows unit r"]:
        return self.reader.forward(x, at).unflatten(-1, (-1, self.width))

    def read_transposed(self, g: Float[Tensor, "*rows unit r"], at: At) -> Float[Tensor, "*rows d"]:
        return self.reader.transpose(g.flatten(-2), at)

    def unit_transposed(
        self, g: Float[Tensor, "rows r"], units: Int[Tensor, "rows"], at: At
    ) -> Float[Tensor, "rows d"]:
        """`read_transposed` for covectors that are each on one unit."""
        inner = g.new_zeros(len(g), len(self.units), self.width)
        inner[torch.arange(len(g), device=g.device), units] = g
        return self.read_transposed(inner, at)

    def write(self, mixed: Float[Tensor, "*rows unit r"], at: At) -> Float[Tensor, "*rows d"]:
        return self.writer.forward(self.merge_ports(mixed, -2).flatten(-2), at)

    def write_transposed(
        self, g: Float[Tensor, "*rows d"], at: At
    ) -> Float[Tensor, "*rows unit r"]:
        inner = self.writer.transpose(g, at).unflatten(-1, (-1, self.width))
        return inner if len(self.units.ports) == 1 else inner.tile(len(self.units.ports), 1)

    def merge_ports(self, x: Tensor, axis: int) -> Tensor:
        """Sum an axis of units, counted from the end, over the ports of each head."""
        ports = len(self.units.ports)
        return x if ports == 1 else x.unflatten(axis, (ports, -1)).sum(axis - 1)


def mlp_branch(layer: int, mlp: Map, length: int, width: int) -> Branch:
    return Branch(Units("mlp", layer), width, mlp, InPlace(length), Chain())


@dataclass(frozen=True, eq=False)
class ToHeads(Map):
    """Queries, keys or values as each head gets them: shared ones repeated, and turned by rotary.

    The run's rows stand at these `positions` of the prompt.
    """

    trace: AttentionTrace
    port: str
    positions: range

    def forward(self, x: Float[Tensor, "*rows wide"], at: At = EVERYWHERE) -> Tensor:
        return self.turned(self.trace.weights.by_head(x), at).flatten(-2)

    def transpose(self, g: Float[Tensor, "*rows wide"], at: At = EVERYWHERE) -> Tensor:
        weights = self.trace.weights
        heads = self.turned(g.unflatten(-1, (weights.heads, -1)), at, back=True)
        if self.port != "Q" and weights.group > 1:
            heads = heads.unflatten(-2, (-1, weights.group)).sum(-2)
        return heads.flatten(-2)

    def turned(
        self, x: Float[Tensor, "*batch pos head r"], at: At, *, back: bool = False
    ) -> Float[Tensor, "*batch pos head r"]:
        rotary, order = self.trace.weights.rotary, self.trace.order
        if self.port == "V" or rotary is None:
            return x
        rows = order.positions_on(x.device)[self.positions.start :][at.positions]
        turned = rotary.turn(x.transpose(-3, -2), order.longest, rows, back=back)
        return turned.transpose(-3, -2)
