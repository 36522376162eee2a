"""Q-, K- and V-composition (Elhage et al., 2021): |A B| / (|A| |B|), in the Frobenius norm.

A is the earlier head's OV matrix. B is the later head's QK matrix, its transpose, or its OV
matrix. The outer factor of each enters the norm only through its Gram matrix, so a square root of
that stands in for it, and every product is only as large as two heads are wide.
"""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from pathsum.model.transformer import Transformer
from pathsum.progress import track
from pathsum.weights.factors import factors, finite, over_tokens, undivided
from pathsum.weights.low_rank import LowRank, row_blocks
from pathsum.weights.tables import default_embedding, effective

_SAMPLED_ROWS, _SAMPLED_COLUMNS = 256, 4096
_TOKENS_AT_ONCE = 4096


def baseline(weights: Transformer) -> float:
    """The root mean square of the score between random matrices, whatever their rank."""
    return weights.width**-0.5


def composition(
    weights: Transformer, only_layer: int | None = None
) -> dict[tuple[int, int], Float[Tensor, "earlier port later"]]:
    """The scores between the heads of each pair of layers, or of the pairs with one layer in them."""
    writers: dict[int, Tensor] = {}
    scores = {}
    for later in track(list(weights.attention_layers), "Composing heads"):
        query, key, value, output = factors(weights, later)
        pairs = ((query, key), (key, query), (value, output.mT))
        readers = torch.stack([_unit(_root(outer) @ inner.mT) for inner, outer in pairs])
        for earlier, writer in writers.items():
            if only_layer in (None, earlier, later):
                products = writer.flatten(0, 1) @ readers.flatten(0, 2).T
                squares = products.square_().view(*writer.shape[:2], -1).sum(1)
                by_head = squares.view(len(writer), *readers.shape[:3]).sum(-1)
                scores[earlier, later] = by_head.sqrt()
        writers[later] = _unit(_root(value) @ output)
    return scores


def _root(factor: Float[Tensor, "head d r"]) -> Float[Tensor, "head r r"]:
    """R with R' R = factor' factor. Unlike Cholesky's, it exists for a head of less than full rank."""
    values, vectors = torch.linalg.eigh((factor.mT @ factor).cpu().double())
    return (values.clamp(min=0).sqrt()[..., None] * vectors.mT).to(factor.dtype).to(factor.device)


def _unit(matrices: Float[Tensor, "head r d"]) -> Float[Tensor, "head r d"]:
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    return matrices / norms.clamp(min=torch.finfo(matrices.dtype).tiny)


def eigenvalue_scores(weights: Transformer, tokens: int) -> dict[int, list[float]]:
    """For each head, the sum of its OV table's eigenvalues over the sum of their sizes.

    This is the paper's measure, with the plain embedding and no divisors.
    """
    # Eigenvalues survive a rotation of the factors, so the vocabulary is summed out once for all.
    pieces = torch.arange(tokens, device="cpu").split(_TOKENS_AT_ONCE)
    products = (
        _columns(weights, some) @ over_tokens(weights, some, lambda x: x) for some in pieces
    )
    round_trip = sum(products, next(products))
    scores = {}
    for layer in weights.attention_layers:
        _, _, value, output = factors(weights, layer)
        eigenvalues = torch.linalg.eigvals((output @ round_trip @ value).cpu())
        scores[layer] = (eigenvalues.sum(-1).real / eigenvalues.abs().sum(-1)).nan_to_num().tolist()
    return scores


def sampled_own_ranks(weights: Transformer, tokens: int, seed: int) -> dict[int, list[float]]:
    """For each head, the median share of tokens that it pushes up more than the one it reads."""
    random = torch.Generator("cpu").manual_seed(seed)
    columns = torch.randperm(tokens, generator=random, device="cpu")[:_SAMPLED_COLUMNS]
    plain = over_tokens(weights, columns[:_SAMPLED_ROWS], lambda x: x)
    embedded, unembed = {"plain": plain}, _columns(weights, columns)
    if weights.blocks:
        embedded["effective"] = effective(weights, columns[:_SAMPLED_ROWS])
    ranks = {}
    for layer in weights.attention_layers:
        _, _, value, output = factors(weights, layer)
        x = embedded[default_embedding(weights, layer)]
        tables = (x @ v @ (o @ unembed) for v, o in zip(value, output, strict=True))
        above = [(table > table.diagonal()[:, None]).sum(1).median() for table in tables]
        others = max(len(columns) - 1, 1)
        ranks[layer] = [count / others for count in torch.stack(above).tolist()]
    return ranks


def own_ranks(table: LowRank) -> Int[Tensor, "token"]:
    """For each row, how many of its entries exceed the one on the diagonal."""
    counts = [
        block.gt_(block.diagonal(rows.start)[:, None].clone()).sum(1).long()
        for rows, block in row_blocks(table, "Ranking every token")
    ]
    return torch.cat(counts)


def _columns(weights: Transformer, ids: Int[Tensor, "some"]) -> Float[Tensor, "d some"]:
    """Centred columns of the unembedding, with the final norm folded in."""
    mean = weights.mean_unembed.to(weights.dtype).to(weights.device)
    columns = weights.unembed.columns(ids.tolist()).dense(weights.dtype).T - mean
    return finite(undivided(weights.final_norm, weights).transpose(columns).T, "The unembedding")
