"""An attention-only model from plain matrices, for teaching and for tests."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.errors import PathsumError, check_choice
from pathsum.model.attention import Attention
from pathsum.model.linear import Linear
from pathsum.model.loading import Loaded
from pathsum.model.tokens import Vocabulary
from pathsum.model.transformer import Block, Transformer

_DEFAULT_CONTEXT = 1024


def assemble(
    embed: Any,
    unembed: Any,
    layers: Sequence[Sequence[Mapping[str, Any]]],
    tokens: Sequence[str] | None,
    positions: Any,
) -> Loaded:
    table = _matrix("embed", embed, None, None)
    vocab, width = table.shape
    names = [] if tokens is None else list(tokens)
    plain = all(isinstance(name, str) and name.split() == [name] for name in names)
    if tokens is not None and not (plain and len(set(names)) == len(names) == vocab):
        raise PathsumError(f"tokens must be {vocab} different names with no spaces, one a row.")
    places = None if positions is None else _matrix("positions", positions, None, width)
    mixers = [_attention(layer, heads, width) for layer, heads in enumerate(layers)]
    blocks = tuple(map(Block, mixers))
    limits = [len(pattern) for mixer in mixers for _, pattern in mixer.given]
    weights = Transformer(
        embed=table,
        blocks=blocks,
        unembed=Linear(_matrix("unembed", unembed, width, vocab)),
        context=min([_DEFAULT_CONTEXT if places is None else len(places), *limits]),
        dtype=table.dtype,
        positions=places,
    )
    count = 2 * table.numel() + sum(2 * block.mixer.heads * width**2 for block in blocks)
    count += 0 if places is None else places.numel()
    vocabulary = Vocabulary(vocab, names=names)
    return Loaded("the model", "matrices", weights, vocabulary, count, 8 * count, (table.dtype,))


def _attention(layer: int, heads: Sequence[Mapping[str, Any]], width: int) -> Attention:
    if not isinstance(heads, Sequence) or not heads:
        raise PathsumError(
            f'Layer {layer} must be a list of heads, like [{{"ov": ..., "qk": ...}}].'
        )
    qk, ov, given = [], [], []
    for index, head in enumerate(heads):
        name = f"L{layer}H{index}"
        if (
            not isinstance(head, Mapping)
            or "ov" not in head
            or ("qk" in head) == ("pattern" in head)
        ):
            raise PathsumError(f'{name} must be a dict with "ov", and either "qk" or "pattern".')
        for key in head:
            check_choice(f"key of {name}", key, ("ov", "qk", "pattern"))
        ov.append(_matrix(f"ov of {name}", head["ov"], width, width))
        qk.append(_matrix(f"qk of {name}", head.get("qk", 0 * ov[-1]), width, width))
        if "pattern" in head:
            pattern = _matrix(f"pattern of {name}", head["pattern"], None, None)
            if len(pattern) != pattern.shape[1] or pattern.triu(1).any():
                raise PathsumError(
                    f"The pattern of {name} must be square, with zeros above its diagonal: row i "
                    "says how much position i reads of itself and of each earlier one."
                )
            given.append((index, pattern))
    identities = torch.diag(ov[0].new_ones(width)).repeat(1, len(heads))
    return Attention(
        query=Linear(torch.cat(qk, 1)),
        key=Linear(identities),
        value=Linear(identities),
        output=Linear(torch.cat(ov)),
        heads=len(heads),
        scale=1.0,
        given=tuple(given),
    )


def _matrix(name: str, values: Any, rows: int | None, columns: int | None) -> Float[Tensor, "m n"]:
    try:
        matrix = torch.as_tensor(values, dtype=torch.float64, device="cpu").detach().clone()
    except (TypeError, ValueError, RuntimeError):
        raise PathsumError(
            f"{name} must be a matrix of numbers, with rows of one length."
        ) from None
    sizes = zip((rows, columns), matrix.shape, strict=False)
    if matrix.dim() != 2 or not all(size and size == (wanted or size) for wanted, size in sizes):
        raise PathsumError(
            f"{name} has shape {list(matrix.shape)}, but it must be [{rows or 'any'}, "
            f"{columns or 'any'}]. Vectors are rows, so a matrix acts as x @ matrix."
        )
    if not matrix.isfinite().all():
        raise PathsumError(f"{name} holds a value that is not finite.")
    return matrix
