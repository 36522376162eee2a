"""The total divided into rows: by some keys of each path, or into terms."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.asking import arguments
from pathsum.draw.blocks import Cell, TextBlock, TextTable, heading, note
from pathsum.edits.sites import Site
from pathsum.errors import PathsumError
from pathsum.grammar.patterns import EVERYTHING, And, Choice, InOrder, name_of
from pathsum.linear.run import LinearRun
from pathsum.model.units import (
    BIAS,
    INPUT,
    LENGTH,
    PARTS,
    PORTS,
    POSITION,
    TOKEN,
    WEIGHTS,
    Node,
    PositionName,
    Term,
    Unit,
)
from pathsum.paths.sets import PathSet
from pathsum.paths.splits import (
    MEMBER_KEYS,
    STREAM_KEYS,
    Part,
    parse_keys,
    port_owner,
    sums_apart_from_length,
    sums_by,
    terms,
)
from pathsum.paths.total import stepless_sums
from pathsum.questions.about import AboutTarget
from pathsum.questions.members import MemberSplit
from pathsum.questions.result import Row, largest_rows
from pathsum.questions.row_patterns import RowPatterns, any_source, step_names
from pathsum.questions.stream_map import StreamMap
from pathsum.questions.table_parts import left_out, with_patterns
from pathsum.questions.tested import Test, with_measured
from pathsum.questions.token_rows import TokenRow, pushes, tokens_of
from pathsum.text import signed

_IN_OWN_ORDER = {"token", "source", "order", "layer", "port"}
NOT_TOKENS = "positions and biases"
_PUSHES = 4
_WHOLE_TABLE, _ROWS_SHOWN, _TERMS_SHOWN = 100, 20, 40
_MORE = "`top=` sets how many are listed."
_WITH_PORT = ", and the port that it enters by"
_TITLES = {
    "head": "the last head or MLP on a path (direct logit attribution)",
    "token": "the token that a path starts at",
    "source": "what a path starts from",
    "order": "the number of heads on a path",
    "layer": "the layer of the last head or MLP on a path",
    "through": "each step that a path passes through",
    "path": "the steps of a path, at any positions",
    "port": "the port by which a path enters its last head, such as its query",
}
# A split by any other key is the same whether or not MLPs are steps.
_BY_STEPS = {"order", "through", "path", "port"}
_SITES = (
    {"head"},
    {"through"},
    {"head", "port"},
    {"through", "port"},
    {"token"},
    {"layer"},
    {"path"},
)


def split(
    paths: PathSet,
    *by: str,
    matching: str | None = None,
    top: int | None = None,
    test: bool = False,
) -> "Split | Terms | MemberSplit | StreamMap":
    """The paths added up in rows, by one or two of these keys.

    head, layer       the last one on the path, which writes straight to the target
    token, source     the position and the kind of input where the path starts
    through           each head anywhere on the path, so the rows overlap
    port              how a head is entered, such as by its query, a key or a value
    order, path       the number of heads on the path, or the heads themselves
    neuron, feature   each one on the path. Either goes alone, or with the key position.
    layer,position    the residual stream at each, which is the map of causal tracing

    `matching` keeps to the paths of a pattern, and `top` to that many of the largest rows. `test`
    also patches each row that is printed, and gives it the `measured` change.
    """
    keys = parse_keys(by or ["head"], matching)
    arguments.check_top(top)
    paths = paths.matching(matching)
    tested = Test.of(paths.run, test)
    if keys[0] in MEMBER_KEYS:
        return MemberSplit(paths, keys, top, tested)
    if keys == STREAM_KEYS:
        return StreamMap(paths, top, tested)
    if tested and set(keys) not in _SITES:
        raise PathsumError(
            f"The rows of a split by {','.join(keys)} are no sites of the model, so they cannot be "
            "patched. Test one by head, through, token, layer, path, neuron or feature."
        )
    return Terms(paths, top, tested) if keys == ("path",) else Split(paths, keys, top, tested)


class Bucket(NamedTuple):
    """The paths that have one value of each key. `source` stands for any source at a position."""

    keys: tuple[str, ...]
    parts: tuple[Part, ...]
    source: Unit

    @property
    def unit(self) -> Unit | None:
        first, *others = self.parts
        return first if isinstance(first, Unit) and not others else None

    def names(self, position_name: PositionName = str) -> list[str]:
        names = []
        for key, part in zip(self.keys, self.parts, strict=True):
            if key == "port":
                names += [] if port_owner(self.keys) else [str(part) or "none"]
            elif not isinstance(part, int):
                names.append(str(part))
            elif key == "token":
                names.append(Node(self.source, part).spelt(position_name))
            elif key == "order":
                names.append(f"order {part}")
            else:
                names.append(f"L{part}" if part >= 0 else str(INPUT))
        return names

    def site(self, test: Test, source: Unit) -> Site | None:
        """Of a bucket whose keys name one."""
        key, part = next(
            pair for pair in zip(self.keys, self.parts, strict=True) if pair[0] != "port"
        )
        if isinstance(part, Unit):
            return test.units([(part, None)])
        assert isinstance(part, int)
        return test.layer(part) if key == "layer" else test.node(Node(source, part))

    def spelt(self, position_name: PositionName) -> str:
        return ", ".join(self.names(position_name))

    def __str__(self) -> str:
        return self.spelt(str)


class SplitRow(Row):
    """It has the details of its split's keys."""

    head: str
    token: str
    position: int
    source: str
    order: int
    layer: int | None
    through: str
    path: str
    port: str | None
    _item: Bucket
    _patterns: RowPatterns
    _lazy = ("pattern",)

    @property
    def pattern(self) -> str:
        """What `sum` takes to give this row's value."""
        return self._patterns.of_parts(self._item.keys, self._item.parts)


class Split(AboutTarget[SplitRow]):
    def __init__(
        self, paths: PathSet, keys: tuple[str, ...], top: int | None, test: Test | None = None
    ) -> None:
        rows = split_rows(paths, keys)
        super().__init__(paths, largest_rows(rows, top))
        self.by = list(keys)
        self.matching = paths.text
        self.groups = first_and_others(paths.run, rows) if keys == ("token",) else []
        self._cut = len(self.rows) < len(rows)
        self._whole = not self._cut and not paths.text and "through" not in keys
        cut = top is None and len(self) > _WHOLE_TABLE
        self._shown = largest_rows(self.rows, _ROWS_SHOWN if cut else None)
        if test:
            source = any_source(paths.run, besides=LENGTH)
            test.add_to(self, self.rows, self._shown, lambda row: row._item.site(test, source))

    def _listed(self) -> float:
        if "through" not in self.by:
            return super()._listed()
        buckets = [row._item for row in self.rows] if self._cut else None
        return float(through_any(self._paths, buckets))

    def _blocks(self) -> Iterator[TextBlock]:
        yield from self._preamble()
        among = f", of the paths that match {self.matching}" if self.matching else ""
        owned = "port" in self.by and ("through" in self.by or "head" in self.by)
        keys = [key for key in self.by if key != "port" or not owned]
        title = " and by ".join(_TITLES[key] for key in keys) + (_WITH_PORT if owned else "")
        yield heading(f"By {title}{among}")
        shown = self._shown
        lines: list[list[Cell]] = []
        for row in shown:
            names = zip(keys, row._item.names(), strict=True)
            cells = [self._at(row.position) if key == "token" else name for key, name in names]
            lines.append([row.value, *cells])
        lines += left_out(self.rows, shown, "smaller rows")
        footer = self._totals(None if self._whole else "all other paths")
        yield with_measured(with_patterns(TextTable(["value", *keys], lines, footer), shown), shown)
        if len(shown) < len(self):
            yield note(_MORE)
        if "through" in self.by:
            yield note("A path is in the row of every step that it passes, so the rows overlap.")
        if self.groups:
            others = signed(self.groups[1].value, self.total)
            yield note(f"Without position 0, where idle heads look, the tokens add {others}.")
        yield from self._closing(explain_view=not _BY_STEPS.isdisjoint(self.by))

    def _row_kind(self) -> str:
        return ", ".join(self.by)


def split_rows(paths: PathSet, keys: tuple[str, ...], *, length: bool = True) -> list[SplitRow]:
    """The paths from `length` may be left out: they stand at some position, but are no token's own."""
    run, patterns = paths.run, RowPatterns(paths, None if length else LENGTH)
    sums = sums_by(paths, keys) if length else sums_apart_from_length(paths, keys)[0]
    table = {parts: float(values[0]) for parts, values in sums.items()}
    if set(keys) <= _IN_OWN_ORDER:
        ranks: list[Callable[[Any], int]] = [
            run.case.before_the_end if key == "token" else _rank for key in keys
        ]
        ordered = sorted(
            table, key=lambda parts: [rank(part) for rank, part in zip(ranks, parts, strict=True)]
        )
    else:
        ordered = sorted(table, key=lambda parts: -abs(table[parts]))
    rows = []
    for parts in ordered:
        bucket, details = Bucket(keys, parts, patterns.any_source), _details(run, keys, parts)
        rows.append(SplitRow(bucket, table[parts], _patterns=patterns, **details))
    return rows


def through_any(paths: PathSet, buckets: Iterable[Bucket] | None) -> Float[Tensor, "prompt"]:
    """The rows of a split by through overlap, so their paths are summed again, each once.

    With no buckets, these are the paths through any step at all.
    """
    if buckets is None and paths.pattern is EVERYTHING:
        return paths.sums - stepless_sums(paths.run)  # This saves a pass.
    if buckets is None:
        names = step_names(paths.run)
    else:
        steps = dict.fromkeys(bucket.parts[bucket.keys.index("through")] for bucket in buckets)
        names = [name_of(step) for step in steps if isinstance(step, Unit)]
    through = InOrder((EVERYTHING, Choice(tuple(names)), EVERYTHING))
    return paths.subset(And((through, paths.pattern))).sums


def first_and_others(run: LinearRun, rows: Sequence[Row]) -> list[Row]:
    """Position 0 and all the others. Heads with nothing to do attend to it, so it can loom large."""
    if len(rows) < 2 or run.contrasted:
        return []
    others = sum(row.value for row in rows[1:])
    last = len(run.case.ids) - 1 if run.case.parents else -1
    return [Row(rows[0].name, rows[0].value), Row(f"{any_source(run)}@1..{last}", others)]


def _details(run: LinearRun, keys: tuple[str, ...], parts: tuple[Part, ...]) -> dict[str, Any]:
    details: dict[str, Any] = {}
    for key, part in zip(keys, parts, strict=True):
        if key == "port":
            details[key] = part or None
        elif key == "layer":
            details[key] = part if isinstance(part, int) and part >= 0 else None
        elif not isinstance(part, int):
            details[key] = str(part.whole if isinstance(part, Unit) else part)
        elif key == "token":
            details |= {"position": part, "token": run.case.tokens[part]}
        else:
            details[key] = part
    return details


def _rank(part: Part) -> int:
    if isinstance(part, Unit):
        return PARTS.index(part) if part in PARTS else len(PARTS) + part.layer
    if isinstance(part, str):
        return (*PORTS, "O", "").index(part)
    return part if isinstance(part, int) else 0


class TermRow(Row):
    group: str
    up: list[TokenRow]
    pattern: str  # What `sum` takes to give this row's value.
    _item: Term


class TermKindRow(Row):
    terms: int


class Terms(AboutTarget[TermRow]):
    def __init__(self, paths: PathSet, top: int | None, test: Test | None = None) -> None:
        run, found, patterns = paths.run, terms(paths), RowPatterns(paths)
        ordered = sorted(found, key=_term_rank)
        vectors = torch.cat([run.target.covectors[:0], *(found[term] for term in ordered)])
        values = (vectors * run.target.covectors).sum((1, 2)).tolist()
        rows = [
            TermRow(term, value, group=_kind_of(term), up=up, pattern=patterns.of_term(term))
            for term, value, up in zip(
                ordered, values, pushes(run, vectors[:, 0], _PUSHES), strict=True
            )
        ]
        by_kind = defaultdict(list)
        for row in rows:
            by_kind[row.group].append(row.value)
        super().__init__(paths, largest_rows(rows, top))
        self.by = ["path"]
        self.matching = paths.text
        self.groups = [
            TermKindRow(name, sum(each), terms=len(each)) for name, each in by_kind.items()
        ]
        self._whole = len(self.rows) == len(rows) and not paths.text
        cut = top is None and len(self) > _WHOLE_TABLE
        self._shown = largest_rows(self.rows, _TERMS_SHOWN if cut else None)
        if test:

            def path(row: TermRow) -> Site | None:
                return test.path((unit, None) for unit in row._item) if run.reads_logits else None

            test.add_to(self, self.rows, self._shown, path)

    def _blocks(self) -> Iterator[TextBlock]:
        yield from self._preamble()
        among = f", of those that match {self.matching}" if self.matching else ""
        yield heading(
            f"Terms: the paths that take the same steps, added up over all positions{among}"
        )
        shown = self._shown
        lines: list[list[Cell]] = [[row.value, row.name, tokens_of(row.up)] for row in shown]
        lines += left_out(self.rows, shown, "smaller terms")
        footer = self._totals(None if self._whole else "all other paths")
        table = TextTable(["value", "term", "pushes up most"], lines, footer)
        yield with_measured(with_patterns(table, shown), shown)
        if len(shown) < len(self):
            yield note(_MORE)
        yield heading("By group")
        # Tables made from folded weights count the constant among the biases.
        biases = [("biases", row.value) for row in self if row._item[0] == BIAS]
        biases += [(row.name, row.value) for row in self.groups if row.name == NOT_TOKENS]
        yield TextTable(
            ["value", "group", "terms"],
            [[row.value, row.name, row.terms] for row in self.groups],
            [[value + self.constant, f"{what}, with the constant"] for what, value in biases],
        )
        yield from self._closing()

    def _row_kind(self) -> str:
        return "path"


def _term_rank(term: Term) -> tuple[object, ...]:
    kind = {TOKEN: 0, POSITION: 2, BIAS: 3}.get(term[0], 1)
    return kind, len(term), [(unit.depth, unit.number) for unit in term]


def _kind_of(term: Term) -> str:
    source, *steps = term
    if source in (POSITION, BIAS):
        return NOT_TOKENS
    if source.owner:
        return f"from {WEIGHTS}"
    if source != TOKEN:
        return "from MLPs" if source.kind == "mlp" else f"from {source}"
    if any(step.kind == "mlp" for step in steps):
        return "through MLPs"
    if len(steps) > 1:
        return "virtual heads" if len(steps) == 2 else f"virtual heads of order {len(steps)}"
    return f"layer-{steps[0].layer} heads" if steps else "direct path"
