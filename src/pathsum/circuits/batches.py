"""Prompts of one length, run together, each with a target of its own."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from jaxtyping import Float, Int
from torch import Tensor

from pathsum.errors import PathsumError
from pathsum.frozen.branches import FeedForward
from pathsum.frozen.targets import logit_direction
from pathsum.frozen.units import INPUT, Unit
from pathsum.model.attention import AttentionTrace, Shaping
from pathsum.model.experts import RoutedGates
from pathsum.model.linear import EVERYWHERE, FrozenNorm
from pathsum.model.mlp import Gates
from pathsum.model.transformer import MlpTrace, Trace, Transformer, forward

Part = TypeVar("Part")


@dataclass(frozen=True)
class Case:
    """One prompt in token ids. With no target, it is the model's top prediction."""

    line: int
    ids: tuple[int, ...]
    tokens: tuple[str, ...]
    position: int
    target: tuple[int, ...]
    versus: tuple[int, ...]
    raw: bool
    contrast: tuple[int, ...] | None = None


@dataclass(frozen=True, eq=False)
class Batch:
    weights: Transformer
    real_tokens: int
    cases: Sequence[Case]

    @cached_property
    def trace(self) -> Trace:
        trace = forward(self.weights, self.weights.embed_tokens([case.ids for case in self.cases]))
        if not trace.streams[-1].isfinite().all():
            raise PathsumError("The model gives numbers that are not finite. Check its weights.")
        return trace

    @cached_property
    def read(self) -> tuple[Int[Tensor, "prompt"], Int[Tensor, "prompt"]]:
        """An index that picks, from each prompt, the position where its target is read."""
        positions = torch.tensor([case.position for case in self.cases], device=self.weights.device)
        return torch.arange(len(positions), device=positions.device), positions

    @cached_property
    def normed(self) -> Float[Tensor, "prompt d"]:
        return self.pick(self.trace.final_norm, self.read).affine(self.trace.streams[-1][self.read])

    @cached_property
    def logits(self) -> Float[Tensor, "prompt vocab"]:
        return self.weights.capped(self.weights.unembed.affine(self.normed))

    @cached_property
    def targets(self) -> list[tuple[int, ...]]:
        return [
            case.target or (int(self.logits[index, : self.real_tokens].argmax()),)
            for index, case in enumerate(self.cases)
        ]

    @cached_property
    def directions(self) -> tuple[Float[Tensor, "prompt d"], Float[Tensor, "prompt"]]:
        """Each target is direction . (the final normed stream) + offset, in float64 on the CPU."""
        pairs = zip(self.targets, self.cases, strict=True)
        found = [logit_direction(self.weights, t, case.versus, raw=case.raw) for t, case in pairs]
        directions = torch.stack([direction for direction, _ in found])
        return directions, directions.new_tensor([offset for _, offset in found])

    @cached_property
    def totals(self) -> Float[Tensor, "prompt"]:
        return self._value(self.normed)

    @cached_property
    def constants(self) -> Float[Tensor, "prompt"]:
        bias = self.weights.final_norm.bias
        return self.directions[1] if bias is None else self._value(bias)

    @cached_property
    def covectors(self) -> Float[Tensor, "prompt d"]:
        norm = self.pick(self.trace.final_norm, self.read)
        return norm.transpose(self.directions[0].to(self.normed.dtype).to(self.normed.device))

    def measure(
        self, normed: Float[Tensor, "*batch prompt pos d"]
    ) -> Float[Tensor, "*batch prompt"]:
        """The targets' values in a rerun."""
        return self._value(normed[..., *self.read, :])

    def last_writers(self, view: str) -> dict[Unit, Float[Tensor, "prompt"]] | None:
        """The split by head of every prompt at once. None if value biases vary with position."""
        trace, g = self.trace, self.covectors
        if any(heads.weights.bias_varies for heads in trace.attention):
            return None
        table, entering = {}, trace.streams[0][self.read]
        for layer, (heads, mlp) in enumerate(zip(trace.attention, trace.mlps, strict=True)):
            weights, out_norm = heads.weights, self.pick(heads.out_norm, self.read)
            mixed = weights.without_bias(heads.mixed[self.read])
            worth = weights.output.transpose(out_norm.transpose(g)).view(mixed.shape)
            for head, values in enumerate((mixed * worth).sum(-1).T):
                table[Unit("head", layer, head)] = values
            if weights.output_bias is not None:
                entering = entering + out_norm.affine(weights.output_bias)
            if mlp:
                branch = FeedForward(self.pick(mlp, self.read), layer, carried=False)
                bias = None if view == "source" else branch.bias(EVERYWHERE)
                entering = entering if bias is None else entering + bias
                output = branch.trace.output if bias is None else branch.trace.output - bias
                table[branch.units[0]] = (output * g).sum(-1)
        return {INPUT: (entering * g).sum(-1), **table}

    def pick(self, part: Part, index: Any) -> Part:
        """The trace, or a part of it, for one prompt, or for one position of each."""
        picked: Any = part
        if isinstance(part, Tensor):
            picked = part[index]
        elif isinstance(part, tuple):
            picked = tuple(self.pick(item, index) for item in part)
        elif isinstance(part, RoutedGates):
            prompts, length = len(self.cases), len(self.cases[0].ids)
            rows = torch.arange(prompts * length, device=self.weights.device)
            picked = part.of_rows(rows.view(prompts, length)[index])
        elif isinstance(part, Trace | AttentionTrace | MlpTrace | Gates | Shaping | FrozenNorm):
            changes = {
                field.name: self.pick(getattr(part, field.name), index) for field in fields(part)
            }
            picked = replace(part, **changes)
        return picked

    def _value(self, normed: Tensor) -> Tensor:
        directions, offsets = self.directions
        return (normed.cpu().double() * directions).sum(-1) + offsets


def batches(
    weights: Transformer, real_tokens: int, cases: Sequence[Case], rows: int
) -> Iterator[Batch]:
    """Batches of about `rows` tokens. Lengths are never mixed, so nothing is padded."""
    by_length = defaultdict(list)
    for case in cases:
        by_length[len(case.ids)].append(case)
    for length, alike in by_length.items():
        size = max(1, rows // length)
        for start in range(0, len(alike), size):
            yield Batch(weights, real_tokens, alike[start : start + size])
