"""One path or term, taken apart."""

from collections.abc import Iterator
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.paths.anatomy import Route
from pathsum.report.blocks import Block, Cell, Figure, Line, Table, heading, note
from pathsum.report.result import Result, Row
from pathsum.report.splits import largest_rows
from pathsum.report.subject import Subject, tokens_of, totals
from pathsum.text import quote

_SOURCES_SHOWN = 24
_OV_SOURCES = 6
_PUSHES = 8
_LONGEST_PATTERN_SHOWN = 16


def path_result(subject: Subject, route: Route) -> Result:
    run, attention = subject.run, route.attention()
    weights = attention[run.target.positions].sum(0).tolist()
    rows = [
        Row(
            f"{route.source}@{position}",
            value,
            position=position,
            token=run.tokens[position],
            weight=weights[position],
            ov=value / weights[position] if weights[position] else None,
        )
        for position, value in route.contributions().items()
        if route.steps or weights[position]
    ]
    value = sum(row.value for row in rows)
    facts = subject.facts(lambda: value) | {
        "path": str(route.pattern),
        "value": value,
        "pattern": attention.tolist,
        **_pushes(subject, route, rows),
    }

    def show(result: Result) -> Iterator[Block]:
        yield from subject.opening(result)
        yield heading(f"{result.path} adds {value:+.3f}. By source token, weight x OV = value")
        yield _sources(subject, result)
        if result.up:
            yield Line(f"It pushes up most: {tokens_of(result.up)}")
            yield Line(f"It pushes down most: {tokens_of(result.down)}")
        if sum(step.kind == "head" for step in route.steps) > 1 and len(rows) > 1:
            yield from _pattern(subject, attention)
        if result.ov["rows"]:
            yield heading("Its OV table: what a source adds to a token's logit, at a weight of one")
            lines: list[list[Cell]] = [
                [f"{row.position}:{subject.word(row.position)}", *row.logits, tokens_of(row.up[:3])]
                for row in result.ov["rows"]
            ]
            yield Table(["source", *map(quote, result.ov["tokens"]), "pushes up most"], lines)
        yield from subject.closing(result)

    return Result(rows, facts, show)


def _pushes(subject: Subject, route: Route, rows: list[Row]) -> dict[str, Any]:
    if not subject.aim.reads_logits:
        return {"up": [], "down": [], "ov": {"tokens": [], "rows": []}}
    vector = route.vector()
    up, down = subject.pushes(torch.stack([vector, -vector]), _PUSHES)
    # Each source takes a pass of its own, so the table has the largest only.
    sources = largest_rows([row for row in rows if row.weight], _OV_SOURCES)
    tokens = [subject.ids[row.position] for row in sources]
    tokens = [token for token in dict.fromkeys(tokens) if token < subject.model.vocabulary.size]
    table = []
    for row in sources:
        column = (vector if len(rows) == 1 else route.vector(row.position))[None] / row.weight
        logits = subject.centred_logits(column)[0, tokens].tolist()
        (most,) = subject.pushes(column, _PUSHES)
        table.append(Row(row.name, row.ov, position=row.position, logits=logits, up=most))
    return {
        "up": up,
        "down": [Row(row.name, -row.value, id=row.id) for row in down],
        "ov": {"tokens": list(map(subject.model.vocabulary.label, tokens)), "rows": table},
    }


def _sources(subject: Subject, result: Result) -> Table:
    shown = largest_rows(result.rows, _SOURCES_SHOWN)
    lines: list[list[Cell]] = [
        [r.value, f"{r.position}:{subject.word(r.position)}", Figure(r.weight, ".3f"), r.ov]
        for r in shown
    ]
    if hidden := len(result) - len(shown):
        lines.append([result.value - sum(r.value for r in shown), f"{hidden:,} smaller sources"])
    return Table(["value", "source", "weight", "OV"], lines, totals(result, "all other paths"))


def _pattern(subject: Subject, attention: Float[Tensor, "pos pos"]) -> Iterator[Block]:
    length = len(attention)
    if length > _LONGEST_PATTERN_SHOWN:
        yield note("The weights are one row of the virtual head's pattern. --json has all of it.")
        return
    yield heading("The virtual head's pattern, in per cent: the product of its heads' patterns")
    lines: list[list[Cell]] = [
        [f"{to}:{subject.word(to)}", *(Figure(100 * weight, ".0f") for weight in row[: to + 1])]
        for to, row in enumerate(attention.tolist())
    ]
    yield Table(["to \\ from", *map(str, range(length))], lines)
