"""The pieces that a site is made of."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Bool
from torch import Tensor

from pathsum.circuits.graph import Graph
from pathsum.circuits.replacements import Features, Replaced
from pathsum.dictionaries.dictionary import Dictionary
from pathsum.linearised.cases import Case, Where
from pathsum.linearised.sites import neurons_spot
from pathsum.linearised.units import Unit
from pathsum.model.forward import MIDDLE
from pathsum.model.spots import Spot
from pathsum.paths.patterns import Name, name_of, spell_where


class Place(NamedTuple):
    """A unit at the positions that meet every condition. A head may have only some ports.

    Neurons and features come in ranges: `size` of them, from the unit on.
    """

    unit: Unit
    where: tuple[Where, ...] = ()
    ports: str = ""
    ignores: Where | None = None
    size: int = 1
    dictionary: Dictionary | None = None  # a feature's

    @property
    def units(self) -> slice:
        """Which of its sublayer's units it is."""
        first = max(self.unit.number, 0)
        return slice(first, first + self.size)

    @property
    def spots(self) -> list[Replaced]:
        """Where it is replaced."""
        if self.dictionary:
            return [Features(self.dictionary, range(self.units.start, self.units.stop))]
        if self.unit.kind == "neuron":
            return [neurons_spot(self.unit.layer)]
        parts = [] if self.ignores is not None else list(self.ports) or [""]
        return [Spot(self.unit.sublayer, part) for part in parts]

    @property
    def is_member(self) -> bool:
        return self.unit.kind in ("neuron", "feature")

    @property
    def is_output(self) -> bool:
        """Whether it is what a sender of the graph writes, and nothing else."""
        whole = self.unit.kind != "stream" and not self.is_member
        return whole and not self.ports and self.ignores is None

    @property
    def depth(self) -> tuple[int, int]:
        """Its layer and its turn there. A feature has those of what its dictionary reconstructs."""
        if self.dictionary is None:
            return self.unit.depth
        kind, layer = self.dictionary.writes.sublayer
        return layer, {"stream": -1, "head": 0, MIDDLE: 0, "mlp": 1}[kind]

    @property
    def first_layer(self) -> int:
        """The first that must be run again if it is changed."""
        return self.dictionary.reads.sublayer.layer if self.dictionary else self.unit.layer

    def mask(self, cases: Sequence[Case], device: torch.device) -> Bool[Tensor, "prompt pos"]:
        rows = []
        for case in cases:
            allowed = list(map(case.positions, self.where))
            rows.append([all(j in some for some in allowed) for j in range(len(case.ids))])
        return torch.tensor(rows, device=device)

    def overlaps(self, other: "Place") -> bool:
        """Whether they share a unit and a port, at whatever positions."""
        if self.unit.sublayer != other.unit.sublayer:
            return False
        if self.unit.kind != other.unit.kind:  # an MLP and its own neurons
            return True
        if self.ports and other.ports and set(self.ports).isdisjoint(other.ports):
            return False
        return self.units.start < other.units.stop and other.units.start < self.units.stop

    def receivers(self, graph: Graph) -> list[int]:
        units = [self.unit.merged._replace(port=port) for port in self.ports or ("", "Q", "K", "V")]
        return [graph.receivers[unit] for unit in units if unit in graph.receivers]

    def __str__(self) -> str:
        own = name_of(self.unit._replace(port=self.ports))
        if self.size > 1:
            own = Name(own.kind, own.layers, (self.units.start, self.units.stop - 1))
        name = str(own) + "".join(map(spell_where, self.where))
        return name if self.ignores is None else f"{name} ignores {spell_where(self.ignores)}"
