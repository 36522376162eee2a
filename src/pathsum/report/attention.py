"""An attention margin by the query's writers, by the keys' writers, and by pairs of them."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from pathsum.circuits.attention import Look
from pathsum.frozen.run import freeze
from pathsum.report.blocks import Block, Cell, Line, Table, heading, note
from pathsum.report.result import Result, Row
from pathsum.report.subject import Subject, notes_of, totals


def margin_words(subject: Subject, look: Look) -> str:
    return (
        f"the margin of {look.head} at {look.to}:{subject.word(look.to)} for "
        f"{look.source}:{subject.word(look.source)}"
    )


def attention_result(subject: Subject, look: Look, top: int) -> Result:
    run = subject.run
    # Whatever the view, an MLP is one writer here, with its biases.
    queries, keys, pairs = look.pairs(freeze(run.trace, run.tokens, "source", run.target))
    constant, explained = sum(look.fixed_terms.values(), 0.0), float(pairs.sum())
    chosen = pairs.abs().flatten().topk(min(top, pairs.numel())).indices.tolist()
    rows = [
        Row(f"{queries[q]} x {keys[k]}", float(pairs[q, k]), query=queries[q], key=keys[k])
        for q, k in (divmod(index, len(keys)) for index in chosen)
    ]

    def side(names: list[str], values: list[float]) -> dict[str, Any]:
        terms = [*zip(names, values, strict=True), *look.fixed_terms.items()]
        return {"rows": [Row(*term) for term in sorted(terms, key=lambda term: -abs(term[1]))]}

    facts = subject.setting() | {
        "head": str(look.head),
        "to": look.to,
        "source": look.source,
        "weight": look.weight,
        "total": look.margin,
        **({"capped": look.capped_margin} if look.trace.weights.softcap else {}),
        "constant": constant,
        "rest": explained - sum(row.value for row in rows),
        "error": look.margin - constant - explained,
        "query": side(queries, pairs.sum(1).tolist()),
        "key": side(keys, pairs.sum(0).tolist()),
    }

    def show(result: Result) -> Iterator[Block]:
        yield subject.token_line()
        yield Line(
            f"{look.head} at {look.to}:{subject.word(look.to)} gives {look.source}:"
            f"{subject.word(look.source)} a weight of {look.weight:.3f} (measured). Its score is "
            f"{result.total:+.3f} against the mean of the other sources, weighted by their attention."
        )
        yield heading("That margin by what wrote the query, and by what wrote the keys")
        columns = [_side(result.query["rows"], top), _side(result.key["rows"], top)]
        lines = [[*left, *right] for left, right in zip_longest(*columns, fillvalue=("", ""))]
        yield Table(
            ["value", "query side", "value", "key side"], lines, [[result.total, "total"] * 2]
        )
        yield heading("The largest pairs")
        listed: list[list[Cell]] = [[row.value, row.name] for row in result]
        yield Table(["value", "query x key"], listed, totals(result, "all other pairs"))
        yield note(
            "The terms are exact for this run, with norm divisors held fixed. To follow a side back "
            f"to the tokens, give explain, split, sum or tree --query {look.head} or --key {look.head}."
        )
        yield from notes_of(result)

    return Result(rows, facts, show)


def _side(rows: list[Row], top: int) -> list[list[Cell]]:
    """The largest writers, and then the bias and positional terms, however small."""
    is_unit = [row.name[0] in "LM" for row in rows]
    units = [row for row, unit in zip(rows, is_unit, strict=True) if unit]
    others = [row for row, unit in zip(rows, is_unit, strict=True) if not unit]
    lines: list[list[Cell]] = [[row.value, row.name] for row in units[:top]]
    if units[top:]:
        lines.append([sum(row.value for row in units[top:]), f"{len(units[top:])} other writers"])
    return lines + [[row.value, row.name] for row in others]
