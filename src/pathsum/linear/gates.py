"""The gate on what heads mix, made linear. It is held, or else joins them by the product rule."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from pathsum.linear.branches import Inner, Mixed, Mixing, Pulled, SecondMoments
from pathsum.linear.secants import mean, norm_secant, secant, sigmoid_secant
from pathsum.model.maps import At, Chain, Map, Scale
from pathsum.model.mixer import MixerTrace


@dataclass(frozen=True, eq=False)
class Gated(Mixing):
    """Another mixing, and then the gate. With `slopes`, it has one more port, G, which comes last."""

    inner: Mixing
    through: Map  # on each port's [pos, head, r]
    heads: int
    slopes: Float[Tensor, "prompt pos head r"] | None = None

    @property
    def reaches(self) -> tuple[int, ...]:
        return self.inner.reaches if self.slopes is None else (*self.inner.reaches, 1)

    @property
    def work(self) -> int:
        return self.inner.work

    def forward(self, x: Inner, prompts: int | slice) -> Mixed:
        return self.finished(self.inner.forward(self._before_gate(x), prompts), x, At(prompts))

    def forward_at(self, x: Inner, at: At) -> Tensor:
        mixed = self.inner.forward_at(self._before_gate(x), at)
        return self.finished(mixed, x[..., at.positions, :, :], at)

    def finished(self, mixed: Tensor, read: Tensor, at: At) -> Tensor:
        """From what the other ports have mixed, and what is read at the same rows, ending with G."""
        found = list(self.through.forward(self._by_port(mixed), at))
        if self.slopes is not None:
            found.append(read[..., -self.heads :, : mixed.shape[-1]] * self.slopes[at])
        return torch.cat(found, -2)

    def transpose(self, g: Mixed, prompts: int | slice) -> Inner:
        found = self.inner.transpose(self._back(g, At(prompts)), prompts)
        return self._with_gate(found, g, prompts)

    def transpose_alike(self, g: Float[Tensor, "*batch pos head w"], prompts: int | slice) -> Inner:
        found = self.inner.transpose_alike(self.through.transpose(g, At(prompts)), prompts)
        return self._with_gate(found, g, prompts)

    def pull(self, g: Float[Tensor, "tail unit w"], at: At) -> Pulled:
        weights, covectors = pulled = self.inner.pull(self._back(g, at), at)
        if self.slopes is None:
            return pulled
        rows = torch.arange(weights.shape[1], device=g.device)
        own_row = (rows[at.positions, None] == rows)[..., None].expand(-1, -1, self.heads)
        on_gate = self._on_gate(g, self.slopes[at], covectors.shape[-1])
        on_gate = on_gate[:, None].expand(-1, covectors.shape[1], -1, -1)
        return Pulled(torch.cat([weights, own_row], -1), torch.cat([covectors, on_gate], -2))

    def moments(self, moments: SecondMoments, prompt: int) -> SecondMoments:
        own = len(self.inner.reaches) * self.heads
        found = self.inner.moments(moments[:, :, :own], prompt)
        for _ in range(2):  # A moment is a matrix, and goes through the gate on each side.
            rows = self.through.forward(self._by_port(found.movedim(-2, 0)), At(prompt))
            found = torch.cat(list(rows), -2).movedim(0, -1)
        if self.slopes is None:
            return found
        slopes = self.slopes[prompt]
        return torch.cat([found, moments[:, :, own:] * slopes[..., None] * slopes[..., None, :]], 2)

    def _before_gate(self, x: Tensor) -> Tensor:
        return x if self.slopes is None else x[..., : -self.heads, :]

    def _by_port(self, x: Tensor) -> Tensor:
        return x.unflatten(-2, (-1, self.heads)).movedim(-3, 0)

    def _back(self, g: Tensor, at: At) -> Tensor:
        ports = self._by_port(self._before_gate(g))
        if is_one_covector(ports):
            return self.through.transpose(ports[0], at).tile(len(ports), 1)
        return torch.cat(list(self.through.transpose(ports, at)), -2)

    def _with_gate(self, found: Tensor, g: Tensor, prompts: int | slice) -> Tensor:
        if self.slopes is None:
            return found
        return torch.cat([found, self._on_gate(g, self.slopes[prompts], found.shape[-1])], -2)

    def _on_gate(self, g: Tensor, slopes: Tensor, width: int) -> Tensor:
        return functional.pad(g[..., -self.heads :, :] * slopes, (0, width - g.shape[-1]))


def is_one_covector(ports: Float[Tensor, "port *shape"]) -> bool:
    """So it is, unless a pattern tells the ports apart. A GPU is not asked."""
    return ports.is_cpu and all(torch.equal(ports[0], other) for other in ports[1:])


def held_gate(inner: Mixing, trace: MixerTrace) -> Mixing:
    if trace.weights.gate is None or trace.gate is None:
        return inner
    opening = Scale(trace.weights.gate.opening(trace.gate.read))
    return Gated(inner, Chain(trace.gate.norm, opening), trace.weights.heads)


def secant_gate(inner: Mixing, trace: MixerTrace, rows: slice) -> Mixing:
    gate = trace.weights.gate
    if gate is None or trace.gate is None:
        return inner
    read, normed = (
        trace.gate.read[:, :, rows],
        trace.gate.norm.affine(trace.gate.ungated)[:, :, rows],
    )
    slopes = (secant(gate.opening, read) if gate.silu else sigmoid_secant(read)) * mean(normed)
    through = Chain(norm_secant(trace.gate.norm, rows), Scale(mean(gate.opening(read))))
    return Gated(inner, through, trace.weights.heads, slopes)
