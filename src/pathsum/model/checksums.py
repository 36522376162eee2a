"""Checksums that cover every entry of a tensor, and are taken on its own device."""

import hashlib
import struct
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import numpy as np
import torch
import xxhash
from jaxtyping import Int
from torch import Tensor

# A processor's tile stays in its cache. A GPU's is large, as each one costs a launch.
_TILE_ON_CPU, _TILE_ELSEWHERE = 512, 4096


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
