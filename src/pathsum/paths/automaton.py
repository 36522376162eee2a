"""A pattern compiled for one run into a minimal deterministic automaton.

It reads a path's source and then each step, every one at its position. Being deterministic, it
gives each path one route, so a path that matches in two ways is still summed once.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from pathsum.errors import PathsumError
from pathsum.frozen.branches import Branch
from pathsum.frozen.run import FrozenRun
from pathsum.frozen.units import INPUT, PARTS, Unit
from pathsum.paths import meaning
from pathsum.paths import patterns as tree
from pathsum.paths.expressions import ALL, NOTHING, Expressions, TooLarge

Key = TypeVar("Key", bound=Hashable)

MOST_STATES = 500
_MOST_UNMINIMISED = 5000
_MOST_WORK = 3_000_000


@dataclass(frozen=True, eq=False)
class Automaton:
    """States count from 0. The one numbered `states` is dead: nothing that reaches it matches.

    Units and positions that the pattern does not tell apart share a column of the tables.
    """

    states: int
    accepts: tuple[bool, ...]
    starts: dict[int, int]  # by the symbol of a source
    moves: tuple[dict[int, int], ...]  # by state, then by the symbol of a step
    unit_tests: dict[Unit, int]
    position_tests: tuple[int, ...]
    device: torch.device

    @cached_property
    def parts(self) -> tuple[Unit, ...]:
        """Input is one source, unless the pattern tells its parts apart."""
        starts = {tuple(self.start(part)) for part in PARTS}
        return (INPUT,) if len(starts) == 1 else PARTS

    def start(self, source: Unit) -> list[int]:
        """The state after a source, at each position."""
        tests = self.unit_tests[PARTS[0] if source == INPUT else source]
        return [self.starts[tests & here] for here in self.position_tests]

    def successors(self, state: int, step: Unit) -> set[int]:
        """The live states that a step can lead to, at one position or another."""
        tests = self.unit_tests[step]
        return {self.moves[state][tests & here] for here in self._places} - {self.states}

    def table(self, branch: Branch) -> Int[Tensor, "state pos head"]:
        """The next state, for each of a branch's steps at each position."""
        tests = [self.unit_tests[unit] for unit in branch.units]
        rows = [[[row[t & here] for t in tests] for here in self._places] for row in self.moves]
        table = torch.tensor(rows, dtype=torch.long, device=self.device)
        table = table.view(self.states, len(self._places), len(tests))
        return table[:, [self._places[here] for here in self.position_tests]]

    def accepting(self) -> Bool[Tensor, "state"]:
        return torch.tensor(self.accepts, dtype=torch.bool, device=self.device)

    @cached_property
    def _places(self) -> dict[int, int]:
        return _numbered(self.position_tests)


def compile_pattern(pattern: tree.Pattern, run: FrozenRun) -> Automaton:
    meaning.check(pattern, run)
    try:
        return _Compiler(run).compile(pattern)
    except TooLarge:
        raise PathsumError(
            f"The pattern is too intricate: its automaton may have {MOST_STATES} states. "
            'Lower its counts, above all those that follow "...", or split it into several.'
        ) from None


class _Compiler:
    def __init__(self, run: FrozenRun) -> None:
        self.run = run
        self.expressions = Expressions(_MOST_WORK)
        self.steps = [unit for branch in run.steps for unit in branch.units]
        self.unit_tests = dict.fromkeys([*run.sources, *self.steps], 0)
        self.position_tests = [0] * run.length
        self.bits: dict[Hashable, int] = {}

    def compile(self, pattern: tree.Pattern) -> Automaton:
        whole, derivative = self.translate(pattern), self.expressions.derivative
        starts = {symbol: derivative(whole, symbol) for symbol in self.symbols(self.run.sources)}
        symbols = self.symbols(self.steps)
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
        members = list({number: state for state, number in sorted(merged.items())}.items())
        live = [state for number, state in sorted(members) if number != dead]
        return Automaton(
            states=dead,
            accepts=tuple(map(self.expressions.nullable, live)),
            starts={symbol: merged[state] for symbol, state in starts.items()},
            moves=tuple(
                {symbol: merged[to] for symbol, to in zip(symbols, moves[state], strict=True)}
                for state in live
            ),
            unit_tests=self.unit_tests,
            position_tests=tuple(self.position_tests),
            device=self.run.device,
        )

    def symbols(self, units: Sequence[Unit]) -> list[int]:
        tests = {self.unit_tests[unit] for unit in units}
        return sorted({test & here for test in tests for here in set(self.position_tests)})

    def translate(self, pattern: tree.Pattern) -> int:
        make = self.expressions
        if isinstance(pattern, tree.Anything):
            return ALL
        if isinstance(pattern, tree.Name):
            return self.test(pattern, None)
        if isinstance(pattern, tree.Placed) and isinstance(pattern.inner, tree.Name):
            return self.test(pattern.inner, pattern.where)
        items = [self.translate(child) for child in tree.children(pattern)]
        if isinstance(pattern, tree.Placed):
            return make.intersection([*items, make.chain([ALL, self.test(None, pattern.where)])])
        if isinstance(pattern, tree.Repeat):
            return make.repeat(items[0], pattern.least, pattern.most)
        if isinstance(pattern, tree.Not):
            return make.complement(items[0])
        if isinstance(pattern, tree.And):
            return make.intersection(items)
        return make.chain(items) if isinstance(pattern, tree.Chain) else make.union(items)

    def test(self, name: tree.Name | None, where: tree.Span | str | None) -> int:
        """One source or step: a symbol passes if both its unit and its position have the bit."""
        if (name, where) not in self.bits:
            bit = self.bits[name, where] = len(self.bits)
            for unit in self.unit_tests:
                self.unit_tests[unit] |= (name is None or name.covers(unit)) << bit
            everywhere = range(self.run.length)
            for place in everywhere if where is None else meaning.positions(where, self.run.tokens):
                self.position_tests[place] |= 1 << bit
        return self.expressions.test(self.bits[name, where])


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


def _numbered(items: Iterable[Key]) -> dict[Key, int]:
    return {item: number for number, item in enumerate(dict.fromkeys(items))}
