"""One layer of softmax attention: its weights, and what a run leaves behind."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.model.linear import NO_NORM, FrozenNorm, Linear, Norm, Product, clamp_gate
from pathsum.model.maps import At, Chain, Map, Scale
from pathsum.model.mixer import Blocked, Held, Mixer, MixerTrace, Reading, Rewrite
from pathsum.model.positions import Order, QueryGrowth, Rotary, Tile
from pathsum.model.softmax import Softmax, by_rows
from pathsum.model.units import PORTS, UNNORMED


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

    @property
    def queries_per_key(self) -> int:
        return self.query.shape[1] // self.key.shape[1]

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
        pairs = (
            (self.query, self.query_norm),
            (self._quiet_key, self.key_norm),
            (self.value, NO_NORM),
        )
        return {
            port: (linear, norm.repeated_to(linear.shape[1]))
            for port, (linear, norm) in zip(PORTS, pairs, strict=True)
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
        return None if self.value_bias is None else self.by_head(self.value_bias)

    @cached_property
    def output_bias(self) -> Float[Tensor, "d"] | None:
        """The output for a zero stream, if each row of the pattern sums to one."""
        biases = self.head_biases
        return self.output.bias if biases is None else self.output.affine(biases.flatten())

    @property
    def bias_varies(self) -> bool:
        """A sink or a clamp lets a different share of the value bias through at each position."""
        return self.value_bias is not None and (self.sinks is not None or bool(self.clamp))

    @cached_property
    def softmax(self) -> Softmax:
        return Softmax(self.scale, self.window, self.softcap, self.slopes, self.sinks, self.given)

    def clamped(self, x: Tensor) -> Tensor:
        return x if self.clamp is None else x.clamp(-self.clamp, self.clamp)

    def by_head(self, x: Float[Tensor, "*batch wide"]) -> Float[Tensor, "*batch head r"]:
        """Queries, keys or values cut into heads, with shared heads repeated."""
        x = x.unflatten(-1, (-1, self.head_width))
        return x if x.shape[-2] == self.heads else x.repeat_interleave(self.queries_per_key, -2)

    def columns_by_head(
        self, port: str, heads: list[int], dtype: torch.dtype
    ) -> Float[Tensor, "some d r"]:
        """The parts of a port's matrix that some heads read with."""
        shared = 1 if port == "Q" else self.queries_per_key
        matrix = self.ports[port][0].dense(dtype).unflatten(1, (-1, self.head_width))
        return matrix.transpose(0, 1)[[head // shared for head in heads]]

    def mix(
        self, order: Order, reading: Reading, rewrite: Rewrite, product: Product, held: Held
    ) -> tuple[Float[Tensor, "*rows d"], "AttentionTrace"]:
        patterns, divisors, gates = (softmax_trace(run) if run else None for run in held)
        held_norm = divisors.norm if divisors else None
        read, norm = self.norm.apply(reading.stream, held_norm)
        heads, ports = {}, {}
        for port in ("V",) if patterns else PORTS:
            kept = (
                divisors.ports[port].norm if divisors else None,
                gates.ports[port].clamp if gates else None,
            )
            heads[port], ports[port] = _project(self, order, port, read, *kept, product)
            first = PORTS.index(port) * self.heads
            if apart := [head for head in range(self.heads) if first + head in reading.own]:
                streams = torch.stack([reading.own[first + head] for head in apart])
                streams, _ = self.norm.apply(streams, held_norm)
                own = _project_apart(self, order, port, apart, streams, *kept).movedim(0, -2)
                numbers = torch.tensor(apart, device=own.device)
                heads[port] = heads[port].index_copy(-2, numbers, own)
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
        mixed = rewrite(rewrite(mixed, ""), "O")
        output = product(self.output, mixed.flatten(-2))
        output = rewrite(output.unsqueeze(-2), UNNORMED).squeeze(-2)
        output, out_norm = self.out_norm.apply(output, divisors.out_norm if divisors else None)
        unturned = heads if order.has_slots else {}
        parts = norm, ports, queries, keys, values, mixed, out_norm, unturned
        return output, AttentionTrace(self, order, reading.stream, *parts, reading.blocked, pattern)


@dataclass(frozen=True, eq=False)
class PortTrace:
    """What follows a port's matrix: a norm, and then perhaps a clamp, whose input is `unclamped`."""

    norm: FrozenNorm
    unclamped: Float[Tensor, "*rows wide"] | None = None
    clamp: Scale | None = None  # the share of each entry that the clamp leaves

    @property
    def held(self) -> Map:
        return Chain(self.norm, self.clamp)


@dataclass(frozen=True, eq=False)
class AttentionTrace(MixerTrace):
    """Queries and keys are kept as they meet: after their rotary turn."""

    weights: Attention
    order: Order
    stream: Float[Tensor, "*#batch pos d"]
    norm: FrozenNorm
    ports: dict[str, PortTrace]
    queries: Float[Tensor, "*#batch head pos r"]
    keys: Float[Tensor, "*#batch head src r"]
    values: Float[Tensor, "*#batch pos head r"]
    mixed: Float[Tensor, "*#batch pos head r"]
    out_norm: FrozenNorm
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
        """With the queries and keys that the same stream would give at other positions."""
        weights, ports, heads = self.weights, dict(self.ports), dict(self.unturned)
        if weights.positions is not None or weights.query_growth:
            read = self.norm.affine(self.stream)
            for port in heads:
                heads[port], ports[port] = _project(weights, order, port, read, None, None)
        queries, keys = (_turned(weights, order, heads[port]).transpose(-3, -2) for port in "QK")
        return replace(self, order=order, ports=ports, queries=queries, keys=keys)

    def from_stream(self, stream: Float[Tensor, "prompt pos d"]) -> "AttentionTrace":
        """With the stream itself and its norms, where an edit gave each head another to read."""
        read, norm = self.weights.norm.apply(stream)
        ports = {p: _project(self.weights, self.order, p, read, None, None)[1] for p in PORTS}
        return replace(self, stream=stream, norm=norm, ports=ports)

    def mixed_again(self) -> Float[Tensor, "*batch pos head r"]:
        """From its queries, keys and values alone."""
        values = self.values.transpose(-3, -2)
        return self.weights.softmax.mix(self.order, self.queries, self.keys, values)

    def inner(self, part: str) -> Float[Tensor, "*batch pos head n"]:
        if part == "V":
            return self.values
        if part == "K":
            own = self.keys[..., -self.order.length :, :]  # Any others are from a cache.
            return self.weights.whole_keys(own.transpose(-3, -2))
        return (self.pattern if part == "A" else self.queries).transpose(-3, -2)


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


def _project(
    weights: Attention,
    order: Order,
    port: str,
    read: Tensor,
    norm: FrozenNorm | None,
    clamp: Scale | None,
    product: Product = Linear.affine,
) -> tuple[Float[Tensor, "*batch pos head r"], PortTrace]:
    if port != "V" and weights.positions is not None:
        read = read + order.rows_of(weights.positions)
    norm = norm or _growth(weights, order, port, read)
    wide, trace = finish_port(weights, port, product(weights.ports[port][0], read), norm, clamp)
    return weights.by_head(wide), trace


def _growth(weights: Attention, order: Order, port: str, read: Tensor) -> FrozenNorm | None:
    """Queries that grow with their position, as a norm whose divisors depend on nothing else."""
    growth = weights.query_growth
    if port != "Q" or growth is None or order.reach <= growth.period:
        return None
    divisors = 1 / order.rows_of(growth.factors(order.reach)).to(read.dtype).to(read.device)
    return FrozenNorm(NO_NORM, divisors.expand(*read.shape[:-1], 1))


def _project_apart(
    weights: Attention,
    order: Order,
    port: str,
    heads: list[int],
    read: Float[Tensor, "some *batch pos d"],
    norm: FrozenNorm | None,
    clamp: Scale | None,
) -> Float[Tensor, "some *batch pos r"]:
    """Each of some heads reads a stream of its own, even where heads share keys."""
    linear, after = weights.ports[port]
    normed = after.eps is not None or _growth(weights, order, port, read) is not None
    if normed or weights.clamp is not None or weights.positions is not None:
        every = _project(weights, order, port, read, norm, clamp)[0]
        return every[list(range(len(heads))), ..., heads, :]
    # With nothing after the matrix, each stream needs only its own head's columns.
    own = weights.columns_by_head(port, heads, read.dtype)
    found = read.flatten(1, -2) @ own
    if linear.bias is not None:
        found = found + weights.by_head(linear.bias)[heads, None]
    return found.unflatten(1, read.shape[1:-1])


def _turned(
    weights: Attention, order: Order, x: Float[Tensor, "*batch pos head r"]
) -> Float[Tensor, "*batch pos head r"]:
    if weights.rotary is None:
        return x
    return weights.rotary.turn(x.transpose(-3, -2), order).transpose(-3, -2)
