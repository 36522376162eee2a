"""Many prompts' results as means."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from pathsum.draw.blocks import Cell, Line, TextBlock, TextTable, heading, note
from pathsum.draw.figures import Axis, Chart, Curves, Series
from pathsum.errors import PathsumError, need_extra
from pathsum.many.means import dominance
from pathsum.many.run_format import CONTRAST, END, PATH, REST, SPLIT, SUM, TOP, Outcome, Setting
from pathsum.model.cases import ONLY
from pathsum.model.units import LENGTH
from pathsum.paths.splits import STREAM_KEYS
from pathsum.questions.about import AboutMeanPaths, First, Total, no_prompts, skips_of
from pathsum.questions.outcomes import (
    FEWEST_VALUED,
    MOST_KEPT,
    LabelsByLayer,
    MeanRow,
    Tally,
    mean_rows,
)
from pathsum.questions.result import INTERVAL, FigureKind, Result, row_label
from pathsum.questions.stream_map import STREAM_NOTE
from pathsum.questions.table_parts import (
    interval_text,
    labelled,
    left_out,
    target_texts,
)
from pathsum.questions.two_runs import Difference

_MOST_RECURRING, _SHOWN = 1000, 20
_NOT_VALUED = (
    "These paths were not valued on the prompts that did not list them. So each one's figure is only "
    "over those that did, which overstates it. For true means, let the run finish, or run it again to "
    "a new output."
)
_ABOUT_A_PROMPT = ("revision", "line", "prompt", "target", "versus", "total")


class Means(AboutMeanPaths[MeanRow]):
    # Only a run that was opened has these two among its keys.
    finished = True
    options: dict[str, Any]

    def __init__(
        self, setting: Setting, tally: Tally, notes: Sequence[str], labels: LabelsByLayer
    ) -> None:
        first, by = tally.first, setting.options["by"]
        if first is None:
            raise no_prompts(tally.skipped)
        rows, (total, constant) = mean_rows(tally, by, labels), tally.total_and_constant()
        # A stored run is opened with no model, so the facts about that come from its setting.
        top, mean_top = setting.options.get("top"), setting.options.get("mean_top")
        most = max(top or 0, FEWEST_VALUED) if rows[PATH] else _MOST_RECURRING
        recurring, mean_paths = rows[TOP][: most if top else 0], rows[PATH][: mean_top or 0]
        Result.__init__(self, [*rows[SPLIT], *rows[SUM], *mean_paths, *recurring])
        if mean_top:
            self.mean_paths = mean_paths
        self.model = setting.model
        self.revision = tally.commit or None
        self.notes = list(notes)
        self.mlp = setting.options["mlp"]
        self.metric = setting.options.get("metric", "logit")
        self.contrast = self._contrast_text = next(iter(first.names(CONTRAST)), None)
        ends = {row.name: row.value for row in rows[END]}
        self.ends = [ends["prompt"], ends["contrast"]] if ends else None
        self._contrasted = bool(ends)
        self._difference = Difference(*map(setting.options.get, Difference._fields))
        self.edit, self.contrast_model = self._difference
        self.length = ends.get(str(LENGTH), 0.0) if self.contrast and not self.edit else None
        self.by: list[str] = list(by)
        self._matching = setting.options.get("matching")
        self._noise, _ = setting.options.get("noise", (None, None))
        self.prompts = total.rows
        self.first = First(
            line=first.line, prompt=first.prompt, target=first.target, versus=first.versus
        )
        self.total, self.interval = total.value, total.interval
        self.constant = constant.value
        self.rest = rows[REST][0].value if rows[REST] else None
        if rows[PATH] and not (rows[SPLIT] or rows[SUM]):
            listed = mean_paths or recurring
            self.rest = self.total - self.constant - sum(row.value for row in listed)
            if any(_may_meet(a.name, b.name) for a, b in combinations(listed, 2)):
                self.rest = None
        if (top or mean_top) and rows[TOP] and not rows[PATH]:
            self.notes.insert(0, _NOT_VALUED)
        self._kept, self._row_keys = tally.kept, tally.keys
        self.error = tally.error
        self.totals = [Total(line=line, total=total) for line, total in sorted(tally.totals)]
        self.skipped = skips_of(tally.skipped)
        self.notes += dominance(tally.totals, "total")

    def by_prompt(self) -> Any:
        """A data frame with every prompt's own rows, by line. A stored run has the same columns."""
        pandas = need_extra("pandas", "frames", "A data frame")
        if self._kept is None:
            raise PathsumError(
                f"The prompts have over {MOST_KEPT:,} rows in all, which were not kept in memory. "
                "Give `run` an `output=`, and read that with pandas."
            )
        kept = sorted(self._kept, key=lambda each: each.outcome.line)
        prompts = pandas.DataFrame([each.outcome for each in kept])[list(_ABOUT_A_PROMPT)]
        frame = prompts.loc[prompts.index.repeat([len(each.keys) for each in kept])]
        keys = np.array([key[:2] for key in self._row_keys], object).reshape(-1, 2)
        questions, names = keys[np.concatenate([each.keys for each in kept])].T
        values = np.concatenate([each.values for each in kept])
        return frame.reset_index(drop=True).assign(question=questions, name=names, value=values)

    def _blocks(self) -> Iterator[TextBlock]:
        if not self.finished:
            yield Line(
                "This run has NOT finished. These means are of the prompts that are done so far."
            )
        yield from self._preamble()
        footer = self._totals("the prompts checked")
        if self.ends and self.metric != "kl":
            plain = "on the prompts", "on the contrasts"
            own, other = self._difference.names if any(self._difference) else plain
            ends = target_texts(self.ends, self.metric)
            yield Line(
                f"On average the target is {ends[0]} {own} and {ends[1]} {other} (measured)."
            )
        yield from self._length_line()
        titles = {
            SPLIT: f"Mean split by {','.join(self.by)}",
            SUM: "Mean sums",
            PATH: "The paths with the largest means, of those that were large for some prompts",
            TOP: "Paths that are among the largest for most prompts, with their means over all",
        }
        if _NOT_VALUED in self.notes:
            titles[TOP] = "Paths that are among the largest for most prompts, and ONLY over those"
        for question in dict.fromkeys(row.question for row in self) or [TOP]:
            rows = [row for row in self if row.question == question]
            shown = rows if question in (SUM, PATH) else rows[:_SHOWN]
            headers = ["mean", "name", INTERVAL]
            lines: list[list[Cell]] = [
                [row.value, row.name, interval_text(row.interval)] for row in shown
            ]
            if question in (TOP, PATH):
                headers.append("listed by")
                lines = [[*line, row.prompts] for line, row in zip(lines, shown, strict=True)]
            else:
                lines += left_out(rows, shown, "smaller rows")
            yield heading(titles[question])
            yield labelled(TextTable(headers, lines, footer), shown)
            footer = []
        if self.by == list(STREAM_KEYS):
            yield note(STREAM_NOTE)
        elif any(row.question == SPLIT for row in self):
            yield note(
                "A split's names are not patterns. `split` on one prompt shows each row's pattern."
            )
        yield note(self._exactness())
        yield from self._note_lines()

    def _row_kind(self) -> str:
        return ", ".join(self.by)

    def _figures(self) -> dict[str, FigureKind]:
        streams = {"positions": FigureKind(self._stream_map)} if self.by == [*STREAM_KEYS] else {}
        return streams | super()._figures()

    def _stream_map(self) -> Chart:
        places = [key.name.split("@") for key in self._row_keys if key.question == SPLIT]
        layers, names = (list(dict.fromkeys(each)) for each in zip(*places, strict=True))
        names, rows = _in_reading_order(names), {row.name: row for row in self}
        cells = {(layers.index(r), names.index(j)): rows[f"{r}@{j}"] for r, j in places}
        labels = [name.removesuffix(ONLY) for name in names]
        return self._heat_map(cells, Axis("site", layers), Axis("position", labels))


def _may_meet(path: str, other: str) -> bool:
    """Whether some prompt could have one path under both names, as when its subject stands at -5."""
    steps, others = ([step.partition("@") for step in each.split(" > ")] for each in (path, other))
    if [unit for unit, _, _ in steps] != [unit for unit, _, _ in others]:
        return False
    places = ((a, b) for (_, _, a), (_, _, b) in zip(steps, others, strict=True))
    return not any(a != b and a.startswith("-") and b.startswith("-") for a, b in places)


def _in_reading_order(names: list[str]) -> list[str]:
    """They come as the prompts first had them. A name stays after the number that it followed."""
    keys, last = dict[str, tuple[float, int]](), -math.inf
    for index, name in enumerate(name.removesuffix(ONLY) for name in names):
        last = int(name) if name.startswith("-") else last
        # The first prompts may have lacked a middle.
        keys[name] = keys.get(name.replace(".middle", ".first"), (last, index))
    return sorted(names, key=lambda name: keys[name.removesuffix(ONLY)])


class Revisions(Means):
    """The last revision's means, with every one's under `results`."""

    def __init__(self, names: Sequence[str], results: Sequence[Means]) -> None:
        self.__dict__.update(results[-1].__dict__)
        self.revisions = list(names)
        self.results = list(results)

    def by_prompt(self) -> Any:
        """A data frame with every prompt's own rows, for each revision in turn."""
        frames = [one.by_prompt() for one in self.results]
        return need_extra("pandas", "frames", "A data frame").concat(frames, ignore_index=True)

    def _blocks(self) -> Iterator[TextBlock]:
        yield from super()._blocks()
        yield heading("By revision")
        tables = [{(row.question, row.name): row.value for row in one} for one in self.results]
        lines: list[list[Cell]] = [
            [row.name, *(table.get((row.question, row.name)) for table in tables)]
            for row in self[:_SHOWN]
        ]
        totals = [one.total for one in self.results]
        yield TextTable(["mean", *self.revisions], lines, [["total", *totals]])

    def _figures(self) -> dict[str, FigureKind]:
        return {"revisions": FigureKind(self._curves, "top"), **super()._figures()}

    def _curves(self, top: int = 8) -> Chart:
        rows = [row for row in self if row.question == SUM] or self.rows
        remarks = [f"The first {top:,} of {len(rows):,} rows."] if top < len(rows) else []
        if self.prompts > 1:
            remarks.append(f"A band is a row's {INTERVAL}, over the mean of all paths.")
        return Curves(
            series=list(map(self._shares, rows[:top])),
            along=Axis("revision", self.revisions),
            measure="share of all paths",
            remark=" ".join(remarks),
        )

    def _shares(self, row: MeanRow) -> Series:
        shares, intervals = [], []
        for one in self.results:
            whole = one.total - one.constant or math.nan
            same = next((r for r in one if (r.question, r.name) == (row.question, row.name)), None)
            shares.append(math.nan if same is None else same.value / whole)
            intervals.append(
                [end / whole for end in same.interval] if same and same.interval else None
            )
        return Series(row_label(row), shares, intervals)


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
