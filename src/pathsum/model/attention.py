"""One layer of softmax attention: its weights, and what a run leaves behind."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from pathsum.budget import room_to_keep
from pathsum.model.linear import NO_NORM, FrozenNorm, Linear, Norm, Product, clamp_gate
from pathsum.model.maps import At, Chain, Map, Scale
from pathsum.model.mixer import Held, Mixer, MixerTrace, Rewrite
from pathsum.model.positions import Order, QueryGrowth, Rotary
from pathsum.model.units import PORTS, UNNORMED


@dataclass(frozen=True, eq=False)
class Attention(Mixer):
    """Keys and values may have fewer heads than queries; neighbouring queries then share them.

    Inside it, a hook can rewrite whole keys, the "scores" and the pattern "A".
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

    def capped(self, scores: Tensor) -> Tensor:
        return torch.tanh(scores / self.softcap) * self.softcap if self.softcap else scores

    def clamped(self, x: Tensor) -> Tensor:
        return x if self.clamp is None else x.clamp(-self.clamp, self.clamp)

    def by_head(self, x: Float[Tensor, "*batch wide"]) -> Float[Tensor, "*batch head r"]:
        """Queries, keys or values cut into heads, with shared heads repeated."""
        x = x.unflatten(-1, (-1, self.head_width))
        return x if x.shape[-2] == self.heads else x.repeat_interleave(self.queries_per_key, -2)

    def mix(
        self,
        order: Order,
        streams: Float[Tensor, "receiver *batch pos d"],
        rewrite: Rewrite,
        product: Product,
        held: Held,
        *,
        inside: bool,
    ) -> tuple[Float[Tensor, "*rows d"], "AttentionTrace"]:
        patterns, divisors, gates = (softmax_trace(run) if run else None for run in held)
        apart = len(streams) > 1
        read, norm = self.norm.apply(
            streams if apart else streams[0], divisors.norm if divisors else None
        )
        by_port = dict(zip(PORTS, read.chunk(len(PORTS)), strict=True)) if apart else {}
        heads, ports = {}, {}
        for port in ("V",) if patterns else PORTS:
            kept = (
                divisors.ports[port].norm if divisors else None,
                gates.ports[port].clamp if gates else None,
            )
            if apart:
                heads[port] = _project_apart(self, order, port, by_port[port], *kept)
            else:
                heads[port], ports[port] = _project(self, order, port, read, *kept, product)
        values, kept_pattern = rewrite(heads.pop("V"), "V"), {}
        if patterns:
            queries, keys = patterns.queries, patterns.keys
            mixed = (patterns.pattern @ values.transpose(-3, -2)).transpose(-3, -2)
        else:
            queries, keys = (order.each(partial(_turned, self), heads[port]) for port in "QK")
            queries = rewrite(queries, "Q")
            keys = rewrite(self.whole_keys(keys) if inside else keys, "K")
            queries, keys, by_head = torch.broadcast_tensors(
                *(x.transpose(-3, -2) for x in (queries, keys, values))
            )
            if inside:
                pattern = kept_pattern["pattern"] = _rewritten(self, order, queries, keys, rewrite)
                mixed = (pattern @ by_head).transpose(-3, -2)
                keys = self.whole_keys(keys.transpose(-3, -2), -1).transpose(-3, -2)
            else:
                mixed = order.each(partial(_mix, self), queries, keys, by_head)
        mixed = rewrite(rewrite(mixed, ""), "O")
        output = product(self.output, mixed.flatten(-2))
        output = rewrite(output.unsqueeze(-2), UNNORMED).squeeze(-2)
        output, out_norm = self.out_norm.apply(output, divisors.out_norm if divisors else None)
        unturned = heads if order.slots else {}
        trace = AttentionTrace(
            self, order, streams[0], norm, ports, queries, keys, values, mixed, out_norm, unturned
        )
        trace._kept.update(kept_pattern)
        return output, trace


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
    keys: Float[Tensor, "*#batch head pos r"]
    values: Float[Tensor, "*#batch pos head r"]
    mixed: Float[Tensor, "*#batch pos head r"]
    out_norm: FrozenNorm
    unturned: dict[str, Float[Tensor, "*#batch pos head r"]]  # only of a run that is on slots
    _kept: dict[str, Tensor] = field(default_factory=dict, init=False, repr=False)

    @property
    def pattern(self) -> Float[Tensor, "*batch head pos pos"]:
        """Worked out when it is read, as many questions need only a row of it."""
        pattern = self._kept.get("pattern")
        if pattern is None:
            pattern = self.order.each(partial(find_pattern, self.weights), self.queries, self.keys)
            if room_to_keep(pattern.nbytes, pattern.device):
                self._kept["pattern"] = pattern
        return pattern

    def pattern_rows(self, at: At) -> Float[Tensor, "*prompt head dst src"]:
        if at.every_position or "pattern" in self._kept:
            return self.pattern[..., at.prompts, :, :, :][..., at.positions, :]
        queries, keys = (x[..., at.prompts, :, :, :] for x in (self.queries, self.keys))
        return self.order.each(
            partial(find_pattern, self.weights, rows=at.positions), queries, keys
        )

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
        trace = replace(self, stream=stream, norm=norm, ports=ports)
        trace._kept.update(self._kept)
        return trace

    def mixed_again(self) -> Float[Tensor, "*batch pos head r"]:
        """From its queries, keys and values alone."""
        return _mix(
            self.weights, self.order, self.queries, self.keys, self.values.transpose(-3, -2)
        )

    def inner(self, part: str) -> Float[Tensor, "*batch pos head n"]:
        if part == "V":
            return self.values
        if part == "K":
            return self.weights.whole_keys(self.keys.transpose(-3, -2))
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
    read: Tensor,
    norm: FrozenNorm | None,
    clamp: Scale | None,
) -> Float[Tensor, "*batch pos head r"]:
    """Each head reads a stream of its own, along the first axis, even where heads share keys."""
    linear, after = weights.ports[port]
    normed = after.eps is not None or _growth(weights, order, port, read) is not None
    if normed or weights.clamp is not None or weights.positions is not None:
        return _project(weights, order, port, read, norm, clamp)[0].diagonal(dim1=0, dim2=-2).mT
    # With nothing after the matrix, each stream needs only its own head's columns.
    own = weights.by_head(linear.dense(read.dtype)).transpose(0, 1)
    heads = (read.flatten(1, -2) @ own).transpose(0, 1).unflatten(0, read.shape[1:-1])
    return heads if linear.bias is None else heads + weights.by_head(linear.bias)


def _turned(
    weights: Attention, order: Order, x: Float[Tensor, "*batch pos head r"]
) -> Float[Tensor, "*batch pos head r"]:
    if weights.rotary is None:
        return x
    return weights.rotary.turn(x.transpose(-3, -2), order).transpose(-3, -2)


def _rewritten(
    weights: Attention,
    order: Order,
    queries: Float[Tensor, "*batch head pos r"],
    keys: Float[Tensor, "*batch head pos r"],
    rewrite: Rewrite,
) -> Float[Tensor, "*rows head pos pos"]:
    """The pattern, when a hook may change it or its scores."""
    scores = raw_scores(weights, queries, keys, slice(None))
    pattern = _softmax(weights, order, scores, slice(None), rewrite).transpose(-3, -2)
    # A row with every source blocked reads nothing.
    return rewrite(pattern.nan_to_num(0), "A").transpose(-3, -2)


def _mix(
    weights: Attention,
    order: Order,
    queries: Float[Tensor, "*batch head pos r"],
    keys: Float[Tensor, "*batch head pos r"],
    by_head: Float[Tensor, "*batch head pos r"],
) -> Float[Tensor, "*rows pos head r"]:
    """The values, weighted by attention. A plain softmax needs no pattern to be built."""
    windowed = weights.window is not None and weights.window < queries.shape[-2]
    other_scores = weights.softcap or weights.slopes or weights.given or weights.sinks is not None
    if windowed or other_scores:
        return (find_pattern(weights, order, queries, keys) @ by_head).transpose(-3, -2)
    # The fused kernel takes exactly four axes.
    q, k, v = (x.reshape(-1, *x.shape[-3:]) for x in (queries, keys, by_head))
    seen = order.distances(slice(None), q.device) >= 0 if order.forks else None
    mixed = functional.scaled_dot_product_attention(
        q, k, v, seen, is_causal=seen is None, scale=weights.scale
    )
    return mixed.view(by_head.shape).transpose(-3, -2)


def raw_scores(
    weights: Attention,
    queries: Float[Tensor, "*batch head pos r"],
    keys: Float[Tensor, "*batch head pos r"],
    rows: slice | Tensor,
) -> Float[Tensor, "*batch head dst pos"]:
    return (queries[..., rows, :] * weights.scale) @ keys.mT


def softmax_inputs(
    weights: Attention,
    order: Order,
    scores: Float[Tensor, "*batch head dst pos"],
    rows: slice | Tensor,
) -> Float[Tensor, "*batch head dst _"]:
    """Raw scores, which may be overwritten, after the softcap, ALiBi and the mask. A sink comes last."""
    # In place where it can be: at long prompts, touching fresh memory costs more than the softmax.
    back = order.distances(rows, scores.device)
    scores = weights.capped(scores)
    if weights.slopes:
        scores -= scores.new_tensor(weights.slopes)[:, None, None] * back
    hidden = (back < 0) | (back >= (weights.window or order.length))
    scores += scores.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
    if weights.sinks is None:
        return scores
    return torch.cat([scores, weights.sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)


def given_rows(
    given: Float[Tensor, "_ _"], order: Order, rows: slice | Tensor
) -> Float[Tensor, "dst pos"]:
    """Some rows of a pattern that replaces the softmax."""
    return given[order.index][:, order.index][rows] * (order.distances(rows, given.device) >= 0)


def find_pattern(
    weights: Attention,
    order: Order,
    queries: Float[Tensor, "*batch head pos r"],
    keys: Float[Tensor, "*batch head pos r"],
    rows: slice | Tensor = slice(None),
) -> Float[Tensor, "*batch head dst pos"]:
    return _softmax(weights, order, raw_scores(weights, queries, keys, rows), rows)


def _softmax(
    weights: Attention,
    order: Order,
    scores: Tensor,
    rows: slice | Tensor,
    rewrite: Rewrite | None = None,
) -> Tensor:
    length, scores = scores.shape[-1], softmax_inputs(weights, order, scores, rows)
    if rewrite:
        sources = rewrite(scores[..., :length].transpose(-3, -2), "scores").transpose(-3, -2)
        sink = scores[..., length:].expand(*sources.shape[:-1], -1)
        scores = torch.cat([sources, sink], -1)
    if scores.requires_grad:
        pattern = scores.softmax(-1).clone()
    else:
        pattern = torch.softmax(scores, -1, out=scores)
    for head, given in weights.given:
        pattern[..., head, :, :] = given_rows(given, order, rows)
    return pattern[..., :length]
