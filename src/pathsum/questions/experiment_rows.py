"""The rows that an experiment runs on, and those of them that only judge."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pathsum.asking.ablations import NO_CONTRAST, notes_on_patching, with_means
from pathsum.asking.cases import case_of
from pathsum.asking.rows import Many, read_many
from pathsum.circuits.experiment import Experiment
from pathsum.circuits.holdout import Holdout, by_column, column_of, overlap_notes
from pathsum.edits.graph import Graph
from pathsum.edits.replacements import Ablation
from pathsum.edits.sites import Place, Site
from pathsum.errors import PathsumError
from pathsum.many.batches import Skipped, Spread, usable_cases
from pathsum.many.question import Question
from pathsum.model.cases import Case
from pathsum.model.loading import Loaded
from pathsum.questions.about import no_prompts


class ExperimentRows:
    """`read` gathers the notes on the rows, and those that are skipped."""

    def __init__(
        self,
        model: Loaded,
        graph: Graph,
        prompts: Many,
        question: Question,
        firing: Place | None = None,
        *,
        holdout_by: str | None = None,
    ) -> None:
        self.model, self.graph, self.question, self.firing = model, graph, question, firing
        column = None if holdout_by is None else column_of(holdout_by)
        self.read = read_many(model, prompts, question, attending=bool(firing), grouped_by=column)
        # A blank or another model takes the place of the rows' own contrasts.
        self.paired = self.read.has_contrasts and question.blank is None and not model.other

    def cases(self, sites: Sequence[Site], *, paired: bool) -> list[Case]:
        """Unless they are `paired`, contrasts only name positions, and no row is lost for its own."""
        places = [place for site in sites for place in site.places]
        wheres = {
            where
            for place in places
            for where in (*place.where, place.ignores)
            if where is not None
        }

        def with_sites(row: Question) -> Case:
            case = case_of(self.model, row).with_names()
            if self.firing:  # The row's answers then only name positions.
                case = replace(case.unanswered(), metric="logit")
            for where in wheres:
                case.positions(where)
            return case

        def with_no_contrast(row: Question) -> Case:
            return with_sites(replace(row, contrast=None))

        rows = list(map(self.question.of, self.read.questions))
        if not self.paired:
            rows = [replace(row, contrast=self.question.contrast) for row in rows]
        skipped: Skipped = []
        cases = usable_cases(rows, with_sites, skipped)
        lost = dict(skipped)
        if not paired and usable_cases([r for r in rows if r.line in lost], with_no_contrast, []):
            skipped = []
            cases = usable_cases(rows, with_no_contrast, skipped)
        if len(rows) == 1 and skipped and not self.read.skipped:
            raise PathsumError(skipped[0][1])
        self.read.skipped += skipped
        if not cases:
            raise no_prompts(self.read.skipped)
        return cases

    def with_contrasts(self, cases: list[Case]) -> list[Case]:
        lacking = [case.line for case in cases if case.contrast is None]
        if len(lacking) == len(cases):
            raise PathsumError(NO_CONTRAST)
        self.read.skipped += [(line, "It has no contrast, and other rows do.") for line in lacking]
        return [case for case in cases if case.contrast is not None]

    def experiment(
        self, cases: list[Case], ablation: Ablation, parts: set[Place], spread: Spread | None
    ) -> Experiment:
        if ablation.kind == "contrast" and not self.model.other:
            cases = self.with_contrasts(cases)
            self.read.notes += notes_on_patching(cases)
        ablation = with_means(self.model, ablation, cases, parts)
        return Experiment(self.model, self.graph, cases, ablation, spread, self.firing)


class OwnSplit(NamedTuple):
    """What the user said of the prompts to hold out."""

    share: float | None
    column: str | None
    judge: Many | None

    def checked(self, keep: object) -> "OwnSplit":
        share, column, judge = self
        if share is not None and not (isinstance(share, int | float) and 0 <= share < 1):
            raise PathsumError(f"holdout is {share}, but it must be a share from 0 up to 1.")
        if keep is not None and (share or column is not None or judge is not None):
            raise PathsumError(
                "What is given to keep is only measured, on all the prompts. Leave out `holdout=`, "
                "`holdout_by=` and `judge=`."
            )
        if column is not None and share == 0:
            raise PathsumError("`holdout_by=` holds rows out, and holdout is 0. Leave one out.")
        if judge is not None and (share is not None or column is not None):
            raise PathsumError(
                "`judge=` gives the prompts that are held out. Leave out `holdout=` and `holdout_by=`."
            )
        return self

    def cases(
        self, rows: ExperimentRows, cases_of: Callable[[ExperimentRows], list[Case]]
    ) -> tuple[list[Case], Holdout]:
        """The lines of a second file count down from -1, so that the two files' never meet."""
        cases, read = cases_of(rows), rows.read
        if self.column is not None:
            lines, note = by_column(read.questions, self.column, self.share)
            read.notes.append(note)
        elif self.judge is not None:
            judge = Path(self.judge) if isinstance(self.judge, str | os.PathLike) else self.judge
            second = ExperimentRows(rows.model, rows.graph, judge, rows.question)
            judges = [replace(case, line=-max(case.line, 1)) for case in cases_of(second)]
            if judges[0].metric != cases[0].metric and not callable(cases[0].metric):
                raise PathsumError(
                    f"The prompts are measured by {cases[0].metric}, and those that judge by "
                    f"{judges[0].metric}. Give `metric=`, so that they are measured alike."
                )
            read.skipped += [(-line, cause) for line, cause in second.read.skipped]
            read.notes[:] = dict.fromkeys([*read.notes, *second.read.notes])
            cases, lines = [*cases, *judges], {case.line for case in judges}
        else:
            return cases, self.share
        read.notes += overlap_notes(cases, frozenset(lines))
        return cases, frozenset(lines)
