"""Means over many prompts."""

from collections.abc import Iterator, Sequence

from pathsum.answers.experiments import AboutExperiment
from pathsum.answers.graph import MeanGraph
from pathsum.answers.means import First, Means, Revisions, Skip
from pathsum.datasets.means import CONFIDENCE
from pathsum.datasets.run_format import SPLIT, SUM, TOP
from pathsum.report.blocks import Block, Cell, Figure, Line, Table, heading, note
from pathsum.report.lines import CONSTANT, ERROR, HELD, blocks_of, labelled, left_out, notes_of
from pathsum.text import plural, quote

INTERVAL = f"{CONFIDENCE:.0%} interval"

_SHOWN, _SKIPS_SHOWN = 20, 10


@blocks_of.register
def _means(result: Means) -> Iterator[Block]:
    if not getattr(result, "finished", True):
        yield Line(
            "This run has NOT finished. These means are of the prompts that are done so far."
        )
    yield from first_row(result, result.contrast)
    footer = mean_totals(result, "the prompts checked")
    if result.ends and result.metric != "kl":
        yield Line(
            f"On average the target is {result.ends[0]:+.3f} on the prompts and "
            f"{result.ends[1]:+.3f} on the contrasts (measured)."
        )
    titles = {
        SPLIT: f"Mean split by {','.join(result.by)}",
        SUM: "Mean sums",
        TOP: "Paths that are among the largest for most prompts, with their mean over those",
    }
    for question in dict.fromkeys(row.question for row in result) or [TOP]:
        rows = [row for row in result if row.question == question]
        shown = rows if question == SUM else rows[:_SHOWN]
        headers = ["mean", "name", INTERVAL]
        lines: list[list[Cell]] = [
            [row.value, row.name, interval_text(row.interval)] for row in shown
        ]
        if question == TOP:
            headers.append("prompts")
            lines = [[*line, row.prompts] for line, row in zip(lines, shown, strict=True)]
        else:
            lines += left_out(rows, shown, "smaller rows")
        yield heading(titles[question])
        yield labelled(Table(headers, lines, footer), shown)
        footer = []
    if any(row.question == SPLIT for row in result):
        yield note(
            "A split's names are not patterns. `split` on one prompt shows each row's pattern."
        )
    yield note(exact_for_each(contrasted=bool(result.ends)))
    yield from skipped_lines(result.skipped)
    yield from notes_of(result)


@blocks_of.register
def _revisions(result: Revisions) -> Iterator[Block]:
    yield from _means(result)
    yield heading("By revision")
    tables = [{(row.question, row.name): row.value for row in one} for one in result.results]
    lines: list[list[Cell]] = [
        [row.name, *(table.get((row.question, row.name)) for table in tables)]
        for row in result[:_SHOWN]
    ]
    totals = [one.total for one in result.results]
    yield Table(["mean", *result.revisions], lines, [["total", *totals]])


def exact_for_each(*, contrasted: bool) -> str:
    how = " shares of its difference from its contrast" if contrasted else f", with its {HELD} held"
    return f"Each prompt's values are exact{how}. The intervals are estimates."


def first_row(
    result: Means | MeanGraph | AboutExperiment, contrast: str | None = None
) -> Iterator[Block]:
    first, prompts = result.first, plural(result.prompts, "prompt")
    yield Line(f"{result.model}, {prompts}. Line {first['line']} was read as:")
    yield Line(f"{quote(first['prompt'][:300])}, with the target {target_of(first, result.metric)}")
    if contrast is not None:
        yield Line(f"against the contrast {quote(contrast[:300])}")


def mean_totals(result: Means | MeanGraph, checked: str) -> list[list[Cell]]:
    """The last lines of a table of means. `checked` says which prompts the error is of."""
    interval = interval_text(result.interval)
    error: list[Cell] = [Figure(result.error, ".0e"), f"{ERROR}: the largest among {checked}"]
    if result.contrast is not None:
        return [[result.total, "total: the difference (measured)", interval], error]
    return [[result.constant, CONSTANT], [result.total, "total (measured)", interval], error]


def target_of(first: First, metric: str) -> str:
    if not first["target"]:
        return "set to the KL divergence" if metric == "kl" else "set by your function"
    sides = f"{first['target']} versus {first['versus']}" if first["versus"] else first["target"]
    return sides if metric == "logit" else f"{sides} ({metric})"


def skipped_lines(skipped: Sequence[Skip]) -> Iterator[Block]:
    for skip in skipped[:_SKIPS_SHOWN]:
        yield Line(f"Skipped line {skip['line']}: {skip['cause'].splitlines()[0]}")
    if len(skipped) > _SKIPS_SHOWN:
        yield Line(f"Skipped {len(skipped) - _SKIPS_SHOWN:,} more. The JSON lists them.")


def interval_text(interval: Sequence[float] | None) -> str:
    return "" if interval is None else "{:+.3f} to {:+.3f}".format(*interval)
