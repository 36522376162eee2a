"""Term importance (Elhage et al., 2021): the loss on the text when only some paths are kept.

The paths are kept at every position. Patterns, divisors and gates stay those of the whole model.
"""

from collections.abc import Sequence

from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from pathsum.frozen.run import FrozenRun
from pathsum.paths.automaton import Automaton
from pathsum.paths.flow import final_streams
from pathsum.paths.plan import Labelling, make_plan

_POSITIONS_AT_ONCE = 256
_BY_ORDER = Labelling(
    advance=lambda label, unit, carried: [label._replace(order=label.order + (unit.kind == "head"))]
)


def streams_by_order(run: FrozenRun, automaton: Automaton) -> Float[Tensor, "order pos d"]:
    """The final stream, divided by the number of heads on each matching path."""
    plan = make_plan(run, automaton, _BY_ORDER, backward=False)
    plan.cost.check("Keeping paths by order", "Use a shorter text.")
    streams = final_streams(plan)
    orders = [key.label.order for key in plan.legs[-1].after]
    by_order = run.zeros(max(orders, default=0) + 1, *streams.shape[1:])
    return by_order.index_add_(0, run.index(orders), streams)


def kept_stream(run: FrozenRun, automaton: Automaton) -> Float[Tensor, "pos d"]:
    plan = make_plan(run, automaton, backward=False)
    plan.cost.check("Keeping these paths", "Use a simpler pattern or a shorter text.")
    return final_streams(plan).sum(0)


def loss(run: FrozenRun, ids: Sequence[int], stream: Float[Tensor, "pos d"]) -> float:
    """The mean loss, in nats, of predicting each next token from this final stream."""
    total, predicted = 0.0, len(ids) - 1
    for start in range(0, predicted, _POSITIONS_AT_ONCE):
        stop = min(start + _POSITIONS_AT_ONCE, predicted)
        logits = run.trace.logits(slice(start, stop), stream)
        answers = run.index(ids[start + 1 : stop + 1])
        total += float(functional.cross_entropy(logits, answers, reduction="sum"))
    return total / predicted
