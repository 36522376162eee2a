"""One question, asked of each token of a longer answer."""

from collections.abc import Iterator, Sequence

from pathsum.report.blocks import Block, Cell, Table, heading
from pathsum.report.result import Result, Row, blocks_of
from pathsum.text import quote


def answers_result(results: Sequence[Result]) -> Result:
    """A row for each token, whose value is its total, and under `results` each one's own answer."""
    rows = [Row(r.tokens[r.position + 1], r.total, position=r.position + 1) for r in results]

    def show(result: Result) -> Iterator[Block]:
        yield blocks_of(results[0])[0]
        lines: list[list[Cell]] = [
            [row.value, f"{row.position}:{quote(row.name)}"] for row in result
        ]
        yield Table(["total", "token of the answer"], lines, [[result.total, "all of them"]])
        for row, one in zip(rows, results, strict=True):
            yield heading(f"Token {row.position}, {quote(row.name)}")
            yield from blocks_of(one)[1:]

    facts = {
        key: getattr(results[0], key) for key in ("model", "revision", "tokens", "mlp", "notes")
    }
    return Result(
        rows, facts | {"total": sum(row.value for row in rows), "results": list(results)}, show
    )
