"""The sum of all paths, taken through the linear stages. It checks the measured total.

With no pattern to keep to, there is one stream. So an MLP's bias can travel with it, where alone it
would cost half of the MLP again.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.errors import PathsumError
from pathsum.linearised.branches import Branch
from pathsum.linearised.run import LinearRun
from pathsum.linearised.stages import Source, Stage, Walk, with_own_bias
from pathsum.linearised.targets import exact
from pathsum.model.loading import Loaded
from pathsum.model.maps import At
from pathsum.progress import track


def whole_stream(run: LinearRun) -> Float[Tensor, "prompt pos d"]:
    total = _Total(run, run.stages, run.everywhere)
    total.walk(track(run.stages, "Summing paths"))
    return total.stream


def check_rounding(model: Loaded, errors: Tensor, sizes: Tensor) -> None:
    """Refuse an error that has lost over half the digits of the terms that were added up."""
    allowed = sizes * torch.finfo(model.weights.dtype).eps ** 0.5
    if not (errors.abs() <= allowed).all():
        raise PathsumError(
            f"The paths of {model.name} miss the measured total by {errors.abs().max():.2g}, which is "
            "far beyond rounding, so no value is given. If its weights have changed since it was "
            "loaded, load it again. Otherwise load it in float64, and report this if it stays."
        )


def stepless_sums(run: LinearRun) -> Float[Tensor, "prompt"]:
    """The sum of the paths that take no step. They never leave the rows that the target reads."""
    stages = [replace(stage, steps=()) for stage in run.stages]
    total = _Total(run, stages, run.read)
    total.walk(stages)
    return exact(total.stream * run.target.covectors).sum((1, 2))


class _Total(Walk[Tensor]):
    def __init__(self, run: LinearRun, stages: Sequence[Stage], at: At) -> None:
        self.at = at
        self.stream = run.zeros(len(run.cases), run.length, run.width)[:, at.positions]
        self.with_bias = with_own_bias(stages)

    def read(self, branch: Branch) -> Float[Tensor, "prompt pos d"]:
        """What the branch adds to the stream."""
        if branch in self.with_bias:
            return branch.reader.affine(self.stream, self.at)
        mixed = branch.mixing.forward(branch.read(self.stream, self.at), self.at.prompts)
        return branch.write(mixed, self.at)

    def carry(self, wire: Branch) -> None:
        self.stream += self.read(wire)

    def write(self, branch: Branch, read: Tensor) -> None:
        self.stream += read

    def enter(self, source: Source) -> None:
        if source.bias_of not in self.with_bias and (found := source.vectors(self.at)) is not None:
            self.stream += found
