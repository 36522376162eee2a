"""A whole model in the normal form."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.errors import PathsumError
from pathsum.model.attention import Attention
from pathsum.model.linear import NO_NORM, FrozenNorm, Linear, Norm
from pathsum.model.mixer import Mixer
from pathsum.model.mlp import Experts, Neurons
from pathsum.model.positions import Order
from pathsum.model.units import NEURONS, Unit
from pathsum.text import some_of

_LAYERS_NAMED = 8


@dataclass(frozen=True, eq=False)
class Mlp:
    neurons: "Neurons | Experts | Compound"
    norm: Norm = NO_NORM
    out_norm: Norm = NO_NORM


@dataclass(frozen=True, eq=False)
class Compound:
    """Two MLPs that count as one, by adding their outputs. `in_turn`, the second sees the first's."""

    first: Mlp
    second: Mlp
    in_turn: bool

    @property
    def size(self) -> int:
        return self.first.neurons.size + self.second.neurons.size

    @property
    def description(self) -> str:
        joined = ", and then " if self.in_turn else ", beside "
        return self.first.neurons.description + joined + self.second.neurons.description


@dataclass(frozen=True, eq=False)
class PerLayer:
    """A token's embedding for each layer: its row of a table, and a projection of its plain one."""

    table: Float[Tensor, "vocab wide"]
    projection: Linear
    norm: Norm
    width: int  # for one layer

    def embeddings(
        self,
        plain: Float[Tensor, "*batch d"],
        rows: Float[Tensor, "*batch wide"],
        held: FrozenNorm | None = None,
    ) -> tuple[Float[Tensor, "*batch layer n"], FrozenNorm]:
        projected = self.projection.affine(plain) * plain.shape[-1] ** -0.5
        normed, norm = self.norm.apply(projected.unflatten(-1, (-1, self.width)), held)
        return (normed + rows.unflatten(-1, (-1, self.width)) * self.width**0.5) * 0.5**0.5, norm


@dataclass(frozen=True, eq=False)
class Block:
    """A mixer, then an MLP. In a parallel block both read the same stream."""

    mixer: Mixer
    mlp: Mlp | None = None
    parallel: bool = False
    scale: float = 1.0  # on the whole stream, as it leaves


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
    per_layer: PerLayer | None = None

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
        if not isinstance(mixer, Attention):
            others = some_of([str(n) for n in self.attention_layers], _LAYERS_NAMED) or "none"
            raise PathsumError(
                f"Layer {layer} has Gated DeltaNet heads, which keep a memory. They have no attention "
                "scores or pattern, and no one matrix moves a token. The layers with attention are "
                f"{others}."
            )
        return mixer

    @cached_property
    def attention_layers(self) -> dict[int, Attention]:
        mixers = enumerate(block.mixer for block in self.blocks)
        return {layer: mixer for layer, mixer in mixers if isinstance(mixer, Attention)}

    @cached_property
    def lenders(self) -> set[int]:
        return {block.mixer.lender.layer for block in self.blocks if block.mixer.lender}

    def carried(self, written: int, read: int) -> float:
        """The share of what is written in one layer that is left in the stream that enters another."""
        return math.prod(block.scale for block in self.blocks[max(written, 0) : read])

    def neurons(self, layer: int) -> Neurons:
        """A layer's neurons, if it has any that can be named."""
        mlp = self.blocks[layer].mlp
        if mlp is None:
            raise PathsumError(f"Layer {layer} has no MLP, so it has no neurons.")
        if not isinstance(mlp.neurons, Neurons):
            raise PathsumError(
                f"The MLP of layer {layer} is {_made_of(mlp.neurons)}, whose neurons pathsum does not "
                f"tell apart. Name it whole, as M{layer}."
            )
        return mlp.neurons

    def width_of(self, part: Unit) -> int:
        """Of a part of a sublayer, with all of its units side by side."""
        if part.port == "O":
            return self.blocks[part.layer].mixer.output.shape[0]
        return self.neurons(part.layer).count if part.port == NEURONS else self.width

    def neuron_counts(self) -> dict[int, int]:
        """By layer, for the MLPs whose neurons are told apart. There must be one."""
        mlps = {layer: block.mlp.neurons for layer, block in enumerate(self.blocks) if block.mlp}
        if not mlps:
            raise PathsumError("This model has no MLPs, so it has no neurons.")
        counts = {layer: each.count for layer, each in mlps.items() if isinstance(each, Neurons)}
        if not counts:
            raise PathsumError(
                f"Each MLP of this model is {_made_of(mlps[min(mlps)])}, whose neurons pathsum does not "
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
        total = torch.zeros(self.width, dtype=torch.float64, device="cpu")
        for first in range(0, count, 1024):
            total += self.unembed.columns(slice(first, first + 1024)).dense(self.dtype).sum(1).cpu()
        return total / count

    def embed_tokens(
        self, ids: Sequence[int] | Sequence[Sequence[int]]
    ) -> Float[Tensor, "*batch pos d"]:
        return self.embed[torch.tensor(ids, device=self.device)].to(self.dtype) * self.embed_scale

    def inputs(self, ids: Sequence[int] | Sequence[Sequence[int]]) -> Float[Tensor, "*batch pos n"]:
        """All that a pass takes of some tokens: their embeddings, and then any per-layer rows."""
        if self.per_layer is None:
            return self.embed_tokens(ids)
        rows = self.per_layer.table[torch.tensor(ids, device=self.device)].to(self.dtype)
        return torch.cat([self.embed_tokens(ids), rows], -1)

    def embed_positions(self, order: Order) -> Float[Tensor, "*runs pos d"] | None:
        return None if self.positions is None else order.rows_of(self.positions).to(self.dtype)

    def begins_alike(self, length: int, other: int) -> bool:
        """Whether the tokens that prompts of these lengths begin with have the same run in both."""
        rotaries = (attention.rotary for attention in self.attention_layers.values())
        return all(rotary.turns_alike(length, other) for rotary in rotaries if rotary)

    def logits(self, normed: Float[Tensor, "*rows d"]) -> Float[Tensor, "*rows vocab"]:
        return self.capped(self.unembed.affine(normed))

    def capped(self, logits: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits


def _made_of(neurons: object) -> str:
    has_per_layer = isinstance(neurons, Compound) and neurons.in_turn
    return (
        "two in turn, the second for a per-layer embedding"
        if has_per_layer
        else "a mixture of experts"
    )
