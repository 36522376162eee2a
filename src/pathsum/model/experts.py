"""A mixture of experts. With its routing held it is one wide MLP, most of it idle."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from pathsum.model.linear import EVERYWHERE, At, Linear, Norm
from pathsum.model.mlp import Gates, Neurons


@dataclass(frozen=True, eq=False)
class Experts:
    router: Linear
    experts: tuple[Neurons, ...]
    chosen: int
    renormalise: bool

    @property
    def size(self) -> int:
        """How many weights one position passes through."""
        return self.chosen * self.experts[0].size

    @property
    def description(self) -> str:
        return f"{self.chosen} of {len(self.experts)} experts, each {self.experts[0].description}"

    def fire(self, x: Float[Tensor, "*rows d"]) -> tuple[Float[Tensor, "*rows d"], "RoutedGates"]:
        rows = x.flatten(0, -2)
        shares, choices = self.router.affine(rows).softmax(-1).topk(self.chosen)
        if self.renormalise:
            shares = shares / shares.sum(-1, keepdim=True)
        output, used = torch.zeros_like(rows), []
        for expert in choices.unique().tolist():
            served, rank = (choices == expert).nonzero().T
            written, gates = self.experts[expert].fire(rows[served])
            output = output.index_add(0, served, written * shares[served, rank, None])
            slots = torch.full_like(choices[:, 0], -1)
            slots[served] = torch.arange(len(served), device=x.device)
            used.append(_Used(gates, shares[served, rank, None], slots))
        return output.view_as(x), RoutedGates(tuple(used))


class _Used(NamedTuple):
    """An expert keeps gates only for the positions that it served. `slots` finds them, or is -1."""

    gates: Gates
    shares: Float[Tensor, "served 1"]
    slots: Int[Tensor, "pos"]


@dataclass(frozen=True, eq=False)
class RoutedGates:
    """The same maps as `Gates`, summed over the experts that each position was sent to."""

    used: tuple[_Used, ...]

    def affine(self, x: Float[Tensor, "*rows d"]) -> Float[Tensor, "*rows d"]:
        rows = x.reshape(-1, len(self.used[0].slots), x.shape[-1])
        return self._routed(Gates.affine, rows, EVERYWHERE).view(x.shape)

    def of_rows(self, rows: Int[Tensor, "pos"]) -> "RoutedGates":
        """The gates of some rows. Those of a batch are numbered prompt by prompt."""
        return RoutedGates(tuple(used._replace(slots=used.slots[rows]) for used in self.used))

    def bias(self, norm: Norm, at: At) -> Float[Tensor, "pos d"]:
        gates, shares, slots = self.used[0]
        zeros = shares.new_zeros(len(slots[at]), gates.weights.output.weight.shape[1])

        def bias(gates: Gates, zeros: Tensor, slots: Tensor) -> Tensor:
            found = gates.bias(norm, slots)
            return zeros if found is None else found

        return self._routed(bias, zeros, at)

    def forward(self, x: Float[Tensor, "*batch d"], at: At) -> Float[Tensor, "*batch d"]:
        return self._routed(Gates.forward, x, at)

    def transpose(self, g: Float[Tensor, "*batch d"], at: At) -> Float[Tensor, "*batch d"]:
        return self._routed(Gates.transpose, g, at)

    def matrix(self, position: int) -> Float[Tensor, "d d"]:
        served = [(used, int(used.slots[position])) for used in self.used]
        parts = [used.gates.matrix(slot) * used.shares[slot] for used, slot in served if slot >= 0]
        return sum(parts[1:], parts[0])

    def _routed(self, each: Callable[[Gates, Tensor, Tensor], Tensor], x: Tensor, at: At) -> Tensor:
        total = torch.zeros_like(x)
        for gates, shares, slots in self.used:
            rows = (slots[at] >= 0).nonzero()[:, 0]
            if len(rows):
                slots = slots[at][rows]
                total.index_add_(-2, rows, each(gates, x[..., rows, :], slots) * shares[slots])
        return total
