"""The one grammar, for patterns, sites, heads and positions. Its errors point at the fault."""

import re
from dataclasses import replace
from functools import cache
from typing import Any

from lark import Lark, Token, Transformer, UnexpectedInput, UnexpectedToken, v_args

from pathsum.errors import PathsumError, did_you_mean
from pathsum.grammar.patterns import (
    EVERYTHING,
    And,
    Arrow,
    Choice,
    Ignoring,
    InOrder,
    Name,
    Not,
    Or,
    Pattern,
    Placed,
    Repeat,
)
from pathsum.model.cases import EACH, ONLY, ONWARD, SPAN_PARTS, Aligned, Named, PartOf, Span, Where
from pathsum.model.units import (
    ATTENTION,
    DICTIONARY_KINDS,
    INPUT,
    LOGITS,
    PARTS,
    PORTS,
    REMAINDERS,
    Unit,
)
from pathsum.text import visible

MOST_CHARACTERS = 20_000
MOST_NESTING = 20
MOST_REPEATS = 1000

_GRAMMAR = r"""
    site:      piece ("," piece)*
    ?piece:    either | either ARROW receivers -> arrow | either IGNORES position -> ignoring
    ?receivers: placed | LOGITS -> logits
    position:  WHERE

    ?either:   both (OR both)*
    ?both:     negated (AND negated)*
    ?negated:  NOT chain | chain
    ?chain:    repeated (THEN repeated)*
    ?repeated: placed COUNT?
    ?placed:   ported WHERE?
    ?ported:   primary PORTS?
    ?primary:  WORD -> name
             | "..." -> anything
             | "(" either ")"
             | "(" chain (BAR chain)+ ")" -> choice

    OR.2:  /or\b/i
    AND.2: /and\b/i
    NOT.2: /not\b/i
    LOGITS.2: /logits?\b/i
    IGNORES.2: /ignores\b/i
    THEN:  ">"
    ARROW: "->"
    BAR:   "|"
    WORD:  /[A-Za-z0-9*]+([.-][A-Za-z0-9*]+)*/
    COUNT: /\{ *[0-9]{1,9} *(, *[0-9]{0,9} *)?\}/
    PORTS: /:[A-Za-z]*/
    SPAN:  /-?[0-9]{1,9}(\.\.(-?[0-9]{1,9})?)?/
    WHERE: "@" (SPAN | /[A-Za-z_]\w*(\.\.c[0-9]+)?|\*|"(\\.|[^"\\])*"|'(\\.|[^'\\])*'/) PART? ONLY?
    PART:  /\.(first|middle|last)\b/
    ONLY:  /\.only\b/
    %ignore /\s+/
"""
_KINDS = [unit.kind for unit in (INPUT, *PARTS, *REMAINDERS)] + [
    "head",
    "mlp",
    "stream",
    "neuron",
    ATTENTION,
]
_KINDS += DICTIONARY_KINDS
# After the ports come two parts that only a site has: the pattern, and the whole output.
_PARTS = (*PORTS, "A", "O")
_SPAN = r"(\*|[0-9]{1,9}(?:-[0-9]{1,9})?)"
# Each has a layer, and perhaps a number within it.
_SPELLINGS = {
    f"l{_SPAN}h{_SPAN}": "head",
    rf"a{_SPAN}\.h{_SPAN}": "head",
    rf"{_SPAN}\.{_SPAN}": "head",
    f"(?:m|mlp){_SPAN}": "mlp",
    f"(?:m|mlp|l){_SPAN}n{_SPAN}": "neuron",
    f"l{_SPAN}f{_SPAN}": "feature",
    f"l{_SPAN}offset": "offset",
    f"l{_SPAN}error": "error",
    f"r{_SPAN}": "stream",
    f"a{_SPAN}": ATTENTION,
}
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)")
_HINTS = {
    "@": 'A position comes once, straight after a source or step: @2, @-1, @2..5 or @" Mary".',
    ":": "A port comes once, straight after a head and before its position: L9H9:Q@14.",
    "{": "A count comes once, after a step and its position: head{2}, head@5{1,3}.",
    "|": "Alternatives go in parentheses of their own: ... > (L9H9|L9H6).",
    ",": "Write alternatives as (L9H9|L9H6), and separate steps with >.",
    ")": "This parenthesis closes nothing, or closes too soon.",
    ".": "Any number of steps is three dots, with > beside them: ... > L9H9. A span's parts are "
    ".first, .middle and .last, and only a number takes two dots, as in @-1..",
    '"': 'A token follows @, as in input@" Mary".',
    **dict.fromkeys("-=→<", "Steps are separated by > alone, from the source to the logit."),
    **dict.fromkeys("&!~^+", "The set operations are the words not, and, or."),
}


class _Fault(Exception):
    def __init__(self, offset: int | None, advice: str) -> None:
        self.offset, self.advice = offset or 0, advice


def parse(text: object) -> Pattern:
    return _parse(text, "either", "pattern")


def parse_site(text: object) -> list[Pattern | Arrow | Ignoring]:
    """The pieces of a site, which commas join."""
    return _parse(text, "site", "site")


def _aligned(where: Where, text: str) -> Where:
    if isinstance(where, PartOf):
        return PartOf(_aligned(where.where, text), where.part)
    if isinstance(where, Named) and where != EACH:
        return Aligned(f"{where.name}{ONLY}", is_typed=True)
    if isinstance(where, tuple) and isinstance(where[0], int) and where[0] == where[-1] <= 0:
        return Aligned(f"{where[0]}{ONLY}")
    raise PathsumError(
        f"{text[:80]} is no row's position. `.only` follows a name, 0 or a count from the end, as in "
        "@subject.only or @-5.only. Leave it out."
    )


def parse_where(text: str) -> Where:
    """Positions as they are written in a pattern, with their @."""
    return _parse(text, "position", "position")


def parse_unit(text: object) -> Unit | None:
    """The one neuron or feature that a text names, if it is such a name."""
    if not isinstance(text, str) or not re.fullmatch(r"[a-z]+[0-9]+[nf][0-9]+", text.lower()):
        return None
    try:
        name = parse(text)
    except PathsumError:
        return None
    if isinstance(name, Name) and name.layers and name.numbers:
        return Unit(name.kind, name.layers[0], name.numbers[0])
    return None


def parse_heads(text: object) -> list[Unit]:
    """Single heads in any of their spellings, with > between them."""
    try:
        pattern = parse(str(text))
    except PathsumError:
        pattern = EVERYTHING
    heads = []
    for name in pattern.items if isinstance(pattern, InOrder) else [pattern]:
        if isinstance(name, Name) and name.layers and name.numbers:
            heads.append(Unit("head", name.layers[0], name.numbers[0]))
        if not heads or str(name) != str(heads[-1]):
            raise PathsumError(f"{str(text)[:80]!r} is not one head. Write a head like L9H9.")
    return heads


def _parse(text: object, start: str, what: str) -> Any:
    if not isinstance(text, str):
        raise PathsumError(f'A {what} is text, such as "... > L9H9", not {type(text).__name__}.')
    if len(text) > MOST_CHARACTERS:
        raise PathsumError(
            f"The {what} has {len(text):,} characters, but the limit is {MOST_CHARACTERS:,}. "
            "Use ranges such as L9-11H*, or split it into several."
        )
    try:
        _check_nesting(text)
        return _parser().parse(text, start)
    except UnexpectedInput as error:
        fault = _syntax_fault(text, error)
    except _Fault as error:
        fault = error
    first = max(0, fault.offset - 60)
    before, after = visible(text[first : fault.offset]), visible(text[fault.offset :][:30])
    raise PathsumError(
        f"The {what} cannot be read at column {fault.offset + 1}. {fault.advice}\n"
        f"  {before}{after}\n  {' ' * len(before)}^"
    )


@cache
def _parser() -> Lark:
    starts = ["either", "site", "position"]
    return Lark(_GRAMMAR, start=starts, parser="lalr", lexer="basic", transformer=_Builder())


def _check_nesting(text: str) -> None:
    depth = 0
    for token in _parser().lex(text):
        depth += (token == "(") - (token == ")")
        if depth > MOST_NESTING:
            raise _Fault(token.start_pos, f"Parentheses may nest {MOST_NESTING} deep. Flatten it.")


def _syntax_fault(text: str, error: UnexpectedInput) -> _Fault:
    wanted = "A source or a step belongs here, such as input, L9H9, head or the three dots."
    if not isinstance(error, UnexpectedToken):
        offset = error.pos_in_stream or 0
        return _Fault(offset, _HINTS.get(text[offset], "This character has no meaning here."))
    token = error.token
    if token.type == "$END":
        return _Fault(len(text), wanted if "WORD" in error.expected else "Add the missing ).")
    if token.type == "NOT":
        return _Fault(token.start_pos, "not applies to a whole pattern: P and not (... > L9H9).")
    if token.type == "LOGITS":
        return _Fault(token.start_pos, "Every path ends at the logit, so leave it out.")
    if "WORD" in error.expected:
        return _Fault(token.start_pos, wanted)
    missing = "Put > between steps."
    return _Fault(token.start_pos, missing if token == "..." else _HINTS.get(token[0], missing))


@v_args(inline=True)
class _Builder(Transformer[Token, Any]):
    """Items alternate with the operators between them, which are kept for their columns."""

    def site(self, *pieces: Pattern | Arrow | Ignoring) -> list[Pattern | Arrow | Ignoring]:
        return list(pieces)

    def arrow(self, senders: Pattern, _: Token, receivers: Pattern) -> Arrow:
        return Arrow(senders, receivers)

    def ignoring(self, heads: Pattern, _: Token, sources: Where) -> Ignoring:
        return Ignoring(heads, sources)

    def logits(self, _: Token) -> Pattern:
        return Name(LOGITS.kind)

    def position(self, where: Token) -> Where:
        span, _, part = where.rpartition(".")
        if where.endswith(ONLY):
            return _aligned(self.position(where.update(value=span)), where)
        if part in SPAN_PARTS:
            return PartOf(self.position(where.update(value=span)), part)
        if where[1] in "\"'":
            return _ESCAPE.sub(_unescaped, where[2:-1])
        if where[1] not in "-0123456789":
            return Named(where[1:].lower())
        first, dots, last = where[1:].partition("..")
        return int(first), int(last or (ONWARD if dots else first))

    def either(self, *items: Pattern | Token) -> Pattern:
        return Or(_operands(items))

    def both(self, *items: Pattern | Token) -> Pattern:
        return And(_operands(items))

    def negated(self, _: Token, inner: Pattern) -> Pattern:
        return Not(inner)

    def chain(self, *items: Pattern | Token) -> Pattern:
        return InOrder(_pieces(items))

    def choice(self, *items: Pattern | Token) -> Pattern:
        return Choice(_pieces(items))

    def repeated(self, inner: Pattern, count: Token) -> Pattern:
        least, comma, most = count.strip("{}").replace(" ", "").partition(",")
        low, high = int(least), int(most) if most else None if comma else int(least)
        if not low <= (low if high is None else high) <= MOST_REPEATS:
            raise _Fault(count.start_pos, f"Counts go from low to high, up to {MOST_REPEATS}.")
        return Repeat(_pieces((inner, count))[0], low, high)

    def placed(self, inner: Pattern, where: Token) -> Pattern:
        return Placed(_pieces((inner, where))[0], self.position(where))

    def ported(self, inner: Pattern, ports: Token) -> Pattern:
        if isinstance(inner, Choice):
            return Choice(tuple(self.ported(item, ports) for item in inner.items))
        letters = ports[1:].upper()
        if not isinstance(inner, Name) or inner.ports or not set(letters) <= set(_PARTS):
            raise _Fault(
                ports.start_pos,
                "A port is Q, K or V after a head: L9H9:Q, head:KV. Some models also have W, D and G.",
            )
        return replace(inner, ports="".join(port for port in _PARTS if port in letters))

    def name(self, word: Token) -> Pattern:
        return _name(word)

    def anything(self) -> Pattern:
        return EVERYTHING


def _operands(items: tuple[Pattern | Token, ...]) -> tuple[Pattern, ...]:
    return tuple(item for item in items if not isinstance(item, Token))


def _pieces(items: tuple[Pattern | Token, ...]) -> tuple[Pattern, ...]:
    """The operands of an operator that takes pieces of paths, which a set operation is not."""
    for index, item in enumerate(items):
        if isinstance(item, Not | And | Or):
            operator = items[index - 1 if index else 1]
            raise _Fault(
                operator.start_pos if isinstance(operator, Token) else 0,
                "not, and, or apply to whole patterns. Within one, write (L9H9|L9H6).",
            )
    return _operands(items)


def _name(word: Token) -> Name:
    text = word.lower()
    if text in _KINDS:
        return Name(text)
    for spelling, kind in _SPELLINGS.items():
        if match := re.fullmatch(spelling, text):
            layers, numbers = match[1], match[2] if match.lastindex == 2 else "*"
            return Name(kind, _span(layers, word), _span(numbers, word))
    advice = did_you_mean(text, _KINDS)
    if re.fullmatch(f"l{_SPAN}", text):
        advice = f" For all of its heads, write {text.upper()}H*."
    elif text == "output":
        advice = " Every path ends at the logit, so leave it out."
    raise _Fault(
        word.start_pos,
        f"{word[:40]} is not a source (input, token, position, bias, L8F12) or a step "
        f"(L9H9, L9-11H*, head, M3, mlp, M3N12).{advice}",
    )


def _span(text: str, word: Token) -> Span | None:
    if text == "*":
        return None
    first, _, last = text.partition("-")
    low, high = int(first), int(last or first)
    if low > high:
        raise _Fault(word.start_pos, f"A range goes upwards: write {high}-{low}.")
    return low, high


def _unescaped(escape: re.Match[str]) -> str:
    code = escape[1]
    return chr(int(code[1:], 16)) if code[1:] else {"n": "\n", "t": "\t", "r": "\r"}.get(code, code)
