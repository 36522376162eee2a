"""A whole model in the normal form, and its forward pass."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.model.attention import Attention, AttentionTrace, attend
from pathsum.model.linear import NO_NORM, FrozenNorm, Linear, Norm
from pathsum.model.mlp import Mlp, MlpTrace, feed_forward
from pathsum.progress import track

HOLDS = ("patterns", "divisors", "gates")


@dataclass(frozen=True, eq=False)
class Block:
    """Attention, then an MLP. In a parallel block both read the same stream."""

    attention: Attention
    mlp: Mlp | None = None
    parallel: bool = False


@dataclass(frozen=True, eq=False)
class Transformer:
    """Matrices may be stored narrower than `dtype`, the precision of every computation."""

    embed: Float[Tensor, "vocab d"]
    blocks: tuple[Block, ...]
    unembed: Linear
    context: int
    dtype: torch.dtype
    final_norm: Norm = NO_NORM
    positions: Float[Tensor, "context d"] | None = None

    @property
    def width(self) -> int:
        return self.embed.shape[1]

    @property
    def device(self) -> torch.device:
        return self.embed.device

    @cached_property
    def mean_unembed(self) -> Float[Tensor, "d"]:
        """The mean column, in float64 on the CPU: some models' logits share an offset of 1,000."""
        pieces = self.unembed.weight.split(1024, 1)
        sums = [piece.to(self.dtype).sum(1).cpu().double() for piece in pieces]
        return torch.stack(sums).sum(0) / self.unembed.weight.shape[1]

    def run_bytes(self, length: int) -> int:
        """About how much memory a run holds: its patterns, its gates and a few streams a layer."""
        numbers = sum(
            block.attention.heads * length * length
            + 4 * block.attention.query.weight.shape[1] * length
            + 4 * self.width * length
            + (2 * block.mlp.size // self.width * length if block.mlp else 0)
            for block in self.blocks
        )
        return numbers * self.dtype.itemsize

    def embed_tokens(self, ids: Sequence[int]) -> Float[Tensor, "pos d"]:
        return self.embed[list(ids)].to(self.dtype)

    def embed_positions(self, length: int) -> Float[Tensor, "pos d"] | None:
        return None if self.positions is None else self.positions[:length].to(self.dtype)


@dataclass(frozen=True, eq=False)
class Trace:
    """One run. `streams` holds the stream that enters each layer, and then the final one."""

    weights: Transformer
    embeddings: Float[Tensor, "pos d"]
    streams: tuple[Float[Tensor, "pos d"], ...]
    attention: tuple[AttentionTrace, ...]
    mlps: tuple[MlpTrace | None, ...]
    final_norm: FrozenNorm

    def logits(
        self, at: slice, stream: Float[Tensor, "pos d"] | None = None
    ) -> Float[Tensor, "rows vocab"]:
        """The logits at some positions: of this run, or of another stream under its divisors."""
        stream = self.streams[-1] if stream is None else stream
        return self.weights.unembed.affine(self.final_norm.affine(stream[at], at))


def forward(
    weights: Transformer,
    embeddings: Float[Tensor, "pos d"],
    held: Trace | None = None,
    hold: Collection[str] = HOLDS,
) -> Trace:
    """Run the model on token embeddings, taking what `hold` names from the run `held`."""
    patterns, divisors, gates = (held if kind in hold else None for kind in HOLDS)
    positions = weights.embed_positions(len(embeddings))
    streams = [embeddings if positions is None else embeddings + positions]
    attention: list[AttentionTrace] = []
    mlps: list[MlpTrace | None] = []
    for layer, block in enumerate(track(weights.blocks, "Running the model")):
        x = streams[-1]
        written, heads = attend(
            block.attention,
            x,
            divisors.attention[layer] if divisors else None,
            patterns.attention[layer] if patterns else None,
        )
        after = x + written
        mlp = None
        if block.mlp:
            mlp = feed_forward(
                block.mlp,
                x if block.parallel else after,
                divisors.mlps[layer] if divisors else None,
                gates.mlps[layer] if gates else None,
            )
            after = after + mlp.output
        attention.append(heads)
        mlps.append(mlp)
        streams.append(after)
    final_norm = divisors.final_norm if divisors else weights.final_norm.freeze(streams[-1])
    return Trace(weights, embeddings, tuple(streams), tuple(attention), tuple(mlps), final_norm)
