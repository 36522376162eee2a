"""Means and their confidence intervals, kept as the values go by."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from operator import itemgetter

import numpy as np

CONFIDENCE = 0.95

_FEWEST_TO_COMPARE = 4
_LEAST_SHOWN = 5e-4


@dataclass
class Mean:
    count: int = 0
    total: float = 0.0
    squares: float = 0.0

    def add(self, value: float) -> None:
        self.count += 1
        self.total += value
        self.squares += value * value

    def over(self, count: int) -> tuple[float, list[float] | None]:
        """The mean of `count` values, those never added being zero, and Student's interval for it."""
        mean = self.total / count
        if count < 2:
            return mean, None
        variance = max(self.squares - count * mean * mean, 0) / (count - 1)
        half = student(count - 1) * math.sqrt(variance / count)
        return mean, [mean - half, mean + half]


class RowMeans:
    """A `Mean` for each question and name. A prompt may have 100,000 rows, so they are arrays."""

    def __init__(self) -> None:
        self._places: dict[tuple[str, str], int] = defaultdict(itertools.count().__next__)
        self._sums = np.zeros((3, 0))  # of ones, of the values and of their squares

    def add(self, rows: Sequence[tuple[str, str, float]]) -> None:
        keys = map(itemgetter(0, 1), rows)
        places = np.fromiter(map(self._places.__getitem__, keys), np.intp)
        values = np.fromiter(map(itemgetter(2), rows), float)
        if len(self._places) > self._sums.shape[1]:
            self._sums = np.pad(self._sums, [(0, 0), (0, len(self._places))])
        counts, totals, squares = self._sums
        np.add.at(counts, places, 1.0)
        np.add.at(totals, places, values)
        np.add.at(squares, places, values * values)

    def items(self) -> Iterator[tuple[tuple[str, str], Mean]]:
        """In the order in which they first came."""
        for key, (count, total, squares) in zip(self._places, self._sums.T.tolist(), strict=False):
            yield key, Mean(int(count), total, squares)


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
