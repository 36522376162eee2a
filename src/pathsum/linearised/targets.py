"""The number that is explained: anything that is linear in the run's stream."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from pathsum.linearised.cases import Case
from pathsum.linearised.stages import Moment, Phase, Rules
from pathsum.linearised.units import Node, Unit
from pathsum.model.forward import EndTrace, Trace
from pathsum.model.loading import Loaded
from pathsum.model.maps import At
from pathsum.model.transformer import Transformer


class Attending(NamedTuple):
    """The attention that a target explains: a head's port, at `to`, looking at `source`."""

    head: Unit
    to: int
    source: int
    capped: float | None  # the margin after a softcap
    weights: list[float]  # that attention, in each run


@dataclass(frozen=True, eq=False)
class Target:
    """constant + the sum of covector . stream over some rows, as the stream enters a layer.

    `totals` are its values in the forward pass. They and the constants are in float64 on the CPU.
    """

    layer: int
    rows: Int[Tensor, "read"]
    covectors: Float[Tensor, "prompt read d"]
    totals: Float[Tensor, "prompt"]
    constants: Float[Tensor, "prompt"]
    ends: Float[Tensor, "2 prompt"] | None = None  # In a contrast, the total is their difference.
    attending: Attending | None = None
    firing: Node | None = None  # a neuron or a feature, if that is what is explained
    phase: Phase = Phase.HEADS  # the first that the target does not see, within its layer

    @property
    def moment(self) -> Moment:
        return Moment(self.layer, self.phase)

    def of_stream(self, stream: Float[Tensor, "prompt pos d"]) -> Float[Tensor, "prompt"]:
        """What a stream adds to the target."""
        return exact(stream[:, self.rows] * self.covectors).sum((1, 2))

    def of(self, prompts: slice) -> "Target":
        ends = None if self.ends is None else self.ends[:, prompts]
        return replace(
            self,
            covectors=self.covectors[prompts],
            totals=self.totals[prompts],
            constants=self.constants[prompts],
            ends=ends,
        )


@dataclass(frozen=True, eq=False)
class Readout:
    """Each prompt's direction . stream + offset at one position, in float64 on the CPU.

    It is read after the final norm, or else as the stream enters `layer`. Under the logit `lens`
    it is both: that stream goes through the final norm. `tokens` are each prompt's target, with the
    model's prediction where none was given.
    """

    position: int
    layer: int | None
    tokens: list[tuple[int, ...]]
    directions: Float[Tensor, "prompt d"]
    offsets: Float[Tensor, "prompt"]
    lens: bool

    def end(self, trace: Trace) -> EndTrace | None:
        """The final norm's work on the stream that is read, unless that is read bare."""
        if self.layer is None:
            return trace.end
        if not self.lens:
            return None
        stream = trace.stream(self.layer)
        normed, norm = trace.weights.final_norm.apply(stream)
        return EndTrace(stream, norm, normed)

    def stream(self, trace: Trace) -> Float[Tensor, "*runs prompt pos d"]:
        end = self.end(trace)
        return end.output if end else trace.stream(self.layer or 0)

    def measure(
        self, stream: Float[Tensor, "*batch prompt pos d"]
    ) -> Float[Tensor, "*batch prompt"]:
        return (exact(stream[..., self.position, :]) * self.directions).sum(-1) + self.offsets

    def covectors(
        self, rules: Rules, positions: Sequence[int], directions: Float[Tensor, "prompt read d"]
    ) -> tuple[int, Int[Tensor, "read"], Float[Tensor, "prompt read d"]]:
        """The layer and the rows where the stream is read, and the directions as it sees them."""
        weights = rules.trace.weights
        rows = torch.tensor(list(map(rules.positions.index, positions)), device=weights.device)
        covectors = directions.to(weights.dtype).to(weights.device)
        if end := self.end(rules.trace):
            covectors = rules.norm(end.norm).transpose(covectors, At(positions=rows))
        return len(weights.blocks) if self.layer is None else self.layer, rows, covectors

    def frozen_target(self, rules: Rules) -> Target:
        constants, bias = self.offsets, rules.trace.weights.final_norm.bias
        if (self.layer is None or self.lens) and bias is not None:
            constants = constants + self.directions @ exact(bias)
        covectors = self.covectors(rules, [self.position], self.directions[:, None])
        return Target(*covectors, self.measure(self.stream(rules.trace)), constants)


def readout_of(
    model: Loaded, cases: Sequence[Case], normed: Float[Tensor, "prompt pos d"]
) -> Readout:
    """The cases' targets. The final normed stream gives the predictions, where they are needed."""
    weights, position, layer = model.weights, cases[0].position, cases[0].layer
    tokens = [case.target for case in cases]
    if any(not case.target and case.direction is None for case in cases):
        logits = weights.logits(normed[:, position])
        predictions = logits[:, : model.vocabulary.size].argmax(-1).tolist()
        tokens = [given or (best,) for given, best in zip(tokens, predictions, strict=True)]
    named = [
        token for case, own in zip(cases, tokens, strict=True) for token in (*own, *case.versus)
    ]
    logits_of = _Unembedding(weights, named)
    found = [logits_of.target(case, own) for case, own in zip(cases, tokens, strict=True)]
    directions = torch.stack([direction for direction, _ in found])
    offsets = directions.new_tensor([offset for _, offset in found])
    lens = layer is not None and cases[0].direction is None
    return Readout(position, layer, tokens, directions, offsets, lens)


class _Unembedding:
    """The columns and biases of some tokens, brought to the CPU together."""

    def __init__(self, weights: Transformer, tokens: Sequence[int]) -> None:
        distinct, bias = sorted(set(tokens)), weights.unembed.bias
        self.weights, self.places = weights, {token: n for n, token in enumerate(distinct)}
        self.columns = exact(weights.unembed.weight[:, distinct])
        self.bias = None if bias is None else exact(bias)

    def target(self, case: Case, tokens: Sequence[int]) -> tuple[Float[Tensor, "d"], float]:
        """The mean logit of `tokens`, less that of the versus, or else of all rows unless raw.

        A weighted target is the weighted sum of its tokens' own targets.
        """
        if case.direction is not None:
            return exact(case.direction), 0.0
        direction, offset = self._summed(tokens, case.weights)
        if case.versus:
            other, other_offset = self._summed(case.versus)
            return direction - other, offset - other_offset
        if case.raw:
            return direction, offset
        mean_bias = 0.0 if self.bias is None else float(self.bias.mean())
        share = sum(case.weights) if case.weights else 1.0
        return direction - share * self.weights.mean_unembed, offset - share * mean_bias

    def _summed(self, tokens: Sequence[int], shares: Sequence[float] = ()) -> tuple[Tensor, float]:
        """With no shares, the mean."""
        each = self.columns.new_tensor(shares or [1 / len(tokens)] * len(tokens))
        direction = self.columns[:, [self.places[token] for token in tokens]] @ each
        return direction, 0.0 if self.bias is None else float(self.bias[list(tokens)] @ each)


def exact(x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    # A target is often a small difference of large logits. Not every device has float64.
    return x.cpu().double()
