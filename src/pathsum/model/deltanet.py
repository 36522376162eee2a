"""One layer of Gated DeltaNet (Yang et al., 2024): its weights, and what a run leaves behind.

Each head keeps a memory S, a matrix from keys to values. At each token it lets the memory decay by α,
moves what it holds for the key k towards the value v by a write strength β, and reads it with q:

    P = α S[t-1]        u = β (v - P' k)        S[t] = P + k u'        o = S[t]' q

A port is what a head takes from the stream at one position. Queries, keys and values then pass a short
convolution over positions and a SiLU, and the first two are normed.

Tokens are taken a chunk at a time, so time and memory grow in step with the prompt.
Axes: step (the place of a token along a line), k and r (the widths of a key and a value).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from pathsum.model.linear import NO_NORM, Linear, Norm, Product
from pathsum.model.lines import Line, last_real_tokens, lines_of
from pathsum.model.mixer import (
    NOTHING_HELD,
    AtHeads,
    Gate,
    Held,
    Mixer,
    MixerTrace,
    Reading,
    Rewrite,
)
from pathsum.model.positions import NextToken, Order
from pathsum.model.units import PORTS, QKV
from pathsum.text import plural

CHUNK = 128
SCANNED = PORTS[:5]  # The gate acts after the scan.

ByStep = Float[Tensor, "*batch head step n"]


class Chunk:
    """Some tokens in a row. With their keys, strengths and decays fixed, it is linear in β v.

    A memory of None stands for zeros, and so does a covector on one.
    """

    def __init__(
        self, queries: Tensor, keys: Tensor, strengths: Tensor, log_decays: Tensor
    ) -> None:
        self.queries, self.keys, self.strengths = queries, keys, strengths
        spans = log_decays.expand(*log_decays.shape[:-1], keys.shape[-2]).tril(-1).cumsum(-2)
        # How much is left at each token: of what an earlier one wrote, and of the memory that came in.
        self.between: Float[Tensor, "*batch head step step"] = _decayed(spans).tril()
        self.kept: Float[Tensor, "*batch head step 1"] = _decayed(log_decays.cumsum(-2))

    @cached_property
    def overlaps(self) -> Float[Tensor, "*batch head step step"]:
        return self.keys @ self.keys.mT

    @cached_property
    def solver(self) -> Float[Tensor, "*batch head step step"]:
        """Each write erases part of those before it. The decays factor out of that system."""
        erasing = self.strengths * self.overlaps
        identity = torch.eye(erasing.shape[-1], dtype=erasing.dtype, device=erasing.device)
        inverse = torch.linalg.solve_triangular(erasing, identity, upper=False, unitriangular=True)
        return inverse * self.between

    @cached_property
    def seen(self) -> Float[Tensor, "*batch head step step"]:
        return (self.queries @ self.keys.mT) * self.between

    @property
    def left(self) -> Float[Tensor, "*batch head step 1"]:
        """Of each token's write, at the end."""
        return self.between[..., -1, :, None]

    def forward(self, offered: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        """From β v, to what each token writes and what it reads."""
        if memory is None:
            written = self.solver @ offered
            return written, self.seen @ written
        written = self.solver @ (offered - (self.strengths * self.kept * self.keys) @ memory)
        return written, self.seen @ written + (self.kept * self.queries) @ memory

    def after(self, written: Tensor, memory: Tensor | None) -> Float[Tensor, "*batch head k r"]:
        added = (self.left * self.keys).mT @ written
        return added if memory is None else torch.addcmul(added, self.kept[..., -1:, :], memory)

    def transpose(self, g: Tensor, on_memory: Tensor | None) -> Tensor:
        """From covectors on what is read and on the memory after, to those on β v."""
        on_written = self.seen.mT @ g
        if on_memory is not None:
            on_written += (self.left * self.keys) @ on_memory
        return self.solver.mT @ on_written

    def before(self, g: Tensor, on_offered: Tensor, on_memory: Tensor | None) -> Tensor:
        """The covector on the memory that came in."""
        found = (self.kept * self.queries).mT @ g
        found -= (self.strengths * self.kept * self.keys).mT @ on_offered
        return found if on_memory is None else found.addcmul_(self.kept[..., -1:, :], on_memory)


def _decayed(logarithms: Tensor) -> Tensor:
    """What is far below rounding is made zero, as subnormal numbers slow a CPU down many times."""
    least = 2 * math.log(torch.finfo(logarithms.dtype).eps)
    return logarithms.clamp(min=least).exp() * (logarithms > least)


def chunks_of(length: int) -> list[slice]:
    return [slice(start, start + CHUNK) for start in range(0, length, CHUNK)]


class Scan(NamedTuple):
    """One pass along a line. `inputs` are those of each port's nonlinearity, after any convolution."""

    inputs: tuple[Tensor, ...]
    queries: Float[Tensor, "*#batch head step k"]
    keys: Float[Tensor, "*#batch head step k"]
    values: Float[Tensor, "*#batch head step r"]
    strengths: Float[Tensor, "*#batch head step 1"]
    log_decays: Float[Tensor, "*#batch head step 1"]
    written: Float[Tensor, "*#batch head step r"]
    memories: tuple[Tensor, ...]  # after each chunk that another follows

    def chunk(self, steps: slice) -> Chunk:
        parts = self.queries, self.keys, self.strengths, self.log_decays
        return Chunk(*(x[..., steps, :] for x in parts))

    def each(self, function: Callable[..., Tensor], *others: "Scan") -> "Scan":
        """With a function of each of its tensors, and of the same one in other scans."""
        inputs, *tensors, memories = zip(self, *others, strict=True)
        found = (function(*same) for same in tensors)
        return Scan._make([tuple(map(function, *inputs)), *found, tuple(map(function, *memories))])


class _Before(NamedTuple):
    """All that a head keeps of earlier tokens: the last few at each convolved port, and its memory."""

    recent: Sequence[Tensor]
    memory: Tensor


@dataclass(frozen=True, eq=False)
class DeltaNet(Mixer):
    """Queries and keys may have fewer heads than values; neighbouring heads then share them."""

    query: Linear
    key: Linear
    value: Linear
    write: Linear
    decay: Linear
    output: Linear
    heads: int
    # For each channel, the weight on the token itself, on the one before it, and so on.
    query_taps: tuple[Float[Tensor, "_"], ...]
    key_taps: tuple[Float[Tensor, "_"], ...]
    value_taps: tuple[Float[Tensor, "_"], ...]
    query_norm: Norm
    key_norm: Norm
    log_rates: Float[Tensor, "head"]  # log α is minus the rate, times the softplus of the port D
    key_width: int
    gate: Gate
    norm: Norm = NO_NORM
    out_norm: Norm = NO_NORM

    window = None
    lender = None

    @cached_property
    def ports(self) -> dict[str, tuple[Linear, Norm]]:
        matrices = self.query, self.key, self.value, self.write, self.decay, self.gate.linear
        return {port: (linear, NO_NORM) for port, linear in zip(PORTS, matrices, strict=True)}

    @property
    def description(self) -> str:
        heads = plural(self.heads, "Gated DeltaNet head")
        return f"{heads} with a memory of {self.key_width} by {self.head_width}"

    @property
    def numbers(self) -> int:
        return 18 * self.heads * max(self.key_width, self.head_width)

    def work(self, length: int) -> int:
        return 4 * min(length, CHUNK) + 3 * self.key_width * (length > CHUNK)

    def width_of(self, part: str) -> int:
        return {"Q": self.key_width, "K": self.key_width, "W": 1, "D": 1}.get(part, self.head_width)

    @cached_property
    def rates(self) -> Float[Tensor, "head 1 1"]:
        return self.log_rates.exp()[:, None, None]

    @cached_property
    def taps(self) -> dict[str, Float[Tensor, "tap head 1 n"]]:
        each = zip(QKV, (self.query_taps, self.key_taps, self.value_taps), strict=True)
        return {port: self.by_head(torch.stack(taps), port).unsqueeze(-2) for port, taps in each}

    def convolved(self, x: ByStep, port: str, *, back: bool = False) -> ByStep:
        """`back` gives the transpose. The result is laid out in the order of its axes."""
        own, *earlier = self.taps[port]
        x = x.contiguous()
        found = x * own
        for lag, tap in enumerate(earlier, 1):
            later, sooner = slice(lag, None), slice(-lag)
            to, source = (sooner, later) if back else (later, sooner)
            found[..., to, :].addcmul_(x[..., source, :], tap)
        return found

    def mix(
        self, order: Order, reading: Reading, rewrite: Rewrite, product: Product, held: Held
    ) -> tuple[Float[Tensor, "*rows d"], "DeltaNetTrace"]:
        read, ports, norm, _ = self.read(order, reading, self.ports, product, held)
        read = {port: rewrite(x, port) for port, x in read.items()}
        gates = read.pop("G")
        ungated, scans = self.scanned(order, list(read.values()), held)
        mixed, gate = self.gated(ungated, gates, held)
        output, mixed, out_norm = self._written(mixed, rewrite, product, held)
        return output, DeltaNetTrace(
            weights=self,
            order=order,
            stream=reading.stream,
            norm=norm,
            lent_norm=None,
            ports=ports,
            gate=gate,
            mixed=mixed,
            out_norm=out_norm,
            read=read,
            scans=scans,
        )

    def scanned(
        self, order: Order, read: Sequence[Tensor], held: Held = NOTHING_HELD
    ) -> tuple[Tensor, list[Scan]]:
        """What the heads read from their memories, and the scan along each line of the order."""
        if order.sides:
            return order.each(lambda side, *own: self.scanned(side, own)[0], *read), []
        if isinstance(order, NextToken):
            before = order.cache.states[self, order.number - 1]
            ungated, order.cache.states[self, order.number] = self._going_on(read, before)
            order.cache.states.pop((self, order.number - 2), None)
            return ungated, []
        if order.cache:
            line = last_real_tokens(order.cache)
            _, order.cache.states[self, 0] = self._going_on(list(map(line.take_own, read)), None)
        found, scans = [], []
        for number, line in enumerate(lines_of(order, read[0].device)):
            patterns, gates = (
                deltanet_trace(run).scans[number] if run else None for run in held[::2]
            )
            inputs = self.inputs_of([line.take(x).transpose(-3, -2) for x in read])
            along, scan, _ = self._scan(inputs, None, patterns, gates)
            found.append(line.put_own(along.transpose(-3, -2)))
            scans.append(scan)
        return sum(found[1:], found[0]), scans

    def inputs_of(self, read: Sequence[Tensor], *, back: bool = False) -> list[Tensor]:
        """From what is at each port to the input of its nonlinearity."""
        return [*map(partial(self.convolved, back=back), read, QKV), *read[len(QKV) :]]

    def _scan(
        self,
        inputs: Sequence[Tensor],
        memory: Tensor | None,
        patterns: Scan | None = None,
        gates: Scan | None = None,
    ) -> tuple[Tensor, Scan, Callable[[], Tensor]]:
        """What is read, the scan, and the memory after it, which only a cache needs."""
        q, k, v, write, decay = inputs
        values = v * gates.inputs[2].sigmoid() if gates else functional.silu(v)
        scan = patterns or Scan(
            tuple(inputs),
            self.query_norm.apply(functional.silu(q))[0],
            self.key_norm.apply(functional.silu(k))[0],
            values,
            write.sigmoid(),
            -self.rates * functional.softplus(decay),
            values,
            (),
        )
        offered, written, read, memories = scan.strengths * values, [], [], []
        for steps in chunks_of(v.shape[-2]):
            chunk = scan.chunk(steps)
            own, seen = chunk.forward(offered[..., steps, :], memory)
            written.append(own)
            read.append(seen)
            if steps.stop < v.shape[-2]:
                memories.append(memory := chunk.after(own, memory))
        scan = scan._replace(written=torch.cat(written, -2), memories=tuple(memories))
        return torch.cat(read, -2), scan, lambda: chunk.after(own, memory)

    def _going_on(self, read: Sequence[Tensor], before: _Before | None) -> tuple[Tensor, _Before]:
        """A scan that starts from a cache, and what it leaves there."""
        by_step, lags = [x.transpose(-3, -2) for x in read], len(self.value_taps) - 1
        steps, recent = by_step[0].shape[-2], []
        for number, x in enumerate(by_step[: len(QKV)]):
            earlier = (
                before.recent[number] if before else x.new_zeros(*x.shape[:-2], lags, x.shape[-1])
            )
            by_step[number] = torch.cat([earlier, x], -2)
            recent.append(by_step[number][..., steps:, :].clone())
        inputs = [x[..., -steps:, :] for x in self.inputs_of(by_step)]
        along, _, memory = self._scan(inputs, before and before.memory)
        return along.transpose(-3, -2), _Before(recent, memory())


@dataclass(frozen=True, eq=False, kw_only=True)
class DeltaNetTrace(MixerTrace):
    """Two runs whose tokens are in different orders have no `scans`, until they are put in one."""

    weights: DeltaNet
    read: dict[str, Float[Tensor, "*#batch pos head _"]]
    scans: list[Scan]

    @property
    def lines(self) -> list[Line]:
        return lines_of(self.order, self.stream.device)

    def at_port(self, port: str) -> AtHeads:
        return self.read[port]

    def in_order(self, order: Order) -> "DeltaNetTrace":
        ungated, scans = self.weights.scanned(order, list(self.read.values()))
        _, gate = self.weights.gated(ungated, self.inner("G"))
        return replace(self, order=order, scans=scans, gate=gate)

    def ungated_again(self) -> AtHeads:
        assert self.gate is not None
        return self.gate.ungated


def deltanet_trace(trace: MixerTrace) -> DeltaNetTrace:
    assert isinstance(trace, DeltaNetTrace)
    return trace
