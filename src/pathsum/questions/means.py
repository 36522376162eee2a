"""Many prompts' results as means."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pathsum.draw.blocks import Block, Cell, Line, Table, heading, note
from pathsum.many.means import dominance
from pathsum.many.run_format import CONTRAST, END, REST, SPLIT, SUM, TOP, Outcome, Setting
from pathsum.questions.about import (
    _SHOWN,
    INTERVAL,
    AboutModel,
    First,
    Total,
    blocks_of,
    exact_for_each,
    first_row,
    interval_text,
    labelled,
    left_out,
    mean_totals,
    no_prompts,
    notes_of,
    skipped_lines,
    skips_of,
)
from pathsum.questions.outcomes import LabelsByLayer, MeanRow, Tally, mean_rows
from pathsum.questions.result import Result

_MOST_RECURRING = 1000


class Means(AboutModel[MeanRow]):
    # Only a run that was opened has these two.
    finished: bool
    options: dict[str, Any]

    def __init__(
        self, setting: Setting, tally: Tally, notes: Sequence[str], labels: LabelsByLayer
    ) -> None:
        first, by = tally.first, setting.options["by"]
        if first is None:
            raise no_prompts(tally.skipped)
        rows, (total, constant) = mean_rows(tally, by, labels), tally.total_and_constant()
        # A stored run is opened with no model, so the facts about that come from its setting.
        Result.__init__(self, [*rows[SPLIT], *rows[SUM], *rows[TOP][:_MOST_RECURRING]])
        self.model = setting.model
        self.revision = tally.commit or None
        self.notes = list(notes)
        self.mlp: str = setting.options["mlp"]
        self.metric: str = setting.options.get("metric", "logit")
        self.contrast = next(iter(first.names(CONTRAST)), None)
        self.ends = [row.value for row in rows[END]] or None
        self.by: list[str] = list(by)
        self._matching = setting.options.get("matching")  # for a figure's caption
        self.prompts = total.rows
        self.first = First(
            line=first.line, prompt=first.prompt, target=first.target, versus=first.versus
        )
        self.total, self.interval = total.value, total.interval
        self.constant = constant.value
        self.rest = rows[REST][0].value if rows[REST] else None
        self.error = tally.error
        self.totals = [Total(line=line, total=total) for line, total in sorted(tally.totals)]
        self.skipped = skips_of(tally.skipped)
        self.notes += dominance(tally.totals, "total")


class Revisions(Means):
    """The last revision's means, with every one's under `results`."""

    def __init__(self, names: Sequence[str], results: Sequence[Means]) -> None:
        self.__dict__.update(results[-1].__dict__)
        self.revisions = list(names)
        self.results = list(results)


def means_of(
    setting: Setting,
    outcomes: Iterable[Outcome],
    notes: Sequence[str],
    labels: LabelsByLayer | None = None,
) -> Means:
    """`notes` is read after the outcomes, which may add to it. An empty revision costs no other."""
    tallies = {revision: Tally() for revision in setting.options["revisions"]}
    for outcome in outcomes:
        tallies[outcome.revision].add(outcome)
    usable = {revision: tally for revision, tally in tallies.items() if tally.first}
    if not usable:
        raise no_prompts(next(iter(tallies.values()), Tally()).skipped)
    left_out = [
        f"Revision {revision} is left out. {no_prompts(tally.skipped)}"
        for revision, tally in tallies.items()
        if tally.skipped and not tally.first
    ]
    results = [
        Means(setting, tally, [*notes, *left_out], labels or {}) for tally in usable.values()
    ]
    return Revisions(list(usable), results) if len(tallies) > 1 else results[0]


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
