"""Each head's four matrices with the norms folded in: their centring and gains, but no divisors."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.errors import PathsumError
from pathsum.model.attention import Attention
from pathsum.model.linear import FrozenNorm, Norm
from pathsum.model.transformer import Transformer

_TOKENS_AT_ONCE = 2048


class Factors(NamedTuple):
    """A head's QK matrix is query @ key.T, and its OV matrix is value @ output."""

    query: Float[Tensor, "head d r"]
    key: Float[Tensor, "head d r"]
    value: Float[Tensor, "head d r"]
    output: Float[Tensor, "head r d"]


def factors(weights: Transformer, layer: int) -> Factors:
    attention = weights.attention(layer)

    def reader(port: str) -> Tensor:
        linear, after = attention.ports[port]
        matrix = (
            undivided(attention.norm_before(port), weights)
            .transpose(linear.dense(weights.dtype).T)
            .T
        )
        return attention.by_head(undivided(after, weights).forward(matrix)).transpose(0, 1)

    output = undivided(attention.out_norm, weights).forward(attention.output_by_head(weights.dtype))
    # If every reader centres the stream, a write's mean is never seen.
    output = weights.final_norm.centred(output)
    matrices = reader("Q") * attention.scale, reader("K"), reader("V"), output
    return Factors(*(finite(matrix, f"Attention in layer {layer}") for matrix in matrices))


def finite(x: Tensor, part: str) -> Tensor:
    """A ranking would pass over a NaN unseen, and an eigenvalue solver may crash on one."""
    # A sum is not finite if any of its terms is not, and is far quicker than a test of each.
    if not x.sum().isfinite():
        raise PathsumError(f"{part} gives numbers that are not finite. Check the model's weights.")
    return x


def undivided(norm: Norm, weights: Transformer) -> FrozenNorm:
    one = torch.ones(1, 1, dtype=weights.dtype, device=weights.device)
    return FrozenNorm(norm, None if norm.eps is None else one)


def unembedded(
    weights: Transformer, vectors: Float[Tensor, "m d"], tokens: int
) -> Float[Tensor, "m token"]:
    """What each vector adds to each real token's logit, less the mean logit, with no divisor."""
    logits = weights.unembed.forward(undivided(weights.final_norm, weights).forward(vectors))
    return finite(logits.sub_(logits.mean(-1, keepdim=True))[:, :tokens], "The unembedding")


def over_tokens(
    weights: Transformer,
    tokens: Tensor,
    function: Callable[[Float[Tensor, "some d"]], Tensor],
) -> Tensor:
    """A function of the tokens' plain embeddings, a few thousand at a time."""
    pieces = (weights.embed_tokens(some.tolist()) for some in tokens.split(_TOKENS_AT_ONCE))
    normed = (finite(weights.embed_norm.freeze(x).affine(x), "The embedding") for x in pieces)
    return torch.cat(list(map(function, normed)))


def attending_to_itself(
    attention: Attention, x: Float[Tensor, "some d"]
) -> Float[Tensor, "some d"]:
    """What a layer writes if every head reads only its own position. Biases are left out."""
    values = attention.by_head(attention.value.forward(attention.norm.freeze(x).forward(x)))
    output = attention.output.forward(values.flatten(-2))
    return attention.out_norm.freeze(output).forward(output)
