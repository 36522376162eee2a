"""Another token in the prompt: what the frozen run expects, beside what the real model does.

The frozen run is linear, so its change is the frozen run of the change in the embedding.
"""

from collections.abc import Iterator, Sequence

from pathsum.frozen.run import FrozenRun, freeze
from pathsum.frozen.units import PARTS, Unit, spell
from pathsum.model.transformer import forward
from pathsum.paths.automaton import compile_pattern
from pathsum.paths.importance import kept_stream
from pathsum.paths.parser import parse
from pathsum.paths.search import choose_bounds, largest
from pathsum.paths.splits import last_writers, split
from pathsum.paths.sums import path_sum
from pathsum.report.blocks import Block, Cell, Figure, Table, heading, note
from pathsum.report.result import Result, Row
from pathsum.report.subject import Subject, notes_of
from pathsum.text import quote

_PREDICTIONS = 3
_HEADS_WATCHED = 3
_COLUMNS_SHOWN = 8


def swap_result(subject: Subject, position: int, token: int, top: int) -> Result:
    run, weights = subject.run, subject.model.weights
    ids, tokens = list(subject.ids), list(run.tokens)
    ids[position], tokens[position] = token, subject.model.vocabulary.label(token)
    trace = forward(weights, weights.embed_tokens(ids))
    real = freeze(trace, tokens, run.view, subject.aim.on(trace))
    change = run.fed(trace.embeddings - run.trace.embeddings)

    writers = _writers(subject, change, real)
    heads = [unit for unit in writers if unit.kind == "head"][:_HEADS_WATCHED]
    rows = list(writers.values())
    stream = run.trace.streams[-1] + kept_stream(change, subject.everything)
    at = slice(subject.position, subject.position + 1)
    logits = (subject.logits, run.trace.logits(at, stream)[0], trace.logits(at)[0])
    predictions = [subject.predictions(row, _PREDICTIONS) for row in logits]
    notes = ["In view source, MLP outputs are held too, so the frozen change skips them."]
    notes *= run.sources != PARTS
    facts = subject.facts(lambda: sum(row.value for row in rows), notes) | {
        "swapped": {"position": position, "old": run.tokens[position], "new": tokens[position]},
        "frozen": run.target.total + sum(row.frozen - row.value for row in rows),
        "real": real.target.total,
        "predictions": dict(zip(("before", "frozen", "real"), predictions, strict=True)),
        "by_path": {"rows": _paths(subject, change, real, top)},
        "attention": [
            {
                "name": str(head),
                "before": _attention(run, head, subject.position),
                "real": _attention(real, head, subject.position),
            }
            for head in heads
        ],
    }
    return Result(rows, facts, lambda result: _show(subject, result, top))


def _writers(subject: Subject, change: FrozenRun, real: FrozenRun) -> dict[Unit, Row]:
    """The last writers, with those that the frozen run changes most first."""
    everything = subject.everything
    before, after = last_writers(subject.run), last_writers(real)
    moved = split(change, ("head",), everything, everything)
    return {
        unit: Row(str(unit), before[unit], frozen=before[unit] + moved[unit,], real=after[unit])
        for unit in sorted(before, key=lambda unit: -abs(moved[unit,]))
    }


def _paths(subject: Subject, change: FrozenRun, real: FrozenRun, top: int) -> list[Row]:
    bounds = choose_bounds(change, subject.everything, prove=None)(change, subject.everything)
    rows = []
    for found in largest(change, bounds, top).paths:
        automaton = compile_pattern(parse(spell(found.path)), subject.run)
        before, after = path_sum(subject.run, automaton), path_sum(real, automaton)
        rows.append(Row(spell(found.path), before, frozen=before + found.value, real=after))
    return rows


def _attention(run: FrozenRun, head: Unit, position: int) -> list[float]:
    return run.trace.attention[head.layer].pattern[head.head, position, : position + 1].tolist()


def _show(subject: Subject, result: Result, top: int) -> Iterator[Block]:
    yield from subject.opening(result)
    swapped = result.swapped
    yield heading(
        f"{quote(swapped['old'])} at {swapped['position']} becomes {quote(swapped['new'])}"
    )
    lines: list[list[Cell]] = [
        [
            name,
            value,
            "  ".join(f"{quote(row.name)} {row.value:.3f}" for row in result.predictions[key]),
        ]
        for name, value, key in (
            ("before", result.total, "before"),
            ("frozen (exact)", result.frozen, "frozen"),
            ("real (measured)", result.real, "real"),
        )
    ]
    yield Table(["run", "target", "likeliest tokens"], lines)
    yield heading("The paths that the frozen run changes most (found by the fast search)")
    yield _comparison("path", result.by_path["rows"])
    yield heading("The last writers that it changes most")
    yield _comparison("writer", result.rows[:top])
    if result.attention:
        yield heading(f"Where those heads look from position {subject.position} (measured)")
        yield _attention_table(subject, result)
    yield note(
        "The frozen run keeps the old prompt's attention patterns, norm divisors and MLP gates. "
        "The real model works them out again."
    )
    yield from notes_of(result)


def _comparison(what: str, rows: Sequence[Row]) -> Table:
    lines: list[list[Cell]] = [[row.name, row.value, row.frozen, row.real] for row in rows]
    return Table([what, "before", "frozen", "real"], lines)


def _attention_table(subject: Subject, result: Result) -> Table:
    rows = [
        (head["name"], key, head[key]) for head in result.attention for key in ("before", "real")
    ]
    strongest = [max(column) for column in zip(*(weights for *_, weights in rows), strict=True)]
    swapped = result.swapped["position"]
    ranked = sorted(range(len(strongest)), key=lambda j: (j != swapped, -strongest[j]))
    columns = sorted(ranked[:_COLUMNS_SHOWN])
    lines: list[list[Cell]] = [
        [name, key, *(Figure(weights[j], ".3f") for j in columns)] for name, key, weights in rows
    ]
    return Table(["head", "run", *(f"{j}:{subject.word(j)}" for j in columns)], lines)
