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
from pathsum.linear.stages import Linearised, Measured, Phase, Rules, Source, Stage
from pathsum.model.maps import EVERYWHERE, At, Map
from pathsum.model.memory import Memo
from pathsum.progress import track


def build_stages(rules: Rules, view: str) -> tuple[tuple[Stage, ...], dict[Branch, Measured]]:
    """The first stage holds only the inputs."""
    measured: dict[Branch, Measured] = {}
    linearise, blocks = Lineariser(rules), rules.trace.weights.blocks

    def stages_of(layer: int) -> Iterator[Stage]:
        yield from rules.entering(layer)
        heads, sources, found = linearise(rules.heads, layer)
        measured[heads], sources = found, _beside("head", sources)
        block, attention = blocks[layer], Stage(layer, (heads,), None, sources)
        if block.mlp is None:
            yield attention
        elif view == "source":
            more = _beside("mlp", rules.mlp_as_source(layer))
            if block.parallel:
                yield Stage(layer, (heads,), None, sources + more)
            else:
                yield attention
                yield Stage(layer, (), None, more, Phase.MLP)
        else:
            mlp, more, found = linearise(rules.mlp, layer)
            measured[mlp], more = found, _beside("mlp", more)
            steps, wire = ((mlp,), None) if view == "step" else ((), mlp)
            if block.parallel:
                yield Stage(layer, (heads, *steps), wire, sources + more)
            else:
                yield attention
                yield Stage(layer, steps, wire, more, Phase.MLP)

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
            mixing=_MixingAgain(lambda: made().branch.mixing, real.mixing.reaches),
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

    @property
    def reaches(self) -> tuple[int, ...]:
        return self.by_port

    def forward(self, x: Tensor, prompts: int | slice) -> Tensor:
        return self.made().forward(x, prompts)

    def forward_at(self, x: Tensor, at: At) -> Tensor:
        return self.made().forward_at(x, at)

    def transpose(self, g: Tensor, prompts: int | slice) -> Tensor:
        return self.made().transpose(g, prompts)

    def pull(self, g: Tensor, at: At) -> Pulled:
        return self.made().pull(g, at)

    def moments(self, moments: Tensor, prompt: int) -> Tensor:
        return self.made().moments(moments, prompt)
