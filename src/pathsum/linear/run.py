"""The one linear run, which every exact number comes from: a batch of prompts, as linear stages."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from pathsum.budget import Cost
from pathsum.dictionaries.dictionary import Code, Dictionary
from pathsum.edits.edited import Edit, EditedRun
from pathsum.linear.branches import Branch
from pathsum.linear.building import build_stages
from pathsum.linear.contrast import Contrast
from pathsum.linear.edits import Edited
from pathsum.linear.frozen import Frozen
from pathsum.linear.lengths import Lengths
from pathsum.linear.stages import Measured, Phase, Rules, Source, Stage
from pathsum.linear.targets import (
    Readout,
    Target,
    contrast_target,
    frozen_target,
    readout_of,
    weights_target,
)
from pathsum.linear.weights import Weights
from pathsum.model.cases import Case
from pathsum.model.forward import Hooks, Trace, cost_of_passes, run_start
from pathsum.model.loading import Loaded
from pathsum.model.maps import At
from pathsum.model.positions import Tile
from pathsum.model.runs import Alignment, Pair, Run
from pathsum.model.units import INPUT, PARTS, TOKEN, Node, Unit


@dataclass(frozen=True, eq=False)
class LinearRun:
    """A model's stages, and a target. `prompts` says which of the trace's are `cases`.

    The engine counts *rows* of the stream from 0, and `positions` gives each one's position.
    """

    model: Loaded
    cases: Sequence[Case]
    rules: Rules
    every_stage: tuple[Stage, ...]
    measured: Mapping[Branch, Measured]
    readout: Readout
    target: Target
    prompts: slice
    codes: tuple[Code, ...] = ()  # what each dictionary makes of this run

    @cached_property
    def stages(self) -> tuple[Stage, ...]:
        """Those that a path to the target can cross."""
        before = [stage for stage in self.every_stage if stage.moment < self.target.moment]
        first = max((n for n, stage in enumerate(before) if stage.restarts), default=0)
        return (*before[first:], *filter(None, [self.target.own_weights]))

    @cached_property
    def live_stages(self) -> tuple[Stage, ...]:
        """From the first that starts a path. Before an edit or a changed weight, there is none."""
        for number, stage in enumerate(self.stages):
            if any(self.starts(s.unit, case) for s in stage.sources for case in self.cases):
                read = {later.reads_at for later in self.stages[number:]}
                lenders = [each for each in self.stages[:number] if each.moment in read]
                return (
                    *(replace(each, steps=(), wire=None, sources=()) for each in lenders),
                    *self.stages[number:],
                )
        return (replace(self.stages[-1], steps=(), reads_at=None),)

    @property
    def case(self) -> Case:
        """The first, which is the only one for questions that take one prompt at a time."""
        return self.cases[0]

    @property
    def trace(self) -> Trace:
        return self.rules.trace

    @property
    def real(self) -> Run:
        """The run of the whole batch of prompts, for experiments on a frozen one."""
        assert isinstance(self.rules.runs, Run)
        return self.rules.runs

    @property
    def alignment(self) -> Alignment:
        return self.rules.alignment

    @property
    def positions(self) -> Sequence[int]:
        return self.rules.positions

    @property
    def length(self) -> int:
        return len(self.positions)

    @property
    def width(self) -> int:
        return self.model.weights.width

    @property
    def device(self) -> torch.device:
        return self.model.weights.device

    @property
    def everywhere(self) -> At:
        return At(self.prompts)

    @cached_property
    def read(self) -> At:
        """Where the target is read."""
        return At(self.prompts, self.target.rows)

    @property
    def contrasted(self) -> bool:
        return isinstance(self.rules, Contrast)

    @property
    def remainder(self) -> Unit | None:
        """`length`, `edit` or `weights`, if two runs differ by more than one token for another."""
        return self.rules.remainder if isinstance(self.rules, Contrast) else None

    @property
    def edit(self) -> Edit | None:
        return self.rules.edited.edit if isinstance(self.rules, Edited) else None

    def by_run(self, read: Callable[[Trace], Tensor]) -> Float[Tensor, "run ..."]:
        """Anything that is measured, with an axis of runs even if there is only one."""
        found = self.rules.runs.measure(read)
        return found if self.contrasted else found[None]

    def starts(self, source: Unit, case: Case) -> Collection[int]:
        """The positions at which paths may start from a source."""
        return self.rules.starts(source, case)

    @property
    def reads_logits(self) -> bool:
        return self.readout.layer is None and not (self.target.attending or self.target.firing)

    @property
    def reads_one_prediction(self) -> bool:
        """Whether a vector at the target can be said to push some tokens up."""
        return self.reads_logits and len(self.case.reads) == 1

    def distances(self, rows: slice) -> Int[Tensor, "dst row"]:
        """How far back each row is from some of them. It is negative for one that is not seen."""
        back = self.trace.order.distances(
            Tile.at(self.at(self.index(self.positions[rows]))), self.device
        )
        return back.flatten(0, -2)[:, self.alignment.index]

    def at(self, rows: slice | Tensor = slice(None)) -> At:
        """Some rows of the first prompt, with no prompt axis."""
        return At(self.prompts.start or 0, rows)

    @cached_property
    def steps(self) -> tuple[Branch, ...]:
        return tuple(branch for stage in self.stages for branch in stage.steps)

    @cached_property
    def recurrent(self) -> tuple[Branch, ...]:
        """The steps that are Gated DeltaNet heads."""
        attending = self.model.weights.attention_layers
        return tuple(
            b for b in self.steps if b.units.kind == "head" and b.units.layer not in attending
        )

    @property
    def has_mlp_steps(self) -> bool:
        return any(branch.units.kind != "head" for branch in self.steps)

    @cached_property
    def sources(self) -> tuple[Unit, ...]:
        return tuple(dict.fromkeys(s.unit for stage in self.stages for s in stage.sources))

    @cached_property
    def _flops_of_a_vector(self) -> float:
        return 2.0 * sum(branch.size for stage in self.stages for branch in stage.branches)

    @property
    def flops_again(self) -> float:
        """What each pass spends on working out a lean run's layers again."""
        if not self.trace.memo.lean:
            return 0.0
        tokens, length = self.trace.start.input.shape[:-1].numel(), self.trace.order.length
        return cost_of_passes(self.model.weights, tokens, length=length).flops

    def cost(self, vectors: int, numbers: int = 0, passes: int = 1) -> Cost:
        """Of carrying so many vectors through every stage, while so many numbers are held."""
        memory = numbers * self.model.weights.dtype.itemsize
        flops = vectors * self._flops_of_a_vector + passes * self.flops_again
        return Cost(flops, memory, self.device)

    @property
    def dictionaries(self) -> list[Dictionary]:
        return [code.dictionary for code in self.codes]

    def code(self, layer: int) -> Code:
        return next(code for code in self.codes if code.dictionary.layer == layer)

    def label(self, unit: Unit) -> str | None:
        """The user's own, for a feature."""
        if unit.kind != "feature":
            return None
        return self.code(unit.layer).dictionary.labels.get(unit.number)

    def whole(self, source: Unit) -> Unit:
        """The parts of input are known as input, unless a dictionary has left only the biases."""
        return INPUT if source in PARTS and TOKEN in self.sources else source

    def target_covectors(self) -> Float[Tensor, "prompt pos d"]:
        """Where a pass back starts: zero, but at the positions that are read."""
        g = self.zeros(len(self.cases), self.length, self.width)
        g[:, self.target.rows] = self.target.covectors
        return g

    def node(self, unit: Unit, row: int) -> Node:
        return Node(unit, self.positions[row])

    def zeros(self, *shape: int) -> Tensor:
        return self.trace.start.input.new_zeros(shape)

    def index(self, values: Sequence[object]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)

    def only(self, prompt: int) -> "LinearRun":
        """One prompt of a whole batch."""
        if len(self.cases) == 1:
            return self
        one = slice(prompt, prompt + 1)
        target = self.target.of(one, self._own_reads(self.cases[prompt]))
        return replace(self, cases=self.cases[one], target=target, prompts=one)

    def ends_of(self, case: Case) -> list[int]:
        """The positions at which a prompt's paths end."""
        return [self._ends[n] for n in self._own_reads(case)]

    def _own_reads(self, case: Case) -> list[int]:
        """A padded batch's target is read wherever any of its prompts' is."""
        return [n for n, j in enumerate(self._ends) if self._read_alike or j in case.reads]

    @cached_property
    def _read_alike(self) -> bool:
        return all(case.reads == self.case.reads for case in self.cases)

    @cached_property
    def _ends(self) -> list[int]:
        return [self.positions[row] for row in self.target.rows.tolist()]

    def read_later(self, branch: Branch, x: Tensor, at: At) -> Callable[[], Tensor]:
        """What a step reads of x. A lean run holds x itself if that is narrower, and reads it again."""
        if self.trace.memo.lean and len(branch.units) * branch.width > self.width:
            return partial(branch.read, x.clone(), at)
        read = branch.read(x, at)
        return lambda: read

    def aimed_at(self, target: Target) -> "LinearRun":
        return replace(self, target=target)

    def aimed_within(self, target: Target) -> "LinearRun":
        """At something inside a sublayer. What differs in that sublayer itself is on no path."""
        if self.remainder:
            target = replace(target, constants=target.unexplained(self.rules))
        return self.aimed_at(target)

    @cached_property
    def direct(self) -> dict[Stage, Float[Tensor, "prompt read d"]]:
        """The target's covectors on what each stage writes straight to it. An edit may intervene."""
        g, found = self.target.covectors, {}
        for stage in reversed(self.stages):
            found[stage] = g
            if stage.wire and stage.acts_on_stream:
                g = g + stage.wire.reader.transpose(g, self.read)
        return found

    def asking(self, case: Case) -> "LinearRun":
        """The same run of one prompt, with another position and target token."""
        readout, target = _aim(self.model, [case], self.rules)
        return replace(
            self, cases=[case.alone() if self.edit else case], readout=readout, target=target
        )

    def viewed(self, view: str) -> "LinearRun":
        """With no dictionaries."""
        stages, measured = build_stages(self.rules, view)
        cases = [replace(case, view=view) for case in self.cases]
        return replace(self, cases=cases, every_stage=stages, measured=measured, codes=())

    def fed(self, inputs: Float[Tensor, "prompt pos n"]) -> "LinearRun":
        """The same maps with these tokens' inputs as the only source. Nothing of it is measured."""
        start = run_start(self.trace.weights, inputs, self.trace.order, Hooks(), self.trace)
        parts = [self.rules.norm(start.norm).forward(start.input), None, None]

        def sources(stage: Stage) -> tuple[Source, ...]:
            if start.per_layer is None or stage.phase != Phase.MLP or self.case.view == "source":
                return ()
            trace, per_layer = self.trace.mlps[stage.layer], start.per_layer[..., stage.layer, :]
            return (Source.of(TOKEN, self.rules.whole_mlp(trace, per_layer)[1][TOKEN]),)

        first = Stage(-1, sources=tuple(map(Source.of, PARTS, parts)))
        stages = [replace(stage, sources=sources(stage)) for stage in self.stages[1:]]
        return replace(self, every_stage=(first, *stages), measured={})


def runs_held(*, contrasted: bool, apart: bool = False, replaced: bool = False) -> int:
    """How many runs' worth of memory a linear run takes.

    Two that were run `apart` are also kept stacked. An edit's sites may be `replaced` from one more.
    """
    return (1 + contrasted) * (1 + apart) + replaced


def freeze(model: Loaded, cases: Sequence[Case], runs: int = 1) -> LinearRun:
    """Run a batch of cases, and hold the run. The caller will hold so many `runs` at once."""
    return _linear_run(model, cases, Frozen(Run.of(model, cases, runs)))


def contrast(model: Loaded, cases: Sequence[Case], runs: int = 0) -> LinearRun:
    """Run such a batch beside its contrasts, or in another model, and take the secants between them."""
    run = Run.of(model, cases, runs or runs_held(contrasted=True, apart=model.mean is not None))
    if model.mean:
        pair = Pair.of_traces(model.mean, run.trace, run.on_contrasts().trace)
        return _linear_run(model, cases, Weights(pair))
    return _linear_run(model, cases, (Lengths if cases[0].slots else Contrast)(Pair.of_tokens(run)))


def edited(model: Loaded, cases: Sequence[Case], edit: Edit) -> LinearRun:
    """Run such a batch with an edit and without. Any contrast only gives the replacement."""
    runs = runs_held(contrasted=True, apart=True, replaced=edit.ablation.kind == "contrast")
    rules = Edited(EditedRun(Run.of(model, cases, runs), edit))
    return _linear_run(model, [case.alone() for case in cases], rules)


def _aim(model: Loaded, cases: Sequence[Case], rules: Rules) -> tuple[Readout, Target]:
    normed = rules.trace.end.output
    if not isinstance(rules, Contrast):
        readout = readout_of(model, cases, normed)
        return readout, frozen_target(rules, cases, readout)
    # As in `patch`, the target that an edit is judged by is the plain run's prediction.
    readout = readout_of(model, cases, normed[int(isinstance(rules, Edited))])
    if not (model.other and isinstance(rules, Weights)):
        return readout, contrast_target(rules, cases, readout)
    aimed = [replace(case, target=own) for case, own in zip(cases, readout.tokens, strict=True)]
    return readout, weights_target(rules, cases, readout, readout_of(model.other, aimed, normed[1]))


def _linear_run(model: Loaded, cases: Sequence[Case], rules: Rules) -> LinearRun:
    stages, measured = build_stages(rules, cases[0].view)
    readout, target = _aim(model, cases, rules)
    return LinearRun(model, cases, rules, stages, measured, readout, target, slice(None))
