"""The split by path: every term, with the tokens that it pushes up, and the terms' groups."""

from collections import defaultdict
from collections.abc import Iterator

import torch

from pathsum.frozen.units import BIAS, POSITION, TOKEN, Unit, spell
from pathsum.paths.terms import SOME_STEPS, terms
from pathsum.report.blocks import Block, Cell, Table, heading
from pathsum.report.result import Result, Row
from pathsum.report.splits import largest_rows
from pathsum.report.subject import Matching, Subject, tokens_of, totals

_PUSHES = 4
_WHOLE_TABLE, _CUT_TABLE = 100, 40
_NOT_TOKENS = "positions and biases"


def terms_result(subject: Subject, matching: Matching | None, top: int | None) -> Result:
    run = subject.run
    found = terms(run, matching.automaton if matching else subject.everything)
    ordered = sorted(found, key=_rank)
    vectors = run.zeros(0, *run.target.covectors.shape)
    if ordered:
        vectors = torch.stack([found[term] for term in ordered])
    values = (vectors * run.target.covectors).sum((1, 2)).tolist()
    pushes: list[list[Row]] = [[] for _ in ordered]
    if subject.aim.reads_logits:
        pushes = subject.pushes(vectors[:, 0], _PUSHES)
    rows = [
        Row(_name(subject, term), value, group=_group(term), up=up)
        for term, value, up in zip(ordered, values, pushes, strict=True)
    ]
    grouped = defaultdict(list)
    for row in rows:
        grouped[row.group].append(row.value)
    groups = [Row(name, sum(members), terms=len(members)) for name, members in grouped.items()]
    listed = largest_rows(rows, top)

    def show(result: Result) -> Iterator[Block]:
        yield from subject.opening(result)
        among = f" that match {matching.text}" if matching else ""
        yield heading(f"Paths{among} by term, with positions summed out")
        yield _terms_table(result, cut=top is None, partial=bool(matching) or listed != rows)
        yield heading("By group")
        lines: list[list[Cell]] = [[group.value, group.name, group.terms] for group in groups]
        yield Table(["value", "group", "terms"], lines, list(_with_constant(result)))
        yield from subject.closing(result)

    facts = subject.facts(lambda: sum(r.value for r in listed), matching.notes if matching else ())
    facts |= {"by": ["path"], "matching": matching and matching.text, "groups": groups}
    return Result(listed, facts, show)


def _terms_table(result: Result, *, cut: bool, partial: bool) -> Table:
    shown = largest_rows(result.rows, _CUT_TABLE if cut and len(result) > _WHOLE_TABLE else None)
    lines: list[list[Cell]] = [[row.value, row.name, tokens_of(row.up)] for row in shown]
    if hidden := len(result) - len(shown):
        value = sum(row.value for row in result) - sum(row.value for row in shown)
        lines.append([value, f"{hidden:,} smaller terms (see --top)"])
    footer = totals(result, "all other paths" if partial else None)
    return Table(["value", "term", "pushes up most"], lines, footer)


def _with_constant(result: Result) -> Iterator[list[Cell]]:
    """Tables made from folded weights count the constant among the biases."""
    for row in (*result.rows, *result.groups):
        if row.name in ("bias > ...", _NOT_TOKENS):
            what = _NOT_TOKENS if row.name == _NOT_TOKENS else "biases"
            yield [row.value + result.constant, f"{what}, with the constant"]


def _rank(term: tuple[Unit, ...]) -> tuple[object, ...]:
    kind = {POSITION: 2, BIAS: 3}.get(term[0], term[0] != TOKEN)
    return kind, len(term), [(unit.layer, unit.kind, unit.head) for unit in term]


def _name(subject: Subject, term: tuple[Unit, ...]) -> str:
    if SOME_STEPS in term:
        mlps = any(branch.units[0].kind == "mlp" for branch in subject.run.steps)
        return f"position > {'(head|mlp)' if mlps else 'head'} > ..."
    return "bias > ..." if term[0] == BIAS else spell(term)


def _group(term: tuple[Unit, ...]) -> str:
    source, *steps = term
    if source in (POSITION, BIAS):
        return _NOT_TOKENS
    if source != TOKEN:
        return "from MLPs"
    if any(step.kind == "mlp" for step in steps):
        return "through MLPs"
    if len(steps) > 1:
        return "virtual heads" if len(steps) == 2 else f"virtual heads of order {len(steps)}"
    return f"layer-{steps[0].layer} heads" if steps else "direct path"
