"""What takes the place of whatever an experiment removes."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.dictionaries.dictionary import Code, Dictionary, code_of
from pathsum.linear.run import LinearRun
from pathsum.model.attention import Attention, AttentionTrace
from pathsum.model.forward import (
    EMBEDDING,
    Activation,
    Spot,
    Sublayer,
    SublayerTrace,
    Trace,
    activation,
    record,
)
from pathsum.model.linear import FrozenNorm

ABLATIONS = ("zero", "mean", "contrast")
WITH_A_VECTOR = ("set", "add", "remove")
NOISE = "noise"


class Features(NamedTuple):
    """Some of a dictionary's features, which are replaced as a spot's units are."""

    dictionary: Dictionary
    numbers: range

    @property
    def sublayer(self) -> Sublayer:
        return Sublayer("feature", self.dictionary.layer)

    @property
    def part(self) -> str:
        return ""


Replaced = Spot | Features


class Activations:
    """What one run has at each spot. Each dictionary encodes it once."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._codes: dict[Dictionary, Code] = {}

    def __getitem__(self, spot: Replaced) -> Activation:
        if isinstance(spot, Spot):
            return activation(self.trace, spot)
        return self.code(spot.dictionary).dense(spot.numbers).unsqueeze(-1)

    def code(self, dictionary: Dictionary) -> Code:
        if dictionary not in self._codes:
            self._codes[dictionary] = code_of(dictionary, self.trace)
        return self._codes[dictionary]


@dataclass(frozen=True)
class Written:
    """What a sublayer's units wrote, and how that reaches the stream."""

    inner: Activation
    attention: Attention | None = None
    out_norm: FrozenNorm | None = None

    @classmethod
    def by(cls, trace: SublayerTrace) -> "Written":
        if isinstance(trace, AttentionTrace):
            return cls(trace.mixed, trace.weights, trace.out_norm)
        return cls(trace.output.unsqueeze(-2))

    @classmethod
    def at(cls, trace: Trace, sublayer: Sublayer) -> "Written":
        if sublayer == EMBEDDING:
            return cls.by(trace.start)
        layer = sublayer.layer
        return cls.by(trace.attention[layer] if sublayer.kind == "head" else trace.mlps[layer])

    def outputs(self) -> Float[Tensor, "*batch pos unit d"]:
        if self.attention is None or self.out_norm is None:
            return self.inner
        weight = self.attention.output_by_head(self.inner.dtype)
        outputs = torch.einsum("...hr,hrd->h...d", self.inner, weight)
        return self.out_norm.forward(outputs).movedim(0, -2)


class Replacement(ABC):
    """For one batch. Some replacements depend on what is there `now`, in the patched run."""

    def __init__(self, run: LinearRun) -> None:
        self.run = run
        self.untouched = Activations(run.trace)

    @abstractmethod
    def value(self, spot: Replaced, now: Activation) -> Activation: ...

    def written(self, sublayer: Sublayer, now: Written) -> Written:
        """For an edge, which carries a replacement beside the real output."""
        clean = Written.at(self.run.trace, sublayer)
        return replace(clean, inner=self.value(Spot(sublayer), now.inner).expand_as(now.inner))


class Zeros(Replacement):
    """A zeroed head still passes its value bias on, unless it is named whole, as :O."""

    def value(self, spot: Replaced, now: Activation) -> Activation:
        if spot.sublayer.kind == "head" and not spot.part:
            attention = self.run.model.weights.blocks[spot.sublayer.layer].attention
            if attention.value_bias is not None:
                return attention.by_head(attention.value_bias)
        return now.new_zeros(())


class FromContrast(Replacement):
    def __init__(self, run: LinearRun) -> None:
        super().__init__(run)
        ids = [case.contrast or case.ids for case in run.cases]
        self.trace = record(run.model.weights, run.model.embed(ids), run.case.parents)
        self._activations = Activations(self.trace)

    def value(self, spot: Replaced, now: Activation) -> Activation:
        return self._activations[spot]

    def written(self, sublayer: Sublayer, now: Written) -> Written:
        return Written.at(self.trace, sublayer)


@dataclass(frozen=True, eq=False)
class Ablation:
    """How replacements are made, for any batch. `means` are at position 0, and at all others."""

    kind: str
    vector: Float[Tensor, "n"] | None = None
    scale: float = 1.0
    seed: int = 0
    means: dict[Replaced, Float[Tensor, "2 unit n"]] = field(default_factory=dict)

    def on(self, run: LinearRun) -> Replacement:
        if self.kind == "zero":
            return Zeros(run)
        if self.kind == "contrast":
            return FromContrast(run)
        return _Means(run, self) if self.kind == "mean" else _Changed(run, self)


def means_of(traces: Iterable[Trace], spots: Iterable[Replaced]) -> dict[Replaced, Tensor]:
    """Each unit's mean over all prompts and positions. Position 0, unlike the rest, has its own."""
    sums: dict[Replaced, Tensor | int] = dict.fromkeys(spots, 0)
    prompts = others = 0
    for trace in traces:
        count, length = trace.start.input.shape[:2]
        prompts, others = prompts + count, others + count * (length - 1)
        activations = Activations(trace)
        for spot in sums:
            x = activations[spot]
            sums[spot] += torch.stack([x[:, 0].sum(0), x[:, 1:].sum((0, 1))])
    totals = {spot: torch.as_tensor(total) for spot, total in sums.items()}
    return {
        spot: torch.stack([x[0] / prompts, x[1] / max(others, 1)]) for spot, x in totals.items()
    }


class _Means(Replacement):
    def __init__(self, run: LinearRun, ablation: Ablation) -> None:
        super().__init__(run)
        self.means = ablation.means

    def value(self, spot: Replaced, now: Activation) -> Activation:
        first, later = self._mean(spot).to(now.device)
        return torch.stack([first, *[later] * (self.run.length - 1)])

    def _mean(self, spot: Replaced) -> Float[Tensor, "2 unit n"]:
        if isinstance(spot, Spot) or spot in self.means:
            return self.means[spot]
        # Features that were named in ranges that overlap are replaced in smaller ranges.
        for known, means in self.means.items():
            if isinstance(known, Features) and known.dictionary is spot.dictionary:
                first = spot.numbers.start - known.numbers.start
                stop = first + len(spot.numbers)
                if first >= 0 and stop <= len(known.numbers):
                    return means[:, first:stop]
        raise KeyError(spot)


class _Changed(Replacement):
    """A vector that is put in, added or projected out, or else noise that is added."""

    def __init__(self, run: LinearRun, ablation: Ablation) -> None:
        super().__init__(run)
        self.ablation = ablation

    def value(self, spot: Replaced, now: Activation) -> Activation:
        kind, vector, scale = self.ablation.kind, self.ablation.vector, self.ablation.scale
        if vector is None:
            return now + scale * self._noise(spot, now.shape[-2:]).to(now)
        vector = vector.to(now)
        if kind == "remove":
            return now - scale * (now @ vector)[..., None] * vector / (vector @ vector)
        return scale * vector if kind == "set" else now + scale * vector

    def written(self, sublayer: Sublayer, now: Written) -> Written:
        return replace(now, inner=self.value(Spot(sublayer), now.inner).expand_as(now.inner))

    def _noise(self, spot: Replaced, shape: Sequence[int]) -> Float[Tensor, "prompt pos unit n"]:
        """Each row has a seed of its own, so a prompt's noise is the same in any batch.

        It is drawn for a whole dictionary, so a feature's is its own, in any range that names it.
        """
        random, rows, units = torch.Generator("cpu"), [], slice(None)
        if isinstance(spot, Features):
            shape, units = (spot.dictionary.size, 1), slice(spot.numbers.start, spot.numbers.stop)
        for case in self.run.cases:
            for position in range(self.run.length):
                name = f"{self.ablation.seed} {case.line} {position} {tuple(spot.sublayer)} {spot.part}"
                random.manual_seed(zlib.crc32(name.encode()))
                rows.append(torch.randn(shape, generator=random, device="cpu")[units].clone())
        return torch.stack(rows).unflatten(0, (len(self.run.cases), -1))
