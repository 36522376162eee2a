"""Noticing, at each use, that weights have changed: in a model in memory, or in a mapped file.

torch counts the writes to a tensor, but not those made through `.data` or NumPy, or by a fused
optimiser. So every value of a model in memory is read too. Sharing all of its memory would not
spare that: much is worked out from the weights and kept, such as an expansion's activations.

The system does note the writes to a file, so its values are read only after one.

The checksums cover every entry of a tensor, and are taken on its own device. Fingerprints use them too.
"""

import hashlib
import os
import struct
import time
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from jaxtyping import Int
from torch import Tensor

from pathsum.errors import PathsumError
from pathsum.model.lora import switches

# Where the hooks are defined that these libraries add for their own bookkeeping.
_OWN_HOOKS = ("transformers.", "transformer_lens.model_bridge.")
# Rotary modules of these kinds replace their own buffers, to suit the length of each prompt.
_ROTARY_BY_LENGTH = ("dynamic", "longrope")
# Two writes to a file may get the same time if they are as close as this.
_TICK_NS = 2 * 10**9
# A processor's tile stays in its cache. A GPU's is large, as each one costs a launch.
_TILE_ON_CPU, _TILE_ELSEWHERE = 512, 4096


class Watch:
    """A model as it was at one time, and the tensors that were taken from it then."""

    def __init__(self, model: torch.nn.Module, taken: Sequence[Tensor]) -> None:
        self.model = model
        theirs, ours = _tensors(model), memory_of(taken)
        self._state, self._sums = _state(model, theirs), checksums(theirs)
        shared = [index for index, tensor in enumerate(theirs) if _memory(tensor) in ours]
        self._shared = [theirs[index] for index in shared]
        self._shared_sums = [self._sums[index] for index in shared]
        self._shared_writes = list(map(_writes, self._shared))

    def changed(self) -> bool:
        """Whether the model might now compute something else."""
        tensors = _tensors(self.model)
        return _state(self.model, tensors) != self._state or checksums(tensors) != self._sums

    def overwritten(self) -> bool:
        """Whether our own weights have changed, through the memory that they share with it."""
        return self.counted_a_write() or checksums(self._shared) != self._shared_sums

    def counted_a_write(self) -> bool:
        """The part of `overwritten` that costs nothing."""
        return list(map(_writes, self._shared)) != self._shared_writes

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy or a pickle has weights of its own, so in it this is None.
        return type(None), ()


class FileWatch:
    """Files of weights, from just before they are read.

    They are held open. A mapping outlives its file's name, so one that is renamed, replaced or
    deleted still gives the weights that were loaded, unless it is also written to.
    """

    def __init__(self, files: Sequence[Path]) -> None:
        self._descriptors: dict[Path, int] = {}
        for file in files:
            try:
                self._descriptors[file] = os.open(file, os.O_RDONLY)
            except OSError as error:
                raise PathsumError(
                    f"{file} cannot be read: {error.strerror}. Download or save it again."
                ) from None
            weakref.finalize(self, os.close, self._descriptors[file])
        self._stamps = self._stamps_now()
        self._recent = _is_recent(self._stamps)
        self._mapped: Sequence[Tensor] = ()
        self._sums: list[int] = []
        self._overwritten: list[Path] = []

    def check_reading(self) -> None:
        """Refuse what was read if any file has since been written to, or lost its name."""
        for file, stamp in self._stamps.items():
            if not file.exists() or _Stamp.of(file.stat()) != stamp:
                raise PathsumError(
                    f"{file} changed while it was being read. Load it again once nothing is "
                    "writing to it."
                )

    def follow(self, mapped: Sequence[Tensor]) -> None:
        """From now on, `check` is of these tensors."""
        self._mapped, self._sums = mapped, checksums(mapped)

    def check(self) -> None:
        # This is for good, as what was worked out from the other weights may have been kept.
        self._overwritten = self._overwritten or self._find_overwritten()
        if self._overwritten:
            raise PathsumError(
                f"{self._overwritten[0]} has been overwritten since the model was loaded, and the "
                "weights are read from it on each use. Load the model again. To keep a model while "
                "its files change, load a copy of them."
            )

    def _find_overwritten(self) -> list[Path]:
        stamps = self._stamps_now()
        recent = _is_recent(stamps)
        touched = [file for file, stamp in stamps.items() if stamp != self._stamps[file]]
        if not touched and not self._recent:
            return []
        # Reading past the end of a mapped file would kill the process.
        if shrunk := [file for file in touched if stamps[file].size < self._stamps[file].size]:
            return shrunk
        if checksums(self._mapped) != self._sums:
            return touched or list(stamps)
        self._stamps, self._recent = stamps, recent
        return []

    def _stamps_now(self) -> dict[Path, "_Stamp"]:
        return {file: _Stamp.of(os.fstat(number)) for file, number in self._descriptors.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        # As for a `Watch`.
        return type(None), ()


class _Stamp(NamedTuple):
    inode: int
    size: int
    modified: int
    changed: int  # A program can put back the other time, but not this one.

    @classmethod
    def of(cls, status: os.stat_result) -> "_Stamp":
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _is_recent(stamps: dict[Path, _Stamp]) -> bool:
    """Whether another write could leave the stamps as they are."""
    return any(time.time_ns() - stamp.changed < _TICK_NS for stamp in stamps.values())


def memory_of(tensors: Iterable[Tensor]) -> set[int]:
    return set(map(_memory, tensors))


def within(memory: set[int], tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if _memory(tensor) in memory]


def hooked_modules(model: torch.nn.Module) -> list[str]:
    """The modules with hooks on their forward pass, other than their library's own."""
    return [
        name or "the model itself"
        for name, module in model.named_modules()
        if any(
            not str(getattr(hook, "__module__", "")).startswith(_OWN_HOOKS)
            for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        )
    ]


def _state(model: torch.nn.Module, tensors: Sequence[Tensor]) -> list[object]:
    everywhere = torch.nn.modules.module
    state: list[object] = [*everywhere._global_forward_pre_hooks, *everywhere._global_forward_hooks]
    for module in modules_of(model):
        code = type(module).forward, vars(module).get("forward")
        hooks = [*module._forward_pre_hooks, *module._forward_hooks]
        constants = [value for value in vars(module).values() if type(value) is float]
        state.append((module, code, hooks, constants, switches(module)))
    for tensor in tensors:
        layout = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        state.append((layout, _writes(tensor)))
    return state


def modules_of(model: torch.nn.Module) -> list[torch.nn.Module]:
    """A TransformerBridge does not count the model that it wraps among its modules."""
    inner = getattr(model, "original_model", model)
    return list(dict.fromkeys([*model.modules(), *(inner.modules() if inner is not model else ())]))


def _tensors(model: torch.nn.Module) -> list[Tensor]:
    """Its parameters and buffers. Each stays on today's memory, even if its `.data` is replaced."""
    found: list[Tensor | None] = []
    for module in modules_of(model):
        found += module._parameters.values()
        rotary = str(vars(module).get("rope_type"))
        if not any(kind in rotary for kind in _ROTARY_BY_LENGTH):
            found += module._buffers.values()
    held = (tensor for tensor in dict.fromkeys(found) if tensor is not None)
    return [tensor.detach() for tensor in held if tensor.numel() and not tensor.is_meta]


def _writes(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """One for each tensor, as quickly as its device allows. They differ from device to device."""
    on_host: dict[int, Tensor] = {}
    on_devices: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
    for index, tensor in enumerate(tensors):
        if tensor.is_cpu:
            on_host[index] = tensor
        else:
            exact = torch.float64 if tensor.itemsize > 4 else torch.float32
            on_devices[tensor.device][index] = row_sums(tensor, exact)
    for sums in on_devices.values():
        # Joined first, as each transfer waits for its device.
        pieces = torch.cat(list(sums.values())).cpu().split([len(own) for own in sums.values()])
        on_host.update(zip(sums, pieces, strict=True))
    arrays = [_bytes(on_host[index]) for index in range(len(tensors))]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(xxhash.xxh3_64_intdigest, arrays))


def _bytes(tensor: Tensor) -> np.ndarray:
    """In the order of its memory, so that a transposed matrix is not copied."""
    axes = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    in_order = tensor.permute(axes).contiguous()
    # `numpy()` would stop its owner from ever resizing that memory.
    return np.from_dlpack(in_order.as_strided([tensor.numel()], [1]).view(torch.uint8))


def row_sums(tensor: Tensor, dtype: torch.dtype) -> Int[Tensor, "row"]:
    """Each row's bits in `dtype`, as integers, times fixed random numbers, added up modulo 2^64.

    Integer sums are exact in any order, so devices, threads and layouts all agree. Stored runs hold
    hashes of these sums, so they must never change.
    """
    matrix = torch.atleast_2d(tensor).flatten(0, -2)
    tile = _TILE_ON_CPU if matrix.is_cpu else _TILE_ELSEWHERE
    multipliers = _multipliers(matrix.shape[1]).to(matrix.device).split(tile)
    sums = torch.zeros(len(matrix), dtype=torch.int64, device=matrix.device)
    for rows, their_sums in zip(matrix.split(tile), sums.split(tile), strict=True):
        for piece, some in zip(rows.split(tile, 1), multipliers, strict=True):
            # Whether narrow weights were widened at loading depends on the free memory.
            their_sums += _bits(piece.to(dtype)).mul_(some).sum(1)
    return sums


def _bits(x: Tensor) -> Int[Tensor, "*shape"]:
    if x.dtype == torch.float32:
        return x.view(torch.int32).long()
    # A product carries bits only upwards, so two changes of sign would cancel in the top one.
    bits = x.view(torch.int64)
    return bits ^ ((bits >> 32) & 0xFFFFFFFF)


@lru_cache(maxsize=8)
def _multipliers(count: int) -> Int[Tensor, "count"]:
    """Odd, so that no change to a single weight can leave its row's sum as it was."""
    numbers = struct.unpack(f"<{count}q", hashlib.shake_128(b"pathsum").digest(8 * count))
    return torch.tensor(numbers, dtype=torch.int64, device="cpu") | 1
