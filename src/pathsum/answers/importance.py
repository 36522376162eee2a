"""The loss on a text with only some paths kept."""

from collections.abc import Sequence
from functools import cached_property

from pathsum.answers.about import AboutPrompt
from pathsum.answers.result import Row
from pathsum.errors import PathsumError
from pathsum.paths.importance import loss, read_everywhere, streams_by_order
from pathsum.paths.sets import PathSet


class LossRow(Row):
    gain: float
    order: int  # if there are no patterns


class Importance(AboutPrompt[LossRow]):
    def __init__(self, paths: PathSet, patterns: Sequence[str]) -> None:
        run = paths.run
        families = list(map(read_everywhere(run).matching, patterns))
        if run.length < 2:
            raise PathsumError(
                "The text is one token, but a loss needs two or more. Make it longer."
            )
        real = run.trace.end.input
        baseline, rows = loss(run, run.zeros(*real.shape)), list[LossRow]()
        for family in families:
            value = loss(run, family.stream())
            rows.append(LossRow(family.text, value, gain=baseline - value))
        if not families:
            for order, stream in enumerate(streams_by_order(paths).cumsum(0)):
                value, before = loss(run, stream), rows[-1].value if rows else baseline
                rows.append(
                    LossRow(f"up to order {order}", value, gain=before - value, order=order)
                )
        super().__init__(run, rows, [note for family in families for note in family.notes])
        self.total = loss(run, real)
        self.baseline = baseline
        self._paths, self._by_order = paths, not families

    @cached_property
    def error(self) -> float:
        _ = self._paths.errors  # The same paths must add up to a logit, whose rounding is known.
        return self.total - loss(self._paths.run, self._paths.stream())
