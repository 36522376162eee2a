"""Term importance (Elhage et al., 2021): the loss on the text when only some paths are kept.

The paths are kept at every position. Patterns, divisors and gates stay those of the whole model.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from pathsum.draw.blocks import Cell, Formatted, TextBlock, TextTable, heading, note
from pathsum.draw.figures import Axis, Chart, Curves, Series
from pathsum.errors import PathsumError
from pathsum.linear.run import LinearRun
from pathsum.model.units import Unit
from pathsum.paths.flow import Label, Labelling, Plan, final_streams
from pathsum.paths.sets import PathSet
from pathsum.questions.about import AboutPrompt
from pathsum.questions.result import FigureKind, Row
from pathsum.questions.table_parts import ERROR
from pathsum.questions.words import need_frozen, need_logits, need_no_answer

_POSITIONS_AT_ONCE = 256


def importance(paths: PathSet, *patterns: str) -> "Importance":
    """The next-token loss on the prompt when only a pattern's paths are kept.

    With no pattern, it keeps the paths through no head, then those through at most one, and so on.
    """
    need_frozen(paths.run, "A loss")
    need_logits(paths.run, "A loss")
    need_no_answer(paths.run, "A loss")
    return Importance(paths, patterns)


class _ByOrder(Labelling):
    def step(self, label: Label, unit: Unit) -> Iterable[Label]:
        return (label._replace(order=label.order + (unit.kind == "head")),)


def read_everywhere(run: LinearRun) -> PathSet:
    """For judging patterns whose paths may end at any position. Its target has no value."""
    rows, covectors = run.index(range(run.length)), run.zeros(1, run.length, run.width)
    return PathSet(run.aimed_at(replace(run.target, rows=rows, covectors=covectors)))


def streams_by_order(paths: PathSet) -> Float[Tensor, "order prompt pos d"]:
    """The final stream, divided by the number of heads on each path."""
    plan = Plan(paths.run, paths.automaton, _ByOrder())
    plan.cost.check("Keeping paths by order", "Use a shorter text.")
    streams = final_streams(plan)
    orders = [key.label.order for key in plan.stages[-1].after]
    by_order = paths.run.zeros(max(orders, default=0) + 1, *streams.shape[1:])
    return by_order.index_add_(0, paths.run.index(orders), streams)


def loss(run: LinearRun, stream: Float[Tensor, "1 pos d"]) -> float:
    """The mean loss, in nats, of predicting each next token from this final stream."""
    total, predicted = 0.0, run.length - 1
    for start in range(0, predicted, _POSITIONS_AT_ONCE):
        stop = min(start + _POSITIONS_AT_ONCE, predicted)
        logits = run.trace.logits(run.at(slice(start, stop)), stream)
        answers = run.index(run.case.ids[start + 1 : stop + 1])
        total += float(functional.cross_entropy(logits, answers, reduction="sum"))
    return total / predicted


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

    def _blocks(self) -> Iterator[TextBlock]:
        yield heading(
            f"{self.model}: the mean loss on each next token, with only some paths kept (nats, exact)"
        )
        lines: list[list[Cell]] = [[Formatted(self.baseline, ".3f"), "no paths"]]
        lines += [[Formatted(row.value, ".3f"), row.name, row.gain] for row in self]
        footer: list[list[Cell]] = [
            [Formatted(self.total, ".3f"), "the real model (measured)"],
            [Formatted(self.error, ".0e"), ERROR],
        ]
        yield TextTable(["loss", "paths kept", "gain"], lines, footer)
        over = "keeping no paths"
        if self._by_order:
            over = "the line above, and a path's order is its number of heads"
        yield note(
            f"Gain is the loss saved over {over}. The {self._held} are held as in the whole model, "
            "so they still reflect what the dropped paths carried."
        )
        yield from self._note_lines()

    def _measure(self) -> str:
        return "loss (nats)"

    def _subject(self) -> Iterator[str]:
        yield from super()._subject()
        yield "Target: the loss on each next token of the prompt"

    def _figures(self) -> dict[str, FigureKind]:
        curve = {"loss": FigureKind(self._curve)} if self._by_order else {}
        return curve | super()._figures()

    def _curve(self) -> Chart:
        losses = [self.baseline, *(row.value for row in self)]
        orders = ["none", *(str(row.order) for row in self)]
        return Curves(
            series=[Series("the paths that are kept", losses)],
            along=Axis("most heads on a path that is kept", orders),
            measure=self._measure(),
            reference=("the real model", self.total),
        )
