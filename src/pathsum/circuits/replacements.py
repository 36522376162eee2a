"""What each sublayer wrote in a run, and what may take its place."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.linearised.cases import Case
from pathsum.linearised.run import LinearRun
from pathsum.model.attention import Attention, AttentionTrace
from pathsum.model.forward import EMBEDDING, Sublayer, SublayerTrace, Trace, record
from pathsum.model.linear import FrozenNorm
from pathsum.model.loading import Loaded

ABLATIONS = ("zero", "mean", "contrast")


@dataclass(frozen=True)
class Written:
    """What a sublayer's units wrote, and how that reaches the stream."""

    inner: Float[Tensor, "*batch pos unit r"]
    attention: Attention | None = None
    out_norm: FrozenNorm | None = None

    @classmethod
    def by(cls, trace: SublayerTrace) -> "Written":
        if isinstance(trace, AttentionTrace):
            return cls(trace.mixed, trace.weights, trace.out_norm)
        return cls(trace.output.unsqueeze(-2))

    def outputs(self) -> Float[Tensor, "*batch pos unit d"]:
        if self.attention is None or self.out_norm is None:
            return self.inner
        weight = self.attention.output_by_head(self.inner.dtype)
        outputs = torch.einsum("...hr,hrd->h...d", self.inner, weight)
        return self.out_norm.forward(outputs).movedim(0, -2)


Replacement = dict[Sublayer, Written]


def written_in(trace: Trace) -> Replacement:
    """In the order that the model runs."""
    written = {EMBEDDING: Written.by(trace.start)}
    for layer, heads in enumerate(trace.attention):
        written[Sublayer("head", layer)] = Written.by(heads)
        if layer in trace.mlps:
            written[Sublayer("mlp", layer)] = Written.by(trace.mlps[layer])
    return written


def zeros(run: LinearRun) -> Replacement:
    """A zeroed head still passes its value bias on, as that is a bias and not the head's."""
    found = {}
    for sublayer, written in written_in(run.trace).items():
        inner, attention = torch.zeros_like(written.inner), written.attention
        if attention and attention.value_bias is not None:
            inner += attention.by_head(attention.value_bias)
        found[sublayer] = replace(written, inner=inner)
    return found


def contrasts(model: Loaded, cases: Sequence[Case]) -> Replacement:
    weights, ids = model.weights, [case.contrast or case.ids for case in cases]
    return written_in(record(weights, weights.embed_tokens(ids)))


class Means:
    """Each unit's mean over all prompts and positions. Position 0, unlike the rest, has its own."""

    def __init__(self, runs: Iterable[Replacement]) -> None:
        self._sums: dict[Sublayer, Tensor] = {}
        prompts = others = 0
        for run in runs:
            count, length = run[EMBEDDING].inner.shape[:2]
            prompts, others = prompts + count, others + count * (length - 1)
            for sublayer, written in run.items():
                sums = torch.stack([written.inner[:, 0].sum(0), written.inner[:, 1:].sum((0, 1))])
                self._sums[sublayer] = sums + self._sums.get(sublayer, 0)
        self._counts = prompts, max(others, 1)

    def __call__(self, run: LinearRun) -> Replacement:
        found = {}
        for sublayer, written in written_in(run.trace).items():
            inner = (self._sums[sublayer][1] / self._counts[1]).expand_as(written.inner).clone()
            inner[:, 0] = self._sums[sublayer][0] / self._counts[0]
            found[sublayer] = replace(written, inner=inner)
        return found
