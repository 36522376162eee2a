"""What a pattern's names and positions refer to in one run, and why a pattern can match nothing."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from pathsum.errors import PathsumError
from pathsum.grammar.patterns import (
    IN_MLPS,
    And,
    Anything,
    Choice,
    InOrder,
    Name,
    Not,
    Or,
    Pattern,
    Placed,
    check_name,
    children,
    named_dictionaries,
    walk,
)
from pathsum.linear.members import Detail
from pathsum.linear.run import LinearRun
from pathsum.model.cases import Case
from pathsum.model.units import (
    ATTENTION,
    BIAS,
    DICTIONARY_KINDS,
    EDIT,
    INPUT,
    LENGTH,
    PARTS,
    PORTS,
    POSITION,
    ROUTING,
    TOKEN,
    WEIGHTS,
    Unit,
)

_OPTIONS = {
    LENGTH: "`contrast=` and no other difference",
    EDIT: "`edit=`",
    WEIGHTS: "`contrast_model=` and no edit",
}


def detail_of(pattern: Pattern, run: LinearRun) -> Detail:
    """The detail that a run needs for a pattern's names to be told apart."""
    steps, neurons = set[int](), set[int]()
    cuts: dict[tuple[str, int], list[int]] = defaultdict(list)
    for name in (part for part in walk(pattern) if isinstance(part, Name)):
        layers = name.in_layers(len(run.model.weights.blocks) + 1)
        if name.kind in IN_MLPS:
            steps.update(layers)
        if name.kind == "neuron":
            neurons.update(layers)
        for layer in layers if name.kind in ("neuron", "feature", "head") else ():
            cuts[name.kind, layer] += name.cuts
    return Detail(steps, neurons, cuts)


def covered_steps(name: Name, run: LinearRun) -> list[Unit]:
    """Of a range of neurons, only the first and the last. What owns a change in weights is a step."""
    found = []
    for units in (branch.units for branch in run.steps):
        if units.kind == "neuron":
            first, last = name.numbers or (0, units.count - 1)
            found += [units[number] for number in {first, last} if number < units.count]
        else:
            found += units
    for source in (source for stage in run.stages for source in stage.sources):
        if owner := source.unit.owner:
            numbers = source.basis.numbers.tolist() if source.basis else [owner.number]
            found += (owner._replace(number=number) for number in numbers)
    return list(filter(name.covers, dict.fromkeys(found)))


def check(pattern: Pattern, run: LinearRun) -> None:
    """Refuse a pattern that names something which is not in the run."""
    for name in (part for part in walk(pattern) if isinstance(part, Name)):
        if name.kind in DICTIONARY_KINDS:
            named_dictionaries(name, run.dictionaries)
        else:
            check_name(name, run.model.weights)
        if run.codes and not _is_reached(name, run):
            raise PathsumError(
                f"{name} can match nothing here. Paths start at a dictionary's features, so what the "
                "dictionary stands in for is on none of them, and nor is anything after the target. "
                "To see what feeds a feature, make it the target."
            )
        ports = (*PORTS, "O") if run.remainder == WEIGHTS else PORTS
        if name.kind in ("stream", ATTENTION) or not set(name.ports) <= set(ports):
            raise PathsumError(f"{name} is a site for `patch`, and no step of a path.")
        if name.ports and name.kind != "head":
            raise PathsumError(f"{name} does not exist: only a head has ports.")
        if name.ports and "V" not in name.ports and not run.contrasted:
            raise PathsumError(
                f"{name} can match nothing in a frozen run, where attention is held and a path "
                "enters a head only by its value. Give `contrast=` to follow queries and keys too."
            )
        if run.edit and (name.kind == INPUT.kind or Unit(name.kind) in PARTS):
            raise PathsumError(
                f"{name} can match nothing here, as both runs have the same tokens. Paths start at "
                "the edit, even if that is of the input: write edit."
            )
        if name.kind in (POSITION.kind, BIAS.kind) and run.contrasted:
            raise PathsumError(
                f"{name} is no source in a contrast. Paths start at the tokens that differ, which "
                f"are input{f', and at {run.remainder}' if run.remainder else ''}."
            )
        if Unit(name.kind) in _OPTIONS and Unit(name.kind) != _remainder(run):
            raise PathsumError(
                f"{name} can match nothing here. It is a source only with {_OPTIONS[Unit(name.kind)]}."
            )
        if name.kind == ROUTING.kind and ROUTING not in run.sources:
            raise PathsumError(
                f"{name} can match nothing here. It is a source only in a contrast, after an MLP with "
                "experts, in the views carry and step."
            )


def _remainder(run: LinearRun) -> Unit | None:
    """Prompts of one length have `length` too, which is zero."""
    return run.remainder or (LENGTH if run.contrasted else None)


def _is_reached(name: Name, run: LinearRun) -> bool:
    """Whether any stage that the target sees has something of this kind and layer."""
    if name.kind not in (*DICTIONARY_KINDS, *IN_MLPS, "head", TOKEN.kind):
        return True
    whole = Name("mlp" if name.kind == "neuron" else name.kind, name.layers)
    branches = [branch for stage in run.stages for branch in stage.branches]
    return any(map(whole.covers, [*run.sources, *(branch.units[0] for branch in branches)]))


class _Element(NamedTuple):
    """A piece of a pattern that stands for exactly one source or step."""

    text: str
    units: frozenset[Unit]
    positions: frozenset[int]


def faults(pattern: Pattern, run: LinearRun) -> Iterator[str]:
    """For each whole pattern within this one that no path can match, the plain reasons."""
    if isinstance(pattern, Not | And | Or):
        for child in children(pattern):
            yield from faults(child, run)
    elif reasons := list(_reasons(pattern, run)):
        yield f"{pattern} can match nothing: {'; and '.join(reasons)}."


def can_read(case: Case, readers: Iterable[int], read: Iterable[int]) -> bool:
    """Whether one of some positions stands at or after one of some others."""
    return max(map(case.before_the_end, readers)) >= min(map(case.before_the_end, read))


def _reasons(pattern: Pattern, run: LinearRun) -> Iterator[str]:
    elements = [
        _element(item, run)
        for item in (pattern.items if isinstance(pattern, InOrder) else [pattern])
    ]
    known = [element for element in elements if element]
    if absent := [element.text for element in known if not element.units]:
        yield f"{absent[0]} comes after the target is read, in layer {run.target.layer}"
        return
    sources = {*run.sources, *_OPTIONS}
    for earlier, later in pairwise(known):
        if later.units <= sources and WEIGHTS not in earlier.units:
            yield f"{later.text} is a source, and a source only comes first"
        elif min(u.depth for u in earlier.units) >= max(u.depth for u in later.units):
            yield f"a path only moves to later layers, and {later.text} is not after {earlier.text}"
        elif not can_read(run.case, later.positions, earlier.positions):
            yield f"{later.text} cannot read {earlier.text}, which is at a later position"
    first, last = elements[0], elements[-1]
    if first and first.units.isdisjoint(sources):
        yield f'a path starts at a source, so put "{EDIT if run.edit else INPUT} >" or "... >" first'
    read = [run.positions[row] for row in run.target.rows.tolist()]
    if last and last.positions.isdisjoint(read):
        yield f'a path ends at position {read[-1]}, where the target is read, so add "> ..."'


def _element(pattern: Pattern, run: LinearRun) -> _Element | None:
    anywhere = frozenset(range(run.case.size))
    if isinstance(pattern, Name) and Unit(pattern.kind) in _OPTIONS:
        return _Element(str(pattern), frozenset([Unit(pattern.kind)]), anywhere)
    if isinstance(pattern, Name):
        units = [*filter(pattern.covers, run.sources), *covered_steps(pattern, run)]
        return _Element(str(pattern), frozenset(units), anywhere)
    if not isinstance(pattern, Placed | Choice) or isinstance(children(pattern)[0], Anything):
        return None
    options = [_element(child, run) for child in children(pattern)]
    known = [option for option in options if option]
    if len(known) < len(options):
        return None
    places = frozenset[int]().union(*(option.positions for option in known))
    if isinstance(pattern, Placed):
        places &= run.case.positions(pattern.where)
    covered = frozenset[Unit]().union(*(option.units for option in known))
    return _Element(str(pattern), covered, places) if places else None
