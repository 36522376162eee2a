"""The part of a block that moves vectors between positions, as all but its own rules see it.

    stream --norm--> ports --> heads mix what they read --gate--> output --out_norm--> stream

Graphs, experiments and counts of paths need no more than this. The mixers are softmax attention and
Gated DeltaNet.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn import functional

from pathsum.model.linear import NO_NORM, FrozenNorm, Linear, Norm, Product
from pathsum.model.maps import EVERYWHERE, At, Chain, Map, Scale
from pathsum.model.positions import Order
from pathsum.model.units import LENT, UNNORMED, Units

# May change a part of a sublayer, laid out as [..., pos, unit, n], and is given the part's name.
Rewrite = Callable[[Tensor, str], Tensor]
AtHeads = Float[Tensor, "*batch pos head n"]


# Some heads at some positions, and the sources that they are not to see.
Blocked = tuple[Bool[Tensor, "... head pos"], Bool[Tensor, "_ pos"]]


class Reading(NamedTuple):
    """The stream that a sublayer reads. The rest is for a mixer, if an experiment reaches into it."""

    stream: Float[Tensor, "*batch pos d"]
    own: Mapping[int, Tensor] = {}  # by number, the receivers that read another stream
    inside: Collection[str] = ()  # the parts, of "K" and "A", that it rewrites
    blocked: Sequence[Blocked] = ()
    lent: "Reading | None" = None  # of a lender's stream, with the receivers of those ports


class Held(NamedTuple):
    """The runs of a mixer whose patterns, divisors and gates a pass takes in place of its own."""

    patterns: "MixerTrace | None" = None
    divisors: "MixerTrace | None" = None
    gates: "MixerTrace | None" = None


NOTHING_HELD = Held()


@dataclass(frozen=True, eq=False)
class Lender:
    """An earlier layer whose keys and values some heads use. They read its stream, by its norm."""

    layer: int
    norm: Norm


@dataclass(frozen=True, eq=False)
class Gate:
    """Each head's mixed values are normed, and multiplied by the sigmoid or the SiLU of its port G."""

    linear: Linear
    silu: bool = False
    norm: Norm = NO_NORM

    def opening(self, z: Tensor) -> Tensor:
        return functional.silu(z) if self.silu else torch.sigmoid(z)


class GateTrace(NamedTuple):
    read: Float[Tensor, "*#batch pos head r"]
    ungated: Float[Tensor, "*#batch pos head r"]
    norm: FrozenNorm


@dataclass(frozen=True, eq=False)
class PortTrace:
    """What follows a port's matrix: a norm, and then perhaps a clamp, whose input is `unclamped`."""

    norm: FrozenNorm
    unclamped: Float[Tensor, "*rows wide"] | None = None
    clamp: Scale | None = None  # the share of each entry that the clamp leaves

    @property
    def held(self) -> Map:
        return Chain(self.norm, self.clamp)


class Read(NamedTuple):
    """What the heads have at some ports, and what was done to the stream on the way."""

    heads: dict[str, Tensor]
    ports: dict[str, PortTrace]
    norm: FrozenNorm
    lent_norm: FrozenNorm | None


class Mixer(ABC):
    heads: int
    norm: Norm
    output: Linear
    out_norm: Norm
    window: int | None  # how many positions a head can read, its own included
    gate: Gate | None
    lender: Lender | None

    @property
    @abstractmethod
    def ports(self) -> dict[str, tuple[Linear, Norm]]:
        """The ways into a head, in order: each one's matrix, and the norm that follows it."""

    @property
    @abstractmethod
    def description(self) -> str: ...

    @property
    @abstractmethod
    def numbers(self) -> int:
        """How many a run keeps for one token, with what makes it linear."""

    @abstractmethod
    def mix(
        self, order: Order, reading: Reading, rewrite: Rewrite, product: Product, held: Held
    ) -> tuple[Float[Tensor, "*rows d"], "MixerTrace"]:
        """What it adds to the stream.

        `rewrite` sees each port, and the mixed values under the names "" and "O".
        """

    @property
    def head_biases(self) -> Float[Tensor, "head r"] | None:
        """What each head reads from a zero stream, and passes on."""
        return None

    @property
    def head_width(self) -> int:
        return self.output.shape[0] // self.heads

    def width_of(self, part: str) -> int:
        """Of one head's port, or of its mixed values."""
        return self.head_width

    @property
    def size(self) -> int:
        """How many weights one position passes through."""
        return self.output.size + sum(linear.size for linear, _ in self.ports.values())

    def work(self, length: int) -> int:
        """The products that one entry of the mixed values costs, in a prompt of this length."""
        return min(length, 2 * (self.window or length))

    def senders(self, layer: int) -> Units:
        return Units("head", layer, self.heads)

    def receivers(self, layer: int) -> Units:
        return Units("head", layer, self.heads, tuple(self.ports))

    def layer_read(self, layer: int, port: str) -> int:
        """The layer whose stream a port reads, if this is the mixer of `layer`."""
        return self.lender.layer if self.lender and port in tuple(LENT) else layer

    def norm_before(self, port: str) -> Norm:
        return self.lender.norm if self.lender and port in tuple(LENT) else self.norm

    def by_head(
        self, x: Float[Tensor, "*batch wide"], port: str = "V"
    ) -> Float[Tensor, "*batch head r"]:
        """What a port's matrix gives, cut into heads. Neighbouring heads may share one."""
        x = x.unflatten(-1, (-1, self.width_of(port)))
        return (
            x if x.shape[-2] == self.heads else x.repeat_interleave(self.heads // x.shape[-2], -2)
        )

    def columns_by_head(
        self, port: str, heads: list[int], dtype: torch.dtype
    ) -> Float[Tensor, "some d r"]:
        """The parts of a port's matrix that some heads read with."""
        matrix = self.ports[port][0].dense(dtype).unflatten(1, (-1, self.width_of(port)))
        return matrix.transpose(0, 1)[[head * matrix.shape[1] // self.heads for head in heads]]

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

    def read(
        self,
        order: Order,
        reading: Reading,
        ports: Iterable[str],
        product: Product = Linear.affine,
        held: Held = NOTHING_HELD,
    ) -> Read:
        _, divisors, gates = held
        normed, norm = self.norm.apply(reading.stream, divisors.norm if divisors else None)
        lent, lent_norm = normed, None
        if self.lender and reading.lent:
            kept_norm = divisors.lent_norm if divisors else None
            lent, lent_norm = self.lender.norm.apply(reading.lent.stream, kept_norm)
        found = Read({}, {}, norm, lent_norm)
        for port in ports:
            kept = (
                divisors.ports[port].norm if divisors else None,
                gates.ports[port].clamp if gates else None,
            )
            x, own, first = normed, reading.own, list(self.ports).index(port) * self.heads
            if reading.lent and port in LENT:
                x, own, first = lent, reading.lent.own, LENT.index(port) * self.heads
            heads, found.ports[port] = self.project(order, port, x, *kept, product)
            if apart := [head for head in range(self.heads) if first + head in own]:
                streams = torch.stack([own[first + head] for head in apart])
                streams, _ = self.norm_before(port).apply(
                    streams, divisors.norm_before(port) if divisors else None
                )
                each = self._project_apart(order, port, apart, streams, *kept).movedim(0, -2)
                heads = heads.expand(*each.shape[:-2], -1, -1)
                heads = heads.index_copy(-2, torch.tensor(apart, device=each.device), each)
            found.heads[port] = heads
        return found

    def project(
        self,
        order: Order,
        port: str,
        read: Tensor,
        norm: FrozenNorm | None = None,
        clamp: Scale | None = None,
        product: Product = Linear.affine,
    ) -> tuple[AtHeads, PortTrace]:
        """From the normed stream to the heads. The norm and the clamp may be another run's."""
        linear, after = self.ports[port]
        wide, frozen = after.apply(product(linear, read), norm)
        return self.by_head(wide, port), PortTrace(frozen)

    def is_only_a_matrix(self, port: str) -> bool:
        return self.ports[port][1].eps is None

    def gated(
        self, ungated: AtHeads, read: Tensor | None, held: Held = NOTHING_HELD
    ) -> tuple[Tensor, GateTrace | None]:
        """`read` is what the heads have at the port G."""
        if self.gate is None or read is None:
            return ungated, None
        divisors, gates = (run and run.gate for run in held[1:])
        normed, norm = self.gate.norm.apply(ungated, divisors.norm if divisors else None)
        opening = self.gate.opening(gates.read if gates else read)
        return normed * opening, GateTrace(read, ungated, norm)

    def _written(
        self, mixed: Tensor, rewrite: Rewrite, product: Product, held: Held
    ) -> tuple[Tensor, Tensor, FrozenNorm]:
        """What is added to the stream, the mixed values as they were rewritten, and the last norm."""
        mixed = rewrite(rewrite(mixed, ""), "O")
        output = product(self.output, mixed.flatten(-2))
        output = rewrite(output.unsqueeze(-2), UNNORMED).squeeze(-2)
        output, out_norm = self.out_norm.apply(
            output, held.divisors.out_norm if held.divisors else None
        )
        return output, mixed, out_norm

    def _project_apart(
        self,
        order: Order,
        port: str,
        heads: list[int],
        read: Float[Tensor, "some *batch pos d"],
        norm: FrozenNorm | None,
        clamp: Scale | None,
    ) -> Float[Tensor, "some *batch pos r"]:
        """Each of some heads reads a stream of its own, even where heads share keys."""
        if not self.is_only_a_matrix(port):
            every = self.project(order, port, read, norm, clamp)[0]
            return every[list(range(len(heads))), ..., heads, :]
        # With nothing after the matrix, each stream needs only its own head's columns.
        found = read.flatten(1, -2) @ self.columns_by_head(port, heads, read.dtype)
        if (bias := self.ports[port][0].bias) is not None:
            found = found + self.by_head(bias, port)[heads, None]
        return found.unflatten(1, read.shape[1:-1])


@dataclass(frozen=True, eq=False, kw_only=True)
class MixerTrace(ABC):
    """What a run leaves behind in a mixer."""

    weights: Mixer
    order: Order
    stream: Float[Tensor, "*#batch pos d"]
    norm: FrozenNorm
    lent_norm: FrozenNorm | None
    ports: dict[str, PortTrace]
    gate: GateTrace | None
    mixed: Float[Tensor, "*#batch pos head r"]
    out_norm: FrozenNorm

    @abstractmethod
    def at_port(self, port: str) -> AtHeads:
        """What the heads have at a port before the gate's, as their mixing takes it."""

    @abstractmethod
    def in_order(self, order: Order) -> Self:
        """With what the same stream would give at other positions. `mixed` stays as it is."""

    @abstractmethod
    def ungated_again(self) -> AtHeads:
        """From what the heads have at their ports alone."""

    def inner(self, part: str) -> AtHeads:
        """What the heads have at a port, or at another part before the mixed values."""
        return self.gate.read if self.gate and part == "G" else self.at_port(part)

    def mixed_again(self) -> AtHeads:
        return self.weights.gated(self.ungated_again(), self.gate and self.gate.read)[0]

    def norm_before(self, port: str) -> FrozenNorm:
        return self.lent_norm if self.lent_norm and port in tuple(LENT) else self.norm

    def from_streams(self, reading: Reading) -> Self:
        """With the streams themselves and their norms, where an edit gave each head another to read."""
        _, ports, norm, lent_norm = self.weights.read(self.order, reading, self.weights.ports)
        return replace(self, stream=reading.stream, norm=norm, lent_norm=lent_norm, ports=ports)
