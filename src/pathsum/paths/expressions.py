"""Regular expressions with complement and intersection, and their derivatives.

The derivative of an expression by a symbol matches whatever may follow that symbol.
Taking derivatives until none is new gives a deterministic automaton.

Expressions are numbered, and equal ones share a number. A symbol is a bit mask of the tests
that it passes.
"""

from collections.abc import Iterable
from typing import NamedTuple

NOTHING, EMPTY, ALL = 0, 1, 2  # no word; the empty word; every word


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
