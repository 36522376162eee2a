"""Term importance (Elhage et al., 2021): the loss on the text when only some paths are kept.

The paths are kept at every position. Patterns, divisors and gates stay those of the whole model.
"""

from collections.abc import Iterable
from dataclasses import replace

from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from pathsum.linearised.run import LinearRun
from pathsum.linearised.units import Unit
from pathsum.paths.flow import final_streams
from pathsum.paths.plan import Label, Labelling, Plan
from pathsum.paths.sets import PathSet

_POSITIONS_AT_ONCE = 256


class _ByOrder(Labelling):
    def step(self, label: Label, unit: Unit) -> Iterable[Label]:
        return (label._replace(order=label.order + (unit.kind == "head")),)


def read_everywhere(run: LinearRun) -> PathSet:
    """For judging patterns whose paths may end at any position. Its target has no value."""
    rows, covectors = run.index(range(run.length)), run.zeros(1, run.length, run.width)
    return PathSet(run.aimed_at(replace(run.target, rows=rows, covectors=covectors)))


def streams_by_order(paths: PathSet) -> Float[Tensor, "order prompt pos d"]:
    """The final stream, divided by the number of heads on each path."""
    plan = Plan(paths.run, paths.automaton, _ByOrder())
    plan.cost.check("Keeping paths by order", "Use a shorter text.")
    streams = final_streams(plan)
    orders = [key.label.order for key in plan.legs[-1].after]
    by_order = paths.run.zeros(max(orders, default=0) + 1, *streams.shape[1:])
    return by_order.index_add_(0, paths.run.index(orders), streams)


def loss(run: LinearRun, stream: Float[Tensor, "1 pos d"]) -> float:
    """The mean loss, in nats, of predicting each next token from this final stream."""
    total, predicted = 0.0, run.length - 1
    for start in range(0, predicted, _POSITIONS_AT_ONCE):
        stop = min(start + _POSITIONS_AT_ONCE, predicted)
        logits = run.trace.logits(run.at(slice(start, stop)), stream)
        answers = run.index(run.case.ids[start + 1 : stop + 1])
        total += float(functional.cross_entropy(logits, answers, reduction="sum"))
    return total / predicted
