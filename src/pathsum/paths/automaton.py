"""A pattern compiled for one run into a minimal deterministic automaton.

It reads a path's source and then each step, every one at its position. Being deterministic, it
gives each path one route, so a path that matches in two ways is still summed once.

Regular expressions with complement and intersection, and their derivatives.

The derivative of an expression by a symbol matches whatever may follow that symbol.
Taking derivatives until none is new gives a deterministic automaton.

Expressions are numbered, and equal ones share a number. A symbol is a bit mask of the tests
that it passes.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import NamedTuple, TypeVar

from jaxtyping import Int
from torch import Tensor

from pathsum.errors import PathsumError
from pathsum.grammar import patterns as tree
from pathsum.linear.run import LinearRun
from pathsum.model.cases import Where
from pathsum.model.units import INPUT, PARTS, TOKEN, WEIGHTS, Unit, Units

NOTHING, EMPTY, ALL = 0, 1, 2  # no word; the empty word; every word
MOST_STATES = 500
_MOST_UNMINIMISED = 5000
_MOST_WORK = 3_000_000


class TooLarge(Exception):
    """The work limit was reached."""


class _Form(NamedTuple):
    operator: str
    operands: tuple[int, ...] = ()
    least: int = 0  # for a test, its bit
    most: int | None = None


class Expressions:
    def __init__(self, work: int) -> None:
        self._work = work
        self._forms = [_Form("nothing"), _Form("empty"), _Form("all")]
        self._nullable = [False, True, True]
        self._numbers: dict[_Form, int] = {}
        self._derivatives: dict[tuple[int, int], int] = {}

    def nullable(self, expression: int) -> bool:
        """Whether it matches the empty word."""
        return self._nullable[expression]

    def test(self, bit: int) -> int:
        return self._number(_Form("test", least=bit), nullable=False)

    def chain(self, items: Iterable[int]) -> int:
        flat = [item for item in self._flat("chain", items) if item != EMPTY]
        if NOTHING in flat:
            return NOTHING
        if len(flat) < 2:
            return flat[0] if flat else EMPTY
        return self._number(_Form("chain", tuple(flat)), nullable=all(map(self.nullable, flat)))

    def union(self, items: Iterable[int]) -> int:
        flat = sorted(set(self._flat("union", items)) - {NOTHING})
        if ALL in flat:
            return ALL
        if len(flat) < 2:
            return flat[0] if flat else NOTHING
        return self._number(_Form("union", tuple(flat)), nullable=any(map(self.nullable, flat)))

    def intersection(self, items: Iterable[int]) -> int:
        return self.complement(self.union(map(self.complement, items)))

    def complement(self, item: int) -> int:
        if item in (NOTHING, ALL):
            return ALL if item == NOTHING else NOTHING
        if self._forms[item].operator == "complement":
            return self._forms[item].operands[0]
        return self._number(_Form("complement", (item,)), nullable=not self.nullable(item))

    def repeat(self, item: int, least: int, most: int | None) -> int:
        if most == 0:
            return EMPTY
        nullable = least == 0 or self.nullable(item)
        return self._number(_Form("repeat", (item,), least, most), nullable=nullable)

    def derivative(self, expression: int, symbol: int) -> int:
        self._spend(1)
        if (expression, symbol) not in self._derivatives:
            self._derivatives[expression, symbol] = self._derive(expression, symbol)
        return self._derivatives[expression, symbol]

    def _derive(self, expression: int, symbol: int) -> int:
        operator, operands, least, most = self._forms[expression]
        if operator == "test":
            return EMPTY if symbol >> least & 1 else NOTHING
        if operator == "union":
            return self.union([self.derivative(item, symbol) for item in operands])
        if operator == "complement":
            return self.complement(self.derivative(operands[0], symbol))
        if operator == "repeat":
            rest = self.repeat(operands[0], max(least - 1, 0), None if most is None else most - 1)
            return self.chain([self.derivative(operands[0], symbol), rest])
        if operator == "chain":
            options = []
            for index, item in enumerate(operands):
                options.append(self.chain([self.derivative(item, symbol), *operands[index + 1 :]]))
                if not self.nullable(item):
                    break
            return self.union(options)
        return ALL if expression == ALL else NOTHING

    def _flat(self, operator: str, items: Iterable[int]) -> list[int]:
        flat: list[int] = []
        for item in items:
            form = self._forms[item]
            flat += form.operands if form.operator == operator else (item,)
        self._spend(len(flat))
        return flat

    def _number(self, form: _Form, *, nullable: bool) -> int:
        if form not in self._numbers:
            self._numbers[form] = len(self._forms)
            self._forms.append(form)
            self._nullable.append(nullable)
        return self._numbers[form]

    def _spend(self, work: int) -> None:
        self._work -= work
        if self._work < 0:
            raise TooLarge


Numbered = TypeVar("Numbered", bound=Hashable)


class Alike(NamedTuple):
    """Units of one branch that the pattern does not tell apart, and the tests that they pass."""

    numbers: range
    tests: int


@dataclass(frozen=True, eq=False)
class Automaton:
    """States count from 0. The one numbered `states` is dead: nothing that reaches it matches.

    A symbol is the tests that both a unit and its position pass, as the bits of a number.
    """

    run: LinearRun
    states: int
    accepts: tuple[bool, ...]
    starts: dict[Unit, list[list[int]]]  # the state after a source, by prompt and row
    moves: tuple[dict[int, int], ...]  # by state, then by the symbol of a step
    alike: dict[Units, list[Alike]]
    position_tests: list[list[int]]  # by prompt and row
    _tables: dict[Units, Tensor] = field(default_factory=dict)

    @cached_property
    def layerless(self) -> tuple[Unit, ...]:
        """The sources that have no layer. Input is one, unless the pattern tells its parts apart."""
        units = [unit for unit in self.starts if unit.layer < 0]
        if any(self.starts[unit] != self.starts.get(TOKEN) for unit in units if unit in PARTS):
            return tuple(units)
        if TOKEN not in units:  # A dictionary stands in for the whole stream.
            return tuple(units)
        return (INPUT, *(unit for unit in units if unit not in PARTS))

    def start(self, source: Unit) -> Int[Tensor, "prompt pos"]:
        return self.run.index(self.starts_of(source))

    def starts_of(self, source: Unit) -> list[list[int]]:
        return self.starts[TOKEN if source == INPUT else source]

    def start_states(self, source: Unit) -> set[int]:
        return set[int]().union(*self.starts[source]) - {self.states}

    def successors(self, state: int, tests: int) -> set[int]:
        """The live states that a step can lead to, at one position or another."""
        return {self.moves[state][tests & here] for here in self._columns} - {self.states}

    def table(self, units: Units) -> Int[Tensor, "state prompt pos unit"]:
        """The next state, for each of a branch's steps at each position."""
        if units not in self._tables:
            tests = [alike.tests for alike in self.alike[units]]
            rows = [[[to[t & here] for t in tests] for here in self._columns] for to in self.moves]
            table = self.run.index(rows).view(self.states, len(self._columns), len(tests))
            sizes = self.run.index([len(alike.numbers) for alike in self.alike[units]])
            self._tables[units] = table.repeat_interleave(sizes, -1)
        return self._tables[units][:, self._column_of_row]

    @cached_property
    def _columns(self) -> dict[int, int]:
        """Positions that the pattern does not tell apart share a column of the tables."""
        return _numbered(here for prompt in self.position_tests for here in prompt)

    @cached_property
    def _column_of_row(self) -> Int[Tensor, "prompt pos"]:
        return self.run.index([[self._columns[here] for here in p] for p in self.position_tests])


def compile_pattern(pattern: tree.Pattern, run: LinearRun) -> Automaton:
    try:
        return _Compiler(run).compile(pattern)
    except TooLarge:
        raise PathsumError(
            f"The pattern is too intricate: its automaton may have {MOST_STATES} states. "
            'Lower its counts, above all those that follow "...", or split it into several.'
        ) from None


class _Compiler:
    def __init__(self, run: LinearRun) -> None:
        self.run = run
        self.expressions = Expressions(_MOST_WORK)
        self.bits: dict[tuple[tree.Name | None, Where | None], int] = {}

    def compile(self, pattern: tree.Pattern) -> Automaton:
        run, whole, derivative = self.run, self.translate(pattern), self.expressions.derivative
        rows = self.position_tests()
        places = set[int]().union(*rows)
        alike = {branch.units: self.alike(branch.units) for branch in run.steps}
        sources = {unit: self.first_tests(unit) for unit in run.sources}
        starts = {
            (first, here): reduce(derivative, (tests & here for tests in first), whole)
            for first in sources.values()
            for here in places
        }
        steps = {each.tests for ranges in alike.values() for each in ranges}
        symbols = sorted({tests & here for tests in steps for here in places})
        moves: dict[int, list[int]] = {}
        waiting = [NOTHING, *starts.values()]
        while waiting:
            if (state := waiting.pop()) not in moves:
                moves[state] = [derivative(state, symbol) for symbol in symbols]
                waiting += set(moves[state])
            if len(moves) > _MOST_UNMINIMISED:
                raise TooLarge
        merged = _minimise(moves, self.expressions.nullable)
        dead = merged[NOTHING]
        if dead > MOST_STATES:
            raise TooLarge

        def starts_of(unit: Unit) -> list[list[int]]:
            prompts = []
            for case, tests in zip(run.cases, rows, strict=True):
                present = run.starts(unit, case)
                states = [merged[starts[sources[unit], here]] for here in tests]
                pairs = zip(run.positions, states, strict=True)
                prompts.append([state if j in present else dead for j, state in pairs])
            return prompts

        member_of = {number: state for state, number in merged.items()}
        live = [member_of[number] for number in range(dead)]
        return Automaton(
            run,
            states=dead,
            accepts=tuple(map(self.expressions.nullable, live)),
            starts={unit: starts_of(unit) for unit in sources},
            moves=tuple(
                {symbol: merged[to] for symbol, to in zip(symbols, moves[state], strict=True)}
                for state in live
            ),
            alike=alike,
            position_tests=rows,
        )

    def translate(self, pattern: tree.Pattern) -> int:
        make = self.expressions
        if isinstance(pattern, tree.Anything):
            return ALL
        if isinstance(pattern, tree.Name):
            return self.named(pattern, None)
        if isinstance(pattern, tree.Placed) and isinstance(pattern.inner, tree.Name):
            return self.named(pattern.inner, pattern.where)
        if isinstance(pattern, tree.Placed) and isinstance(pattern.inner, tree.Choice):
            each = (tree.Placed(item, pattern.where) for item in pattern.inner.items)
            return make.union(map(self.translate, each))
        items = [self.translate(child) for child in tree.children(pattern)]
        if isinstance(pattern, tree.Placed):
            return make.intersection([*items, make.chain([ALL, self.test(None, pattern.where)])])
        if isinstance(pattern, tree.Repeat):
            return make.repeat(items[0], pattern.least, pattern.most)
        if isinstance(pattern, tree.Not):
            return make.complement(items[0])
        if isinstance(pattern, tree.And):
            return make.intersection(items)
        return make.chain(items) if isinstance(pattern, tree.InOrder) else make.union(items)

    def test(self, name: tree.Name | None, where: Where | None) -> int:
        """One source or step: a symbol passes if both its unit and its position have the bit."""
        return self.expressions.test(self.bits.setdefault((name, where), len(self.bits)))

    def named(self, name: tree.Name, where: Where | None) -> int:
        """In view carry, any MLPs may follow a source or a step. After weights comes their owner.

        That is so of those on the wire, and must stay so of one that is a step because the pattern
        names it. Or else naming it in one place would change the meaning of every other.
        """
        expression = self.test(name, where)
        if self.run.case.view != "carry" or not self.run.has_mlp_steps or name.kind == WEIGHTS.kind:
            return expression
        any_mlps = self.expressions.repeat(self.test(tree.Name("mlp"), None), 0, None)
        return self.expressions.chain([expression, any_mlps])

    def unit_tests(self, unit: Unit) -> int:
        passed = (bit for (name, _), bit in self.bits.items() if name is None or name.covers(unit))
        return sum(1 << bit for bit in passed)

    def first_tests(self, source: Unit) -> tuple[int, ...]:
        """A change in weights is two symbols, with its owner. `...@5` never ends between them."""
        if source.owner is None:
            return (self.unit_tests(source),)
        named = sum(1 << bit for (name, _), bit in self.bits.items() if name)
        return self.unit_tests(WEIGHTS) & named, self.unit_tests(source.owner)

    def alike(self, units: Units) -> list[Alike]:
        names = [name for name, _ in self.bits if name and name.kind == units.kind]
        cuts = [
            cut
            for name in names
            if units.layer in name.in_layers(units.layer + 1)
            for cut in name.cuts
        ]
        return [
            Alike(numbers, self.unit_tests(units[numbers.start])) for numbers in units.cut(cuts)
        ]

    def position_tests(self) -> list[list[int]]:
        anywhere = sum(1 << bit for (_, where), bit in self.bits.items() if where is None)
        prompts = []
        for case in self.run.cases:
            tests = [anywhere] * len(self.run.alignment.every)
            for (_, where), bit in self.bits.items():
                for position in () if where is None else case.positions(where):
                    tests[position] |= 1 << bit
            prompts.append(tests[self.run.alignment.index])
        return prompts


def _minimise(moves: dict[int, list[int]], accepts: Callable[[int], bool]) -> dict[int, int]:
    """Number the states so that those with the same future share a number, the dead ones last."""
    groups = {state: int(accepts(state)) for state in moves}
    while True:
        futures = {s: (groups[s], *(groups[to] for to in row)) for s, row in moves.items()}
        numbers = _numbered(future for future in futures.values() if future != futures[NOTHING])
        refined = {state: numbers.get(future, len(numbers)) for state, future in futures.items()}
        if len(numbers) + 1 == len(set(groups.values())) or len(numbers) > MOST_STATES:
            return refined
        groups = refined


def _numbered(items: Iterable[Numbered]) -> dict[Numbered, int]:
    return {item: number for number, item in enumerate(dict.fromkeys(items))}
