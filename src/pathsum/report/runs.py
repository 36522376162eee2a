"""Many prompts' results as means."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from pathsum.datasets.means import CONFIDENCE, Mean
from pathsum.datasets.store import SKIPPED, Outcome
from pathsum.errors import PathsumError
from pathsum.report.blocks import Block, Cell, Figure, Line, Table, heading, note
from pathsum.report.result import Result, Row, blocks_of
from pathsum.report.subject import notes_of
from pathsum.text import plural, quote

SPLIT, SUM, TOP, REST = "split", "sum", "top", "rest"

_SHOWN, _SKIPS_SHOWN = 20, 10
_MOST_RECURRING = 1000
_TITLES = {
    SPLIT: "Mean split",
    SUM: "Mean sums",
    TOP: "Paths that recur, with their mean where listed",
}


class Tally:
    """One revision's outcomes, in whatever order they arrive. It keeps no prompt's rows."""

    def __init__(self) -> None:
        self.commit = ""
        self.means: dict[tuple[str, str], Mean] = defaultdict(Mean)
        self.total, self.constant, self.error = Mean(), Mean(), 0.0
        self.totals: list[tuple[int, float]] = []
        self.skipped: list[tuple[int, str]] = []
        self.first: Outcome | None = None

    def add(self, outcome: Outcome) -> None:
        self.commit = outcome.commit
        if outcome.total is None or outcome.constant is None:
            self.skipped += [
                (outcome.line, cause) for kind, cause, _ in outcome.rows if kind == SKIPPED
            ]
            return
        self.total.add(outcome.total)
        self.constant.add(outcome.constant)
        self.error = max(self.error, outcome.error or 0.0, key=abs)
        self.totals.append((outcome.line, outcome.total))
        if self.first is None or outcome.line < self.first.line:
            self.first = outcome
        for question, name, value in outcome.rows:
            self.means[question, name].add(value)

    def result(self, facts: dict[str, Any]) -> Result:
        count = self.total.count
        if self.first is None:
            raise no_prompts(self.skipped)
        rows: dict[str, list[Row]] = {SPLIT: [], SUM: [], TOP: [], REST: []}
        for (question, name), mean in self.means.items():
            value, interval = mean.over(mean.count if question == TOP else count)
            rows[question].append(
                Row(name, value, question=question, interval=interval, prompts=mean.count)
            )
        rows[SPLIT].sort(key=lambda row: (-abs(row.value), row.name))
        rows[TOP].sort(key=lambda row: (-row.prompts, -abs(row.value), row.name))
        total, interval = self.total.over(count)
        facts = facts | {
            "revision": self.commit or None,
            "prompts": count,
            "first": {
                key: getattr(self.first, key) for key in ("line", "prompt", "target", "versus")
            },
            "total": total,
            "interval": interval,
            "constant": self.constant.over(count)[0],
            "rest": rows[REST][0].value if rows[REST] else None,
            "error": self.error,
            "totals": [{"line": line, "total": value} for line, value in sorted(self.totals)],
            "skipped": skipped_facts(self.skipped),
        }
        return Result([*rows[SPLIT], *rows[SUM], *rows[TOP][:_MOST_RECURRING]], facts, _show)


def revisions_result(names: Sequence[str], results: Sequence[Result]) -> Result:
    """The last revision's result, with every one's under `results`."""
    last = results[-1]

    def show(result: Result) -> Iterator[Block]:
        yield from blocks_of(last)
        yield heading("By revision")
        tables = [{(row.question, row.name): row.value for row in one} for one in results]
        lines: list[list[Cell]] = [
            [row.name, *(table.get((row.question, row.name)) for table in tables)]
            for row in last[:_SHOWN]
        ]
        yield Table(["mean", *names], lines, [["total", *(one.total for one in results)]])

    facts = {key: value for key, value in last.to_dict().items() if key != "rows"}
    return Result(last.rows, facts | {"revisions": list(names), "results": list(results)}, show)


def skipped_facts(skipped: Sequence[tuple[int, str]]) -> list[dict[str, Any]]:
    return [{"line": line, "cause": cause} for line, cause in sorted(skipped)]


def no_prompts(skipped: Sequence[tuple[int, str]]) -> PathsumError:
    if not skipped:
        return PathsumError("There are no prompts. Give at least one.")
    line, cause = min(skipped)
    if len(skipped) == 1:
        return PathsumError(f"The only row cannot be used. {cause}")
    return PathsumError(f"None of the {len(skipped):,} rows can be used. Line {line}: {cause}")


def many_opening(result: Result) -> Iterator[Block]:
    """What was read: the tokens of one prompt, or the first of many."""
    first = result.first
    aim = first["target"] + (f" versus {first['versus']}" if first["versus"] else "")
    if result.prompts == 1 and hasattr(result, "tokens"):
        yield Line([f"{index}:{quote(token)}" for index, token in enumerate(result.tokens)])
        yield Line(f"{result.model}. Target: {aim}.")
    else:
        yield Line(
            f"{result.model}, {plural(result.prompts, 'prompt')}. Line {first['line']} was read as:"
        )
        yield Line(f"{quote(first['prompt'][:300])}, with the target {aim}")


def skipped_lines(result: Result) -> Iterator[Block]:
    for skip in result.skipped[:_SKIPS_SHOWN]:
        yield Line(f"Skipped line {skip['line']}: {skip['cause']}")
    if len(result.skipped) > _SKIPS_SHOWN:
        yield Line(f"Skipped {len(result.skipped) - _SKIPS_SHOWN:,} more. --json lists them.")


def _show(result: Result) -> Iterator[Block]:
    yield from many_opening(result)
    footer: list[list[Cell]] = [
        [result.constant, "constant, on no path"],
        [result.total, "total (measured)", _interval(result.interval)],
        [Figure(result.error, ".0e"), "error, the largest among the prompts checked"],
    ]
    questions = [q for q in _TITLES if any(row.question == q for row in result)]
    for question in questions or [TOP]:
        rows = [row for row in result if row.question == question]
        shown = rows if question == SUM else rows[:_SHOWN]
        lines: list[list[Cell]] = [
            [row.value, row.name, _interval(row.interval), *[row.prompts] * (question == TOP)]
            for row in shown
        ]
        if question == SPLIT and rows[_SHOWN:]:
            lines.append(
                [sum(row.value for row in rows[_SHOWN:]), f"{len(rows) - _SHOWN:,} smaller rows"]
            )
        yield heading(_TITLES[question] + f" by {','.join(result.by)}" * (question == SPLIT))
        headers = ["mean", "name", f"{CONFIDENCE:.0%} interval", *["prompts"] * (question == TOP)]
        yield Table(headers, lines, footer if question == (questions or [TOP])[0] else ())
    yield note("Each prompt's values are exact for its frozen run. The intervals are estimates.")
    yield from skipped_lines(result)
    yield from notes_of(result)


def _interval(interval: Sequence[float] | None) -> str:
    return "" if interval is None else "{:+.3f} to {:+.3f}".format(*interval)
