"""From a run's rules to its stages.

A sublayer's maps hold its trace. So in a lean run the stages have stand-ins for them, which know
their sizes, and make the sublayer linear again whenever they are used.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

from torch import Tensor

from pathsum.linear.branches import Branch, Mixing, Pulled
from pathsum.linear.contrast import Contrast
from pathsum.linear.stages import Linearised, Measured, Moment, Phase, Rules, Source, Stage
from pathsum.model.maps import EVERYWHERE, At, Map, Times
from pathsum.model.memory import Memo
from pathsum.progress import track


def build_stages(rules: Rules, view: str) -> tuple[tuple[Stage, ...], dict[Branch, Measured]]:
    """The first stage holds only the inputs."""
    measured: dict[Branch, Measured] = {}
    linearise, blocks = Lineariser(rules), rules.trace.weights.blocks

    def heads_of(layer: int) -> list[Stage]:
        """Ports that read an earlier layer's stream have a stage of their own."""
        lender = blocks[layer].mixer.lender
        each, reads_at = [rules.heads], Moment(lender.layer, Phase.HEADS) if lender else None
        if lender and isinstance(rules, Contrast):
            each = [partial(rules.some_ports, own) for own in rules.ports_by_stream(layer).values()]
        stages = []
        for rule, phase in zip(each, (Phase.HEADS, Phase.LENT), strict=False):
            heads, sources, measured[heads] = linearise(rule, layer)
            read = reads_at if rule is each[-1] else None
            stages.append(Stage(layer, (heads,), None, _beside("head", sources), phase, read))
        return stages

    def mlp_of(layer: int) -> Stage:
        if view == "source":
            return Stage(layer, (), None, _beside("mlp", rules.mlp_as_source(layer)), Phase.MLP)
        mlp, sources, measured[mlp] = linearise(rules.mlp, layer)
        steps, wire = ((mlp,), None) if view == "step" else ((), mlp)
        return Stage(layer, steps, wire, _beside("mlp", sources), Phase.MLP)

    def stages_of(layer: int) -> Iterator[Stage]:
        yield from rules.entering(layer)
        block, stages = blocks[layer], heads_of(layer)
        if block.mlp and block.parallel:
            (heads,), mlp = stages, mlp_of(layer)
            stages = [Stage(layer, heads.steps + mlp.steps, mlp.wire, heads.sources + mlp.sources)]
        elif block.mlp:
            stages.append(mlp_of(layer))
        yield from stages
        if block.scale != 1:
            yield Stage(layer, (), rules.on_stream(layer, Times(block.scale - 1)), (), Phase.SCALED)

    # A lean run's forward pass goes along with this.
    each = track(range(len(blocks)), "Running the model")
    layers = [stage for layer in each for stage in stages_of(layer)]
    return (Stage(-1, sources=rules.inputs()), *layers, *rules.entering(len(blocks))), measured


def _beside(kind: str, sources: Iterable[Source]) -> tuple[Source, ...]:
    return tuple(replace(source, beside=kind) for source in sources)


class Lineariser:
    """Applies a rule to a layer, and in a lean run gives stand-ins for the result."""

    def __init__(self, rules: Rules) -> None:
        # To the memo each sublayer is a layer of its own, so that only one is held.
        self._memo, self._numbers = Memo(lean=rules.trace.memo.lean), count()

    def __call__(self, rule: Callable[[int], Linearised], layer: int) -> Linearised:
        if not self._memo.lean:
            return rule(layer)
        made = partial(self._memo, next(self._numbers), rule, partial(rule, layer))
        real, sources, _ = made()
        branch = replace(
            real,
            reader=_MapAgain(lambda: made().branch.reader, real.reader.size),
            mixing=_MixingAgain(
                lambda: made().branch.mixing, real.mixing.reaches, real.mixing.work
            ),
            writer=_MapAgain(lambda: made().branch.writer, real.writer.size),
        )

        def again(number: int, source: Source) -> Source:
            if source.basis:  # It holds only its amounts.
                return source
            bias_of = source.bias_of and branch
            return replace(
                source, vectors=lambda at: made().sources[number].vectors(at), bias_of=bias_of
            )

        measured = Measured(
            lambda at: made().measured.read(at), lambda at: made().measured.mixed(at)
        )
        return Linearised(branch, tuple(again(*each) for each in enumerate(sources)), measured)


@dataclass(frozen=True, eq=False)
class _MapAgain(Map):
    made: Callable[[], Map]
    weights: int

    @property
    def size(self) -> int:
        return self.weights

    def forward(self, x: Tensor, at: At = EVERYWHERE) -> Tensor:
        return self.made().forward(x, at)

    def transpose(self, g: Tensor, at: At = EVERYWHERE) -> Tensor:
        return self.made().transpose(g, at)

    def offset(self, at: At = EVERYWHERE) -> Tensor | None:
        return self.made().offset(at)

    def affine(self, x: Tensor, at: At = EVERYWHERE) -> Tensor:
        return self.made().affine(x, at)

    def matrix(self, at: At, identity: Tensor) -> Tensor:
        return self.made().matrix(at, identity)


@dataclass(frozen=True, eq=False)
class _MixingAgain(Mixing):
    made: Callable[[], Mixing]
    by_port: tuple[int, ...]
    products: int

    @property
    def work(self) -> int:
        return self.products

    @property
    def reaches(self) -> tuple[int, ...]:
        return self.by_port

    def forward(self, x: Tensor, prompts: int | slice) -> Tensor:
        return self.made().forward(x, prompts)

    def forward_at(self, x: Tensor, at: At) -> Tensor:
        return self.made().forward_at(x, at)

    def transpose(self, g: Tensor, prompts: int | slice) -> Tensor:
        return self.made().transpose(g, prompts)

    def transpose_alike(self, g: Tensor, prompts: int | slice) -> Tensor:
        return self.made().transpose_alike(g, prompts)

    def pull(self, g: Tensor, at: At) -> Pulled:
        return self.made().pull(g, at)

    def moments(self, moments: Tensor, prompt: int) -> Tensor:
        return self.made().moments(moments, prompt)
