"""The target divided by one or two properties of a path, for every prompt of a run.

A forward pass already separates paths by their last writer, and a backward pass by their source and
its position. Every other key is a label on the streams.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from pathsum.errors import PathsumError, check_choice
from pathsum.grammar.parser import parse
from pathsum.linear.branches import Branch
from pathsum.linear.members import Detail, in_detail
from pathsum.linear.run import LinearRun
from pathsum.linear.stages import Stage
from pathsum.linear.targets import exact
from pathsum.model.units import (
    BIAS,
    INPUT,
    LENGTH,
    PARTS,
    POSITION,
    REMAINDERS,
    WEIGHTS,
    Term,
    Unit,
    Units,
)
from pathsum.paths.automaton import compile_pattern
from pathsum.paths.flow import MOST_STREAMS, Label, Labelling, Plan, entering, final_streams, flow
from pathsum.paths.sets import PathSet
from pathsum.paths.through import through_anywhere

KEYS = ("head", "token", "source", "order", "layer", "through", "path", "port")
# A split by one of these has thousands of rows, and may also be by their own position.
MEMBER_KEYS, OWN_POSITION = ("neuron", "feature"), "position"
STREAM_KEYS = ("layer", OWN_POSITION)  # These two together split the residual stream itself.
_OF_THE_WRITER = ({"head"}, {"layer"}, {"head", "layer"}, {"head", "port"})

# Any number of steps. It ends the terms for what positions and biases add.
ANY_STEPS = Unit("...")


class _ByTerm(Labelling):
    by_unit = True

    def __init__(self, any_step: Unit) -> None:
        self.any_step = any_step

    def begin(self, source: Unit) -> Iterable[Label]:
        return (Label(source, steps=(ANY_STEPS,) if source == BIAS else ()),)

    def step(self, label: Label, unit: Unit) -> Iterable[Label]:
        if label.source == BIAS:
            return (label,)
        steps = (self.any_step, ANY_STEPS) if label.source == POSITION else (*label.steps, unit)
        return (label._replace(steps=steps),)


def terms(paths: PathSet) -> dict[Term, Float[Tensor, "prompt read d"]]:
    """What each term of Elhage et al. (2021) adds to the stream where the target is read.

    A term is a path with its positions summed out. It starts at the tokens (or, in view source, at
    an MLP). The paper has no positions or biases, so what they add makes three more terms.
    """
    paths = _head_by_head(paths)
    plan = Plan(paths.run, paths.automaton, _ByTerm(Unit(_any_step(paths))))
    check_terms(paths, plan)
    found: dict[Term, Tensor] = {}
    streams = final_streams(plan)[:, :, paths.run.target.rows]
    for (_, label), vectors in zip(plan.stages[-1].after, streams, strict=True):
        term = Term((label.source or BIAS, *label.steps))
        found[term] = found[term] + vectors if term in found else vectors
    return found


def check_terms(paths: PathSet, plan: Plan) -> None:
    """Refuse a listing of terms that cannot fit, and name the highest order that would."""
    if plan.cost.fits:
        return
    advice = "Use `explain` for the largest paths, or `sum` for a family of them."
    for order in (2, 1):
        pattern = f"input > {_any_step(paths)}{{0,{order}}}"
        automaton = compile_pattern(parse(pattern), plan.run)
        if Plan(plan.run, automaton, plan.labelling, backward=plan.backward).cost.fits:
            advice = f'Those that match "{pattern}" would fit: pass it as `matching=`. {advice}'
            break
    if not plan.complete:
        raise PathsumError(f"There are over {MOST_STREAMS:,} terms, too many to list. {advice}")
    plan.cost.check("Listing every term", advice)


def _head_by_head(paths: PathSet) -> PathSet:
    """With a source for each head's own weights, so that a label can name it."""
    run = paths.run
    if run.remainder != WEIGHTS:
        return paths
    cuts = {
        ("head", b.units.layer): range(b.units.count) for b in run.steps if b.units.kind == "head"
    }
    return PathSet(in_detail(run, Detail(cuts=cuts)), paths.pattern)


def _any_step(paths: PathSet) -> str:
    return "(head|mlp)" if paths.run.has_mlp_steps else "head"


# The value of one key. A position, an order and a layer are numbers, and a port is its letter.
Part = Unit | Term | int | str
Values = NDArray[np.float64]  # one for each prompt
Labelled = Iterator[tuple[Label, Values]]
OnDevice = Iterator[tuple[list[Label], Float[Tensor, "label prompt"]]]


def parse_keys(by: Sequence[object], matching: str | None = None) -> tuple[str, ...]:
    keys = tuple(key.strip().lower() for text in by for key in str(text).split(","))
    for key in keys:
        check_choice("key to split by", key, (*KEYS, *MEMBER_KEYS, OWN_POSITION))
    if not 1 <= len(keys) <= 2 or len(set(keys)) < len(keys):
        raise PathsumError(
            f"A split takes one key or two different ones, not {','.join(keys) or 'none'}. "
            "Try head, or head,token."
        )
    if set(keys) == set(STREAM_KEYS):
        if matching is not None:
            raise PathsumError("A split by layer,position is of all paths. Leave out `matching=`.")
        return STREAM_KEYS
    members = [key for key in keys if key in MEMBER_KEYS]
    others = [key for key in keys if key not in members[:1]]
    if members and others not in ([], [OWN_POSITION]):
        raise PathsumError(
            f"A split by {members[0]} goes alone, or with its own position: {members[0]},position. To "
            'keep to some paths, give `matching=` a pattern such as "input@2 > ...".'
        )
    if not members and OWN_POSITION in keys:
        raise PathsumError(
            "The key position goes with layer, neuron or feature. The key token is where a path starts."
        )
    return (*members, *others)


def sums_by(paths: PathSet, keys: tuple[str, ...]) -> dict[tuple[Part, ...], Values]:
    """The sum of the paths for each value of the keys."""
    if paths.is_measured and set(keys) in _OF_THE_WRITER:
        shares = _on_host(_measured_writers(_head_by_head(paths).run))
    elif set(keys) in ({"through"}, {"through", "port"}):
        shares = _on_host(_through(paths))
    else:
        by_head = not {"head", "through", "path"}.isdisjoint(keys)
        shares = _labelled(_head_by_head(paths) if by_head else paths, keys)
    table: dict[tuple[Part, ...], Values] = defaultdict(lambda: np.zeros(len(paths.run.cases)))
    for label, values in shares:
        if label.through or "through" not in keys:
            table[tuple(_part(paths.run, key, keys, label) for key in keys)] += values
    return table


def sums_apart_from_length(
    paths: PathSet, keys: tuple[str, ...]
) -> list[dict[tuple[Part, ...], Values]]:
    """`sums_by` for the paths from every other source, and then for those from `length`."""
    if paths.run.remainder != LENGTH:
        return [sums_by(paths, keys), {}]
    finer = tuple(dict.fromkeys((*keys, "source")))
    tables: list[dict[tuple[Part, ...], Values]] = [{}, {}]
    for parts, values in sums_by(paths, finer).items():
        table, own = tables[parts[finer.index("source")] == LENGTH], parts[: len(keys)]
        table[own] = table.get(own, 0) + values
    return tables


def port_owner(keys: Sequence[str]) -> str | None:
    """Beside through or head, the key port is that unit's own. Otherwise it is the last head's."""
    return next((key for key in ("through", "head") if key in keys and "port" in keys), None)


def last_writers(paths: PathSet) -> dict[Unit, float]:
    """Direct attribution in the first prompt: the split by head."""
    table = sums_by(paths, ("head",))
    return {unit: float(values[0]) for (unit,), values in table.items() if isinstance(unit, Unit)}


def by_source_position(paths: PathSet) -> dict[int, float]:
    """The split by token in the first prompt."""
    table = sums_by(paths, ("token",))
    return {j: float(values[0]) for (j,), values in table.items() if isinstance(j, int)}


def _part(run: LinearRun, key: str, keys: tuple[str, ...], label: Label) -> Part:
    source = label.source or INPUT
    whole = run.whole(source)
    match key:
        case "head":
            return _with_port_if_split_by_port(label.writer or whole, keys, "head")
        case "layer":
            writer = label.writer or whole
            return writer if writer in REMAINDERS else writer.layer
        case "token":
            return 0 if label.position is None else label.position
        case "source":
            return WEIGHTS if source.owner else source
        case "order":
            return label.order
        case "through":
            return _with_port_if_split_by_port(label.through or INPUT, keys, "through")
        case "port":
            own = label.through if "through" in keys else label.writer
            return _port(own or whole) if port_owner(keys) else label.port
    return Term((whole, *label.steps))


def _port(unit: Unit) -> str:
    return unit.port or ("V" if unit.kind == "head" else "")


def _with_port_if_split_by_port(unit: Unit, keys: tuple[str, ...], key: str) -> Unit:
    return unit._replace(port=_port(unit) if port_owner(keys) == key else "")


class _ByKeys(Labelling):
    def __init__(self, run: LinearRun, keys: tuple[str, ...], *, backward: bool) -> None:
        self.keys, self.backward = keys, backward
        self.steps = {branch.units[0].sublayer for branch in run.steps}
        self.by_unit = "path" in keys or "through" in keys or (backward and "head" in keys)

    def begin(self, source: Unit) -> Iterable[Label]:
        return self.owned(
            Label(source if "path" in self.keys and source not in PARTS else None), source
        )

    def owned(self, label: Label, source: Unit) -> Iterable[Label]:
        """A change in weights passes through its owner, which the source's own name lists."""
        if (owner := source.owner) is None:
            return (label,)
        if owner.sublayer not in self.steps:
            return (self.carry(label, owner),)
        return [each._replace(steps=label.steps) for each in self.step(label, owner)]

    def carry(self, label: Label, unit: Unit) -> Label:
        if self.backward and label.writer is None and not unit.is_stream:
            if "head" in self.keys:
                return label._replace(writer=_with_port_if_split_by_port(unit, self.keys, "head"))
            if "layer" in self.keys:
                return label._replace(writer=Unit("layer", unit.layer))
        return label

    def step(self, label: Label, unit: Unit) -> Iterable[Label]:
        label = self.carry(label, unit)
        if "order" in self.keys and unit.kind == "head":
            label = label._replace(order=label.order + 1)
        last_head = unit.kind == "head" and not (self.backward and label.port)
        if "port" in self.keys and last_head and not port_owner(self.keys):
            label = label._replace(port=_port(unit))
        if "path" in self.keys:
            steps = (unit, *label.steps) if self.backward else (*label.steps, unit)
            label = label._replace(steps=steps)
        if "through" in self.keys and label.through is None:
            return label._replace(
                through=_with_port_if_split_by_port(unit, self.keys, "through")
            ), label
        return (label,)


def _labelled(paths: PathSet, keys: tuple[str, ...]) -> Labelled:
    backward = "token" in keys or "source" in keys
    labelling = _ByKeys(paths.run, keys, backward=backward)
    plan = Plan(paths.run, paths.automaton, labelling, backward=backward)
    if "path" in keys:
        check_terms(paths, plan)
    plan.cost.check(f"A split by {','.join(keys)}", "Use one key at a time, or a shorter prompt.")
    return _sources(plan, labelling) if backward else _on_host(_writers(plan))


def _sources(plan: Plan, labelling: _ByKeys) -> Labelled:
    """Backwards: each source, times the covectors of the streams that reach it."""
    run = plan.run
    sums: dict[Label, Tensor] = defaultdict(lambda: run.zeros(len(run.cases), run.length))
    for crossing in flow(plan):
        for source, stream in crossing.planned.entries:
            state, label = crossing.planned.before[stream]
            vectors = entering(plan, source, state, run.everywhere)
            values = 0 if vectors is None else (crossing.before[stream] * vectors).sum(-1)
            for owned in labelling.owned(label, source.unit):
                sums[owned._replace(source=source.unit.merged)] += values
    if not sums:
        return

    @cache
    def starts(source: Unit) -> set[int]:
        found = set[int]()
        for case in run.cases:
            place, last = case.before_the_end, max(map(case.before_the_end, run.ends_of(case)))
            found |= {j for j in run.starts(source, case) if j < case.size and place(j) <= last}
        return found

    on_host = _values(torch.stack(list(sums.values())))
    for label, by_row in zip(sums, on_host, strict=True):
        if "token" in labelling.keys:
            for position, shares in zip(run.positions, by_row.T, strict=True):
                if position in starts(label.source or INPUT):
                    yield label._replace(position=position), shares
        else:
            yield label, by_row.sum(1)


def _writers(plan: Plan) -> OnDevice:
    """Forwards: what each unit and source adds directly to the streams that match."""
    run, accepts = plan.run, plan.automaton.accepts
    for crossing in flow(plan):
        planned = crossing.planned
        for branch, (streams, mixed) in crossing.handed.items():
            if branch.units.kind == "stream":
                continue
            direct = _direct(run, planned.stage, branch, mixed[:, :, run.target.rows])
            values = dict(zip(streams, direct, strict=True))
            for numbers, pairs in planned.moves[branch].items():
                for stream in dict.fromkeys(taker for _, taker in pairs):
                    state, label = planned.after[stream]
                    if accepts[state]:
                        units, shares = _merged(branch.units, numbers, values[stream])
                        yield [label._replace(writer=unit) for unit in units], shares
        for source, stream in planned.entries:
            state, label = planned.after[stream]
            if accepts[state]:
                vectors = entering(plan, source, state, run.read)
                yield [_from(label, source.unit)], _read(run, planned.stage, vectors)


def _measured_writers(run: LinearRun) -> OnDevice:
    for stage in run.stages:
        for branch in stage.branches if not stage.acts_on_stream else ():
            direct = _direct(run, stage, branch, run.measured[branch].mixed(run.read))
            units, values = _merged(branch.units, range(len(direct)), direct)
            yield [Label(writer=unit) for unit in units], values
        for source in stage.sources:
            yield [_from(Label(), source.unit)], _read(run, stage, source.vectors(run.read))


def _from(label: Label, source: Unit) -> Label:
    """Of a path that goes from a source straight to the target."""
    return label._replace(source=source.merged, writer=source.owner)


def _through(paths: PathSet) -> OnDevice:
    """Neurons are added up, as their MLP."""
    found = list(through_anywhere(paths))
    listed = [each.numbers for each in found if each.kind != "neuron"]
    numbers = iter(torch.cat(listed).tolist() if listed else ())
    for kind, layer, _, values, port in found:
        sums = values.sum(1).T
        if kind == "neuron":
            yield [Label(through=Unit("mlp", layer))], sums.sum(0, keepdim=True)
        else:
            yield (
                [Label(through=Unit(kind, layer, next(numbers), port)) for _ in range(len(sums))],
                sums,
            )


def _merged(units: Units, numbers: range, values: Tensor) -> tuple[list[Unit], Tensor]:
    """Some units, and their rows of the values. Neurons are added up, as their MLP."""
    own = values[numbers.start : numbers.stop]
    if units.kind == "neuron":
        return [units[0].merged], own.sum(0, keepdim=True)
    return [units[number] for number in numbers], own


def _direct(
    run: LinearRun, stage: Stage, branch: Branch, mixed: Float[Tensor, "*batch prompt read unit r"]
) -> Float[Tensor, "*batch unit prompt"]:
    """What each unit adds straight to the target."""
    covectors = branch.write_transposed(run.direct[stage], run.read)
    return torch.einsum("...piur,piur->...up", mixed, covectors)


def _read(
    run: LinearRun, stage: Stage, vectors: Float[Tensor, "prompt read d"] | None
) -> Float[Tensor, "1 prompt"]:
    if vectors is None:
        return run.zeros(1, len(run.cases))
    return (vectors * run.direct[stage]).sum((1, 2))[None]


def _on_host(shares: OnDevice) -> Labelled:
    """They all leave the device at once."""
    if found := list(shares):
        labels = chain.from_iterable(own for own, _ in found)
        yield from zip(labels, _values(torch.cat([values for _, values in found])), strict=True)


def _values(tensor: Tensor) -> Values:
    return exact(tensor).numpy()
