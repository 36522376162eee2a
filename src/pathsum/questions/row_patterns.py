"""The pattern of a split's row: what to give `sum` to get exactly that row.

A row's name is seldom its pattern. The row `token` has every path that starts at a token embedding,
and the pattern `token` only the one that takes no step. Each key gives one condition on a path, and
a row's pattern joins its conditions with `and`.

In view carry, a pattern lets any MLP follow each of its steps. So where a row has no such MLP, its
pattern has to rule them out.
"""

from collections.abc import Sequence
from typing import Any

from pathsum.grammar.patterns import EVERYTHING, And, Name, Not, Or, Pattern, name_of
from pathsum.linear.run import LinearRun
from pathsum.model.units import BIAS, INPUT, PARTS, POSITION, WEIGHTS, Node, Term, Unit
from pathsum.paths.meaning import faults
from pathsum.paths.sets import PathSet
from pathsum.paths.splits import Part, port_owner


class RowPatterns:
    """For the rows of one split. It keeps only names, so that a copy of a row carries no model."""

    def __init__(self, paths: PathSet, besides: Unit | None = None) -> None:
        run = paths.run
        self.view = run.case.view
        self.any_source = any_source(run, besides)
        self.any_step = _one_of(step_names(run))
        branches = [branch for stage in run.stages for branch in stage.branches]
        self.sublayers = [
            branch.units[0].sublayer for branch in branches if branch.units.kind != "stream"
        ]
        self.sources = list(
            dict.fromkeys(source.merged for source in run.sources if not source.owner)
        )
        self.from_mlp_weights = any(source.kind == "mlp weights" for source in run.sources)
        steps = [branch.units[0].merged for branch in run.steps]
        self.mlp_steps = [unit for unit in steps if unit.kind == "mlp"]
        self.matching: list[str] = []
        if paths.pattern is not EVERYTHING:
            matching = _without_faults(paths.pattern, run)
            self.matching = [f"({matching})" if isinstance(matching, Or) else str(matching)]

    def of_parts(self, keys: Sequence[str], parts: Sequence[Part]) -> str:
        # Beside head or through, the port is already part of that unit's name.
        pairs = zip(keys, parts, strict=True)
        own = [(key, part) for key, part in pairs if key != "port" or not port_owner(keys)]
        return self._joined(*(self._condition(key, part) for key, part in own))

    def of_term(self, term: Term) -> str:
        """The terms of positions and biases gather paths of many lengths."""
        source, *steps = term
        if source == BIAS:
            return self._joined("bias > ...")
        if source == POSITION and steps:
            return self._joined(f"position > {self.any_step} > ...")
        return self._joined(self._exactly(term))

    def of_member(self, member: Unit | Node) -> str:
        unit = member.unit if isinstance(member, Node) else member
        is_source = unit.kind != "neuron" or self.view == "source"
        return self._joined(f"{member} > ..." if is_source else f"... > {member} > ...")

    def _joined(self, *conditions: str) -> str:
        return " and ".join([*conditions, *self.matching])

    def _condition(self, key: str, part: Any) -> str:
        match key:
            case "token":
                return f"{self.any_source}@{part} > ..."
            case "source":
                return f"{part} > ..."
            case "through":
                return f"... > {part} > ..."
            case "path":
                return self._exactly(part)
            case "order":
                return self._of_order(part)
            case "port":
                return self._then_mlps(f"... > head:{part}") if part else self._of_order(0)
            case "layer" if isinstance(part, int):
                return self._written_in_layer(part)
        return self._written_by(part)

    def _exactly(self, term: Term) -> str:
        """In view carry, an MLP that `matching` names is a step, and a term without it avoids it."""
        avoided = [unit for unit in self.mlp_steps if unit not in (*term, term[0].owner)]
        if self.view != "carry" or not avoided:
            return str(term)
        return f"{term} and not ... > {_one_of(avoided)} > ..."

    def _of_order(self, heads: int) -> str:
        start, head = self._then_mlps(str(self.any_source)), self._then_mlps("head")
        if self.from_mlp_weights and self.view != "step":
            start = f"({start}|weights > mlp)"
        if heads == 0:
            return start
        return f"{start} > head{{{heads}}}" if head == "head" else f"{start} > ({head}){{{heads}}}"

    def _then_mlps(self, pattern: str) -> str:
        """Only view step needs to be told that MLPs may follow."""
        return f"{pattern} > mlp{{0,}}" if self.view == "step" and self.mlp_steps else pattern

    def _written_by(self, writer: Unit) -> str:
        pattern = f"... > {writer}" if writer.kind in ("head", "mlp") else str(writer)
        return pattern + self._no_mlp_after(writer.layer if writer.kind == "mlp" else -1)

    def _written_in_layer(self, layer: int) -> str:
        if layer < 0:
            return self._written_by(INPUT)
        writers = [unit for unit in (*self.sublayers, *self.sources) if unit.layer == layer]
        return f"... > {_one_of(writers)}{self._no_mlp_after(layer)}"

    def _no_mlp_after(self, layer: int) -> str:
        mlps = [unit.layer for unit in self.sublayers if unit.kind == "mlp"]
        later = [each for each in mlps if each > layer]
        if self.view != "carry" or not later:
            return ""
        if later == mlps:
            return " and not ... > mlp"
        span = f"{later[0]}-{later[-1]}" if later[1:] else str(later[0])
        return f" and not ... > M{span}"


def any_source(run: LinearRun, besides: Unit | None = None) -> Unit:
    """Not a real unit: it prints as a pattern for whatever may start a path."""
    units = (INPUT if unit in PARTS else WEIGHTS if unit.owner else unit for unit in run.sources)
    return Unit(_one_of(list(dict.fromkeys(unit.merged.kind for unit in units if unit != besides))))


def step_names(run: LinearRun) -> list[Name]:
    """Names that cover every step. MLPs go by layer in view carry, where only some are steps."""
    names = []
    for kind, layer, *_ in (branch.units[0].sublayer for branch in run.steps):
        by_layer = kind == "mlp" and run.case.view == "carry"
        names.append(name_of(Unit(kind, layer)) if by_layer else Name(kind))
    return list(dict.fromkeys(names))


def _without_faults(pattern: Pattern, run: LinearRun) -> Pattern:
    """The same paths, less any part that plainly matches none, for which `sum` refuses an empty row."""
    if isinstance(pattern, Not):
        return Not(_without_faults(pattern.inner, run))
    if isinstance(pattern, And | Or):
        return type(pattern)(tuple(_without_faults(item, run) for item in pattern.items))
    return Not(EVERYTHING) if any(faults(pattern, run)) else pattern


def _one_of(choices: Sequence[object]) -> str:
    return f"({'|'.join(map(str, choices))})" if choices[1:] else "".join(map(str, choices))
