"""What the stream is worth to the target after each stage, and so what any spot is worth."""

from jaxtyping import Float
from torch import Tensor

from pathsum.linearised.branches import Branch
from pathsum.linearised.sites import moment_of, writer
from pathsum.linearised.stages import Stage
from pathsum.model.forward import ADDED, NEURONS, UNNORMED
from pathsum.model.spots import Spot
from pathsum.paths.flow import flow
from pathsum.paths.sets import PathSet
from pathsum.paths.through import backward_plan

# The parts of heads, and then those of an MLP.
_IN_ORDER = ("Q", "K", "V", "A", "O", ADDED, NEURONS, UNNORMED, "")


class Covectors:
    """From one pass back over all paths."""

    def __init__(self, paths: PathSet) -> None:
        self.run = paths.all.run
        plan = backward_plan(paths.all)
        self.after: dict[Stage, Float[Tensor, "prompt pos d"]]
        self.after = {crossing.leg.stage: crossing.before.sum(0) for crossing in flow(plan)}

    def on(self, spot: Spot) -> Float[Tensor, "prompt pos wide"]:
        """With the spot's units side by side. It is zero where no path to the target passes."""
        run = self.run
        moment = moment_of(spot, run.model.weights)
        earlier = [stage for stage in run.stages if stage.moment <= moment]
        in_time = moment < run.target.moment or (spot.is_stream and moment == run.target.moment)
        if earlier and in_time and not self.is_replaced(spot):
            return writer(run.rules, spot).transpose(self.after[earlier[-1]])
        return run.zeros(len(run.cases), run.length, spot.width(run.model.weights))

    def is_replaced(self, spot: Spot) -> bool:
        """Whether a dictionary stands in for something further on in the same sublayer."""
        return any(
            each.writes.sublayer == spot.sublayer
            and _IN_ORDER.index(spot.part) < _IN_ORDER.index(each.writes.part)
            for each in self.run.dictionaries
        )

    def on_read(self, stage: Stage, branch: Branch) -> Float[Tensor, "prompt pos unit r"]:
        """On what each unit of a branch reads."""
        at = self.run.everywhere
        return branch.mixing.transpose(branch.write_transposed(self.after[stage], at), at.prompts)
