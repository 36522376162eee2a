"""All the paths through each step, neuron or feature.

That is what it writes on the way forwards, times its covector on the way back. So one pass back
from the target serves them all, however many there are.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from pathsum.errors import PathsumError
from pathsum.linear.branches import Branch
from pathsum.linear.members import Detail, in_detail, moment_of
from pathsum.linear.run import LinearRun
from pathsum.linear.stages import Moment, Source, Stage
from pathsum.linear.targets import exact
from pathsum.model.maps import At, Chain, Scale
from pathsum.model.units import ADDED, DICTIONARY_KINDS, NEURONS, OWN_WEIGHTS, PORTS, UNNORMED, Unit
from pathsum.paths.flow import Crossing, Plan, flow
from pathsum.paths.sets import PathSet
from pathsum.progress import track

ByUnit = Float[Tensor, "prompt pos unit"]
_NUMBERS_AT_ONCE = 1 << 20


class UnitShares(NamedTuple):
    """The paths through each of some units of one layer, which they enter by one port."""

    kind: str
    layer: int
    numbers: Int[Tensor, "unit"]
    values: ByUnit
    port: str = ""

    @property
    def units(self) -> list[Unit]:
        return [Unit(self.kind, self.layer, number, self.port) for number in self.numbers.tolist()]


def through_each_step(paths: PathSet) -> Iterator[tuple[Branch, ByUnit]]:
    for _, found in _through_branches(paths, paths.run.steps, flow(backward_plan(paths))):
        yield from found.items()


def through_with_weights(paths: PathSet) -> Iterator[UnitShares]:
    """Through each step, with the paths that start at its own weights. A unit may come twice."""
    for crossing, found in _through_branches(paths, paths.run.steps, flow(backward_plan(paths))):
        yield from by_port(paths.run, found)
        stage = crossing.planned.stage
        own = {source.unit.kind for source in stage.sources if stage.is_stepped(source)}
        for shares in _from_sources(paths, crossing, own):
            yield shares._replace(kind=OWN_WEIGHTS[shares.kind])


def through_anywhere(paths: PathSet) -> Iterator[UnitShares]:
    """`through_with_weights`, for a caller that adds the positions up.

    With no pattern, a port's paths are then what it reads times its covector there, so nothing is mixed
    on the way forwards. The same pass meets every source, and so gives the sum of all paths.
    """
    run, at = paths.run, paths.run.everywhere
    if not paths.is_measured:
        yield from through_with_weights(paths)
        return
    g, total = run.target_covectors(), []
    read: dict[Moment, Tensor] = {}
    for stage in track(run.stages[::-1], "Summing paths"):
        for source in stage.sources:
            kind, layer, _, port = source.unit
            if (vectors := source.vectors(at)) is None:
                continue
            total.append(own := torch.linalg.vecdot(g, vectors))
            if stage.is_stepped(source):
                basis = source.basis
                numbers, values = (
                    (basis.numbers, basis.shares(g, at))
                    if basis
                    else (run.index([-1]), own[..., None])
                )
                yield UnitShares(OWN_WEIGHTS[kind], layer, numbers, values, port)
        for branch in stage.steps:
            on_read = branch.on_read(g, at)
            yield from by_port(run, {branch: _times_what_is_read(run, branch, on_read)})
            moment = stage.read_by(branch)
            read[moment] = branch.read_transposed(on_read, at) + read.get(moment, 0)
        if wire := stage.wire:
            g = g + wire.read_transposed(wire.write_transposed(g, at), at)
        g = g + read.pop(stage.moment, 0)
    paths.found_sums(exact(torch.cat([run.zeros(len(run.cases), 0), *total], 1)).sum(1))


def _times_what_is_read(
    run: LinearRun, branch: Branch, g: Float[Tensor, "prompt pos unit r"]
) -> ByUnit:
    """Some positions at a time, since fresh memory for a long prompt costs more than the work."""
    read, step = run.measured[branch].read, max(1, _NUMBERS_AT_ONCE // g[:, 0].numel())
    places = (At(run.prompts, slice(first, first + step)) for first in range(0, g.shape[1], step))
    return torch.cat([torch.linalg.vecdot(read(at), g[:, at.positions]) for at in places], 1)


def through_each_unit(
    paths: PathSet, kinds: Collection[str], crossings: Iterable[Crossing] | None = None
) -> Iterator[UnitShares]:
    """Of these kinds, as steps or as sources. A pass back that was kept can give its `crossings`.

    Neurons count on the wire too, though their MLP does not. A source with no layer may enter in
    many stages, and comes once for each.
    """
    run = paths.run
    branches = [
        branch
        for stage in run.stages
        for branch in stage.branches
        if branch.units.kind in kinds and (branch in stage.steps or branch.units.kind == "neuron")
    ]
    back = flow(backward_plan(paths)) if crossings is None else crossings
    for crossing, found in _through_branches(paths, branches, back):
        yield from by_port(paths.run, found)
        yield from _from_sources(paths, crossing, kinds)


def by_port(run: LinearRun, found: dict[Branch, ByUnit]) -> Iterator[UnitShares]:
    for branch, through in found.items():
        units = branch.units
        numbers = run.index([-1] if units.kind == "mlp" else range(units.count))
        for port, values in zip(units.ports, through.chunk(len(units.ports), -1), strict=True):
            yield UnitShares(units.kind, units.layer, numbers, values, port)


def by_neuron(paths: PathSet) -> PathSet:
    """The same paths, in a run whose MLPs are taken neuron by neuron."""
    run = paths.run
    layers = list(run.model.weights.neuron_counts())
    return PathSet(in_detail(run, Detail(neurons=layers)), paths.pattern)


class Members:
    """All paths through each neuron, or from each part of a dictionary, in blocks by layer."""

    def __init__(self, paths: PathSet, kind: str) -> None:
        if kind == "feature" and not paths.run.codes:
            raise PathsumError("A split by feature needs a dictionary. Give `dictionary=`.")
        self.paths = by_neuron(paths) if kind == "neuron" else paths
        blocks = through_each_unit(self.paths, [kind] if kind == "neuron" else DICTIONARY_KINDS)
        self.blocks = sorted(blocks, key=lambda block: block.layer)
        self.overlap = kind == "neuron" and paths.run.case.view != "source"

    def paths_in(
        self, chosen: Sequence[Bool[Tensor, "#prompt #pos unit"]]
    ) -> Float[Tensor, "prompt"]:
        """The sum of the paths that pass any of some members of each block, each path once."""
        pairs = list(zip(self.blocks, chosen, strict=True))
        if self.overlap:
            return self.paths.sums - _avoiding(
                self.paths, {block.layer: mask for block, mask in pairs}
            )
        nothing = torch.zeros_like(self.paths.run.target.totals)
        return sum((exact(block.values * mask).sum((1, 2)) for block, mask in pairs), nothing)


def _avoiding(
    paths: PathSet, neurons: Mapping[int, Bool[Tensor, "#prompt #pos neuron"]]
) -> Float[Tensor, "prompt"]:
    """The sum of the paths that pass none of some neurons, by layer."""

    def silenced(branch: Branch) -> Branch:
        if branch.units.kind != "neuron" or branch.units.layer not in neurons:
            return branch
        kept = (~neurons[branch.units.layer]).to(run.model.weights.dtype)
        return replace(branch, reader=Chain(branch.reader, Scale(kept)))

    def without(stage: Stage) -> Stage:
        steps = tuple(map(silenced, stage.steps))
        return replace(stage, steps=steps, wire=stage.wire and silenced(stage.wire))

    run = paths.run
    quiet = replace(run, every_stage=tuple(map(without, run.every_stage)), measured={})
    return PathSet(quiet, paths.pattern).sums


def backward_plan(paths: PathSet) -> Plan:
    plan = Plan(paths.run, paths.automaton, backward=True)
    plan.cost.check("This pass back from the target", "Use a simpler pattern or a shorter prompt.")
    return plan


def _through_branches(
    paths: PathSet, branches: Collection[Branch], back: Iterable[Crossing]
) -> Iterator[tuple[Crossing, dict[Branch, ByUnit]]]:
    """Each stage on the way back, with the paths through each unit of any of these branches."""
    run, at = paths.run, paths.run.everywhere

    def wanted(crossing: Crossing) -> list[Branch]:
        return [branch for branch in crossing.handed if branch in branches]

    if paths.is_measured or not branches:
        for crossing in back:
            found = {}
            for branch in wanted(crossing):
                mixed = run.measured[branch].mixed(at)
                found[branch] = (mixed * crossing.handed[branch].inner[0]).sum(-1)
            yield crossing, found
        return
    written = {}
    for crossing in flow(Plan(run, paths.automaton)):
        for branch in wanted(crossing):
            streams, mixed = crossing.handed[branch]
            written[branch] = [crossing.planned.after[stream] for stream in streams], mixed
    for crossing in back:
        found = {}
        for branch in filter(written.__contains__, crossing.planned.stage.branches):
            keys, mixed = written.pop(branch)
            covectors = crossing.before[[crossing.planned.before.index(key) for key in keys]]
            found[branch] = (mixed * branch.write_transposed(covectors, at)).sum((0, -1))
        yield crossing, found


def _from_sources(
    paths: PathSet, crossing: Crossing, kinds: Collection[str]
) -> Iterator[UnitShares]:
    run, planned = paths.run, crossing.planned
    # At each position, a source's paths are those of the one state that it starts there.
    covectors: dict[Source, Tensor] = {}
    for source, stream in planned.entries:
        if source.unit.kind in kinds:
            here = paths.automaton.start(source.unit) == planned.before[stream].state
            covectors[source] = covectors.get(source, 0) + crossing.before[stream] * here[..., None]
    for source, g in covectors.items():
        yield from source_shares(run, source, g, run.everywhere)


def source_shares(
    run: LinearRun, source: Source, g: Float[Tensor, "prompt pos d"], at: At
) -> Iterator[UnitShares]:
    kind, layer, _, port = source.unit
    if basis := source.basis:
        yield UnitShares(kind, layer, basis.numbers, basis.shares(g, at), port)
    elif (vectors := source.vectors(at)) is not None:
        yield UnitShares(kind, layer, run.index([-1]), (g * vectors).sum(-1, keepdim=True))


# The parts of heads, and then those of an MLP.
_IN_ORDER = (*PORTS, "A", "O", ADDED, NEURONS, UNNORMED, "")


class Covectors:
    """From one pass back over all paths."""

    def __init__(self, paths: PathSet) -> None:
        self.paths, self.run = paths.all, paths.all.run
        self.crossings = list(flow(backward_plan(paths.all)))
        self.after: dict[Stage, Float[Tensor, "prompt pos d"]]
        self.after = {crossing.planned.stage: crossing.before.sum(0) for crossing in self.crossings}

    def on(self, part: Unit) -> Float[Tensor, "prompt pos wide"]:
        """With the part's units side by side. It is zero where no path to the target passes."""
        run = self.run
        moment = moment_of(part, run.model.weights)
        earlier = [stage for stage in run.stages if stage.moment <= moment]
        in_time = moment < run.target.moment or (part.is_stream and moment == run.target.moment)
        if earlier and in_time and not self.is_replaced(part):
            return run.rules.writer(part).transpose(self.after[earlier[-1]])
        return run.zeros(len(run.cases), run.length, run.model.weights.width_of(part))

    def is_replaced(self, part: Unit) -> bool:
        """Whether a dictionary stands in for something further on in the same sublayer."""
        return any(
            each.writes.sublayer == part.sublayer
            and _IN_ORDER.index(part.port) < _IN_ORDER.index(each.writes.port)
            for each in self.run.dictionaries
        )

    def on_read(self, stage: Stage, branch: Branch) -> Float[Tensor, "prompt pos unit r"]:
        """On what each unit of a branch reads."""
        return branch.on_read(self.after[stage], self.run.everywhere)


def through_the_stream(paths: PathSet) -> Float[Tensor, "prompt layer pos"]:
    """The paths that are at each position as they enter each layer, and last the final norm."""
    run, covectors, found = paths.run, Covectors(paths), []
    for layer in range(len(run.model.weights.blocks) + 1):
        stream = run.rules.explained(run.trace.stream(layer))[run.prompts]
        found.append((stream * covectors.on(Unit("stream", layer))).sum(-1))
    return run.alignment.by_position(torch.stack(found, 1))
