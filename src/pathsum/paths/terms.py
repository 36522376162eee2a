"""The terms of Elhage et al. (2021): paths with their positions summed out.

Each term starts at the tokens (or, in view source, at an MLP). The paper has no positions or
biases, so what they add is gathered in three more terms.
"""

from collections.abc import Callable, Iterator

from jaxtyping import Float
from torch import Tensor

from pathsum.errors import PathsumError
from pathsum.frozen.run import FrozenRun
from pathsum.frozen.units import BIAS, POSITION, Unit
from pathsum.paths.automaton import Automaton, compile_pattern
from pathsum.paths.flow import final_streams
from pathsum.paths.parser import parse
from pathsum.paths.plan import MOST_STREAMS, Label, Labelling, Plan, make_plan

# Stands for one step or more, in the term that gathers what positions add through them.
SOME_STEPS = Unit("steps")


def terms(run: FrozenRun, automaton: Automaton) -> dict[tuple[Unit, ...], Float[Tensor, "read d"]]:
    """What each term adds to the stream where the target is read."""

    def planner(automaton: Automaton) -> Plan:
        return make_plan(run, automaton, Labelling(Label, _advance), backward=False)

    plan = planner(automaton)
    check_terms(plan, planner)
    found: dict[tuple[Unit, ...], Tensor] = {}
    streams = final_streams(plan)[:, run.target.positions]
    for (_, label), vectors in zip(plan.legs[-1].after, streams, strict=True):
        term = (label.source or BIAS, *label.steps)
        found[term] = found[term] + vectors if term in found else vectors
    return found


def check_terms(plan: Plan, planner: Callable[[Automaton], Plan]) -> None:
    """Refuse a listing of terms that cannot fit, and name the highest order that would."""
    if plan.cost.fits:
        return
    run = plan.run
    step = "(head|mlp)" if any(branch.units[0].kind == "mlp" for branch in run.steps) else "head"
    advice = "Use `explain` for the largest paths, or `sum` for a family of them."
    for order in (2, 1):
        pattern = f"input > {step}{{0,{order}}}"
        if planner(compile_pattern(parse(pattern), run)).cost.fits:
            advice = f'Those that match "{pattern}" would fit: pass it as --matching. {advice}'
            break
    if len(plan.legs) < len(run.stages):
        raise PathsumError(f"There are over {MOST_STREAMS:,} terms, too many to list. {advice}")
    plan.cost.check("Listing every term", advice)


def _advance(label: Label, unit: Unit, carried: bool) -> Iterator[Label]:
    if carried or label.source == BIAS:
        yield label
    else:
        yield label._replace(
            steps=(SOME_STEPS,) if label.source == POSITION else (*label.steps, unit)
        )
