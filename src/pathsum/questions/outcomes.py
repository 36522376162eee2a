"""The rows of a run: each prompt's, with positions aligned across prompts, and then their means."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress, count
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pathsum.linear.targets import exact
from pathsum.many.means import Estimate, Mean
from pathsum.many.run_format import (
    CONTRAST,
    END,
    PATH,
    REST,
    SKIPPED,
    SPLIT,
    SUM,
    TOP,
    Outcome,
    RowKey,
    read_key,
)
from pathsum.model.units import LENGTH, PositionName, Term, Unit
from pathsum.paths.listed import values_of
from pathsum.paths.sets import PathSet
from pathsum.paths.splits import (
    MEMBER_KEYS,
    OWN_POSITION,
    STREAM_KEYS,
    sums_apart_from_length,
    sums_by,
    terms,
)
from pathsum.paths.through import Members, through_each_unit, through_the_stream
from pathsum.questions.about import length_of
from pathsum.questions.jobs import contrast_text
from pathsum.questions.result import Row
from pathsum.questions.row_patterns import any_source
from pathsum.questions.splits import Bucket, through_any
from pathsum.questions.sums import rest_of

FEWEST_VALUED = 20
MOST_KEPT = 3_000_000  # values of single prompts

_RowValues = dict[RowKey, float]
# The user's words for features, by layer and number.
LabelsByLayer = Mapping[int, Mapping[int, str]]


class Breakdown(NamedTuple):
    """The rows that a run asks for: a split, some sums and the largest paths."""

    by: tuple[str, ...]
    sums: tuple[str, ...]
    top: int | None
    matching: str | None
    mean_top: int | None = None
    lacking: tuple[str, ...] = ()  # Those of the sums that are paths which only some prompts have.

    @property
    def searched(self) -> int:
        """How many of each prompt's largest paths are found."""
        return max(self.top or 0, self.mean_top or 0)


class Answered(NamedTuple):
    error: float | None
    rows: list[tuple[RowKey, float | None]]


def answer_each(paths: PathSet, breakdown: Breakdown) -> Iterator[Answered]:
    """`rest` is that of the first thing that is asked for."""
    (by, sums, _, matching, _, lacking), top = breakdown, breakdown.searched
    run, matched = paths.run, paths.matching(matching)
    wholes = run.target.totals - run.target.constants
    tables: list[_RowValues] = [defaultdict(float) for _ in run.cases]
    # The error costs a pass, which would double a plain split's. There, one prompt a batch has it.
    plain = by == ("head",) and not (sums or top or matching or run.target.attending or run.codes)
    all_paths = wholes if plain else paths.sums
    rests: list[Tensor | None] = []
    member_rows: list[list[tuple[RowKey, float]]] = [[] for _ in run.cases]
    if by and by[0] in MEMBER_KEYS:
        members = Members(matched, by[0])
        member_rows = _member_rows(members, by_position=OWN_POSITION in by)
        every = [torch.ones_like(block.values, dtype=torch.bool) for block in members.blocks]
        rests.append(all_paths - members.paths_in(every))
    elif by == STREAM_KEYS:
        _add_streams(paths, tables)
        rests.append(None)
    elif by:
        rests.append(all_paths - _split(matched, by, tables))
    if sums:
        families = {text: paths.matching(text) for text in sums if text not in lacking}
        values = {text: family.sums.tolist() for text, family in families.items()}
        for n, rows in enumerate(tables):
            own = (
                dict(zip(lacking, values_of(paths.only(n), lacking), strict=True))
                if lacking
                else {}
            )
            for text in sums:
                rows[read_key(SUM, text)] = own[text] if text in own else values[text][n]
        rests.append(None if by or lacking else rest_of(list(families.values())))
    if top:
        rests.append(all_paths - _largest(matched, top, tables))
    for shares in through_each_unit(paths, ["error"]) if run.codes else ():
        for rows, value in zip(tables, shares.values.sum((1, 2)).tolist(), strict=True):
            rows[RowKey(SUM, f"{Unit(shares.kind, shares.layer)} > ...")] = value
    if run.remainder == LENGTH:
        for rows, value in zip(tables, length_of(run).tolist(), strict=True):
            rows[RowKey(END, str(LENGTH))] = value
    errors: list[float | None] = (paths.only(0) if plain else paths).errors.tolist()
    errors += [None] * (len(run.cases) - len(errors))
    for prompt, (rows, error) in enumerate(zip(tables, errors, strict=True)):
        if rests[0] is not None:
            rows[RowKey(REST, REST)] = float(rests[0][prompt])
        listed: list[tuple[RowKey, float | None]] = [*member_rows[prompt], *rows.items()]
        if run.target.ends is not None:
            on_prompt, on_contrast = run.target.ends[:, prompt].tolist()
            listed += [(RowKey(END, "prompt"), on_prompt), (RowKey(END, "contrast"), on_contrast)]
        if (contrast := contrast_text(run, prompt)) is not None:
            listed.append((RowKey(CONTRAST, contrast), None))
        yield Answered(error, listed)


def _split(paths: PathSet, by: tuple[str, ...], tables: list[_RowValues]) -> Tensor:
    """Adds the rows, and gives the sum of the paths in them. So does `_largest`."""
    run, source = paths.run, any_source(paths.run)
    if by == ("path",):
        found = terms(paths)
        vectors = torch.stack(list(found.values())) if found else run.target.covectors[None][:0]
        sums = exact(vectors * run.target.covectors).sum((2, 3)).numpy()
        buckets = {
            Bucket(by, (term,), source): each for term, each in zip(found, sums, strict=True)
        }
    elif "token" in by:
        # A row must have one name in all pairs, and only some may differ in length.
        sources = any_source(run, besides=LENGTH), LENGTH
        buckets = {
            Bucket(by, parts, source): values
            for source, table in zip(sources, sums_apart_from_length(paths, by), strict=True)
            for parts, values in table.items()
        }
    else:
        buckets = {
            Bucket(by, parts, source): values for parts, values in sums_by(paths, by).items()
        }
    aligners = [case.aligned.__getitem__ if "token" in by else None for case in run.cases]
    lasts = [max(run.ends_of(case)) for case in run.cases]
    for bucket, values in buckets.items():
        key, position = _key_of(bucket), dict(zip(by, bucket.parts, strict=True)).get("token")
        for rows, aligner, last, value in zip(
            tables, aligners, lasts, values.tolist(), strict=True
        ):
            # Paths may start at a position in one prompt of the batch and not in another.
            if value or not isinstance(position, int) or (position <= last and not run.contrasted):
                rows[RowKey(SPLIT, bucket.spelt(aligner)) if aligner else key] += value
    if "through" in by:
        return through_any(paths, None)
    return run.target.totals.new_tensor(sum(buckets.values()))


def _add_streams(paths: PathSet, tables: list[_RowValues]) -> None:
    by_prompt = exact(through_the_stream(paths)).cpu()
    for case, rows, values in zip(paths.run.cases, tables, by_prompt, strict=True):
        for name, positions in case.traced.items():
            for layer, value in enumerate(values[:, sorted(positions)].sum(1).tolist()):
                rows[RowKey(SPLIT, f"{Unit('stream', layer)}@{name}")] = value


def _key_of(bucket: Bucket) -> RowKey:
    (first, *others), name = bucket.parts, str(bucket)
    return RowKey(SPLIT, name, first[0] if isinstance(first, Term) and not others else bucket.unit)


def _member_rows(members: Members, *, by_position: bool) -> list[list[tuple[RowKey, float]]]:
    """For each prompt, a row for each neuron or feature whose value is not zero."""
    run = members.paths.run
    listed: list[list[tuple[RowKey, float]]] = [[] for _ in run.cases]
    for kind, layer, numbers, values, _ in members.blocks:
        units = [Unit(kind, layer, number) for number in numbers.tolist()]
        keys = [RowKey(SPLIT, str(unit), unit) for unit in units]
        values = exact(values if by_position else values.sum(1))
        for case, rows, own in zip(run.cases, listed, values, strict=True):
            if by_position:
                rows += _by_aligned_position(keys, own, case.aligned.__getitem__, run.positions)
            else:
                each = own.tolist()
                rows += compress(zip(keys, each, strict=True), each)
    return listed


def _by_aligned_position(
    keys: Sequence[RowKey], values: Tensor, aligner: PositionName, positions: Sequence[int]
) -> list[tuple[RowKey, float]]:
    sums: _RowValues = defaultdict(float)
    places = values.nonzero().tolist()
    for (row, column), value in zip(places, values[values != 0].tolist(), strict=True):
        _, name, unit = keys[column]
        sums[RowKey(SPLIT, f"{name}@{aligner(positions[row])}", unit)] += value
    return list(sums.items())


def _largest(paths: PathSet, top: int, tables: list[_RowValues]) -> Tensor:
    listed = []
    for prompt, (case, rows) in enumerate(zip(paths.run.cases, tables, strict=True)):
        # These names are then valued on every prompt, as if they had been typed.
        aligner = case.plainly_aligned.__getitem__
        found = paths.only(prompt).largest(top, prove=None).paths
        for path, value, _ in found:
            rows[RowKey(TOP, path.spelt(aligner), path[0].unit)] += value
        listed.append(sum(path.value for path in found))
    return paths.run.target.totals.new_tensor(listed)


class Candidates:
    """The paths that prompts listed, of which the likeliest to matter are valued on all prompts."""

    def __init__(self, breakdown: Breakdown) -> None:
        self._breakdown = breakdown
        self._values: dict[tuple[str, str], list[float]] = defaultdict(list)

    def add(self, outcome: Outcome) -> None:
        for key, value in outcome.rows:
            if key.question == TOP and value is not None:
                self._values[outcome.revision, key.name].append(value)

    def names(self) -> list[str]:
        """The same whatever order the outcomes came in. Every revision has every other's too."""
        top, mean_top = self._breakdown.top, self._breakdown.mean_top
        listed: dict[str, list[tuple[int, float, str]]] = defaultdict(list)
        for (revision, name), values in self._values.items():
            listed[revision].append((-len(values), -abs(math.fsum(values)), name))
        names = set[str]()
        for each in listed.values():
            if top:
                names.update(name for *_, name in sorted(each)[: max(top, FEWEST_VALUED)])
            if mean_top:
                largest = sorted(each, key=lambda path: path[1:])
                names.update(name for *_, name in largest[: 2 * (mean_top + FEWEST_VALUED)])
        return sorted(names)


class MeanRow(Row):
    """`prompts` is how many had a value of their own. For a path, it is how many listed it."""

    question: str
    interval: list[float] | None
    prompts: int
    when_listed: float  # a recurring path's mean over those prompts
    label: str | None  # of the feature that it starts at, if there are dictionaries


class KeptRows(NamedTuple):
    """One prompt's values, with their numbers among a tally's `keys`."""

    outcome: Outcome
    keys: NDArray[np.int32]
    values: NDArray[np.float64]


class Tally:
    """One revision's outcomes, in any order. It keeps each one's rows while they are few."""

    def __init__(self) -> None:
        self.commit, self.error = "", 0.0
        self.totals: list[tuple[int, float]] = []
        self.skipped: list[tuple[int, str]] = []
        self.first: Outcome | None = None
        # Its columns are the total, the constant, and then the keys in the order that they came.
        self._mean = Mean()
        self.keys: list[RowKey] = []
        self.kept: list[KeptRows] | None = []
        self._held = 0
        self._columns: dict[tuple[str, str], int] = defaultdict(count(2).__next__)

    def add(self, outcome: Outcome) -> None:
        self.commit = outcome.commit
        if outcome.total is None or outcome.constant is None:
            self.skipped += [(outcome.line, cause) for cause in outcome.names(SKIPPED)]
            return
        self.error = max(self.error, outcome.error or 0.0, key=abs)
        self.totals.append((outcome.line, outcome.total))
        if self.first is None or outcome.line < self.first.line:
            self.first = outcome
        rows = [row for row in outcome.rows if row[1] is not None]
        keys, unused = list(map(itemgetter(0), rows)), 2 + len(self.keys)
        columns = np.array([0, 1, *map(self._columns.__getitem__, map(itemgetter(0, 1), keys))])
        self.keys += compress(keys, (columns[2:] >= unused).tolist())
        values = np.array([[outcome.total, outcome.constant, *map(itemgetter(1), rows)]])
        content = hash((outcome.prompt, outcome.target, outcome.versus, *outcome.names(CONTRAST)))
        self._mean.add(values, [content], columns)
        self._held += len(rows)
        if self.kept is not None and self._held <= MOST_KEPT:
            own = columns[2:].astype(np.int32) - 2
            self.kept.append(KeptRows(outcome._replace(rows=[]), own, values[0, 2:]))
        else:
            self.kept = None

    def total_and_constant(self) -> list[Estimate]:
        return self._mean.estimates(np.array([0, 0]))

    def rows(self) -> Iterator[tuple[RowKey, Estimate]]:
        """Means over all prompts, or under TOP over those that listed the path."""
        among = [n if key.question == TOP else 0 for n, key in enumerate(self.keys, 2)]
        return zip(self.keys, self._mean.estimates(np.array([0, 0, *among]))[2:], strict=True)


def mean_rows(tally: Tally, by: Sequence[str], labels: LabelsByLayer) -> dict[str, list[MeanRow]]:
    """For each question, largest first. If no path was valued on every prompt, TOP stays as stored."""
    rows: dict[str, list[MeanRow]] = defaultdict(list)
    estimates, everywhere = list(tally.rows()), len(tally.totals)
    valued = {k.name: e for k, e in estimates if k.question == PATH and e.rows == everywhere}
    listed = {key.name: estimate.rows for key, estimate in estimates if key.question == TOP}
    for (question, name, unit), estimate in estimates:
        value, interval, prompts = estimate
        more: dict[str, object] = {}
        if question in (TOP, PATH):
            if name not in valued and (valued or question == PATH):
                continue
            more = {"when_listed": value} if question == TOP else {}
            if name in valued:
                value, interval, prompts = *valued[name][:2], listed.get(name, 0)
        details = {"question": question, "interval": interval, "prompts": prompts, **more}
        if labels:
            known = labels.get(unit.layer, {}) if unit and unit.kind == "feature" else {}
            details["label"] = unit and known.get(unit.number)
        # A figure lays out the rows that are of one head each.
        is_head = (
            question == SPLIT and len(by) == 1 and unit and unit.kind == "head" and not unit.port
        )
        rows[question].append(MeanRow(unit if is_head else name, value, **details))
    for question in (SPLIT, PATH):
        rows[question].sort(key=lambda row: (-abs(row.value), row.name))
    rows[TOP].sort(key=lambda row: (-row.prompts, -abs(row.when_listed), row.name))
    return rows
