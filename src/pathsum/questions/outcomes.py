"""The rows that a run stores for each prompt of a batch, with positions aligned across prompts."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import compress, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pathsum.errors import PathsumError
from pathsum.grammar.parser import parse_heads, parse_unit
from pathsum.linear.targets import exact
from pathsum.many.means import Mean, RowMeans
from pathsum.many.run_format import CONTRAST, END, REST, SKIPPED, SPLIT, SUM, TOP, Outcome
from pathsum.model.units import PositionName, Unit
from pathsum.paths.sets import PathSet
from pathsum.paths.splits import MEMBER_KEYS, OWN_POSITION, split, terms
from pathsum.paths.through import Members, through_each_unit
from pathsum.questions.about import (
    prompt_text,
)
from pathsum.questions.result import Row
from pathsum.questions.row_patterns import any_source
from pathsum.questions.splits import Bucket, through_any
from pathsum.questions.sums import rest_of

# A question and a name, and the value.
Rows = dict[tuple[str, str], float]


class Answered(NamedTuple):
    error: float | None
    rows: list[tuple[str, str, float | None]]


def answer_each(
    paths: PathSet, matching: str | None, by: tuple[str, ...], sums: Sequence[str], top: int | None
) -> Iterator[Answered]:
    """A split, some sums and the largest paths. `rest` is that of the first of these."""
    run, matched = paths.run, paths.matching(matching)
    wholes = run.target.totals - run.target.constants
    tables: list[Rows] = [defaultdict(float) for _ in run.cases]
    # The error costs a pass, which would double a plain split's. There, one prompt a batch has it.
    plain = by == ("head",) and not (sums or top or matching or run.target.attending or run.codes)
    all_paths = wholes if plain else paths.sums
    rests: list[Tensor | None] = []
    member_rows: list[list[Any]] = [[] for _ in run.cases]
    if by and by[0] in MEMBER_KEYS:
        members = Members(matched, by[0])
        member_rows = _member_rows(members, by_position=OWN_POSITION in by)
        every = [torch.ones_like(block.values, dtype=torch.bool) for block in members.blocks]
        rests.append(all_paths - members.paths_in(every))
    elif by:
        rests.append(all_paths - _split(matched, by, tables))
    if sums:
        families = list(map(paths.matching, sums))
        for text, family in zip(sums, families, strict=True):
            for rows, value in zip(tables, family.sums.tolist(), strict=True):
                rows[SUM, text] = value
        rests.append(None if by else rest_of(families))
    if top:
        rests.append(all_paths - _largest(matched, top, tables))
    for shares in through_each_unit(paths, ["error"]) if run.codes else ():
        for rows, value in zip(tables, shares.values.sum((1, 2)).tolist(), strict=True):
            rows[SUM, f"{Unit(shares.kind, shares.layer)} > ..."] = value
    errors: list[float | None] = (paths.only(0) if plain else paths).errors.tolist()
    errors += [None] * (len(run.cases) - len(errors))
    for prompt, (rows, error) in enumerate(zip(tables, errors, strict=True)):
        if rests[0] is not None:
            rows[REST, REST] = float(rests[0][prompt])
        listed = member_rows[prompt] + [(*key, value) for key, value in rows.items()]
        if run.target.ends is not None:
            on_prompt, on_contrast = run.target.ends[:, prompt].tolist()
            listed += [(END, "prompt", on_prompt), (END, "contrast", on_contrast)]
            case = run.cases[prompt]
            other = (case.contrast or ())[case.has_bos : case.length]
            listed.append((CONTRAST, prompt_text(run.model, other), None))
        yield Answered(error, listed)


def _split(paths: PathSet, by: tuple[str, ...], tables: list[Rows]) -> Tensor:
    """Adds the rows, and gives the sum of the paths in them. So does `_largest`."""
    run, source = paths.run, any_source(paths.run)
    if by == ("path",):
        found = terms(paths)
        vectors = torch.stack(list(found.values())) if found else run.target.covectors[None][:0]
        sums = exact(vectors * run.target.covectors).sum((2, 3)).numpy()
        groups = {Bucket(by, (term,), source): each for term, each in zip(found, sums, strict=True)}
    else:
        groups = {Bucket(by, parts, source): values for parts, values in split(paths, by).items()}
    aligners = [case.aligned.__getitem__ if "token" in by else None for case in run.cases]
    for group, values in groups.items():
        name = str(group)
        for rows, aligner, value in zip(tables, aligners, values.tolist(), strict=True):
            # A position may be changed in one prompt of the batch and not in another.
            if value or not (aligner and run.contrasted):
                rows[SPLIT, group.spelt(aligner) if aligner else name] += value
    if "through" in by:
        return through_any(paths, None)
    return run.target.totals.new_tensor(sum(groups.values()))


def _member_rows(members: Members, *, by_position: bool) -> list[list[Any]]:
    """For each prompt, a row for each neuron or feature whose value is not zero."""
    run = members.paths.run
    listed: list[list[Any]] = [[] for _ in run.cases]
    for kind, layer, numbers, values, _ in members.blocks:
        names = [str(Unit(kind, layer, number)) for number in numbers.tolist()]
        values = exact(values if by_position else values.sum(1))
        for case, rows, own in zip(run.cases, listed, values, strict=True):
            if by_position:
                rows += _by_aligned_position(names, own, case.aligned.__getitem__, run.positions)
            else:
                each = own.tolist()
                rows += compress(zip(repeat(SPLIT), names, each), each)
    return listed


def _by_aligned_position(
    names: Sequence[str], values: Tensor, aligner: PositionName, positions: Sequence[int]
) -> list[tuple[str, str, float]]:
    sums: dict[str, float] = defaultdict(float)
    places = values.nonzero().tolist()
    for (row, column), value in zip(places, values[values != 0].tolist(), strict=True):
        sums[f"{names[column]}@{aligner(positions[row])}"] += value
    return [(SPLIT, name, value) for name, value in sums.items()]


def _largest(paths: PathSet, top: int, tables: list[Rows]) -> Tensor:
    listed = []
    for prompt, (case, rows) in enumerate(zip(paths.run.cases, tables, strict=True)):
        aligner, found = case.aligned.__getitem__, paths.only(prompt).largest(top, prove=None).paths
        for path, value, _ in found:
            rows[TOP, path.spelt(aligner)] += value
        listed.append(sum(path.value for path in found))
    return paths.run.target.totals.new_tensor(listed)


# The user's words for features, by layer and number.
Labels = Mapping[int, Mapping[int, str]]


class MeanRow(Row):
    question: str
    interval: list[float] | None
    prompts: int
    label: str | None  # of the feature that it starts at, if there are dictionaries


class Tally:
    """One revision's outcomes, in whatever order they arrive. It keeps no prompt's rows."""

    def __init__(self) -> None:
        self.commit = ""
        self.means = RowMeans()
        self.total, self.constant, self.error = Mean(), Mean(), 0.0
        self.totals: list[tuple[int, float]] = []
        self.skipped: list[tuple[int, str]] = []
        self.first: Outcome | None = None
        self._copies = Counter[int]()

    def add(self, outcome: Outcome) -> None:
        self.commit = outcome.commit
        if outcome.total is None or outcome.constant is None:
            causes = [cause for question, cause, _ in outcome.rows if question == SKIPPED]
            self.skipped += [(outcome.line, cause) for cause in causes]
            return
        contrasts = (name for question, name, _ in outcome.rows if question == CONTRAST)
        content = hash((outcome.prompt, outcome.target, outcome.versus, *contrasts))
        before = self._copies[content]
        self._copies[content] += 1
        self.total.add(outcome.total, before)
        self.constant.add(outcome.constant, before)
        self.error = max(self.error, outcome.error or 0.0, key=abs)
        self.totals.append((outcome.line, outcome.total))
        if self.first is None or outcome.line < self.first.line:
            self.first = outcome
        self.means.add([row for row in outcome.rows if row[0] != CONTRAST], before)


def _stored_head(name: str) -> object:
    """A stored run holds only names, and a figure of heads needs to know which are heads."""
    with suppress(PathsumError, ValueError):
        (head,) = parse_heads(name)
        return head
    return name


def mean_rows(tally: Tally, by: Sequence[str], labels: Labels) -> dict[str, list[MeanRow]]:
    """For each question, largest first."""
    rows: dict[str, list[MeanRow]] = defaultdict(list)
    for (question, name), mean in tally.means.items():
        value, interval = mean.over(mean if question == TOP else tally.total)
        item = (
            _stored_head(name)
            if question == SPLIT and len(by) == 1 and by[0] not in MEMBER_KEYS
            else name
        )
        details = {"question": question, "interval": interval, "prompts": mean.count}
        if labels:
            unit = parse_unit(re.split("[@ ]", name)[0])
            known = labels.get(unit.layer, {}) if unit and unit.kind == "feature" else {}
            details["label"] = unit and known.get(unit.number)
        rows[question].append(MeanRow(item, value, **details))
    rows[SPLIT].sort(key=lambda row: (-abs(row.value), row.name))
    rows[TOP].sort(key=lambda row: (-row.prompts, -abs(row.value), row.name))
    return rows
