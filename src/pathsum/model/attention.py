"""One layer of softmax attention: its weights, and what a run leaves behind."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.model.linear import NO_NORM, FrozenNorm, Linear, Norm, Product, clamp_gate
from pathsum.model.maps import At, Scale
from pathsum.model.mixer import (
    AtHeads,
    Blocked,
    Gate,
    Held,
    Lender,
    Mixer,
    MixerTrace,
    PortTrace,
    Reading,
    Rewrite,
)
from pathsum.model.positions import Order, QueryGrowth, Rotary, Tile
from pathsum.model.softmax import Softmax, by_rows
from pathsum.text import plural


@dataclass(frozen=True, eq=False)
class Attention(Mixer):
    """Keys and values may have fewer heads than queries; neighbouring queries then share them.

    Inside it, a hook can rewrite whole keys and the pattern "A".
    """

    query: Linear
    key: Linear
    value: Linear
    output: Linear
    heads: int
    scale: float
    norm: Norm = NO_NORM
    out_norm: Norm = NO_NORM
    # Each norms one head at a time, or all of them together, as the size of its gain says.
    query_norm: Norm = NO_NORM
    key_norm: Norm = NO_NORM
    value_norm: Norm = NO_NORM
    clamp: float | None = None  # on queries, keys and values
    rotary: Rotary | None = None
    query_growth: QueryGrowth | None = None  # never beside a query norm, whose place it takes
    window: int | None = None
    softcap: float | None = None
    slopes: tuple[float, ...] | None = None  # ALiBi
    sinks: Float[Tensor, "head"] | None = None  # a score that takes attention and gives nothing
    # Shortformer positions: added to what queries and keys read, never to the stream.
    positions: Float[Tensor, "context d"] | None = None
    # Patterns that replace the softmax, by head.
    given: tuple[tuple[int, Float[Tensor, "_ _"]], ...] = ()
    gate: Gate | None = None
    lender: Lender | None = None

    @property
    def queries_per_key(self) -> int:
        return self.query.shape[1] // self.key.shape[1]

    @property
    def description(self) -> str:
        shared = self.heads // self.queries_per_key
        sharing = f", sharing {shared} keys and values" if shared < self.heads else ""
        lent = ", with an earlier layer's keys and values" if self.lender else ""
        heads = plural(self.heads, "gated head" if self.gate else "head")
        return f"{heads} of width {self.head_width}{lent or sharing}"

    @property
    def numbers(self) -> int:
        return (7 if self.gate else 4) * self.output.shape[0]

    @property
    def position_kinds(self) -> list[str]:
        kinds = {
            "rotary": self.rotary,
            "ALiBi": self.slopes,
            "shortformer": self.positions,
            f"a window of {self.window}": self.window,
        }
        return [kind for kind, setting in kinds.items() if setting is not None]

    @cached_property
    def ports(self) -> dict[str, tuple[Linear, Norm]]:
        pairs = {
            "Q": (self.query, self.query_norm),
            "K": (self._quiet_key, self.key_norm),
            "V": (self.value, self.value_norm),
        } | ({"G": (self.gate.linear, NO_NORM)} if self.gate else {})
        return {
            port: (linear, norm.repeated_to(linear.shape[1]))
            for port, (linear, norm) in pairs.items()
        }

    @property
    def _quiet_key(self) -> Linear:
        """The key matrix without the entries of its bias that add the same to every score in a row.

        A softmax ignores them, but their rounding stays. Pythia's are ten times the size of the rest
        of a key, and in float32 they would cost its logits two digits.
        """
        shift_matters = (
            self.softcap or self.clamp or self.sinks is not None or self.key_norm.eps is not None
        )
        if self.key.bias is None or shift_matters:
            return self.key
        bias = self.key.bias.unflatten(0, (-1, self.head_width)).clone()
        bias[:, self.rotary.width if self.rotary else 0 :] = 0
        return self.key.with_bias(bias.flatten())

    def whole_keys(
        self, keys: Float[Tensor, "*batch head r"], sign: int = 1
    ) -> Float[Tensor, "*batch head r"]:
        """With all of their bias again, as an experiment that sets a key must see them.

        A negative `sign` takes it off again.
        """
        whole, kept = self.key.bias, self.ports["K"][0].bias
        return keys if whole is None or kept is None else keys + sign * self.by_head(whole - kept)

    @cached_property
    def value_bias(self) -> Float[Tensor, "wide"] | None:
        return self.value.bias if self.norm.bias is None else self.value.affine(self.norm.bias)

    @property
    def head_biases(self) -> Float[Tensor, "head r"] | None:
        if self.value_bias is None or self.gate or not self.value_norm.is_identity:
            return None
        return self.by_head(self.value_bias)

    @cached_property
    def output_bias(self) -> Float[Tensor, "d"] | None:
        """The output for a zero stream, if each row of the pattern sums to one."""
        biases = self.head_biases
        return self.output.bias if biases is None else self.output.affine(biases.flatten())

    @property
    def bias_varies(self) -> bool:
        """Whether a different share of the value bias gets through at each position."""
        varies = self.sinks is not None or bool(self.clamp) or self.head_biases is None
        return self.value_bias is not None and varies

    @cached_property
    def softmax(self) -> Softmax:
        return Softmax(self.scale, self.window, self.softcap, self.slopes, self.sinks, self.given)

    def clamped(self, x: Tensor) -> Tensor:
        return x if self.clamp is None else x.clamp(-self.clamp, self.clamp)

    def project(
        self,
        order: Order,
        port: str,
        read: Tensor,
        norm: FrozenNorm | None = None,
        clamp: Scale | None = None,
        product: Product = Linear.affine,
    ) -> tuple[AtHeads, PortTrace]:
        if port != "V" and self.positions is not None:
            read = read + order.rows_of(self.positions)
        norm = norm or _growth(self, order, port, read)
        wide, trace = finish_port(self, port, product(self.ports[port][0], read), norm, clamp)
        return self.by_head(wide), trace

    def is_only_a_matrix(self, port: str) -> bool:
        grows = port == "Q" and self.query_growth is not None
        plain = self.clamp is None and self.positions is None and not grows
        return plain and super().is_only_a_matrix(port)

    def mix(
        self, order: Order, reading: Reading, rewrite: Rewrite, product: Product, held: Held
    ) -> tuple[Float[Tensor, "*rows d"], "AttentionTrace"]:
        patterns = softmax_trace(held.patterns) if held.patterns else None
        needed = [port for port in self.ports if not (patterns and port in "QK")]
        heads, ports, norm, lent_norm = self.read(order, reading, needed, product, held)
        gates = rewrite(heads.pop("G"), "G") if self.gate else None
        values, pattern = rewrite(heads.pop("V"), "V"), None
        if patterns:
            queries, keys, mixed = patterns.queries, patterns.keys, patterns.weighted(values)
        else:
            queries, keys = (order.each(partial(_turned, self), heads[port]) for port in "QK")
            queries = rewrite(queries, "Q")
            if "K" in reading.inside:
                keys = self.whole_keys(rewrite(self.whole_keys(keys), "K"), -1)
            queries, keys, by_head = torch.broadcast_tensors(
                *(x.transpose(-3, -2) for x in (queries, keys, values))
            )
            if order.cache:
                keys = order.cache.extended((self, "K"), keys, order.columns)
                by_head = order.cache.extended((self, "V"), by_head, order.columns)
            if "A" in reading.inside:
                pattern = self.softmax.pattern(order, queries, keys, Tile(), reading.blocked)
                pattern = rewrite(pattern.transpose(-3, -2), "A").transpose(-3, -2)
                mixed = (pattern @ by_head).transpose(-3, -2)
            else:
                mix = partial(self.softmax.mix, blocked=reading.blocked)
                mixed = order.each(mix, queries, keys, by_head)
        mixed, gate = self.gated(mixed, gates, held)
        output, mixed, out_norm = self._written(mixed, rewrite, product, held)
        return output, AttentionTrace(
            weights=self,
            order=order,
            stream=reading.stream,
            norm=norm,
            lent_norm=lent_norm,
            ports=ports,
            gate=gate,
            mixed=mixed,
            out_norm=out_norm,
            queries=queries,
            keys=keys,
            values=values,
            unturned=heads if order.has_slots else {},
            blocked=reading.blocked,
            rewritten=pattern,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class AttentionTrace(MixerTrace):
    """Queries and keys are kept as they meet: after their rotary turn."""

    weights: Attention
    queries: Float[Tensor, "*#batch head pos r"]
    keys: Float[Tensor, "*#batch head src r"]
    values: Float[Tensor, "*#batch pos head r"]
    unturned: dict[str, Float[Tensor, "*#batch pos head r"]]  # only of a run that is on slots
    blocked: Sequence[Blocked] = ()
    rewritten: Float[Tensor, "*batch head pos src"] | None = None  # the pattern, by an experiment

    @property
    def pattern(self) -> Float[Tensor, "*batch head pos src"]:
        return self._tile(Tile()) if self._whole is None else self._whole

    def pattern_rows(self, at: At) -> Float[Tensor, "*prompt head dst src"]:
        """Many questions need only a row, which does not work the rest out."""
        if isinstance(at.positions, Tensor) and len(at.positions) >= self.order.length:
            return self.pattern[..., at.prompts, :, :, :][..., at.positions, :]
        return self._tile(Tile.at(at))

    def patterns(
        self, prompts: int | slice = slice(None)
    ) -> Iterator[tuple[Tile, Float[Tensor, "*prompt head dst src"]]]:
        if self._whole is not None:
            yield Tile(), self._whole[..., prompts, :, :, :]
            return
        # Each tile would copy keys that are laid out by position.
        by_head = replace(self, keys=self.keys.contiguous())
        for tile in self._tiles:
            yield tile, by_head._tile(tile._replace(prompts=prompts))

    def weighted(
        self, values: Float[Tensor, "*batch pos head r"], prompts: int | slice = slice(None)
    ) -> Float[Tensor, "*rows pos head r"]:
        """Any values, mixed by its pattern."""
        return by_rows(
            torch.einsum("...hij,...jhr->...ihr", pattern, values[..., tile.columns, :, :])
            for tile, pattern in self.patterns(prompts)
        )

    @cached_property
    def _tiles(self) -> list[Tile]:
        return self.order.tiles(slice(None), self.weights.window, self.keys.device)

    @cached_property
    def _whole(self) -> Float[Tensor, "*batch head pos src"] | None:
        small = len(self._tiles) == 1 and self.rewritten is None
        return self._tile(Tile()) if small else self.rewritten

    def _tile(self, tile: Tile) -> Float[Tensor, "*prompt head dst src"]:
        if self.rewritten is not None:
            return self.rewritten[..., tile.prompts, :, :, :][..., tile.rows, :]
        queries, keys = (x[..., tile.prompts, :, :, :] for x in (self.queries, self.keys))
        find = partial(self.weights.softmax.pattern, tile=tile, blocked=self.blocked)
        return self.order.each(find, queries, keys)

    def in_order(self, order: Order) -> "AttentionTrace":
        weights, ports, heads = self.weights, dict(self.ports), dict(self.unturned)
        if weights.positions is not None or weights.query_growth:
            read = self.norm.affine(self.stream)
            for port in heads:
                heads[port], ports[port] = weights.project(order, port, read)
        queries, keys = (_turned(weights, order, heads[port]).transpose(-3, -2) for port in "QK")
        moved = replace(self, order=order, ports=ports, queries=queries, keys=keys)
        if self.gate is None:
            return moved
        return replace(moved, gate=weights.gated(moved.ungated_again(), self.gate.read)[1])

    def ungated_again(self) -> AtHeads:
        values = self.values.transpose(-3, -2)
        return self.weights.softmax.mix(self.order, self.queries, self.keys, values)

    def at_port(self, port: str) -> AtHeads:
        return (
            self.values
            if port == "V"
            else (self.queries if port == "Q" else self.keys).transpose(-3, -2)
        )

    def inner(self, part: str) -> AtHeads:
        if part == "K":
            own = self.keys[..., -self.order.length :, :]  # Any others are from a cache.
            return self.weights.whole_keys(own.transpose(-3, -2))
        return self.pattern.transpose(-3, -2) if part == "A" else super().inner(part)


def softmax_trace(trace: MixerTrace) -> AttentionTrace:
    assert isinstance(trace, AttentionTrace)
    return trace


def finish_port(
    weights: Attention,
    port: str,
    x: Float[Tensor, "*rows wide"],
    held_norm: FrozenNorm | None = None,
    held_clamp: Scale | None = None,
) -> tuple[Tensor, PortTrace]:
    """The norm and the clamp on what comes out of a port's matrix."""
    x, norm = weights.ports[port][1].apply(x, held_norm)
    if weights.clamp is None:
        return x, PortTrace(norm)
    clamp = held_clamp or Scale(clamp_gate(x.abs(), weights.clamp))
    return clamp.forward(x), PortTrace(norm, x, clamp)


def _growth(weights: Attention, order: Order, port: str, read: Tensor) -> FrozenNorm | None:
    """Queries that grow with their position, as a norm whose divisors depend on nothing else."""
    growth = weights.query_growth
    if port != "Q" or growth is None or order.reach <= growth.period:
        return None
    divisors = 1 / order.rows_of(growth.factors(order.reach)).to(read.dtype).to(read.device)
    return FrozenNorm(NO_NORM, divisors.expand(*read.shape[:-1], 1))


def _turned(
    weights: Attention, order: Order, x: Float[Tensor, "*batch pos head r"]
) -> Float[Tensor, "*batch pos head r"]:
    if weights.rotary is None:
        return x
    return weights.rotary.turn(x.transpose(-3, -2), order).transpose(-3, -2)
