"""Interventions on the real model, each beside the same intervention on the frozen one."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from pathsum.edits.edges import EdgeCuts
from pathsum.edits.graph import Graph
from pathsum.edits.hooks import Along, Cuts, Patch, change_alone
from pathsum.edits.replacements import Ablation, Replacement, Written
from pathsum.edits.sites import Place, Site
from pathsum.linear.run import LinearRun
from pathsum.linear.targets import at_reads, exact, metric_values, reads_of
from pathsum.model import generating
from pathsum.model.cases import Case
from pathsum.model.forward import HOLDS, Hooks, MlpTrace, SublayerTrace, UnitValues, activation
from pathsum.model.linear import FrozenNorm
from pathsum.model.loading import Loaded
from pathsum.model.mixer import Reading
from pathsum.model.runs import Run
from pathsum.model.units import DIVIDED, NORMED, Unit, neurons_of
from pathsum.progress import track

_ROWS_AT_ONCE = 1024
MOST_TOKENS = 100


def rerun(
    run: LinearRun, hooks: Hooks, hold: Collection[str] = (), first_layer: int = -1
) -> Float[Tensor, "*experiment prompt pos d"]:
    """The final normed stream under some hooks. Layers before `first_layer` are taken as they were."""
    return run.real.output_under(hooks, hold, first_layer)


def targets(
    run: LinearRun, normed: Float[Tensor, "*batch prompt pos d"] | None = None
) -> Float[Tensor, "*batch prompt"]:
    """Each prompt's metric, for a final normed stream or else for the run's own."""
    own = run.readout.stream(run.trace)
    normed = own if normed is None else normed
    if run.case.metric == "logit":
        return run.readout.measure(normed)
    logits, whole = _logits_read(run, normed), _logits_read(run, own)
    each = zip(run.cases, run.readout.tokens, logits.unbind(-3), whole, strict=True)
    return torch.stack([metric_values(*one) for one in each], -1)


@dataclass(frozen=True, eq=False)
class Gauge:
    """How a batch's target is read in a patched run. That may be from a neuron or a feature `firing`."""

    run: LinearRun
    firing: Place | None = None
    only_measured: bool = False

    @property
    def part(self) -> Unit | None:
        """Where it is read, unless that is after the final norm."""
        if self.firing:
            dictionary = self.firing.dictionary
            return dictionary.reads if dictionary else neurons_of(self.firing.unit.layer)
        return None if self.run.case.layer is None else Unit("stream", self.run.case.layer)

    def untouched(self) -> Float[Tensor, "prompt"]:
        if self.firing and self.part:
            return self._fired(self.firing, activation(self.run.trace, self.part))
        return targets(self.run)

    def under(
        self, hooks: Hooks, hold: Collection[str], first_layer: int
    ) -> Float[Tensor, "*experiment prompt"]:
        run = self.run
        if self.part is None:
            return targets(run, rerun(run, hooks, hold, first_layer))
        rerun(run, watch := _Watch(hooks, self.part), hold, first_layer)
        if watch.found is None:  # It comes before all that was changed.
            return self.untouched()
        if self.firing:
            return self._fired(self.firing, watch.found)
        stream = watch.found.squeeze(-2)
        if end := run.readout.end(run.trace):
            stream, _ = run.model.weights.final_norm.apply(stream, end.norm if hold else None)
        return targets(run, stream)

    def _fired(self, firing: Place, x: UnitValues) -> Float[Tensor, "*experiment prompt"]:
        read = at_reads(x.flatten(-2), [[case.position] for case in self.run.cases])[..., 0, :]
        if (dictionary := firing.dictionary) is None:
            return exact(read[..., firing.unit.number])
        rows = dictionary.as_read(read.flatten(0, -2)[None])
        return exact(dictionary.coder.preactivation(firing.unit.number, rows)[0]).view(
            read.shape[:-1]
        )


class _Watch(Hooks):
    """Passes everything on to an experiment, and keeps what it leaves at one part."""

    def __init__(self, hooks: Hooks, part: Unit) -> None:
        self.hooks, self.part = hooks, part
        self.found: Tensor | None = None

    def read(self, sublayer: Unit, stream: Tensor) -> Reading:
        return self.hooks.read(sublayer, stream)

    def write(self, part: Unit, inner: UnitValues) -> Tensor:
        written = self.hooks.write(part, inner)
        if part == self.part:
            self.found = written
        return written

    def ran(self, sublayer: Unit, trace: SublayerTrace) -> None:
        self.hooks.ran(sublayer, trace)
        is_read = self.part.port in (DIVIDED, NORMED) and sublayer == self.part.whole
        if is_read and isinstance(trace, MlpTrace):
            bare = FrozenNorm(trace.norm.norm.bare, trace.norm.divisor)
            norm = bare if self.part.port == DIVIDED else trace.norm
            self.found = norm.affine(trace.stream).unsqueeze(-2)


def hooks_for(
    run: Run,
    graph: Graph,
    sites: Sequence[Site],
    replacement: Replacement,
    *,
    frozen: bool = False,
) -> Hooks:
    if sites[0].path:
        return Along(run, sites[0].path, replacement, frozen=frozen)
    return Patch(graph, replacement, Cuts.of(run, graph, sites), frozen=frozen)


def effects(
    gauge: Gauge, graph: Graph, sites: Sequence[Site], replacement: Replacement
) -> Float[Tensor, "site kind prompt"]:
    """The change in each target: through the direct edge alone, when frozen, and as measured."""
    run, before, found = gauge.run, gauge.untouched(), dict[int, Tensor]()
    for numbers in track(_together(run, sites), "Patching"):
        some = [sites[number] for number in numbers]
        changes = before.new_full((len(some), 3, len(before)), torch.nan)
        if gauge.part is None and not gauge.only_measured:
            changes[:, 0] = exact(torch.stack([_direct(run, graph, s, replacement) for s in some]))
        for kind, hold in ((2, ()),) if gauge.only_measured else ((1, HOLDS), (2, ())):
            hooks = hooks_for(run.real, graph, some, replacement, frozen=bool(hold))
            changes[:, kind] = gauge.under(hooks, hold, some[0].first_layer) - before
        found |= zip(numbers, changes, strict=True)
    return torch.stack([found[number] for number in range(len(sites))])


def kept(
    run: LinearRun,
    graph: Graph,
    keep: Shaped[Tensor, "receiver sender"],
    replacement: Replacement,
    hold: Collection[str] = (),
) -> Float[Tensor, "prompt pos d"]:
    """The final normed stream when every edge outside a circuit carries the replacement."""
    return rerun(run, Patch(graph, replacement, Cuts(edges=EdgeCuts.keeping(graph, keep))), hold)


def divergence(run: LinearRun, normed: Float[Tensor, "prompt pos d"]) -> Float[Tensor, "prompt"]:
    """The KL divergence of another stream's predictions from the run's own, summed, in nats."""
    own, other = _logits_read(run, torch.stack([run.trace.end.output, normed])).log_softmax(-1)
    return (own.exp() * (own - other)).sum((-2, -1))


def _logits_read(
    run: LinearRun, normed: Float[Tensor, "*batch pos d"]
) -> Float[Tensor, "*batch read vocab"]:
    return exact(run.model.weights.logits(at_reads(normed, reads_of(run.cases))))


def _together(run: LinearRun, sites: Sequence[Site]) -> list[list[int]]:
    """Sites with no edges or paths are run side by side, from the first layer that they change."""
    plain = [n for n, site in enumerate(sites) if site.nodes and not site.has_edges]
    plain.sort(key=lambda n: sites[n].first_layer)
    size = max(1, _ROWS_AT_ONCE // (len(run.cases) * run.length))
    layers = [list(group) for _, group in groupby(plain, lambda n: sites[n].first_layer)]
    groups = [
        layer[start : start + size] for layer in layers for start in range(0, len(layer), size)
    ]
    return groups + [[n] for n in sorted(set(range(len(sites))) - set(plain))]


def _direct(
    run: LinearRun, graph: Graph, site: Site, replacement: Replacement
) -> Float[Tensor, "prompt"]:
    """What goes straight to the logit. It is NaN where that has no meaning."""
    total, weights = run.zeros(len(run.cases)), run.model.weights
    if site.path or site.neuron_edges or run.case.metric != "logit":
        return total + torch.nan
    if (place := site.only_place) and place.is_member:
        change = change_alone(run.real, place, replacement, frozen=True)[:, run.target.rows]
        return (change * run.target.covectors).sum((1, 2)) * weights.carried(
            place.depth[0], len(weights.blocks)
        )
    if not all(place.is_output for place in site.nodes):
        return total + torch.nan
    cuts = Cuts.of(run.real, graph, [site])
    cut = graph.edges.new_zeros(len(run.cases), run.length, len(graph.senders))
    for sublayer, mask in cuts.nodes.items():
        cut[..., graph.sublayers[sublayer].senders] = mask[0]
    if cuts.edges is not None:
        cut |= cuts.edges.into_logits(graph)
    replaced = graph.senders if site.keep is not None else [place.unit for place in site.replaced]
    for sublayer in dict.fromkeys(unit.sublayer for unit in replaced):
        clean = Written.at(run.trace, sublayer)
        own = cut[:, run.target.rows, graph.sublayers[sublayer].senders]
        for term in replacement.written(sublayer, clean).less(clean):
            effects = (term.outputs(at=run.read) * run.target.covectors[:, :, None]).sum(-1)
            total += (effects * own).sum((1, 2)) * weights.carried(
                sublayer.layer, len(weights.blocks)
            )
    return total


def generate(
    model: Loaded,
    cases: Sequence[Case],
    graph: Graph,
    ablation: Ablation,
    site: Site | None,
    count: int,
) -> list[tuple[int, ...]]:
    """Each prompt's next tokens, with the site replaced at the new ones too."""
    cases = [case.unanswered() for case in cases]
    if site is None:
        return generating.generate(model, cases, count)

    def output(run: Run) -> Tensor:
        hooks = hooks_for(run, graph, [site], ablation.on(run))
        return run.output_under(hooks, first_layer=site.first_layer)

    # Between prompts of unequal length, these go by slots, which a cache does not have.
    by_slot = any(set(place.ports) & set("QKA") or place.ignores for place in site.replaced)
    return generating.generate(model, cases, count, output, cached=not (cases[0].slots and by_slot))
