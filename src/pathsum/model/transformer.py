"""A whole model in the normal form, and its forward pass."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.model.attention import Attention, AttentionTrace, attend
from pathsum.model.experts import Experts, RoutedGates
from pathsum.model.linear import NO_NORM, FrozenNorm, Linear, Norm
from pathsum.model.mlp import Gates, Neurons
from pathsum.progress import track

HOLDS = ("patterns", "divisors", "gates")


@dataclass(frozen=True, eq=False)
class Mlp:
    neurons: Neurons | Experts
    norm: Norm = NO_NORM
    out_norm: Norm = NO_NORM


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
    embed_scale: float = 1.0
    embed_norm: Norm = NO_NORM
    softcap: float | None = None  # on the logits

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
            + (2 * block.mlp.neurons.size // self.width * length if block.mlp else 0)
            for block in self.blocks
        )
        return numbers * self.dtype.itemsize

    def embed_tokens(
        self, ids: Sequence[int] | Sequence[Sequence[int]]
    ) -> Float[Tensor, "*batch pos d"]:
        return self.embed[torch.tensor(ids, device=self.device)].to(self.dtype) * self.embed_scale

    def embed_positions(self, length: int) -> Float[Tensor, "pos d"] | None:
        return None if self.positions is None else self.positions[:length].to(self.dtype)

    def capped(self, logits: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits


@dataclass(frozen=True, eq=False)
class MlpTrace:
    weights: Mlp
    norm: FrozenNorm
    gates: Gates | RoutedGates
    out_norm: FrozenNorm
    output: Float[Tensor, "*rows d"]


@dataclass(frozen=True, eq=False)
class Trace:
    """One run, of one prompt or a batch. `streams` enter each layer, and then the final norm."""

    weights: Transformer
    embeddings: Float[Tensor, "*batch pos d"]
    embed_norm: FrozenNorm
    streams: tuple[Float[Tensor, "*batch pos d"], ...]
    attention: tuple[AttentionTrace, ...]
    mlps: tuple[MlpTrace | None, ...]
    final_norm: FrozenNorm

    def logits(
        self, at: slice, stream: Tensor | None = None, cap: "Trace | None" = None
    ) -> Float[Tensor, "rows vocab"]:
        """The logits of this run, or of another stream under its divisors.

        A softcap is one more gate, and `cap` is a run to hold it at.
        """
        logits = self._uncapped(at, stream)
        if cap is None or not self.weights.softcap:
            return self.weights.capped(logits)
        held = cap._uncapped(at, None)
        return logits * torch.where(held == 0, 1, self.weights.capped(held) / held)

    def _uncapped(self, at: slice, stream: Tensor | None) -> Tensor:
        stream = self.streams[-1] if stream is None else stream
        return self.weights.unembed.affine(self.final_norm.affine(stream[at], at))


def forward(
    weights: Transformer,
    embeddings: Float[Tensor, "*batch pos d"],
    held: Trace | None = None,
    hold: Collection[str] = HOLDS,
) -> Trace:
    """Run the model on token embeddings, taking what `hold` names from the run `held`."""
    _, divisors, gates = holds = [held if kind in hold else None for kind in HOLDS]
    x, embed_norm = weights.embed_norm.apply(embeddings, divisors.embed_norm if divisors else None)
    positions = weights.embed_positions(embeddings.shape[-2])
    streams = [x if positions is None else x + positions]
    attention: list[AttentionTrace] = []
    mlps: list[MlpTrace | None] = []
    for layer, block in enumerate(track(weights.blocks, "Running the model")):
        x = streams[-1]
        written, heads = attend(
            block.attention, x, *(h.attention[layer] if h else None for h in holds)
        )
        after, mlp = x + written, None
        if block.mlp:
            kept = (h.mlps[layer] if h else None for h in (divisors, gates))
            mlp = feed_forward(block.mlp, x if block.parallel else after, *kept)
            after = after + mlp.output
        attention.append(heads)
        mlps.append(mlp)
        streams.append(after)
    final_norm = divisors.final_norm if divisors else weights.final_norm.freeze(streams[-1])
    layers = tuple(streams), tuple(attention), tuple(mlps)
    return Trace(weights, embeddings, embed_norm, *layers, final_norm)


def feed_forward(
    weights: Mlp,
    x: Float[Tensor, "*rows d"],
    divisors: MlpTrace | None = None,
    gates: MlpTrace | None = None,
) -> MlpTrace:
    """Run an MLP on the stream x. Divisors and gates may be another run's."""
    read, norm = weights.norm.apply(x, divisors.norm if divisors else None)
    output, found = (gates.gates.affine(read), gates.gates) if gates else weights.neurons.fire(read)
    output, out_norm = weights.out_norm.apply(output, divisors.out_norm if divisors else None)
    return MlpTrace(weights, norm, found, out_norm, output)
