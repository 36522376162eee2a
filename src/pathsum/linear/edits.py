"""A contrast between an edited run and the plain one.

Where the edit maps x to M x + c, a change passes on as M times itself. So a replaced site passes
nothing, and a steered one everything. All else that a sublayer then adds is the source `edit`.
An edit of a pattern, an edge or a feature has no such M, and is left wholly to that source.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.edits.edited import EditedRun, beyond_rounding
from pathsum.linear.contrast import Contrast
from pathsum.linear.stages import Linearised, Measured, Phase, Source, Stage
from pathsum.model.cases import Case
from pathsum.model.forward import activation
from pathsum.model.maps import EVERYWHERE, Chain, Map
from pathsum.model.units import ADDED, EDIT, INPUT, NEURONS, UNNORMED, Unit, neurons_of


class Edited(Contrast):
    remainder = EDIT

    def __init__(self, edited: EditedRun) -> None:
        super().__init__(edited.pair)
        self.edited, self._sources = edited, dict[Unit, Tensor]()

    def starts(self, source: Unit, case: Case) -> Collection[int]:
        return self._starts if source == EDIT else self.positions

    def port(self, layer: int, port: str) -> Map:
        return Chain(super().port(layer, port), self.edited.passed(Unit("head", layer, port=port)))

    def activations(self, layer: int) -> Map:
        return Chain(super().activations(layer), self.edited.passed(neurons_of(layer)))

    def writer(self, part: Unit) -> Map:
        if part.kind == "head" and part.port == "O":
            return Chain(super().writer(part), self.edited.passed(part.at(ADDED)))
        within_mlp = part.kind == "mlp" and part.port in (NEURONS, UNNORMED)
        return Chain(super().writer(part), self.edited.passed(part.whole) if within_mlp else None)

    def neurons(self, layer: int) -> Float[Tensor, "prompt pos neuron"]:
        touched = Unit("mlp", layer) in self.edited.touched
        return self.neurons_by_maps(layer) if touched else super().neurons(layer)

    def per_layer(self, layer: int) -> None:
        """Both runs have the same tokens, so any change there is the edit's."""

    def inputs(self) -> tuple[Source, ...]:
        return self._left(INPUT, self.trace.start.output, 0) if INPUT in self.edited.touched else ()

    def entering(self, layer: int) -> tuple[Stage, ...]:
        part = Unit("stream", layer)
        if part not in self.edited.touched:
            return ()
        _, plain = self.runs.sides
        passed = self.explained(torch.stack([self.edited.arriving[part], plain.stream(layer)]))
        wire = None
        if lost := self.edited.lost(part):
            wire = self.on_stream(layer, lost)
            passed = passed + lost.forward(passed)
        sources = self._left(part, self.trace.stream(layer), passed)
        return (Stage(layer, (), wire, sources, Phase.EDITED),)

    def heads(self, layer: int) -> Linearised:
        part, plain = Unit("head", layer), super().heads(layer)
        if part not in self.edited.touched:
            return plain
        branch = replace(
            plain.branch,
            writer=Chain(
                self.past_mixed(layer), plain.branch.writer, self.edited.passed(part.at(ADDED))
            ),
        )
        measured = self.brought_to(branch)
        added = self.runs.measure(lambda trace: activation(trace, part.at(ADDED))).squeeze(-2)
        brought = branch.write(measured.mixed(EVERYWHERE), EVERYWHERE)
        return Linearised(branch, self._left(part, added, brought), measured)

    def past_mixed(self, layer: int) -> Map:
        """What the edit passes on of a change in the heads' mixed values."""
        return Chain(*(self.edited.passed(Unit("head", layer, port=port)) for port in ("", "O")))

    def mlp(self, layer: int) -> Linearised:
        part, plain, trace = Unit("mlp", layer), super().mlp(layer), self.trace.mlps[layer]
        if part not in self.edited.touched:
            return plain
        passed = Chain(self.edited.passed(part))
        branch = replace(plain.branch, reader=Chain(plain.branch.reader, passed))
        measured = Measured.by_maps(branch, lambda: self.explained(trace.stream))
        brought, sources = measured.mixed(EVERYWHERE).squeeze(-2), []
        for routing in plain.sources:
            if (vectors := routing.vectors(EVERYWHERE)) is not None:
                sources.append(Source.of(routing.unit, passed.forward(vectors)))
                brought = brought + passed.forward(vectors)
        return Linearised(branch, (*sources, *self._left(part, trace.output, brought)), measured)

    def mlp_as_source(self, layer: int) -> tuple[Source, ...]:
        touched = Unit("mlp", layer) in self.edited.touched
        return self.less_remainder(layer) if touched else super().mlp_as_source(layer)

    def _left(
        self, part: Unit, real: Float[Tensor, "2 prompt pos d"], brought: Tensor | int
    ) -> tuple[Source]:
        """The source at a part: its real change, less what paths brought."""
        left = self.explained(real) - brought
        beyond = beyond_rounding(left, real[:, :, self.alignment.index].abs().amax(0))
        self._sources[part] = left * beyond[..., None]
        return (Source.of(EDIT, self._sources[part]),)

    @cached_property
    def _starts(self) -> set[int]:
        """It is read once the stages are built, and so has every source."""
        rows = (vectors.any(-1).any(0).nonzero()[:, 0] for vectors in self._sources.values())
        return {self.positions[row] for some in rows for row in some.tolist()}
