"""Rotary positions: a fixed rotation of each query and key, by an angle that grows with position."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from jaxtyping import Float
from torch import Tensor


@dataclass(frozen=True)
class Rotary:
    """Entry n is paired with entry n + len(frequencies). Entries past the pairs do not turn."""

    frequencies: tuple[float, ...]

    def turn(
        self, x: Float[Tensor, "*batch pos r"], *, back: bool = False
    ) -> Float[Tensor, "*batch pos r"]:
        """Turn row i by the angles of position i. `back` gives the transpose."""
        cos, sin = _table(self.frequencies, x.shape[-2], x.dtype, x.device)
        sin = -sin if back else sin
        half = len(self.frequencies)
        a, b, still = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
        return torch.cat([a * cos - b * sin, b * cos + a * sin, still], -1)


@lru_cache(maxsize=8)
def _table(
    frequencies: tuple[float, ...], length: int, dtype: torch.dtype, device: torch.device
) -> tuple[Float[Tensor, "pos half"], Float[Tensor, "pos half"]]:
    positions = torch.arange(length, dtype=torch.float64, device="cpu")
    angles = positions[:, None] * positions.new_tensor(frequencies)
    return angles.cos().to(dtype).to(device), angles.sin().to(dtype).to(device)
