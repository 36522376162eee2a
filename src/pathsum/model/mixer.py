"""The part of a block that moves vectors between positions, as all but its own rules see it.

    stream --norm--> ports --> heads mix what they read --> output --out_norm--> stream

Graphs, experiments and counts of paths need no more than this. Softmax attention is one mixer.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from pathsum.model.linear import FrozenNorm, Linear, Norm, Product
from pathsum.model.maps import EVERYWHERE, At, Map
from pathsum.model.positions import Order
from pathsum.model.units import Units

# May change a part of a sublayer, laid out as [..., pos, unit, n], and is given the part's name.
Rewrite = Callable[[Tensor, str], Tensor]


# Some heads at some positions, and the sources that they are not to see.
Blocked = tuple[Bool[Tensor, "... head pos"], Bool[Tensor, "_ pos"]]


class Reading(NamedTuple):
    """The stream that a sublayer reads. The rest is for a mixer, if an experiment reaches into it."""

    stream: Float[Tensor, "*batch pos d"]
    own: Mapping[int, Tensor] = {}  # by number, the receivers that read another stream
    inside: Collection[str] = ()  # the parts, of "K" and "A", that it rewrites
    blocked: Sequence[Blocked] = ()


class Held(NamedTuple):
    """The runs of a mixer whose patterns, divisors and gates a pass takes in place of its own."""

    patterns: "MixerTrace | None"
    divisors: "MixerTrace | None"
    gates: "MixerTrace | None"


class Mixer(ABC):
    heads: int
    norm: Norm
    output: Linear
    out_norm: Norm
    window: int | None  # how many positions a head can read, its own included

    @property
    @abstractmethod
    def ports(self) -> dict[str, tuple[Linear, Norm]]:
        """The ways into a head, in order: each one's matrix, and the norm that follows it."""

    @property
    @abstractmethod
    def head_biases(self) -> Float[Tensor, "head r"] | None:
        """What each head reads from a zero stream, and passes on."""

    @abstractmethod
    def mix(
        self, order: Order, reading: Reading, rewrite: Rewrite, product: Product, held: Held
    ) -> tuple[Float[Tensor, "*rows d"], "MixerTrace"]:
        """What it adds to the stream.

        `rewrite` sees each port, and the mixed values under the names "" and "O".
        """

    @property
    def head_width(self) -> int:
        return self.output.shape[0] // self.heads

    @property
    def size(self) -> int:
        """How many weights one position passes through."""
        return self.output.size + sum(linear.size for linear, _ in self.ports.values())

    def senders(self, layer: int) -> Units:
        return Units("head", layer, self.heads)

    def receivers(self, layer: int) -> Units:
        return Units("head", layer, self.heads, tuple(self.ports))

    def output_by_head(self, dtype: torch.dtype) -> Float[Tensor, "head r d"]:
        return self.output.dense(dtype).unflatten(0, (self.heads, -1))

    def head_outputs(
        self,
        mixed: Float[Tensor, "*rows head r"],
        out_norm: Map,
        at: At = EVERYWHERE,
        heads: slice | list[int] = slice(None),
    ) -> Float[Tensor, "*rows some d"]:
        """What each head adds to the stream, with the norm on their sum made linear."""
        matrices = self.output_by_head(mixed.dtype)[heads]
        outputs = torch.einsum("...hr,hrd->h...d", mixed[..., heads, :], matrices)
        return out_norm.forward(outputs, at).movedim(0, -2)


class MixerTrace(ABC):
    """What a run leaves behind in a mixer."""

    weights: Mixer
    order: Order
    stream: Float[Tensor, "*#batch pos d"]
    norm: FrozenNorm
    mixed: Float[Tensor, "*#batch pos head r"]
    out_norm: FrozenNorm

    @abstractmethod
    def inner(self, part: str) -> Float[Tensor, "*batch pos head n"]:
        """What the heads have at a port, or at another part before the mixed values."""
