"""Gated DeltaNet made linear: with all but its values held, or by its secant between two runs.

With bars for means over the two runs, the product rule on each line of `model/deltanet.py` gives

    ΔP = ᾱ ΔS[t-1] + Δα S̄[t-1]              the port D
    Δe = Δv - P̄' Δk - ΔP' k̄                 the ports V and K, where e = v - P' k
    Δu = β̄ Δe + Δβ ē                         the port W
    ΔS[t] = ΔP + k̄ Δu' + Δk ū'               the port K again
    Δo = ΔS[t]' q̄ + S̄[t]' Δq                 the port Q

So ΔS is the memory of a head with the mean keys, strengths and decays, and each port adds to it.
DeltaTrace has an exact secant for this layer too, with another convention for products.

The convolution comes first, and has a weight for each channel. So even a frozen head has no one weight
for a pair of positions, and the sum of v v' that proves a search has no recursion here.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property, partial, reduce
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from pathsum.linear.branches import Inner, Mixed, Mixing, Pulled, SecondMoments
from pathsum.linear.gates import is_one_covector
from pathsum.linear.secants import (
    SecantNorm,
    change,
    logarithmic_mean,
    mean,
    secant,
    sigmoid_secant,
)
from pathsum.model.deltanet import CHUNK, SCANNED, Chunk, DeltaNet, DeltaNetTrace, Scan, chunks_of
from pathsum.model.lines import Line
from pathsum.model.maps import At, Chain, Map, Scale

ByPort = Float[Tensor, "port *batch head step _"]


class _AlongLine(ABC):
    """The map along one line of tokens, from its step `first`, before which nothing is read."""

    def __init__(self, weights: DeltaNet, scan: Scan, first: int) -> None:
        self.weights, self.scan, self.first = weights, scan, first
        self.steps = chunks_of(scan.keys.shape[-2] - first)

    @abstractmethod
    def forward(self, x: ByPort) -> ByPort: ...

    @abstractmethod
    def transpose(self, g: ByPort) -> Sequence[Tensor]:
        """If all ports have the same covector, it may be given once."""


class _Held(_AlongLine):
    @cached_property
    def chunks(self) -> list[Chunk]:
        return list(map(self.scan.chunk, self.steps))

    @cached_property
    def slopes(self) -> Tensor:
        return self.scan.strengths * self.scan.inputs[2].sigmoid()

    def forward(self, x: ByPort) -> ByPort:
        offered, memory, found = self.weights.convolved(x, "V") * self.slopes, None, []
        for steps, chunk in zip(self.steps, self.chunks, strict=True):
            written, read = chunk.forward(offered[..., steps, :], memory)
            memory = None if chunk is self.chunks[-1] else chunk.after(written, memory)
            found.append(read)
        return torch.cat(found, -2)

    def transpose(self, g: ByPort) -> Sequence[Tensor]:
        on_memory, found = None, []
        for steps, chunk in zip(self.steps[::-1], self.chunks[::-1], strict=True):
            found.append(chunk.transpose(g[0, ..., steps, :], on_memory))
            if steps.start:
                on_memory = chunk.before(g[0, ..., steps, :], found[-1], on_memory)
        return [self.weights.convolved(torch.cat(found[::-1], -2) * self.slopes, "V", back=True)]


class _Run:
    """One run's memory within a chunk: what came in, and what each token wrote under which key."""

    def __init__(self, scan: Scan, start: int) -> None:
        steps = slice(start, start + CHUNK)
        self.chunk, self.written = scan.chunk(steps), scan.written[..., steps, :]
        self.memory = scan.memories[start // CHUNK - 1] if start else None
        self.values = scan.values[..., steps, :]

    def recall(self, x: Tensor, kept: Tensor, between: Tensor) -> Tensor:
        """What it gives for some keys, with these weights on the memory and on the writes."""
        found = ((x @ self.chunk.keys.mT) * between) @ self.written
        return found if self.memory is None else found + (kept * x) @ self.memory

    def against(self, g: Tensor) -> "_Against":
        return _Against(
            self, g @ self.written.mT, None if self.memory is None else g @ self.memory.mT
        )

    @cached_property
    def earlier(self) -> Tensor:
        """What is left of the writes before each token's own."""
        return self.chunk.between.tril(-1)

    @cached_property
    def before_decay(self) -> tuple[Tensor, Tensor]:
        """The chunk's `kept` and `between` of one token sooner, before its own decay."""
        kept = functional.pad(self.chunk.kept[..., :-1, :], (0, 0, 1, 0), value=1)
        return kept, functional.pad(self.chunk.between[..., :-1, :], (0, 0, 1, 0))


class _Against(NamedTuple):
    """Covectors on what is recalled, times each of a run's writes and times its memory."""

    run: _Run
    writes: Tensor
    memory: Tensor | None

    def on_keys(self, port: int, rows: slice, between: Tensor) -> Tensor:
        """The transpose of `recall`."""
        chunk = self.run.chunk
        found = (self.writes[port][..., rows, :] * between) @ chunk.keys
        return (
            found
            if self.memory is None
            else found.addcmul_(chunk.kept, self.memory[port][..., rows, :])
        )


class _SecantChunk:
    """The changes that a chunk is given are in the queries, keys, values, strengths and decays."""

    def __init__(self, runs: Sequence[_Run], means: Chunk) -> None:
        self.runs, self.means = runs, means
        self.written = torch.lerp(runs[0].written, runs[1].written, 0.5)
        # Each token reads the memory twice: with its key before it writes, and with its query after.
        self.readers = torch.cat([means.keys, means.queries], -2)
        self.sight = torch.cat([means.between.tril(-1), means.between], -2)

    @cached_property
    def errors(self) -> Tensor:
        return _mean(
            run.values - run.recall(run.chunk.keys, run.chunk.kept, run.earlier)
            for run in self.runs
        )

    def forward(
        self, changes: Sequence[Tensor], memories: Tensor | None, *, is_last: bool
    ) -> tuple[Tensor, Tensor | None]:
        """What each port adds to what is read, and the change in the memory by each port but Q."""
        (q, k, v, write, decay), means = changes, self.means
        by_query = _mean(run.recall(q, run.chunk.kept, run.chunk.between) for run in self.runs)
        erased = _mean(run.recall(k, run.chunk.kept, run.earlier) for run in self.runs)
        key_erases, by_key = (((self.readers @ k.mT) * self.sight) @ self.written).chunk(2, -2)
        # A change in one token's decay adds that much of the whole memory, which then decays in turn.
        spread = means.between * decay.mT
        shares = {run: [spread @ each for each in run.before_decay] for run in self.runs}
        recalled = _mean(
            run.recall(self.readers, *(x.tile(2, 1) for x in shares[run])) for run in self.runs
        )
        decay_erases, by_decay = recalled.chunk(2, -2)
        beta = means.strengths
        offered = [
            -beta * (erased + key_erases),
            beta * v,
            write * self.errors,
            -beta * decay_erases,
        ]
        written, read = means.forward(torch.stack(offered), memories)
        read[0] += by_key
        read[3] += by_decay
        found = torch.cat([by_query[None], read])
        if is_last:
            return found, None
        memories = means.after(written, memories)
        memories[0] += (means.left * k).mT @ self.written
        for run, (kept, between) in shares.items():
            memories[3] += (between[..., -1, :, None] * run.chunk.keys / 2).mT @ run.written
            if run.memory is not None:
                memories[3].addcmul_(kept[..., -1:, :], run.memory, value=0.5)
        return found, memories

    def transpose(
        self, g: Tensor, on_memories: Tensor | None, *, is_first: bool
    ) -> tuple[list[Tensor], Tensor | None]:
        means, carried, size = self.means, g[-4:], g.shape[-2]
        on_offered = means.transpose(carried, on_memories)
        _, of_value, of_write, _ = on_offered.expand(4, *on_offered.shape[1:])
        # On both readings, for the ports Q, K and D. One covector serves all three.
        on_reads = torch.cat([-means.strengths * on_offered, carried], -2)
        if len(g) > 1:
            on_reads = torch.stack(
                [functional.pad(g[0], (0, 0, size, 0)), on_reads[0], on_reads[3]]
            )
        key, runs = len(on_reads) // 2, [run.against(on_reads) for run in self.runs]
        on_queries = _mean(
            each.on_keys(0, slice(size, None), each.run.chunk.between) for each in runs
        )
        on_keys = _mean(each.on_keys(key, slice(size), each.run.earlier) for each in runs)
        on_keys += (_mean(each.writes[key] for each in runs) * self.sight).mT @ self.readers
        if on_memories is not None:
            on_keys.addcmul_(means.left, self.written @ on_memories[0].mT)
        on_memory = None if on_memories is None else on_memories[-1]
        on_decays = _mean(self._on_decays(each, on_memory) for each in runs)
        on_writes = torch.linalg.vecdot(of_write, self.errors)[..., None]
        found = [on_queries, on_keys, means.strengths * of_value, on_writes, on_decays]
        return found, None if is_first else means.before(carried, on_offered, on_memories)

    def _on_decays(self, against: _Against, on_memory: Tensor | None) -> Tensor:
        run, vecdot = against.run, torch.linalg.vecdot
        keys, (kept, between) = run.chunk.keys, run.before_decay
        on_between = torch.add(*((self.readers @ keys.mT) * against.writes[-1]).chunk(2, -2))
        if on_memory is not None:
            on_between[..., -1, :] += vecdot(keys @ on_memory, run.written)
        on_spread = on_between @ between.mT
        if run.memory is not None and against.memory is not None:
            on_kept = torch.add(*vecdot(self.readers, against.memory[-1]).chunk(2, -1))
            if on_memory is not None:
                on_kept[..., -1] += vecdot(on_memory.flatten(-2), run.memory.flatten(-2))
            on_spread.addcmul_(on_kept[..., None], kept.mT)
        return (on_spread * self.means.between).sum(-2)[..., None]


def _mean(both: Iterable[Tensor]) -> Tensor:
    first, second = both
    return torch.lerp(first, second, 0.5)


class _Secant(_AlongLine):
    @cached_property
    def chunks(self) -> list[_SecantChunk]:
        scan, found = self.scan, []
        sides = [scan.each(partial(torch.select, dim=0, index=run)) for run in range(2)]
        for start in (self.first + steps.start for steps in self.steps):
            parts = scan.queries, scan.keys, scan.strengths, scan.log_decays
            *others, log_decays = (x[..., start : start + CHUNK, :] for x in parts)
            means = Chunk(*map(mean, others), log_decays.logsumexp(0) - math.log(2))  # type: ignore[call-arg]
            found.append(_SecantChunk([_Run(side, start) for side in sides], means))
        return found

    @cached_property
    def slopes(self) -> list[list[Map]]:
        """By chunk, which fits in a cache, and by port: from after any convolution to its change."""
        return list(map(self._slopes, self.steps))

    def _slopes(self, steps: slice) -> list[Map]:
        weights, found = self.weights, list[Map]()
        q, k, v, write, decay, log_decays = (
            self._own(x)[..., steps, :].contiguous()
            for x in (*self.scan.inputs, self.scan.log_decays)
        )
        for x, norm in ((q, weights.query_norm), (k, weights.key_norm)):
            frozen = norm.freeze(activated := functional.silu(x))
            assert frozen.divisor is not None
            found.append(
                Chain(
                    Scale(secant(functional.silu, x)), SecantNorm(norm, activated, frozen.divisor)
                )
            )
        on_logarithm = -weights.rates * secant(functional.softplus, decay)
        decays = logarithmic_mean(log_decays) * on_logarithm
        return [*found, *map(Scale, (secant(functional.silu, v), sigmoid_secant(write), decays))]

    def forward(self, x: ByPort) -> ByPort:
        read = [
            own[..., : self.weights.width_of(port)] for port, own in zip(SCANNED, x, strict=True)
        ]
        read = self.weights.inputs_of(read)
        return self._scanned(
            [slope.forward(own[..., steps, :]) for slope, own in zip(slopes, read, strict=True)]
            for steps, slopes in zip(self.steps, self.slopes, strict=True)
        )

    def measured(self) -> ByPort:
        """`forward` for the real change, which the scans have at hand."""
        scan, log_decays = self.scan, self._own(self.scan.log_decays)
        changes = [
            change(self._own(x)) for x in (scan.queries, scan.keys, scan.values, scan.strengths)
        ]
        changes.append(logarithmic_mean(log_decays) * change(log_decays))
        return self._scanned([x[..., steps, :] for x in changes] for steps in self.steps)

    def transpose(self, g: ByPort) -> Sequence[Tensor]:
        on_memories, by_chunk = None, []
        for steps, chunk, slopes in list(zip(self.steps, self.chunks, self.slopes, strict=True))[
            ::-1
        ]:
            own, on_memories = chunk.transpose(
                g[..., steps, :], on_memories, is_first=not steps.start
            )
            by_chunk.append([slope.transpose(x) for slope, x in zip(slopes, own, strict=True)])
        found = [torch.cat(pieces, -2) for pieces in zip(*by_chunk[::-1], strict=True)]
        return self.weights.inputs_of(found, back=True)

    def _scanned(self, by_chunk: Iterable[Sequence[Tensor]]) -> ByPort:
        memories, found = None, []
        for changes, chunk in zip(by_chunk, self.chunks, strict=True):
            read, memories = chunk.forward(changes, memories, is_last=chunk is self.chunks[-1])
            found.append(read)
        return torch.cat(found, -2)

    def _own(self, x: Tensor) -> Tensor:
        return x[..., self.first :, :]


class Recurrent(Mixing):
    """With `rows` it is the secant, whose ports are Q, K, V, W and D. A frozen head has only V."""

    def __init__(self, trace: DeltaNetTrace, rows: slice | None = None) -> None:
        self.trace, self.weights, self.contrasted = trace, trace.weights, rows is not None
        self.rows = rows or slice(0, trace.order.length)
        self.ports = SCANNED if self.contrasted else ("V",)
        self.width = max(map(self.weights.width_of, self.ports))
        self._kept: dict[str, list[tuple[Line, _AlongLine]] | None] = {}

    @property
    def reaches(self) -> tuple[int, ...]:
        taps, length = len(self.weights.query_taps), self.trace.order.length
        return tuple(taps if port == "Q" else length for port in self.ports)

    @property
    def work(self) -> int:
        once = self.weights.work(self.trace.order.length) * len(self.trace.scans)
        return 6 * once if self.contrasted else once

    def forward(self, x: Inner, prompts: int | slice) -> Mixed:
        x = self._by_position(x)
        return self._summed(
            line.put_own(self._by_step(along, along.forward(self._by_port(along, line.take(x)))))
            for line, along in self._lines(prompts)
        )

    def measured(self, prompts: int | slice) -> Float[Tensor, "*prompt pos unit w"]:
        """What each port brings in the real change."""
        each = ((line, along) for line, along in self._lines(prompts) if isinstance(along, _Secant))
        return self._summed(
            line.put_own(self._by_step(along, along.measured())) for line, along in each
        )

    def transpose(self, g: Float[Tensor, "*batch pos _ w"], prompts: int | slice) -> Inner:
        """If all ports have the same covector, it may be given once."""
        g, found = self._by_position(g), []
        for line, along in self._lines(prompts):
            ports = self._by_port(along, line.take_own(g))
            back = along.transpose((ports[:1] if is_one_covector(ports) else ports).contiguous())
            found.append(line.put(self._by_step(along, back, self.width)))
        return self._summed(found)

    def transpose_alike(self, g: Float[Tensor, "*batch pos head w"], prompts: int | slice) -> Inner:
        return self.transpose(g, prompts)

    def pull(self, g: Float[Tensor, "tail unit w"], at: At) -> Pulled:
        length, tails = self.rows.stop - self.rows.start, torch.arange(len(g), device=g.device)
        placed = g.new_zeros(len(g), length, *g.shape[1:])
        placed[tails, torch.arange(length, device=g.device)[at.positions]] = g
        return Pulled(g.new_ones(placed.shape[:-1]), self.transpose(placed, at.prompts))

    def moments(self, moments: SecondMoments, prompt: int) -> SecondMoments:
        raise NotImplementedError  # The search refuses a proof before it comes to this.

    def _lines(self, prompts: int | slice) -> list[tuple[Line, _AlongLine]]:
        """Every line begins with the tokens that both runs share, so those chunks are passed over."""
        if (found := self._kept.get(str(prompts))) is None:
            kind, index = (
                (_Secant, (slice(None), prompts)) if self.contrasted else (_Held, (prompts,))
            )
            first = self.rows.start // CHUNK * CHUNK
            found = [
                (line.of(prompts), kind(self.weights, scan.each(lambda x: x[index]), first))
                for line, scan in zip(self.trace.lines, self.trace.scans, strict=True)
            ]
            # Many questions take one pass, and in a long prompt fresh memory costs more than the work.
            self._kept[str(prompts)] = found if str(prompts) in self._kept else None
        return found

    def _by_position(self, x: Tensor) -> Tensor:
        before, after = self.rows.start, self.trace.order.length - self.rows.stop
        return functional.pad(x, (0, 0, 0, 0, before, after)) if before or after else x

    def _by_port(self, along: _AlongLine, x: Tensor) -> Tensor:
        ports = x[..., along.first :, :, :].unflatten(-2, (-1, self.weights.heads))
        return ports.movedim(-3, 0).transpose(-3, -2)

    def _by_step(
        self, along: _AlongLine, ports: Sequence[Tensor] | Tensor, width: int = 0
    ) -> Tensor:
        """With zeros at the first steps, and past the end of a port that is narrower than others."""
        *batch, heads, steps, own = ports[0].shape
        found = ports[0].new_zeros(*batch, along.first + steps, len(ports), heads, width or own)
        for number, port in enumerate(ports):
            found[..., along.first :, number, :, : port.shape[-1]] = port.transpose(-3, -2)
        return found.flatten(-3, -2)

    def _summed(self, by_line: Iterable[Tensor]) -> Tensor:
        return reduce(torch.add, by_line)[..., self.rows, :, :]
