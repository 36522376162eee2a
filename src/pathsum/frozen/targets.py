"""The number that is explained: anything that is linear in the frozen stream."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from pathsum.model.transformer import Trace, Transformer


@dataclass(frozen=True, eq=False)
class Target:
    """constant + the sum of covector . stream over some positions, as the stream enters a layer.

    `total` is its value in the ordinary forward pass.
    """

    layer: int
    positions: Int[Tensor, "read"]
    covectors: Float[Tensor, "read d"]
    total: float
    constant: float


def logit_target(
    trace: Trace, position: int, tokens: Sequence[int], versus: Sequence[int], *, raw: bool
) -> Target:
    direction, offset = logit_direction(trace.weights, tokens, versus, raw=raw)
    return direction_target(trace, position, direction, offset=offset)


def logit_direction(
    weights: Transformer, tokens: Sequence[int], versus: Sequence[int], *, raw: bool
) -> tuple[Float[Tensor, "d"], float]:
    """The mean logit of `tokens`, less that of `versus`, or else of all rows unless `raw`."""
    bias = weights.unembed.bias

    def mean(rows: Sequence[int]) -> tuple[Tensor, float]:
        direction = _exact(weights.unembed.weight[:, list(rows)]).mean(1)
        return direction, 0.0 if bias is None else float(_exact(bias[list(rows)]).mean())

    direction, offset = mean(tokens)
    if versus:
        other, other_offset = mean(versus)
        direction, offset = direction - other, offset - other_offset
    elif not raw:
        direction = direction - weights.mean_unembed
        offset -= 0.0 if bias is None else float(_exact(bias).mean())
    return direction, offset


def direction_target(
    trace: Trace,
    position: int,
    direction: Float[Tensor, "d"],
    *,
    layer: int | None = None,
    offset: float = 0.0,
) -> Target:
    """A direction read after the final norm, or else from the stream as it enters a layer."""
    at = torch.tensor([position], device=trace.weights.device)
    covectors = direction.to(trace.weights.dtype).to(trace.weights.device)[None]
    direction = _exact(direction)
    if layer is not None:
        total = float(_exact(trace.streams[layer][position]) @ direction)
        return Target(layer, at, covectors, total + offset, offset)
    norm = trace.final_norm
    total = float(_exact(norm.affine(trace.streams[-1][at], at)[0]) @ direction)
    constant = 0.0 if norm.norm.bias is None else float(_exact(norm.norm.bias) @ direction)
    depth = len(trace.attention)
    return Target(depth, at, norm.transpose(covectors, at), total + offset, constant + offset)


def _exact(x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    # A target is often a small difference of large logits. Not every device has float64.
    return x.detach().cpu().double()
