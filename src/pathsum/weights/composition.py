"""Q-, K- and V-composition (Elhage et al., 2021): |A B| / (|A| |B|), in the Frobenius norm.

A is the earlier head's OV matrix. B is the later head's QK matrix, its transpose, or its OV
matrix. The outer factor of each enters the norm only through its Gram matrix, so a square root of
that stands in for it, and every product is only as large as two heads are wide.
"""

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.model.transformer import Transformer
from pathsum.progress import track
from pathsum.weights.factors import factors


def baseline(weights: Transformer) -> float:
    """The root mean square of the score between random matrices, whatever their rank."""
    return weights.width**-0.5


def composition(
    weights: Transformer, only_layer: int | None = None
) -> dict[tuple[int, int], Float[Tensor, "earlier port later"]]:
    """The scores between the heads of each pair of layers, or of the pairs with one layer in them."""
    writers: list[Tensor] = []
    scores = {}
    for later in track(range(len(weights.blocks)), "Composing heads"):
        query, key, value, output = factors(weights, later)
        pairs = ((query, key), (key, query), (value, output.mT))
        readers = torch.stack([_unit(_root(outer) @ inner.mT) for inner, outer in pairs])
        for earlier, writer in enumerate(writers):
            if only_layer in (None, earlier, later):
                products = writer.flatten(0, 1) @ readers.flatten(0, 2).T
                squares = products.square_().view(*writer.shape[:2], -1).sum(1)
                by_head = squares.view(len(writer), *readers.shape[:3]).sum(-1)
                scores[earlier, later] = by_head.sqrt()
        writers.append(_unit(_root(value) @ output))
    return scores


def _root(factor: Float[Tensor, "head d r"]) -> Float[Tensor, "head r r"]:
    """R with R' R = factor' factor. Unlike Cholesky's, it exists for a head of less than full rank."""
    values, vectors = torch.linalg.eigh((factor.mT @ factor).cpu().double())
    return (values.clamp(min=0).sqrt()[..., None] * vectors.mT).to(factor.dtype).to(factor.device)


def _unit(matrices: Float[Tensor, "head r d"]) -> Float[Tensor, "head r d"]:
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    return matrices / norms.clamp(min=torch.finfo(matrices.dtype).tiny)
