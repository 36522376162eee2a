"""A run under one edit, beside the plain run. It notes where the edit acted, and what it cut off."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from pathsum.edits.graph import Graph
from pathsum.edits.hooks import Along, Cuts, Patch
from pathsum.edits.replacements import Ablation, Replacement, Written
from pathsum.edits.sites import Site
from pathsum.model.forward import (
    Hooks,
    MlpTrace,
    SublayerTrace,
    Trace,
    UnitValues,
    feed_forward,
)
from pathsum.model.maps import EVERYWHERE, At, Map
from pathsum.model.memory import ByLayer
from pathsum.model.mixer import MixerTrace, Reading
from pathsum.model.precision import rounding_of
from pathsum.model.recording import record_from
from pathsum.model.runs import Pair, Run, finite
from pathsum.model.units import ADDED, LENT, LOGITS, MIDDLE, NEURONS, Unit

_ROUNDINGS = 64  # units in the last place of a row's largest entry


@dataclass(frozen=True, eq=False)
class Edit:
    site: Site
    ablation: Ablation


@dataclass(frozen=True, eq=False)
class Lost(Map):
    """Minus the part of a change that an edit does not pass on. It is its own transpose."""

    replacement: Replacement
    where: Bool[Tensor, "prompt pos unit"]
    kept: bool = False  # Give the rest of the change instead.

    def forward(self, x: Float[Tensor, "*rows wide"], at: At = EVERYWHERE) -> Tensor:
        where = self.where[at]
        lost = self.replacement.lost(x.unflatten(-1, (where.shape[-1], -1))) * where[..., None]
        return x - lost.flatten(-2) if self.kept else -lost.flatten(-2)

    def transpose(self, g: Float[Tensor, "*rows wide"], at: At = EVERYWHERE) -> Tensor:
        return self.forward(g, at)


class EditedRun:
    """`touched` has the sublayers and streams that the edit acted on.

    `arriving` has each such stream as it reached the edit.
    """

    def __init__(self, run: Run, edit: Edit) -> None:
        plain, site, graph = run.trace, edit.site, Graph(run.model.weights)
        layers = max(place.depth[0] for place in site.replaced) + 1
        self.edit, self._replacement = edit, edit.ablation.on(run, layers)
        last = Unit("stream", len(plain.mixers))
        if site.path:
            # Only the logits see a change along a path, so it is an edit of the last stream.
            hooks = Along(run, site.path, self._replacement, frozen=False)
            end = record_from(plain, site.first_layer, hooks).end
            edited = replace(plain, finish=lambda: end)
            self._cuts, self.touched, self.arriving = Cuts(), {last}, {last: plain.end.input}
            moved = _moved(plain.end.input, edited.end.input)
        else:
            self._cuts = Cuts.of(run, graph, [site]).alone()
            watch = _Watch(Patch(graph, self._replacement, self._cuts), plain)
            edited = watch.completed(record_from(plain, site.first_layer, watch))
            self.touched = watch.touched | {part.whole for part in self._cuts.nodes}
            self.arriving, moved = watch.arriving, watch.moved
        first = min([*(case.position for case in run.cases), *moved.nonzero()[:1, 0].tolist()])
        self.pair = Pair.of_traces(plain.weights, finite(run.model, edited), plain, first)

    def head_outputs(self, layer: int) -> Float[Tensor, "prompt pos head d"]:
        """In the edited run, where a head from another model writes with that model's matrix."""
        part = Unit("head", layer)
        now = Written.at(self.pair.sides[0], part)
        if part not in self._cuts.nodes:
            return now.outputs()
        theirs = replace(now, mixer=self._replacement.mixer(layer)).outputs()
        return theirs.where(self._cuts.nodes[part][..., None], now.outputs())

    def passed(self, part: Unit) -> Map | None:
        """From a change before the edit of a part, to the change after. None passes everything."""
        lost = self.lost(part)
        return lost and replace(lost, kept=True)

    def lost(self, part: Unit) -> Lost | None:
        if part not in self._cuts.nodes or self.edit.ablation.only_adds:
            return None
        return Lost(self._replacement, self._cuts.nodes[part][:, self.pair.alignment.index])


def beyond_rounding(
    change: Float[Tensor, "*rows n"], x: Float[Tensor, "*sized n"]
) -> Bool[Tensor, "*rows"]:
    """The rows at which a change in x is more than its rounding."""
    sizes = x.nan_to_num(neginf=0).abs().amax(-1)
    return change.nan_to_num().abs().amax(-1) > _ROUNDINGS * rounding_of(x) * sizes


def _moved(before: Tensor, after: Tensor) -> Bool[Tensor, "pos"]:
    return beyond_rounding(after - before, before).flatten(0, -2).any(0)


class _Watch(Hooks):
    """Passes everything on to the edit, and compares what comes back."""

    def __init__(self, patch: Patch, plain: Trace) -> None:
        self.patch, self.last = patch, Unit("stream", len(plain.mixers))
        self.touched: set[Unit] = set()
        self.arriving: dict[Unit, Float[Tensor, "prompt pos d"]] = {}
        self.moved = torch.zeros(plain.order.length, dtype=torch.bool, device=plain.weights.device)
        self._rewritten: dict[Unit, Tensor] = {}
        self._bypassed: dict[Unit, Tensor] = {}  # the streams that an edge's receivers did not read

    def read(self, sublayer: Unit, stream: Tensor) -> Reading:
        self._forget_untouched()
        reading = self.patch.read(sublayer, stream)
        if reading.stream is not stream:
            self._bypassed[sublayer] = stream
        for seen in (reading.stream, *reading.own.values()):
            if seen is not stream:
                self.moved |= _moved(stream, seen)
                self.touched.add(self.last if sublayer == LOGITS else sublayer.whole)
        for heads, _ in reading.blocked:
            self.moved |= heads.flatten(0, -2).any(0)
            self.touched.add(sublayer)
        return reading

    def write(self, part: Unit, inner: UnitValues) -> Tensor:
        written = self.patch.write(part, inner)
        if part.kind == "stream":
            self.arriving[part] = inner.squeeze(-2)
        if part.port in (ADDED, NEURONS):
            self._rewritten[part] = written
        if written is not inner and written.dim() == inner.dim():
            self.moved |= _moved(inner.flatten(-2), written.flatten(-2))
            if part.kind == MIDDLE:  # It counts as part of what the heads add.
                part = Unit("head", part.layer, port=ADDED)
                self._rewritten[part] = self._rewritten[part] + (written - inner)
            self.touched.add(part.whole)
        return written

    def ran(self, sublayer: Unit, trace: SublayerTrace) -> None:
        self.patch.ran(sublayer, trace)

    def completed(self, trace: Trace) -> Trace:
        """Secants are between the streams themselves, whatever a patched edge showed its receiver."""
        trace.finish()
        self._forget_untouched()

        def heads(layer: int) -> MixerTrace:
            seen, part = trace.mixers[layer], Unit("head", layer)
            if self._bypassed.keys().isdisjoint([part, part.at(LENT)]):
                return seen
            lender = seen.weights.lender
            lent = Reading(trace.stream(lender.layer)) if lender else None
            reading = Reading(trace.stream(layer), lent=lent)
            return trace.memo(layer, "heads", partial(seen.from_streams, reading))

        def mlp(layer: int) -> MlpTrace:
            seen = trace.mlps[layer]
            if (stream := self._bypassed.get(Unit("mlp", layer))) is None:
                return seen
            whole = trace.memo(
                layer, "mlp", partial(feed_forward, seen.weights, stream, seen.per_layer)
            )
            return replace(whole, output=seen.output)

        mixers, mlps = ByLayer(list(trace.mixers), heads), ByLayer(list(trace.mlps), mlp)
        return replace(trace, mixers=mixers, mlps=mlps, rewritten=dict(self._rewritten))

    def _forget_untouched(self) -> None:
        self._rewritten = {p: x for p, x in self._rewritten.items() if p.whole in self.touched}
