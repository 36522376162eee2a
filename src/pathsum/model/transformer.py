"""A whole model in the normal form."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.errors import PathsumError
from pathsum.model.attention import Attention
from pathsum.model.linear import NO_NORM, Linear, Norm
from pathsum.model.mixer import Mixer
from pathsum.model.mlp import Experts, Neurons
from pathsum.model.positions import Order
from pathsum.model.units import NEURONS, Unit


@dataclass(frozen=True, eq=False)
class Mlp:
    neurons: Neurons | Experts
    norm: Norm = NO_NORM
    out_norm: Norm = NO_NORM


@dataclass(frozen=True, eq=False)
class Block:
    """A mixer, then an MLP. In a parallel block both read the same stream."""

    mixer: Mixer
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

    @property
    def has_mlps(self) -> bool:
        return any(block.mlp for block in self.blocks)

    def attention(self, layer: int) -> Attention:
        """For questions about queries, keys and patterns, which not every mixer need have."""
        mixer = self.blocks[layer].mixer
        assert isinstance(mixer, Attention)
        return mixer

    def neurons(self, layer: int) -> Neurons:
        """A layer's neurons, if it has any that can be named."""
        mlp = self.blocks[layer].mlp
        if mlp is None:
            raise PathsumError(f"Layer {layer} has no MLP, so it has no neurons.")
        if not isinstance(mlp.neurons, Neurons):
            raise PathsumError(
                f"The MLP of layer {layer} is a mixture of experts, whose neurons pathsum does not "
                f"tell apart. Name it whole, as M{layer}."
            )
        return mlp.neurons

    def width_of(self, part: Unit) -> int:
        """Of a part of a sublayer, with all of its units side by side."""
        if part.port == "O":
            return self.blocks[part.layer].mixer.output.shape[0]
        return self.neurons(part.layer).count if part.port == NEURONS else self.width

    def neuron_counts(self) -> dict[int, int]:
        """By layer, for the MLPs that are no mixture of experts. There must be one."""
        mlps = {layer: block.mlp.neurons for layer, block in enumerate(self.blocks) if block.mlp}
        if not mlps:
            raise PathsumError("This model has no MLPs, so it has no neurons.")
        counts = {layer: each.count for layer, each in mlps.items() if isinstance(each, Neurons)}
        if not counts:
            raise PathsumError(
                "Each MLP of this model is a mixture of experts, whose neurons pathsum does not "
                "tell apart."
            )
        return counts

    @property
    def layer_size(self) -> float:
        """How many weights one position passes through in the average layer."""
        mixers = sum(block.mixer.size for block in self.blocks)
        mlps = sum(block.mlp.neurons.size for block in self.blocks if block.mlp)
        return (mixers + mlps) / max(len(self.blocks), 1)

    @cached_property
    def mean_unembed(self) -> Float[Tensor, "d"]:
        """The mean column, in float64 on the CPU: some models' logits share an offset of 1,000."""
        count = self.unembed.shape[1]
        pieces = (self.unembed.columns(slice(n, n + 1024)) for n in range(0, count, 1024))
        sums = torch.stack([piece.dense(self.dtype).sum(1) for piece in pieces])
        return sums.cpu().double().sum(0) / count

    def embed_tokens(
        self, ids: Sequence[int] | Sequence[Sequence[int]]
    ) -> Float[Tensor, "*batch pos d"]:
        return self.embed[torch.tensor(ids, device=self.device)].to(self.dtype) * self.embed_scale

    def embed_positions(self, order: Order) -> Float[Tensor, "*runs pos d"] | None:
        return None if self.positions is None else order.rows_of(self.positions).to(self.dtype)

    def begins_alike(self, length: int, other: int) -> bool:
        """Whether the tokens that prompts of these lengths begin with have the same run in both."""
        rotaries = (self.attention(layer).rotary for layer in range(len(self.blocks)))
        return all(rotary.turns_alike(length, other) for rotary in rotaries if rotary)

    def logits(self, normed: Float[Tensor, "*rows d"]) -> Float[Tensor, "*rows vocab"]:
        return self.capped(self.unembed.affine(normed))

    def capped(self, logits: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits
