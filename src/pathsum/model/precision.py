"""Precision: that of the computation, that of the stored weights, and the product of the two.

Everything is computed in float32 or float64. Weights that are stored in 16 bits are widened once if
there is room, and otherwise a piece at a time on each use.

On CUDA that would leave the tensor cores idle. So there large bfloat16 weights stay as they are, and
the stream is cut into two bfloat16 pieces, x = high + low. Each product of two bfloat16 numbers is
exact in float32, so all that is lost is the last 8 of the 24 bits of x.
"""

import threading
from collections.abc import Collection
from functools import cache
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.budget import free_memory
from pathsum.errors import PathsumError, check_choice, is_out_of_memory
from pathsum.model.packed import Packed

_DTYPES = {"float32": torch.float32, "float64": torch.float64}
# A CPU wants each widened piece to stay in its cache. A GPU wants few pieces.
_WIDENED_ON_CPU, _WIDENED_ON_GPU = 1 << 20, 1 << 26
_SCRATCH = 2 * _WIDENED_ON_CPU
_FEW_ROWS, _LARGE_WEIGHT = 128, 1 << 16
# A smaller model leaves a GPU waiting between products, and so may as well keep every digit.
_WORTH_TWO_PIECES = 2e9
# Two pieces miss by about 3e-6 of the largest entry, and one piece by 2e-3.
_TRIAL_WIDTH, _AGREEMENT = 4096, 5e-5
_LOST_IN_TWO_PIECES = 16


def dtype_of(dtype: str | torch.dtype, device: torch.device) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    if name in ("float16", "bfloat16"):
        raise PathsumError(
            f"Paths would not add up in {name}. Use float32 or float64: weights stored in {name} "
            "are widened for you."
        )
    check_choice("dtype", name, _DTYPES)
    if device.type == "mps" and name == "float64":
        raise PathsumError("The device mps has no float64. Use float32, or the device cpu.")
    return _DTYPES[name]


def widens(
    widened_bytes: int, stored: Collection[torch.dtype], dtype: torch.dtype, device: torch.device
) -> bool:
    """Whether a model's weights are widened as they are loaded. That is quicker than on every use."""
    two_pieces = any(_multiplies_in_two_pieces(each, dtype, device) for each in stored)
    if two_pieces and widened_bytes > _WORTH_TWO_PIECES:
        return False
    return room_for_a_copy(widened_bytes, device)


def room_for_a_copy(size: int, device: torch.device) -> bool:
    """Of a model's weights. The run needs room too."""
    return size < free_memory(device) / 4


def matmul(x: Float[Tensor, "*batch m"], weight: Float[Tensor, "m n"]) -> Float[Tensor, "*batch n"]:
    """x @ weight in the precision of x. The weight may be stored in a lower one, or packed."""
    if weight.dtype == x.dtype and not isinstance(weight, Packed):
        m, n = weight.shape
        few = 0 < x.numel() <= _FEW_ROWS * m and m * n >= _LARGE_WEIGHT
        # The BLAS does share out one row's products with columns that each lie together.
        few = few and not (x.numel() == m and weight.stride(0) == 1)
        if few and x.is_cpu and torch.get_num_threads() > 1:
            return _by_thread(x.reshape(-1, m), weight).view(*x.shape[:-1], n)
        return x @ weight
    if x.requires_grad and torch.is_grad_enabled():
        return _NarrowProduct.apply(x, weight)  # type: ignore[no-untyped-call]
    if _multiplies_in_two_pieces(weight.dtype, x.dtype, x.device):
        return _in_two_pieces(x, weight)
    return _widened(x, weight)


def rounding_of(x: Tensor) -> float:
    """The relative error that one product may leave in a tensor like this."""
    two_pieces = _multiplies_in_two_pieces(torch.bfloat16, x.dtype, x.device)
    return torch.finfo(x.dtype).eps * (_LOST_IN_TWO_PIECES if two_pieces else 1)


class _NarrowProduct(torch.autograd.Function):
    """Left to itself, autograd would keep a widened copy of every weight."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.weight = weight
        # A bias is added in place, which autograd allows of no view that is made in here.
        return matmul(x, weight).clone()

    @staticmethod
    def backward(context: Any, g: Tensor) -> tuple[Tensor, None]:
        return matmul(g, context.weight.T), None


def _multiplies_in_two_pieces(
    stored: torch.dtype, dtype: torch.dtype, device: torch.device
) -> bool:
    suits = (stored, dtype, device.type) == (torch.bfloat16, torch.float32, "cuda")
    return suits and _two_pieces_agree(torch.empty(0, device=device).device)


def _in_two_pieces(
    x: Float[Tensor, "*batch m"], weight: Float[Tensor, "m n"]
) -> Float[Tensor, "*batch n"]:
    rows = x.reshape(-1, len(weight))
    high = rows.bfloat16()
    pieces = torch.cat([high, (rows - high).bfloat16()])
    both = torch.mm(pieces, weight, out_dtype=torch.float32)
    return (both[: len(rows)] + both[len(rows) :]).view(*x.shape[:-1], weight.shape[1])


@cache
def _two_pieces_agree(device: torch.device) -> bool:
    """With the plain product, on this card. An older one has no tensor cores for bfloat16."""
    if torch.cuda.get_device_capability(device) < (8, 0):
        return False
    random = torch.Generator("cpu").manual_seed(0)
    x, weight = (torch.randn(n, _TRIAL_WIDTH, generator=random, device="cpu") for n in (64, 256))
    x, weight = x.to(device), weight.bfloat16().to(device).T
    plain = x @ weight.float()
    try:
        # A matrix is used both ways round, and each may get another kernel.
        found = torch.stack([_in_two_pieces(x, each) for each in (weight, weight.contiguous())])
    except (TypeError, RuntimeError) as error:  # torch has had `out_dtype` since 2.8.
        if is_out_of_memory(error):
            raise
        return False
    return bool((found - plain).abs().max() < _AGREEMENT * plain.abs().max())


def _widened(
    x: Float[Tensor, "*batch m"], weight: Float[Tensor, "m n"]
) -> Float[Tensor, "*batch n"]:
    """The weight is widened a piece at a time."""
    at_once = _WIDENED_ON_CPU if x.is_cpu else _WIDENED_ON_GPU
    if weight.numel() <= at_once:
        return matmul(x, _for_one_product(weight, x))
    # The answer is made first. Small results that outlived their pieces would keep malloc from
    # using that memory again.
    total = x.new_zeros(*x.shape[:-1], weight.shape[1])
    # Cut across the axis that is outermost in memory, so that each piece is contiguous.
    if weight.stride(0) == 1:
        step = max(1, at_once // weight.shape[0])
        for columns, piece in zip(total.split(step, -1), weight.split(step, 1), strict=True):
            columns.copy_(matmul(x, _for_one_product(piece, x)))
        return total
    step = max(1, at_once // weight.shape[1])
    for part, piece in zip(x.split(step, -1), weight.split(step), strict=True):
        total += matmul(part, _for_one_product(piece, x))
    return total


class _Scratch(threading.local):
    """Memory that each piece is widened into. Taken afresh, it would fragment the heap."""

    def __init__(self) -> None:
        self._held: dict[torch.dtype, Tensor] = {}

    def __call__(self, count: int, dtype: torch.dtype) -> Tensor:
        if count > _SCRATCH:  # Some columns of a packed matrix need its whole rows.
            return torch.empty(count, dtype=dtype, device="cpu")
        if dtype not in self._held:
            with torch.inference_mode(False):
                self._held[dtype] = torch.empty(_SCRATCH, dtype=dtype, device="cpu")
        return self._held[dtype][:count]


_scratch = _Scratch()


def _for_one_product(piece: Float[Tensor, "m n"], x: Tensor) -> Float[Tensor, "m n"]:
    """In the precision of x. The next piece overwrites it."""
    if not x.is_cpu:
        return piece.to(x.dtype)
    if isinstance(piece, Packed):
        piece = piece.decoded(_scratch)
    if piece.dtype == x.dtype:
        return piece
    room = _scratch(piece.numel(), x.dtype)
    in_order = room.view(piece.T.shape).T if piece.stride(0) == 1 else room.view(piece.shape)
    return in_order.copy_(piece)


def _by_thread(x: Float[Tensor, "rows m"], weight: Float[Tensor, "m n"]) -> Float[Tensor, "rows n"]:
    """Each thread takes one stretch of the weight's memory.

    With few rows, the time goes on reading the weight, and the BLAS does not share that out well.
    """
    threads = torch.get_num_threads()
    if weight.stride(0) != 1:
        # Each thread leaves a partial sum, and together those must be small beside the weight.
        if len(weight) % threads or 2 * threads * len(x) > len(weight):
            return x @ weight
        parts = x.unflatten(1, (threads, -1)).transpose(0, 1)
        return torch.bmm(parts, weight.unflatten(0, (threads, -1))).sum(0)
    rows, width = weight.shape
    each, apart = width // threads, weight.stride(1)
    slabs = weight.as_strided((threads, rows, each), (each * apart, 1, apart))
    parts = torch.bmm(x.expand(threads, -1, -1), slabs)
    if width % threads:
        return torch.cat([*parts, x @ weight[:, each * threads :]], 1)
    return parts.transpose(0, 1).reshape(-1, width)
