"""Experiments on the real model: means over prompts, and the patches that are made on each."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from pathsum.circuits.experiment import Experiment
from pathsum.draw.blocks import Line, TextBlock, TextTable, heading, note
from pathsum.draw.figures import Axis, Chart
from pathsum.edits.sites import Site
from pathsum.errors import PathsumError
from pathsum.many.means import dominance, interval_of
from pathsum.many.prompts import Prompts
from pathsum.model.cases import ONLY, Aligned, PartOf, name_of_position, swept_positions
from pathsum.model.units import INPUT, Unit
from pathsum.questions.about import AboutPrompts, First, Total, skips_of
from pathsum.questions.listing import Listing, answers_line
from pathsum.questions.result import INTERVAL, AnyRow, FigureKind, Row, by_size, largest_rows
from pathsum.questions.table_parts import interval_text, labelled, target_cell, target_texts
from pathsum.questions.two_runs import FROM_ANOTHER_MODEL, REPLACEMENTS, Difference, TokenChanges
from pathsum.questions.words import (
    answer_sides,
    answers_sentence,
    metric_name,
    prompt_text,
    sides_in_words,
)
from pathsum.text import quote

_ROWS_CHECKED = 5
_REVERSED = (
    "Reversed: the contrast is what is run and patched, and the prompt stands in as its contrast."
)
_PATCHES_SHOWN = 20


class AboutExperiment(AboutPrompts[AnyRow]):
    """`read` has the notes on the prompts, and the rows that were skipped."""

    def __init__(
        self, experiment: Experiment, read: Prompts, totals: Tensor, rows: Iterable[AnyRow]
    ) -> None:
        super().__init__(experiment.model, rows, read.notes)
        model, case = experiment.model, experiment.cases[0]
        self.metric = metric_name(case.metric)
        self.tokens = list(case.tokens[: case.shown])
        self.prompts = experiment.prompts
        self._listing = Listing(case) if self.prompts == 1 else None
        target, versus = sides_in_words(model, case, experiment.first_target)
        if experiment.firing:
            target, versus = str(experiment.firing), ""
        elif case.layer is not None and target:
            target += f" at layer {case.layer}"
        asked = case.original or case
        prompt = prompt_text(model, asked.ids[: asked.length])
        self.first = First(line=case.line, prompt=prompt, target=target, versus=versus)
        self._words, self._sides = list(map(quote, case.tokens)), answer_sides(case)
        self._answers, self._answers_line = answers_sentence(case), list(answers_line(case))
        self._contrast_text = prompt_text(model, asked.contrast_ids)
        self._line, self._noise = case.in_line, case.noise and case.noise.times
        self._changes = TokenChanges(model, asked) if asked.slots else None
        self.alignment = self._changes.lineup if self._changes and self.prompts == 1 else None
        self.contrast_model = model.other.name if model.other else None
        self._difference = Difference(contrast_model=self.contrast_model)
        self.skipped = skips_of(read.skipped)
        self.ablation = experiment.ablation.kind
        self.total = float(totals.mean())
        self.notes += dominance(list(zip(experiment.lines, totals.tolist(), strict=True)), "target")

    def _preamble(self) -> Iterator[TextBlock]:
        if self.prompts > 1:
            yield from super()._preamble()
        else:
            yield from self._answers_line
            yield from self._changes.blocks() if self._changes else ()
            yield Line(f"{self.model}. Target: {self._first_target()}.")
        yield from map(Line, self._difference.sentences)

    def _method(self) -> list[str]:
        return [f"ablation: {self.ablation}"]

    def _how_run(self) -> Iterator[str]:
        if self._answers and self.prompts == 1:
            yield self._answers


class SiteName(NamedTuple):
    """A site as it was written."""

    text: str
    unit: Unit | None = None
    position: int | str | None = None

    @classmethod
    def of(cls, site: Site) -> "SiteName":
        if (place := site.only_place) is None:
            return cls(site.name)
        where = place.where[-1] if place.where else None
        unit = place.unit._replace(port=place.ports)
        if isinstance(where.where if isinstance(where, PartOf) else where, Aligned):
            return cls(site.name, unit, name_of_position(where))  # type: ignore[arg-type]
        if isinstance(where, tuple) and len(where) == 2 and where[0] == where[1]:
            return cls(site.name, unit, where[0])
        return cls(site.name, unit)

    def __str__(self) -> str:
        return self.text


class PatchRow(Row):
    """Its value is the measured change. `direct` and `frozen` are changes too."""

    after: float
    frozen: float
    direct: float | None
    interval: list[float] | None
    changes: list[float]  # one for each prompt
    generated: list[str] | None
    label: str | None  # if the site is one feature
    _item: SiteName


class Patches(AboutExperiment[PatchRow]):
    def __init__(
        self,
        experiment: Experiment,
        read: Prompts,
        sites: Sequence[Site],
        generate: int,
        *,
        ranked: bool,
        reverse: bool,
    ) -> None:
        totals, changes = (values.cpu() for values in experiment.patch(sites))
        # Prompts are run by length, and listed by line.
        order = sorted(range(len(totals)), key=experiment.lines.__getitem__)

        def generated(site: Site | None) -> list[str] | None:
            if not generate:
                return None
            found = experiment.generate(site, generate)
            return [str(experiment.model.reply(found[n])) for n in order]

        rows = []
        for site, (direct, frozen, measured) in zip(sites, changes, strict=True):
            if not measured.isfinite().all() or not frozen.isfinite().all():
                raise PathsumError(
                    f"With {site.name} patched, the target is not a finite number. If there is a "
                    "`scale=` or a `vector=`, make it smaller."
                )
            row = PatchRow(
                SiteName.of(site),
                float(measured.mean()),
                after=float((totals + measured).mean()),
                frozen=float(frozen.mean()),
                direct=None if math.isnan(direct[0]) else float(direct.mean()),
                interval=interval_of(measured, experiment.contents),
                changes=measured[order].tolist(),
                generated=generated(site),
                **_label(site),
            )
            rows.append(row)
        if ranked:
            rows = by_size(rows)
        super().__init__(experiment, read, totals, rows)
        self.interval = interval_of(totals, experiment.contents)
        self.generated = generated(None)
        self.totals = [Total(line=experiment.lines[n], total=float(totals[n])) for n in order]
        for row in rows[:_ROWS_CHECKED] if ranked else rows:
            by_line = list(zip(sorted(experiment.lines), row.changes, strict=True))
            self.notes += dominance(by_line, f"change from {row.name}", self.total)
        self.reverse = reverse
        swept = swept_positions(experiment.cases) if ranked else None
        self._ranked, self._swept = ranked, list(map(name_of_position, swept or ()))
        places = [place for site in sites for place in site.places]
        # Biases are the same on a contrast, so there the two meanings of input agree.
        names_input = any(place.unit == INPUT for place in places)
        self._input_without_biases = names_input and self.ablation != "contrast"
        self._blocks_attention = any(place.ignores is not None for place in places)
        self._replaces = any(site.keep is not None for site in sites) or any(
            place.ignores is None for place in places
        )

    def _blocks(self) -> Iterator[TextBlock]:
        yield from self._preamble()
        if self.reverse:
            yield Line(_REVERSED)
        replacement = FROM_ANOTHER_MODEL if self.contrast_model else REPLACEMENTS[self.ablation]
        if self.reverse and self.ablation == "contrast":
            replacement = "its value on the prompt"
        done = [f"replaced by {replacement}"] if self._replaces else []
        if self._blocks_attention:
            done.append("blocked")
        shown = largest_rows(self.rows, _PATCHES_SHOWN if self._ranked else None)
        total, *_ = target_texts([self.total, *(row.after for row in shown)], self.metric)
        yield heading(
            f"The target is {total}. Its change when each of these is {', or '.join(done)}"
        )
        yield self._table(shown)
        if self.generated:
            yield heading(
                "How the first prompt continues, always taking the likeliest token (measured)"
            )
            lines = [["no intervention", quote(self.generated[0])]]
            lines += [[row.name, quote(row.generated[0])] for row in shown if row.generated]
            yield TextTable(["site", "text"], lines)
        if len(shown) < len(self):
            yield note(f"These are the largest of {len(self):,}. The JSON has them all.")
        if self._input_without_biases:
            yield note(
                "Here input is the embeddings alone. In `sum` and `explain` it has the biases too."
            )
        yield from self._note_lines()

    def _table(self, rows: Sequence[PatchRow]) -> TextTable:
        table = TextTable(["site", "measured change"], [[row.name, row.value] for row in rows])
        if self.prompts > 1:
            table = table.with_column(INTERVAL, [interval_text(row.interval) for row in rows])
        table = table.with_column("frozen (exact)", [row.frozen for row in rows])
        if any(row.direct is not None for row in rows):
            table = table.with_column("direct (exact)", [row.direct for row in rows])
        after = [target_cell(row.after, self.metric) for row in rows]
        return labelled(table.with_column("target after", after), rows)

    def _how_run(self) -> Iterator[str]:
        yield from super()._how_run()
        if self.reverse:
            yield _REVERSED

    def _measure(self) -> str:
        return self._averaged("measured change in the target")

    def _row_kind(self) -> str:
        return "site"

    def _figures(self) -> dict[str, FigureKind]:
        is_sweep = len(self) > 1 and all(row._item.position is not None for row in self)
        sweep = {"positions": FigureKind(self._position_map)} if is_sweep else {}
        return sweep | super()._figures()

    def _position_map(self) -> Chart:
        cells = {(row._item.unit, row._item.position or 0): row for row in self if row._item.unit}
        units = sorted({unit for unit, _ in cells}, key=lambda unit: (unit.depth, unit))
        used = {position for _, position in cells}
        order: Sequence[int | str] = self._swept or self._line
        positions = [position for position in order if position in used]
        positions = (
            positions
            if len(positions) == len(used)
            else sorted(used, key=lambda j: (isinstance(j, str), j))
        )
        # Many prompts have other tokens at each position.
        labels = [
            f"{j} {self._words[j]}"
            if self.prompts == 1 and isinstance(j, int)
            else str(j).removesuffix(ONLY)
            for j in positions
        ]
        return self._heat_map(
            {(units.index(unit), positions.index(j)): row for (unit, j), row in cells.items()},
            Axis("site", list(map(str, units))),
            Axis("position", labels),
        )


def _label(site: Site) -> dict[str, str | None]:
    place = site.only_place
    if place is None or place.dictionary is None or place.size > 1:
        return {}
    return {"label": place.dictionary.labels.get(place.unit.number)}
