"""Means and their confidence intervals, kept as the values go by."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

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
