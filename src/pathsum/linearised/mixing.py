"""How the units of a branch move what they read from one position to another."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.model.attention import AttentionTrace
from pathsum.model.maps import At

Inner = Float[Tensor, "*batch pos unit r"]
Moments = Float[Tensor, "state pos unit r r"]


class Pulled(NamedTuple):
    """A covector taken back to each source: what a unit reads there is worth weight * covector."""

    weights: Float[Tensor, "tail src unit"]
    covectors: Float[Tensor, "tail unit r"]


class Mixing(ABC):
    """`prompts` picks from the run's prompts, as it does in `At`."""

    @property
    @abstractmethod
    def reaches(self) -> tuple[int, ...]:
        """For each port: how many positions a unit can read, its own included."""

    @abstractmethod
    def forward(self, x: Inner, prompts: int | slice) -> Inner: ...

    @abstractmethod
    def transpose(self, g: Inner, prompts: int | slice) -> Inner: ...

    @abstractmethod
    def pull(self, g: Float[Tensor, "tail unit r"], at: At) -> Pulled:
        """`transpose` for covectors that each stand at one position of one prompt."""

    @abstractmethod
    def moments(self, moments: Moments, prompt: int) -> Moments:
        """`forward` for sums of v v', where the vectors of different sources never meet."""


@dataclass(frozen=True)
class InPlace(Mixing):
    """An MLP reads only its own position."""

    length: int

    @property
    def reaches(self) -> tuple[int, ...]:
        return (1,)

    def forward(self, x: Inner, prompts: int | slice) -> Inner:
        return x

    def transpose(self, g: Inner, prompts: int | slice) -> Inner:
        return g

    def pull(self, g: Float[Tensor, "tail unit r"], at: At) -> Pulled:
        positions = torch.arange(self.length, device=g.device)
        own = (positions[at.positions, None] == positions).to(g.dtype)
        return Pulled(own[..., None].expand(-1, -1, g.shape[1]), g)

    def moments(self, moments: Moments, prompt: int) -> Moments:
        return moments


class ByPattern(Mixing):
    """Values, weighted by an attention pattern."""

    @abstractmethod
    def pattern(self, at: At) -> Float[Tensor, "*prompt head dst src"]: ...

    def forward(self, x: Inner, prompts: int | slice) -> Inner:
        return torch.einsum("...hij,...jhr->...ihr", self.pattern(At(prompts)), x)

    def transpose(self, g: Inner, prompts: int | slice) -> Inner:
        return torch.einsum("...hij,...ihr->...jhr", self.pattern(At(prompts)), g)

    def pull(self, g: Float[Tensor, "tail unit r"], at: At) -> Pulled:
        return Pulled(self.pattern(at).permute(1, 2, 0), g)

    def moments(self, moments: Moments, prompt: int) -> Moments:
        return torch.einsum("hij,sjhab->sihab", self.pattern(At(prompt)).square(), moments)


@dataclass(frozen=True, eq=False)
class HeldPattern(ByPattern):
    trace: AttentionTrace

    @property
    def reaches(self) -> tuple[int, ...]:
        return (self.trace.weights.window or self.trace.keys.shape[-2],)

    def pattern(self, at: At) -> Float[Tensor, "*prompt head dst src"]:
        return self.trace.pattern_rows(at)
