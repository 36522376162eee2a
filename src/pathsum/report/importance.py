"""Term importance as rows and a table."""

from collections.abc import Iterator, Sequence

from pathsum.errors import PathsumError
from pathsum.paths.importance import kept_stream, loss, streams_by_order
from pathsum.report.blocks import Block, Cell, Figure, Table, heading, note
from pathsum.report.result import Result, Row
from pathsum.report.subject import Matching, Subject, notes_of


def importance_result(subject: Subject, patterns: Sequence[Matching]) -> Result:
    run, ids = subject.run, subject.ids
    if len(ids) < 2:
        raise PathsumError("The text is one token, but a loss needs two or more. Make it longer.")
    real = run.trace.streams[-1]
    total, baseline = loss(run, ids, real), loss(run, ids, run.zeros(*real.shape))
    rows: list[Row] = []
    for pattern in patterns:
        value = loss(run, ids, kept_stream(run, pattern.automaton))
        rows.append(Row(pattern.text, value, gain=baseline - value))
    if not patterns:
        for order, stream in enumerate(streams_by_order(run, subject.everything).cumsum(0)):
            value, previous = loss(run, ids, stream), rows[-1].value if rows else baseline
            rows.append(Row(f"up to order {order}", value, gain=previous - value, order=order))

    def show(result: Result) -> Iterator[Block]:
        yield subject.token_line()
        yield heading(f"{result.model}: mean loss in nats, with only some paths kept (exact)")
        lines: list[list[Cell]] = [[Figure(baseline, ".3f"), "no paths"]]
        lines += [[Figure(row.value, ".3f"), row.name, row.gain] for row in rows]
        footer: list[list[Cell]] = [
            [Figure(total, ".3f"), "the real model (measured)"],
            [Figure(result.error, ".0e"), "error"],
        ]
        yield Table(["loss", "paths kept", "gain"], lines, footer)
        over = "no paths" if patterns else "the line above"
        yield note(
            f"Gain is the loss saved over {over}. Attention patterns, norm divisors and MLP gates "
            "stay those of the whole model, so they still know what the dropped paths carried."
        )
        yield from notes_of(result)

    facts = subject.setting([text for pattern in patterns for text in pattern.notes]) | {
        "total": total,
        "baseline": baseline,
        "error": lambda: total - loss(run, ids, kept_stream(run, subject.everything)),
    }
    return Result(rows, facts, show)
