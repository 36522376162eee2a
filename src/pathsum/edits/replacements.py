"""What takes the place of whatever an experiment removes."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.dictionaries.dictionary import Code, Dictionary, code_of
from pathsum.edits.sites import Place
from pathsum.errors import PathsumError
from pathsum.model.cases import GHOST, Case, Where
from pathsum.model.forward import SublayerTrace, Trace, UnitValues, activation
from pathsum.model.linear import FrozenNorm
from pathsum.model.maps import EVERYWHERE, At, Chain, Map
from pathsum.model.mixer import Mixer, MixerTrace
from pathsum.model.positions import Tile
from pathsum.model.recording import record
from pathsum.model.runs import Run
from pathsum.model.units import INPUT, PER_LAYER, Unit

BY_POSITION = "position_mean"
MEANS = ("mean", BY_POSITION)
ABLATIONS = ("zero", *MEANS, "contrast")
WITH_A_VECTOR = ("set", "add", "remove")
NOISE = "noise"


class Activations:
    """What one run has at each place. Each dictionary encodes it once."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._codes: dict[Dictionary, Code] = {}

    def __getitem__(self, place: Place) -> UnitValues:
        if place.dictionary is None:
            return activation(self.trace, place.unit)
        return self.code(place.dictionary).dense(place.numbers).unsqueeze(-1)

    def code(self, dictionary: Dictionary) -> Code:
        if dictionary not in self._codes:
            self._codes[dictionary] = code_of(dictionary, self.trace)
        return self._codes[dictionary]


@dataclass(frozen=True)
class Written:
    """What a sublayer's units wrote, and how that reaches the stream."""

    inner: UnitValues
    mixer: Mixer | None = None
    out_norm: Map | None = None
    shared: Float[Tensor, "*rows 1 d"] | None = None  # what each head adds besides

    @classmethod
    def by(cls, trace: SublayerTrace) -> "Written":
        if isinstance(trace, MixerTrace):
            return cls(trace.mixed, trace.weights, trace.out_norm)
        return cls(trace.output.unsqueeze(-2))

    @classmethod
    def at(cls, trace: Trace, sublayer: Unit) -> "Written":
        if sublayer == INPUT:
            return cls.by(trace.start)
        layer = sublayer.layer
        return cls.by(trace.mixers[layer] if sublayer.kind == "head" else trace.mlps[layer])

    def outputs(
        self, units: slice | list[int] = slice(None), at: At = EVERYWHERE
    ) -> Float[Tensor, "*rows unit d"]:
        inner = self.inner[..., *at, :, :]
        if self.mixer is None or self.out_norm is None:
            return inner
        outputs = self.mixer.head_outputs(inner, self.out_norm, at, units)
        if self.shared is None:
            return outputs
        return outputs + self.shared.expand(*self.inner.shape[:-2], 1, -1)[..., *at, :, :]

    def transposed(
        self, g: Float[Tensor, "unit prompt pos d"], units: list[int], at: At
    ) -> Float[Tensor, "prompt pos unit n"]:
        """From covectors on some units' `outputs`, to those on what they have `inner`."""
        if self.mixer is None or self.out_norm is None:
            return g.movedim(0, -2)
        matrices = self.mixer.output_by_head(g.dtype)[units]
        return torch.einsum("hbpd,hrd->bphr", self.out_norm.transpose(g, at), matrices)

    def total(self) -> Float[Tensor, "*batch pos d"]:
        """The sum of its `outputs`."""
        if self.mixer is None or self.out_norm is None:
            return self.inner.squeeze(-2)
        total = self.out_norm.forward(self.mixer.output.forward(self.inner.flatten(-2)))
        return total if self.shared is None else total + self.mixer.heads * self.shared.squeeze(-2)

    def less(self, other: "Written") -> list["Written"]:
        """Terms that add up to the difference. There is one if both reach the stream alike."""
        normed = isinstance(self.out_norm, FrozenNorm) and self.out_norm.divisor is not None
        if self.mixer is other.mixer and not normed:
            return [replace(self, inner=self.inner - other.inner)]
        shared = None if other.shared is None else -other.shared
        return [self, replace(other, inner=-other.inner, shared=shared)]

    def bias_by_head(self) -> Float[Tensor, "*rows 1 d"] | None:
        """Each head's equal share of the output's bias."""
        if self.mixer is None or (bias := Chain(self.mixer.output, self.out_norm).offset()) is None:
            return None
        return bias.unsqueeze(-2) / self.mixer.heads


class Replacement(ABC):
    """For one batch. Some replacements depend on what is there `now`, in the patched run."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.untouched = Activations(run.trace)

    @abstractmethod
    def value(self, place: Place, now: UnitValues) -> UnitValues: ...

    def lost(self, change: UnitValues) -> UnitValues:
        """The part of a change in what is there `now` that the replacement does not pass on.

        This is not asked of one that only adds.
        """
        return change

    def mixer(self, layer: int) -> Mixer:
        """Whose weights a replaced head writes with."""
        return self.run.model.weights.blocks[layer].mixer

    def written(self, sublayer: Unit, now: Written) -> Written:
        """For an edge, which carries a replacement beside the real output."""
        clean = Written.at(self.run.trace, sublayer)
        return replace(clean, inner=self.value(Place(sublayer), now.inner).expand_as(now.inner))


class Zeros(Replacement):
    """A zeroed head still passes its value bias on, unless it is named whole, as :O."""

    def value(self, place: Place, now: UnitValues) -> UnitValues:
        if place.unit.kind == "head" and not place.unit.port:
            biases = self.run.model.weights.blocks[place.unit.layer].mixer.head_biases
            if biases is not None:
                return biases
        return now.new_zeros(())


class FromContrast(Replacement):
    """From the other tokens, at the slot that each position meets, or from the other weights."""

    def __init__(self, run: Run, layers: int | None = None) -> None:
        super().__init__(run)
        other = run.on_contrasts()
        if layers is not None:
            weights = replace(other.model.weights, blocks=other.model.weights.blocks[:layers])
            self.trace = record(weights, other.embeddings, other.order, lean=run.lean)
        else:
            self.trace = other.trace
        self._own = slice(run.length)
        self._activations = Activations(self.trace)

    def value(self, place: Place, now: UnitValues) -> UnitValues:
        kind, layer, _, port = place.unit
        if not self.run.cases[0].slots:
            return self._activations[place]
        if kind == "head" and port in ("Q", "K") and layer in self.trace.weights.attention_layers:
            # A query or a key is turned by its position, which must be the one that it has here.
            moved = self.trace.attention(layer).in_order(self.run.filled().order)
            return moved.inner(port)[:, self._own]
        found = self._activations[place][:, self._own]
        return self._over_own_tokens(found) if port == "A" else found

    def written(self, sublayer: Unit, now: Written) -> Written:
        written = Written.at(self.trace, sublayer)
        out_norm = written.out_norm
        if isinstance(out_norm, FrozenNorm) and out_norm.divisor is not None:
            out_norm = FrozenNorm(out_norm.norm, out_norm.divisor[:, self._own])
        written = Written(written.inner[:, self._own], written.mixer, out_norm)
        if written.mixer is now.mixer:
            return written
        theirs, own = written.bias_by_head(), now.bias_by_head()
        return written if theirs is None or own is None else replace(written, shared=theirs - own)

    def mixer(self, layer: int) -> Mixer:
        return self.trace.weights.blocks[layer].mixer

    def _over_own_tokens(self, pattern: Float[Tensor, "prompt dst head src"]) -> Tensor:
        """What went to tokens that this run lacks is shared among the others."""
        seen = self.run.order.distances(Tile(), pattern.device) >= 0
        own = pattern[..., self._own] * seen.view(-1, self.run.length, 1, self.run.length)
        total = own.sum(-1, keepdim=True).clamp(min=torch.finfo(own.dtype).tiny)
        return own / total * pattern.sum(-1, keepdim=True)


@dataclass(frozen=True, eq=False)
class Ablation:
    """How replacements are made, for any batch.

    `means` are at position 0, at all others, and then at any `names` of positions. A `vector` that has
    a row for each position is for those `where` its sites are.
    """

    kind: str
    vector: Float[Tensor, "*position n"] | None = None
    scale: float = 1.0
    seed: int = 0
    means: dict[Place, Float[Tensor, "name unit n"]] = field(default_factory=dict)
    names: dict[int | str, int] = field(default_factory=dict)  # each one's row in the means
    where: tuple[Where, ...] = ()

    @property
    def only_adds(self) -> bool:
        return self.kind in ("add", NOISE)

    def on(self, run: Run, layers: int | None = None) -> Replacement:
        """If nothing is replaced after so many `layers`, a contrast is run no further."""
        if self.kind == "zero":
            return Zeros(run)
        if self.kind == "contrast":
            return FromContrast(run, layers)
        return _Means(run, self) if self.kind in MEANS else _Changed(run, self)


def means_of(
    runs: Iterable[Run], places: Iterable[Place], names: Mapping[int | str, int]
) -> dict[Place, Tensor]:
    """Each unit's mean over all prompts and positions. Position 0, unlike the rest, has its own."""
    sums: dict[Place, Tensor | int] = dict.fromkeys(places, 0)
    counts: Tensor | int = 0
    for run in runs:
        if run.model.weights.per_layer and Place(INPUT) in sums:
            for layer in run.trace.mlps:
                sums.setdefault(Place(Unit("mlp", layer, port=PER_LAYER)), 0)
        # Which means each row is in.
        shares = torch.zeros(
            len(run.cases), run.length, max([1, *names.values()]) + 1, device="cpu"
        )
        for own, case in zip(shares, run.cases, strict=True):
            real = [j for j, token in enumerate(case.ids) if token != GHOST]
            own[real, [int(j > 0) for j in real]] = 1
            own[real, _mean_rows(case, real, names)] = 1
        shares, activations = shares.to(run.device, run.model.weights.dtype), Activations(run.trace)
        counts = counts + shares.sum((0, 1))
        for place in sums:
            sums[place] += torch.einsum("pjm,pjun->mun", shares, activations[place])
    counts = torch.as_tensor(counts).clamp(min=1)[:, None, None]
    return {place: total / counts for place, total in sums.items()}


def position_names(case: Case) -> list[int | str]:
    """For a mean at each position: a file's own name for it, or else its distance from the end."""
    case = case.original or case
    names: dict[int, int | str] = {0: 0}
    for name in reversed([name for name in case.named if name in case.places]):
        names |= dict.fromkeys(case.named[name], name)
    return [names.get(j, j - case.length) for j in range(case.length)]


def _mean_rows(case: Case, positions: Sequence[int], names: Mapping[int | str, int]) -> list[int]:
    """Past the prompt, or with no means by name, a position has the mean of all but the first."""
    own = position_names(case) if names else []
    return [names.get(own[j], 1) if j < len(own) else int(j > 0) for j in positions]


class _Means(Replacement):
    def __init__(self, run: Run, ablation: Ablation) -> None:
        super().__init__(run)
        self.means = ablation.means
        rows = [_mean_rows(case, run.positions(case), ablation.names) for case in run.cases]
        self._rows = torch.tensor(rows if ablation.names else rows[0], device=run.device)

    def value(self, place: Place, now: UnitValues) -> UnitValues:
        return self._mean(place).to(now.device)[self._rows]

    def _mean(self, place: Place) -> Float[Tensor, "name unit n"]:
        if place.dictionary is None or place in self.means:
            return self.means[place]
        # Features that were named in ranges that overlap are replaced in smaller ranges.
        for known, means in self.means.items():
            if known.dictionary is place.dictionary:
                first = place.numbers.start - known.numbers.start
                stop = first + len(place.numbers)
                if first >= 0 and stop <= len(known.numbers):
                    return means[:, first:stop]
        raise KeyError(place)


class _Changed(Replacement):
    """A vector that is put in, added or projected out, or else noise that is added."""

    def __init__(self, run: Run, ablation: Ablation) -> None:
        super().__init__(run)
        self.ablation = ablation

    def value(self, place: Place, now: UnitValues) -> UnitValues:
        kind, vector, scale = self.ablation.kind, self.ablation.vector, self.ablation.scale
        if place.unit.port == PER_LAYER:  # These change only what the input writes to the stream.
            return now
        if vector is None:
            return now + scale * self._noise(place, now.shape[-2:]).to(now)
        vector = (vector if vector.dim() == 1 else self._by_position(vector)).to(now)
        if kind == "remove":
            return now - scale * (now @ vector)[..., None] * vector / (vector @ vector)
        return scale * vector if kind == "set" else now + scale * vector

    def lost(self, change: UnitValues) -> UnitValues:
        return (
            change - self.value(Place(INPUT), change) if self.ablation.kind == "remove" else change
        )

    def written(self, sublayer: Unit, now: Written) -> Written:
        return replace(now, inner=self.value(Place(sublayer), now.inner).expand_as(now.inner))

    def _by_position(self, vectors: Float[Tensor, "row n"]) -> Float[Tensor, "prompt pos 1 n"]:
        at = Place(INPUT, self.ablation.where)
        counts = at.mask(self.run.seen).cpu().sum(1)
        if (counts != len(vectors)).any():
            raise PathsumError(
                f"The vector has {len(vectors):,} rows, one for each position, but the site is at "
                f"{int(counts[counts != len(vectors)][0]):,}. Give it as many, or one row for all."
            )
        mask = at.mask(self.run).cpu()
        return vectors[(mask.cumsum(1) - 1).clamp(min=0)].unsqueeze(-2)

    def _noise(self, place: Place, shape: Sequence[int]) -> Float[Tensor, "prompt pos unit n"]:
        """Each row has a seed of its own, so a prompt's noise is the same in any batch.

        A prompt that comes alone has that of line 1. Noise is drawn for a whole dictionary, so a
        feature's is its own, in any range that names it.
        """
        random, rows, units = torch.Generator("cpu"), [], slice(None)
        kind, layer, _, port = place.unit
        if place.dictionary:
            shape, units = (place.dictionary.size, 1), place.units
        for case in self.run.cases:
            for position in self.run.positions(case):
                name = f"{self.ablation.seed} {case.line or 1} {position} {(kind, layer)} {port}"
                random.manual_seed(zlib.crc32(name.encode()))
                rows.append(torch.randn(shape, generator=random, device="cpu")[units].clone())
        return torch.stack(rows).unflatten(0, (len(self.run.cases), -1))
