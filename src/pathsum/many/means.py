"""Means and their confidence intervals.

A copy of a row counts in the mean, but is no new evidence. So the spread is that of the distinct rows,
and the mean's variance is that times (sum of each one's copies squared) / (all rows squared). With no
copies this is Student's interval, and copies never make it narrower.
"""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from operator import itemgetter

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

CONFIDENCE = 0.95
_FEWEST_TO_COMPARE = 4
_LEAST_SHOWN = 5e-4

Interval = list[float] | None


@dataclass
class Mean:
    """Sums that are kept as the values go by."""

    count: int = 0
    total: float = 0.0
    copies_squared: int = 0
    distinct: int = 0
    distinct_total: float = 0.0
    distinct_squares: float = 0.0

    def add(self, value: float, before: int) -> None:
        """`before` is how many copies of its row have been added."""
        self.count += 1
        self.total += value
        self.copies_squared += 2 * before + 1
        if not before:
            self.distinct += 1
            self.distinct_total += value
            self.distinct_squares += value * value

    def over(self, rows: "Mean") -> tuple[float, Interval]:
        """The mean over the rows of another, with zero for those that were never added here."""
        mean = self.total / rows.count
        if rows.distinct < 2:
            return mean, None
        squares = max(self.distinct_squares - self.distinct_total**2 / rows.distinct, 0)
        half = rows.widening * math.sqrt(squares / (rows.distinct - 1))
        return mean, [mean - half, mean + half]

    @property
    def widening(self) -> float:
        """Half an interval, in standard deviations of the distinct rows."""
        return student(self.distinct - 1) * math.sqrt(self.copies_squared) / self.count


class RowMeans:
    """A `Mean` for each question and name. A prompt may have 100,000 rows, so they are arrays."""

    def __init__(self) -> None:
        self._places: dict[tuple[str, str], int] = defaultdict(itertools.count().__next__)
        self._sums = np.zeros((6, 0))  # the fields of a Mean

    def add(self, rows: Sequence[tuple[str, str, float]], before: int) -> None:
        keys = map(itemgetter(0, 1), rows)
        places = np.fromiter(map(self._places.__getitem__, keys), np.intp)
        values = np.fromiter(map(itemgetter(2), rows), float)
        if len(self._places) > self._sums.shape[1]:
            self._sums = np.pad(self._sums, [(0, 0), (0, len(self._places))])
        counts, totals, copies_squared, distinct, distinct_totals, distinct_squares = self._sums
        np.add.at(counts, places, 1.0)
        np.add.at(totals, places, values)
        np.add.at(copies_squared, places, 2.0 * before + 1)
        if not before:
            np.add.at(distinct, places, 1.0)
            np.add.at(distinct_totals, places, values)
            np.add.at(distinct_squares, places, values * values)

    def items(self) -> Iterator[tuple[tuple[str, str], Mean]]:
        """In the order in which they first came."""
        for key, sums in zip(self._places, self._sums.T.tolist(), strict=False):
            count, total, squared, distinct, *others = sums
            yield key, Mean(int(count), total, int(squared), int(distinct), *others)


def intervals_of(values: Float[Tensor, "row n"], contents: Sequence[Hashable]) -> list[Interval]:
    """For the mean of each column. Rows of equal content are copies."""
    numbers = {content: number for number, content in enumerate(dict.fromkeys(contents))}
    if len(numbers) < 2 or not values.numel():
        return [None] * values.shape[1]
    owners = torch.tensor([numbers[content] for content in contents], device=values.device)
    copies = owners.bincount()
    distinct = values.new_zeros(len(numbers), values.shape[1]).index_add_(0, owners, values)
    rows = Mean(len(values), copies_squared=int(copies.square().sum()), distinct=len(numbers))
    mean, half = values.mean(0), rows.widening * (distinct / copies[:, None]).std(0)
    return torch.stack([mean - half, mean + half], 1).tolist()


def interval_of(values: Float[Tensor, "row"], contents: Sequence[Hashable]) -> Interval:
    return intervals_of(values[:, None], contents)[0]


def dominance(values: Sequence[tuple[int, float]], what: str) -> list[str]:
    """A note if one line's value is so far from all others that it sets their mean."""
    if len(values) < _FEWEST_TO_COMPARE:
        return []
    middle = statistics.median(value for _, value in values)
    *others, (line, odd) = sorted(values, key=lambda pair: abs(pair[1] - middle))
    without = statistics.fmean(value for _, value in others)
    moved, next_furthest = abs(odd - without) / len(values), abs(others[-1][1] - middle)
    if moved <= max(abs(without) / 4, _LEAST_SHOWN) or abs(odd - middle) <= 5 * next_furthest:
        return []
    return [
        f"Line {line} dominates the mean {what}: it has {odd:+.3f}, and the mean of the other "
        f"{len(others):,} is {without:+.3f}."
    ]


@cache
def student(freedom: int) -> float:
    """The t that leaves 1 - CONFIDENCE in the two tails, by halving an interval of angles."""
    # Past a thousand degrees of freedom it moves by less than one part in a thousand.
    freedom, low, high = min(freedom, 1000), 0.0, math.pi / 2
    for _ in range(40):
        angle = (low + high) / 2
        low, high = (angle, high) if _within(angle, freedom) < CONFIDENCE else (low, angle)
    return math.sqrt(freedom) * math.tan(low)


def _within(angle: float, freedom: int) -> float:
    """P(|t| < sqrt(freedom) tan(angle)), which for whole degrees of freedom is a finite series."""
    odd = freedom % 2
    term, series = math.cos(angle) ** odd, 0.0
    for power in range(odd, freedom - 1, 2):
        series += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return (angle + math.sin(angle) * series) * 2 / math.pi if odd else math.sin(angle) * series
