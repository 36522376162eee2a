"""The product of some rows with a weight matrix, which is where nearly all of the time goes."""

import torch
from jaxtyping import Float
from torch import Tensor

# A CPU wants each widened piece to stay in its cache. A GPU wants few pieces.
_WIDENED_ON_CPU, _WIDENED_ON_GPU = 1 << 20, 1 << 26
_FEW_ROWS, _LARGE_WEIGHT = 128, 1 << 16


def matmul(x: Float[Tensor, "*batch m"], weight: Float[Tensor, "m n"]) -> Float[Tensor, "*batch n"]:
    """x @ weight in the precision of x. The weight may be stored in a lower one."""
    if weight.dtype == x.dtype:
        few = 0 < x.numel() <= _FEW_ROWS * len(weight) and weight.numel() >= _LARGE_WEIGHT
        if few and x.is_cpu and torch.get_num_threads() > 1:
            return _by_thread(x.reshape(-1, len(weight)), weight).view(*x.shape[:-1], -1)
        return x @ weight
    return _widened(x, weight)


def _widened(
    x: Float[Tensor, "*batch m"], weight: Float[Tensor, "m n"]
) -> Float[Tensor, "*batch n"]:
    """The weight is widened a piece at a time."""
    at_once = _WIDENED_ON_CPU if x.is_cpu else _WIDENED_ON_GPU
    if weight.numel() <= at_once:
        return matmul(x, weight.to(x.dtype))
    # Cut across the axis that is outermost in memory, so that each piece is contiguous.
    if weight.stride(0) == 1:
        pieces = weight.split(max(1, at_once // weight.shape[0]), 1)
        return torch.cat([matmul(x, piece.to(x.dtype)) for piece in pieces], -1)
    step = max(1, at_once // weight.shape[1])
    total = x.new_zeros(*x.shape[:-1], weight.shape[1])
    for part, piece in zip(x.split(step, -1), weight.split(step), strict=True):
        total += matmul(part, piece.to(x.dtype))
    return total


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
    even = weight.shape[1] - weight.shape[1] % threads
    slabs = weight[:, :even].unflatten(1, (threads, even // threads)).transpose(0, 1)
    parts = torch.bmm(x.expand(threads, -1, -1), slabs)
    return torch.cat([*parts, x @ weight[:, even:]], 1)
