"""Means and their confidence intervals.

A copy of a row counts in the mean, but is no new evidence. So the spread is that of the distinct rows,
and the mean's variance is that times (sum of each one's copies squared) / (all rows squared). With no
copies this is Student's interval, and copies never make it narrower.
"""

import statistics
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from pathsum.text import shows_beside, signed

CONFIDENCE = 0.95
_FEWEST_TO_COMPARE = 4

Interval = list[float] | None
Indices = NDArray[np.intp]


class Estimate(NamedTuple):
    value: float
    interval: Interval
    rows: int  # how many had a value of their own


class Mean:
    """The mean of each numbered column, from sums that are kept as the rows go by."""

    def __init__(self) -> None:
        self._copies = Counter[Hashable]()
        self._sums = np.zeros((6, 0))  # as `estimates` names them

    def add(
        self, values: Float[np.ndarray, "row n"], contents: Iterable[Hashable], columns: Indices
    ) -> None:
        """Some rows' values in these columns. Rows of equal content are copies."""
        earlier = []
        for content in contents:
            earlier.append(self._copies[content])
            self._copies[content] += 1
        if (needed := columns.max() + 1) > self._sums.shape[1]:
            self._sums = np.pad(self._sums, [(0, 0), (0, needed)])
        new = values[np.equal(earlier, 0)]
        # A copy that follows n others takes their square from n ** 2 to (n + 1) ** 2.
        squared = 2 * sum(earlier) + len(values)
        more = len(values), squared, len(new), values.sum(0), new.sum(0), (new * new).sum(0)
        for sums, added in zip(self._sums, more, strict=True):
            sums[columns] += added

    def estimates(self, among: Indices) -> list[Estimate]:
        """Column n is averaged over the rows of column `among[n]`, with zero where it has none."""
        own_count, _, _, total, distinct_total, distinct_squares = self._sums[:, : len(among)]
        count, copies_squared, distinct = self._sums[:3, among]
        mean, freedom = total / count, np.maximum(distinct - 1, 1)
        intervals: list[Interval] = [None] * len(among)
        if (distinct > 1).any():
            variance = np.maximum(distinct_squares - distinct_total**2 / distinct, 0) / freedom
            half = _student(freedom) * np.sqrt(variance * copies_squared) / count
            ends = np.stack([mean - half, mean + half], 1).tolist()
            intervals = [
                both if rows > 1 else None for both, rows in zip(ends, distinct, strict=True)
            ]
        return list(map(Estimate, mean.tolist(), intervals, map(int, own_count)))


def intervals_of(values: Float[Tensor, "row n"], contents: Sequence[Hashable]) -> list[Interval]:
    """For the mean of each column. Rows of equal content are copies."""
    numbers = {content: number for number, content in enumerate(dict.fromkeys(contents))}
    if len(numbers) < 2 or not values.numel():
        return [None] * values.shape[1]
    owners, rows = [numbers[content] for content in contents], values.detach().cpu().double()
    # Copies differ under noise, and then each stands for their mean. Squares round less about zero.
    centre, index = rows.mean(0), torch.tensor(owners, device="cpu")
    distinct = rows.new_zeros(len(numbers), rows.shape[1]).index_add_(0, index, rows)
    distinct.div_(index.bincount()[:, None]).sub_(centre)
    mean, columns = Mean(), np.arange(len(centre))
    mean.add(distinct.numpy()[owners], owners, columns)
    pairs = zip(centre.tolist(), mean.estimates(columns), strict=True)
    return [one.interval and [middle + end for end in one.interval] for middle, one in pairs]


def interval_of(values: Float[Tensor, "row"], contents: Sequence[Hashable]) -> Interval:
    return intervals_of(values[:, None], contents)[0]


def line_words(line: int) -> str:
    return str(line) if line >= 0 else f"{-line} of the prompts that judge"


def dominance(values: Sequence[tuple[int, float]], what: str, beside: float = 0.0) -> list[str]:
    """A note if one line's value is so far from all others that it sets their mean.

    What would not show `beside` a larger number may be only rounding.
    """
    if len(values) < _FEWEST_TO_COMPARE:
        return []
    middle = statistics.median(value for _, value in values)
    *others, (line, odd) = sorted(values, key=lambda pair: abs(pair[1] - middle))
    without = statistics.fmean(value for _, value in others)
    moved, next_furthest = abs(odd - without) / len(values), abs(others[-1][1] - middle)
    matters = moved > abs(without) / 4 and shows_beside(moved, odd, without, beside)
    if not matters or abs(odd - middle) <= 5 * next_furthest:
        return []
    return [
        f"Line {line_words(line)} dominates the mean {what}: it has {signed(odd, without)}, and the "
        f"mean of the other {len(others):,} is {signed(without, odd)}."
    ]


def _student(freedom: Float[np.ndarray, "n"]) -> Float[np.ndarray, "n"]:
    """The t that leaves 1 - CONFIDENCE in the two tails."""
    from scipy.special import stdtrit  # Slow to import, and one prompt needs no interval.

    few, places = np.unique(freedom, return_inverse=True)
    return stdtrit(few, (1 + CONFIDENCE) / 2)[places]
