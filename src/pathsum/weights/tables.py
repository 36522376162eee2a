"""Tables from tokens to tokens, read off the weights. Biases and positions are left out.

The effective embedding (McDougall et al., 2023) is a token's embedding after layer 0, with each
head attending only to that token. Models with MLPs use their first layer to finish the embedding,
so later heads read this and not the plain one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from pathsum.errors import PathsumError
from pathsum.model.attention import Attention, finish_port
from pathsum.model.forward import feed_forward
from pathsum.model.linear import Norm
from pathsum.model.positions import Order
from pathsum.model.recording import record
from pathsum.model.transformer import Transformer
from pathsum.model.units import Unit
from pathsum.progress import track
from pathsum.weights.factors import attending_to_itself, factors, finite, over_tokens, unembedded
from pathsum.weights.low_rank import LowRank

EMBEDDINGS = ("plain", "effective")
_TOKENS_AT_ONCE = 256


def effective(weights: Transformer, ids: Int[Tensor, "some"]) -> Float[Tensor, "some d"]:
    block, attention = weights.blocks[0], weights.attention_layers.get(0)
    if attention is None or attention.gate or not attention.value_norm.is_identity:
        # Such a layer has no biases to leave out, so each token is run as a prompt of its own.
        first = replace(weights, blocks=weights.blocks[:1])
        return finite(
            record(first, weights.inputs(ids[:, None].tolist())).stream(1)[:, 0], "Layer 0"
        )
    x = over_tokens(weights, ids, lambda x: x)
    after = x + attending_to_itself(attention, x)
    if block.mlp is not None:
        after = after + feed_forward(block.mlp, x if block.parallel else after).output
    return finite(after, "Layer 0")


def default_embedding(weights: Transformer, layer: int) -> str:
    """The embedding that a reader in this layer sees."""
    return "effective" if layer > 0 and weights.blocks[0].mlp else "plain"


@dataclass(frozen=True, eq=False)
class Tables:
    """With `divisors`, a token is divided as the first norm to read it would divide it alone."""

    weights: Transformer
    tokens: int
    _effective: list[Tensor] = field(default_factory=list)

    def bigram(self, embedding: str | None, *, divisors: bool) -> LowRank:
        """Rows are the current token, and columns the next."""
        weights = self.weights
        identity = torch.eye(weights.width, dtype=weights.dtype, device=weights.device)
        kind = embedding or default_embedding(weights, len(weights.blocks))
        left = self._read(kind, weights.final_norm if divisors else Norm(), None)
        return LowRank(left, unembedded(weights, identity, self.tokens))

    def ov(self, heads: Sequence[Unit], embedding: str | None, *, divisors: bool) -> LowRank:
        """Rows are the token that the first head reads, and columns the logits that the last moves."""
        values, output = self._moved(heads, embedding, divisors)
        return LowRank(values, unembedded(self.weights, output, self.tokens))

    def qk(
        self, heads: Sequence[Unit], embedding: str | None, *, divisors: bool, distance: int
    ) -> LowRank:
        """Rows are the last head's query token. Columns are its key token, by way of any others."""
        *earlier, head = heads
        attention = self.weights.attention(head.layer)
        if head.number in dict(attention.given):
            raise PathsumError(f"{head} has a given pattern, so it has no QK table.")
        query, key, _, _ = factors(self.weights, head.layer)
        queries = self._at_port(head, query, "Q", embedding, divisors)
        if earlier:
            values, output = self._moved(earlier, embedding, divisors)
            keys = values @ (output @ key[head.number])
        else:
            keys = self._at_port(head, key, "K", embedding, divisors)
        if attention.rotary:
            turns = _turns(attention, queries, distance + 1)
            queries, keys = queries @ turns[distance], keys @ turns[0]
        return LowRank(queries, keys.T)

    def _moved(
        self, heads: Sequence[Unit], embedding: str | None, divisors: bool
    ) -> tuple[Float[Tensor, "token r"], Float[Tensor, "r d"]]:
        first, *others = heads
        _, _, value, output = factors(self.weights, first.layer)
        values = self._at_port(first, value, "V", embedding, divisors)
        written = output[first.number]
        for head in others:
            _, _, value, output = factors(self.weights, head.layer)
            written = written @ value[head.number] @ output[head.number]
        return values, written

    def _at_port(
        self, head: Unit, matrices: Tensor, port: str, embedding: str | None, divisors: bool
    ) -> Float[Tensor, "token r"]:
        """Queries, keys or values. If a norm follows their matrix, the token's divisor is its."""
        attention = self.weights.attention(head.layer)
        (linear, norm), layer = attention.ports[port], attention.layer_read(head.layer, port)
        kind = embedding or default_embedding(self.weights, layer)
        if not divisors or norm.eps is None:
            before = attention.norm_before(port) if divisors else Norm()
            return self._read(kind, before, matrices[head.number])

        def normed(x: Tensor) -> Tensor:
            projected = linear.forward(attention.norm_before(port).freeze(x).forward(x))
            _, after = finish_port(attention, port, projected)
            return attention.by_head(after.held.forward(projected))[:, head.number]

        scale = attention.scale if port == "Q" else 1.0
        return self._each(kind, normed) * scale

    def _read(self, kind: str, norm: Norm, matrix: Tensor | None) -> Tensor:
        def read(x: Tensor) -> Tensor:
            divisor, y = norm.freeze(x).divisor, x if matrix is None else x @ matrix
            return y if divisor is None else y / divisor

        return self._each(kind, read)

    def _each(self, kind: str, function: Callable[[Tensor], Tensor]) -> Tensor:
        ids = torch.arange(self.tokens, device="cpu")
        if kind == "plain" or not self.weights.blocks:
            return over_tokens(self.weights, ids, function)
        if not self._effective:
            weights = self.weights
            # One block, as pieces left between larger scratch tensors would pin their memory too.
            whole = torch.empty(
                self.tokens, weights.width, dtype=weights.dtype, device=weights.device
            )
            for first in track(range(0, self.tokens, _TOKENS_AT_ONCE), "Embedding every token"):
                some = slice(first, first + _TOKENS_AT_ONCE)
                whole[some] = effective(weights, ids[some])
            self._effective.extend(whole.split(_TOKENS_AT_ONCE))
        return torch.cat(list(map(function, self._effective)))


def _turns(attention: Attention, like: Tensor, length: int) -> Float[Tensor, "pos r r"]:
    identity = torch.diag(like.new_ones(attention.head_width))[:, None].expand(-1, length, -1)
    turned = attention.rotary.turn(identity, Order(length)) if attention.rotary else identity
    return turned.transpose(0, 1)
