"""The target divided by one or two properties of a path.

A pass gets the keys at its far end for nothing: going forwards that is the last writer, and
going backwards the source and its position. Every other key is a label on the streams.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.errors import PathsumError, check_choice
from pathsum.frozen.branches import Branch
from pathsum.frozen.run import FrozenRun
from pathsum.frozen.units import INPUT, PARTS, Unit
from pathsum.paths.automaton import Automaton
from pathsum.paths.flow import entering, flow
from pathsum.paths.plan import Label, Labelling, Plan, make_plan
from pathsum.paths.terms import check_terms

KEYS = ("head", "token", "source", "order", "layer", "through", "path")

Cell = Unit | int | tuple[Unit, ...]
Terms = Iterator[tuple[Label, float]]


def parse_keys(by: Sequence[object]) -> tuple[str, ...]:
    keys = tuple(key.strip().lower() for text in by for key in str(text).split(","))
    for key in keys:
        check_choice("key to split by", key, KEYS)
    if not 1 <= len(keys) <= 2 or len(set(keys)) < len(keys):
        raise PathsumError(
            f"A split takes one key or two different ones, not {','.join(keys) or 'none'}. "
            "Try head, or head,token."
        )
    return keys


def split(
    run: FrozenRun, keys: tuple[str, ...], automaton: Automaton | None, everything: Automaton
) -> dict[tuple[Cell, ...], float]:
    """The sum of the matching paths for each value of the keys. No automaton means all paths."""
    if automaton is None and set(keys) <= {"head", "layer"}:
        terms = _real_writers(run)
    elif keys == ("through",):
        terms = _through(run, automaton or everything)
    else:
        terms = _labelled(run, keys, automaton or everything)
    table: dict[tuple[Cell, ...], float] = defaultdict(float)
    for label, value in terms:
        if label.through or "through" not in keys:
            table[tuple(_cell(key, label) for key in keys)] += value
    return table


def last_writers(run: FrozenRun) -> dict[Unit, float]:
    """Direct attribution: the split of all paths by head."""
    table: dict[Unit, float] = defaultdict(float)
    for label, value in _real_writers(run):
        table[_writer(label)] += value
    return table


def _writer(label: Label) -> Unit:
    return label.writer or (label.source if label.source and label.source not in PARTS else INPUT)


def _cell(key: str, label: Label) -> Cell:
    source = label.source or INPUT
    whole = INPUT if source in PARTS else source
    writer = _writer(label)
    cells: dict[str, Cell] = {
        "head": writer,
        "layer": writer.layer,
        "token": label.position or 0,
        "source": source,
        "order": label.order,
        "through": label.through or INPUT,
        "path": (whole, *label.steps),
    }
    return cells[key]


def _labelled(run: FrozenRun, keys: tuple[str, ...], automaton: Automaton) -> Terms:
    backward = "token" in keys or "source" in keys
    labelling = Labelling(
        lambda source: Label(source if "path" in keys and source not in PARTS else None),
        partial(_advance, keys, backward),
    )
    planner = partial(make_plan, run, labelling=labelling, backward=backward)
    plan = planner(automaton)
    if "path" in keys:
        check_terms(plan, planner)
    plan.cost.check(f"A split by {','.join(keys)}", "Use one key at a time, or a shorter prompt.")
    return _sources(plan, by_position="token" in keys) if backward else _writers(plan)


def _advance(
    keys: tuple[str, ...], backward: bool, label: Label, unit: Unit, carried: bool
) -> Iterator[Label]:
    if backward and label.writer is None and ("head" in keys or "layer" in keys):
        label = label._replace(writer=unit if "head" in keys else Unit("layer", unit.layer))
    if not carried:
        if "order" in keys and unit.kind == "head":
            label = label._replace(order=label.order + 1)
        if "path" in keys:
            label = label._replace(steps=(unit, *label.steps) if backward else (*label.steps, unit))
        if "through" in keys and label.through is None:
            yield label._replace(through=unit)
    yield label


def _sources(plan: Plan, *, by_position: bool) -> Terms:
    """Backwards: what each source is worth to the streams that reach it."""
    run = plan.run
    worth: dict[Label, Tensor] = {}
    for crossing in flow(plan):
        leg = crossing.leg
        for source, stream in leg.entries:
            state, label = leg.before[stream]
            vectors = entering(plan, source, state)
            label = label._replace(source=source.unit)
            values = (
                run.zeros(1) if vectors is None else (crossing.before[stream] * vectors).sum(-1)
            )
            worth[label] = worth.get(label, run.zeros(run.length)) + values
    seen = int(run.target.positions.max()) + 1
    for label, values in worth.items():
        if by_position:
            for position, value in enumerate(values[:seen].tolist()):
                yield label._replace(position=position), value
        else:
            yield label, float(values.sum())


def _writers(plan: Plan) -> Terms:
    """Forwards: what each unit and source adds directly to the streams that match."""
    run, accepts = plan.run, plan.automaton.accepts
    at = run.target.positions
    for crossing in flow(plan):
        leg = crossing.leg
        for (branch, streams, mixed), moves in zip(
            crossing.handed, filter(None, leg.moves), strict=True
        ):
            values = dict(zip(streams, _direct(run, branch, mixed[:, at]).tolist(), strict=True))
            for stream, head in dict.fromkeys((move.after, move.head) for move in moves):
                state, label = leg.after[stream]
                if accepts[state]:
                    yield label._replace(writer=branch.units[head]), values[stream][head]
        for source, stream in leg.entries:
            state, label = leg.after[stream]
            if accepts[state]:
                vectors = entering(plan, source, state)
                value = _read(run, None if vectors is None else vectors[at])
                yield label._replace(source=source.unit), value


def _real_writers(run: FrozenRun) -> Terms:
    """With no pattern to keep to, the real run already holds what each unit wrote."""
    at = run.target.positions
    for stage in run.stages:
        for branch in stage.branches:
            values = _direct(run, branch, branch.real_mixed(at)).tolist()
            for unit, value in zip(branch.units, values, strict=True):
                yield Label(writer=unit), value
        for source in stage.sources:
            yield Label(source=source.unit), _read(run, source.vectors(at))


def _through(run: FrozenRun, automaton: Automaton) -> Terms:
    """What a step writes on the way forwards, times what that is worth on the way back."""
    ahead, back = (make_plan(run, automaton, backward=backward) for backward in (False, True))
    ahead.cost.check("A split by through", "Use a simpler pattern or a shorter prompt.")
    written = {
        branch: ([crossing.leg.after[stream] for stream in streams], mixed)
        for crossing in flow(ahead)
        for branch, streams, mixed in crossing.handed
        if not branch.carried
    }
    for crossing in flow(back):
        for branch in filter(written.__contains__, crossing.leg.stage.branches):
            keys, mixed = written.pop(branch)
            streams = crossing.before[[crossing.leg.before.index(key) for key in keys]]
            values = (mixed * branch.write_transposed(streams)).sum((0, 1, 3)).tolist()
            for unit, value in zip(branch.units, values, strict=True):
                yield Label(through=unit), value


def _direct(
    run: FrozenRun, branch: Branch, mixed: Float[Tensor, "*batch read head r"]
) -> Float[Tensor, "*batch head"]:
    worth = branch.write_transposed(run.target.covectors, run.target.positions)
    return torch.einsum("...phr,phr->...h", mixed, worth)


def _read(run: FrozenRun, vectors: Float[Tensor, "#read d"] | None) -> float:
    return 0.0 if vectors is None else float((vectors * run.target.covectors).sum())
