"""All the paths through each step, neuron or feature.

That is what it writes on the way forwards, times its covector on the way back. So one pass back
from the target serves them all, however many there are.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from pathsum.errors import PathsumError
from pathsum.linear.branches import Branch
from pathsum.linear.members import Detail, moment_of, opened, writer
from pathsum.linear.stages import Source, Stage
from pathsum.linear.targets import exact
from pathsum.model.maps import Chain, Scale
from pathsum.model.units import ADDED, DICTIONARY_KINDS, NEURONS, UNNORMED, Unit
from pathsum.paths.flow import Crossing, Plan, flow
from pathsum.paths.sets import PathSet

ByUnit = Float[Tensor, "prompt pos unit"]


class Shares(NamedTuple):
    """The paths through some neurons or features of one layer, or from one other source."""

    kind: str
    layer: int
    numbers: Int[Tensor, "unit"]
    values: ByUnit


def through_each_step(paths: PathSet) -> Iterator[tuple[Branch, ByUnit]]:
    for _, found in _through_branches(paths, lambda stage: stage.steps):
        yield from found.items()


def by_neuron(paths: PathSet) -> PathSet:
    """The same paths, in a run whose MLPs are taken neuron by neuron."""
    run = paths.run
    layers = list(run.model.weights.neuron_counts())
    return PathSet(opened(run, Detail(neurons=layers)), paths.pattern)


def through_each_neuron(paths: PathSet) -> Iterator[Shares]:
    """For paths that are `by_neuron`. A neuron may be a step, on the wire, or a source."""

    def neurons(stage: Stage) -> list[Branch]:
        return [branch for branch in stage.branches if branch.units.kind == "neuron"]

    for crossing, found in _through_branches(paths, neurons):
        for branch, values in found.items():
            numbers = torch.arange(len(branch.units), device=values.device)
            yield Shares("neuron", branch.units.layer, numbers, values)
        yield from _from_sources(paths, crossing, ("neuron",))


def from_each_source(paths: PathSet, kinds: tuple[str, ...]) -> Iterator[Shares]:
    for crossing in flow(backward_plan(paths)):
        yield from _from_sources(paths, crossing, kinds)


class Members:
    """All paths through each neuron, or from each part of a dictionary, in blocks by layer."""

    def __init__(self, paths: PathSet, kind: str) -> None:
        if kind == "feature" and not paths.run.codes:
            raise PathsumError("A split by feature needs a dictionary. Give `dictionary=`.")
        if kind == "neuron":
            self.paths = by_neuron(paths)
            blocks = through_each_neuron(self.paths)
        else:
            self.paths, blocks = paths, from_each_source(paths, DICTIONARY_KINDS)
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
    paths: PathSet, among: Callable[[Stage], Iterable[Branch]]
) -> Iterator[tuple[Crossing, dict[Branch, ByUnit]]]:
    """Each stage on the way back, with the paths through each unit of some of its branches."""
    run, back, at = paths.run, backward_plan(paths), paths.run.everywhere

    def wanted(crossing: Crossing) -> list[Branch]:
        return [branch for branch in among(crossing.leg.stage) if branch in crossing.handed]

    if paths.is_measured:
        for crossing in flow(back):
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
            written[branch] = [crossing.leg.after[stream] for stream in streams], mixed
    for crossing in flow(back):
        found = {}
        for branch in filter(written.__contains__, crossing.leg.stage.branches):
            keys, mixed = written.pop(branch)
            covectors = crossing.before[[crossing.leg.before.index(key) for key in keys]]
            found[branch] = (mixed * branch.write_transposed(covectors, at)).sum((0, -1))
        yield crossing, found


def _from_sources(paths: PathSet, crossing: Crossing, kinds: tuple[str, ...]) -> Iterator[Shares]:
    run, leg = paths.run, crossing.leg
    # At each position, a source's paths are those of the one state that it starts there.
    covectors: dict[Source, Tensor] = {}
    for source, stream in leg.entries:
        if source.unit.kind in kinds:
            here = paths.automaton.start(source.unit) == leg.before[stream].state
            covectors[source] = covectors.get(source, 0) + crossing.before[stream] * here[..., None]
    for source, g in covectors.items():
        kind, layer = source.unit.kind, source.unit.layer
        if source.basis:
            yield Shares(kind, layer, source.basis.numbers, source.basis.shares(g, run.everywhere))
        elif (vectors := source.vectors(run.everywhere)) is not None:
            yield Shares(kind, layer, run.index([-1]), (g * vectors).sum(-1, keepdim=True))


# The parts of heads, and then those of an MLP.
_IN_ORDER = ("Q", "K", "V", "A", "O", ADDED, NEURONS, UNNORMED, "")


class Covectors:
    """From one pass back over all paths."""

    def __init__(self, paths: PathSet) -> None:
        self.run = paths.all.run
        plan = backward_plan(paths.all)
        self.after: dict[Stage, Float[Tensor, "prompt pos d"]]
        self.after = {crossing.leg.stage: crossing.before.sum(0) for crossing in flow(plan)}

    def on(self, part: Unit) -> Float[Tensor, "prompt pos wide"]:
        """With the part's units side by side. It is zero where no path to the target passes."""
        run = self.run
        moment = moment_of(part, run.model.weights)
        earlier = [stage for stage in run.stages if stage.moment <= moment]
        in_time = moment < run.target.moment or (part.is_stream and moment == run.target.moment)
        if earlier and in_time and not self.is_replaced(part):
            return writer(run.rules, part).transpose(self.after[earlier[-1]])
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
        at = self.run.everywhere
        return branch.mixing.transpose(branch.write_transposed(self.after[stage], at), at.prompts)
