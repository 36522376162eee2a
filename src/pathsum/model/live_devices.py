"""Where the weights of a model in memory are. pathsum computes on one device.

Weights on other devices are copied to that one if they fit. Offloaded weights hold no numbers.
"""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from pathsum.budget import free_memory
from pathsum.errors import PathsumError
from pathsum.text import byte_size, some_of

_NAMES_SHOWN = 2


def check_not_offloaded(tensors: Mapping[str, Tensor]) -> None:
    if any(tensor.is_meta for tensor in tensors.values()):
        raise PathsumError(
            f"This model has {_whereabouts(tensors)}. Weights on meta are offloaded or were never "
            "loaded, and cannot be read. Load the model on one device, with no offloading, or give "
            "pathsum its name or folder."
        )


def main_device(tensors: Mapping[str, Tensor]) -> torch.device:
    """The one that holds most of the weights, so that the least is copied."""
    held = _bytes_by_device(tensors)
    return max(held, key=held.__getitem__)


def notes_on_copying(tensors: Mapping[str, Tensor], device: torch.device) -> tuple[str, ...]:
    """Refuse weights that will not fit on the device. A model that is spread out gets a note."""
    device = torch.empty(0, device=device).device  # "cuda" becomes "cuda:0"
    held = _bytes_by_device(tensors)
    copied = sum(size for place, size in held.items() if place != device)
    if copied and copied > (free := free_memory(device)):
        raise PathsumError(
            f"This model has {_whereabouts(tensors)}. pathsum computes on one device, and copying "
            f"the weights to {device} needs {byte_size(copied)}, but {byte_size(free)} is free "
            'there. Give a device with more room, such as `device="cpu"`.'
        )
    if len(held) == 1:
        return ()
    return (
        f"This model has {_whereabouts(tensors)}. pathsum computes on one device, so "
        f"{byte_size(copied)} of them were copied to {device}.",
    )


def _bytes_by_device(tensors: Mapping[str, Tensor]) -> dict[torch.device, int]:
    # A tied matrix has two names.
    distinct = {(tensor.device, tensor.data_ptr()): tensor.nbytes for tensor in tensors.values()}
    held: dict[torch.device, int] = defaultdict(int)
    for (device, _), size in distinct.items():
        held[device] += size
    return held


def _whereabouts(tensors: Mapping[str, Tensor]) -> str:
    names: dict[torch.device, list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        names[tensor.device].append(name)
    places = [f"on {device} ({some_of(own, _NAMES_SHOWN)})" for device, own in names.items()]
    return "weights " + " and ".join(places)
