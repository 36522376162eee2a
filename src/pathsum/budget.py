"""What a job would cost, judged before it starts."""

import math
import os
from dataclasses import dataclass

import psutil
import torch

from pathsum.errors import PathsumError
from pathsum.text import byte_size

# Rough float32 rates. They are fixed, not timed, so that a job is refused every time or never.
_FLOPS_PER_THREAD = 5e10
_FLOPS_PER_GPU = 5e12
_DEFAULT_MINUTES = 5.0
# What one layer keeps, every layer will, and the question itself needs room after that.
_ROOM_TO_KEEP = 128
_ALWAYS_KEPT = 1 << 22


@dataclass(frozen=True)
class Cost:
    flops: float
    memory: float
    device: torch.device

    @property
    def seconds(self) -> float:
        on_cpu = self.device.type == "cpu"
        rate = _FLOPS_PER_THREAD * torch.get_num_threads() if on_cpu else _FLOPS_PER_GPU
        return self.flops / rate

    @property
    def fits(self) -> bool:
        return self.seconds <= max_seconds() and self.memory <= free_memory(self.device)

    def check(self, job: str, advice: str) -> None:
        """Refuse the job unless it fits. The advice says what would."""
        if self.fits:
            return
        limit = " PATHSUM_MAX_MINUTES raises the time limit." * (self.seconds > max_seconds())
        memory = f" and {byte_size(self.memory)}" if self.memory else ""
        raise PathsumError(
            f"{job} would take about {self.seconds / 60:,.1f} minutes{memory} "
            f"(estimated), but the limits are {max_seconds() / 60:g} "
            f"minutes and the {byte_size(free_memory(self.device))} that are free. {advice}{limit}"
        )


def max_seconds() -> float:
    setting = os.environ.get("PATHSUM_MAX_MINUTES") or _DEFAULT_MINUTES
    try:
        minutes = float(setting)
    except ValueError:
        minutes = math.nan
    if not minutes > 0:
        raise PathsumError(f"PATHSUM_MAX_MINUTES is {setting!r}, but it must be a positive number.")
    return 60 * minutes


def room_to_keep(layer_bytes: int, device: torch.device) -> bool:
    """Whether a layer should keep something that it could also work out again on each use."""
    return layer_bytes < _ALWAYS_KEPT or _ROOM_TO_KEEP * layer_bytes < free_memory(device)


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return psutil.virtual_memory().available
