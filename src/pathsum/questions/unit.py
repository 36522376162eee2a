"""One neuron or feature: where it fires, what feeds it, what it feeds, and the tokens that it moves."""

from collections.abc import Iterator, Sequence
from typing import TypedDict

from jaxtyping import Float
from torch import Tensor

from pathsum.asking import arguments
from pathsum.asking.dictionaries import named_unit
from pathsum.draw.blocks import Cell, Formatted, Line, TextBlock, TextTable, heading
from pathsum.errors import PathsumError, check_count
from pathsum.grammar.patterns import name_of
from pathsum.linear.members import aimed_at_firing, in_detail
from pathsum.linear.run import LinearRun
from pathsum.linear.stages import Stage
from pathsum.model.cases import GHOST
from pathsum.model.units import Unit
from pathsum.paths import meaning
from pathsum.paths.edges import written
from pathsum.paths.sets import PathSet
from pathsum.paths.splits import last_writers
from pathsum.paths.through import Covectors
from pathsum.questions.about import AboutTarget
from pathsum.questions.result import Row, largest_rows
from pathsum.questions.table_parts import label_cell
from pathsum.questions.tensors import Tensors
from pathsum.questions.token_rows import TokenRow, pushed, up_and_down
from pathsum.text import digits

_PUSHES, _POSITIONS_SHOWN = 8, 16
TARGET = "the target"


def unit(paths: PathSet, unit: str, *, top: int = 8) -> "OneUnit":
    """One neuron or feature: its activations, what feeds it, what it feeds, and the tokens it moves.

    Name it like "M10N2326@14". With no position, it is taken where it matters most to the target.
    """
    check_count("top", top, 100_000)
    name, at, where = str(unit).partition("@")
    found = named_unit(paths.run.model, name.strip(), paths.run.dictionaries)
    position = arguments.position(paths.run.case, at + where) if at else None
    return OneUnit(paths, found, position, top)


class PositionRow(Row):
    """Its value is the sum of all paths through the unit at this position."""

    position: int
    token: str
    activation: float | None  # None where that run has no token
    contrast_activation: float | None


class Shared(TypedDict):
    """total = constant + the rows + rest."""

    total: float
    constant: float
    rest: float
    rows: list[Row]


class OneUnit(AboutTarget[PositionRow]):
    def __init__(self, paths: PathSet, unit: Unit, at: int | None, top: int) -> None:
        run = paths.run
        meaning.check(name_of(unit), run)
        stage, vectors = _written(run, unit)
        covectors = Covectors(paths)
        shares = (vectors * covectors.after[stage][0]).sum(-1)
        super().__init__(paths, _by_position(paths, unit, shares))
        self.unit = str(unit)
        self.label = run.label(unit)
        self.value = float(shares.sum())
        self.at = _strongest(self.rows, run) if at is None else at
        self.fed_by: Shared | None = None
        try:
            self.fed_by = _fed_by(paths, unit, self.at, top)
        except PathsumError as error:
            if unit.kind == "neuron" or self.at not in run.positions:
                raise
            self.notes.append(str(error))  # All else can still be said of a feature.
        row = run.positions.index(self.at)
        feeds = _feeds(covectors, stage, vectors[row], row)
        self.feeds = _shared(feeds, float(shares[row]), 0.0, top)
        self.up: list[TokenRow] = []
        self.down: list[TokenRow] = []
        if run.reads_one_prediction and vectors[row].any():
            carried = run.model.weights.carried(stage.layer, run.target.layer)
            self.up, self.down = up_and_down(run, vectors[row] * carried, _PUSHES)
        self._kind = unit.kind

    def _blocks(self) -> Iterator[TextBlock]:
        yield from self._preamble()
        label = f" ({label_cell(self.label)})" if self.label else ""
        yield heading(
            f"{self.unit}{label} at each token: all paths through it, and its activation (measured)"
        )
        yield self._position_table()
        at = self._at(self.at)
        if self.fed_by:
            what = "activation" if self._kind == "neuron" else "preactivation"
            what = f"the change in its {what}" if self._contrasted else f"its {what}"
            yield heading(
                f"What feeds it at {at}: {what}, by the head, MLP or source that writes it"
            )
            own = "a change in its own sublayer" if self._contrasted else "its own biases"
            yield _shared_table(self.fed_by, "writer", what, own)
        yield heading(f"What it feeds from {at}: its paths, by what reads it next")
        yield _shared_table(self.feeds, "reader", "all paths through it there")
        if self.up:
            what = "The change in what it writes" if self._contrasted else "What it writes"
            yield Line(f"{what} there also goes straight to the logits.")
            yield from pushed(self.up, self.down)
        yield from self._closing(explain_view=False)

    def _position_table(self) -> TextTable:
        active = [r for r in self if r.activation or r.contrast_activation or r.position == self.at]
        shown = largest_rows(active, _POSITIONS_SHOWN)
        lines: list[list[Cell]] = []
        form = "z" + digits(
            *(x or 0.0 for r in shown for x in (r.activation, r.contrast_activation))
        )
        for row in shown:
            both = [row.activation, *([row.contrast_activation] if self._contrasted else [])]
            lines.append([row.value, self._at(row.position), *(Formatted(x, form) for x in both)])
        if len(shown) < len(active):
            others = self.value - sum(row.value for row in shown)
            lines.append([others, f"{len(active) - len(shown):,} other positions"])
        runs = list(self._difference.names) if self._contrasted else ["activation"]
        return TextTable(["value", "token", *runs], lines, [[self.value, "all positions"]])

    def _subject(self) -> Iterator[str]:
        yield from super()._subject()
        yield f"All paths through {self.unit}"


def _written(run: LinearRun, unit: Unit) -> tuple[Stage, Float[Tensor, "pos d"]]:
    """The unit's stage, and what all paths through it add to the stream there."""
    fine, rows = in_detail(run, meaning.detail_of(name_of(unit), run)), run.index(range(run.length))
    for stage, fine_stage in zip(run.stages, fine.stages, strict=True):
        if (vectors := written(fine, fine_stage, [unit] * run.length, rows)) is not None:
            return stage, vectors
    raise PathsumError(f"{unit} comes after the target is read. Ask about an earlier one.")


def _by_position(paths: PathSet, unit: Unit, shares: Float[Tensor, "pos"]) -> list[PositionRow]:
    run, case, tensors = paths.run, paths.run.case, Tensors(paths)
    own = tensors.activations(f"{unit}@*", contrast=False)[0].tolist()
    other = [None] * len(own)
    if run.contrasted:
        other = tensors.activations(f"{unit}@*", contrast=True)[0].tolist()
    values = run.alignment.by_position(shares).tolist()
    return [
        PositionRow(
            f"{unit}@{j}",
            values[j],
            position=j,
            token=case.tokens[j],
            activation=None if case.filled[j] == GHOST else own[n],
            contrast_activation=None
            if case.slots and (case.contrast or ())[j] == GHOST
            else other[n],
        )
        for n, j in enumerate(case.in_line)
    ]


def _strongest(rows: Sequence[PositionRow], run: LinearRun) -> int:
    """Where it matters most to the target, or if it matters nowhere, where the target is read."""
    best = max(rows, key=lambda row: abs(row.value))
    return best.position if best.value else run.case.position


def _fed_by(paths: PathSet, unit: Unit, position: int, top: int) -> Shared:
    run = aimed_at_firing(paths.run, unit, position)
    writers = {str(unit): value for unit, value in last_writers(PathSet(run)).items()}
    return _shared(writers, float(run.target.totals), float(run.target.constants), top)


def _feeds(
    covectors: Covectors, own: Stage, vector: Float[Tensor, "d"], row: int
) -> dict[str, float]:
    """The paths through a vector at one row, by the next head or MLP that reads it."""
    run, weights = covectors.run, covectors.run.model.weights
    at, found = run.at(slice(row, row + 1)), dict[str, float]()
    for stage in run.stages:
        for branch in stage.branches:
            if (read := stage.read_by(branch)) <= own.moment or stage.acts_on_stream:
                continue
            carried = vector[None] * weights.carried(own.layer, read.layer)
            values = (branch.read(carried, at) * covectors.on_read(stage, branch)[at]).sum(-1)
            found |= zip(map(str, branch.units), values[0].tolist(), strict=True)
    direct = run.direct[own][0, run.target.rows == row]
    return found | {TARGET: float((direct @ vector).sum())}


def _shared(values: dict[str, float], total: float, constant: float, top: int) -> Shared:
    names = sorted(filter(values.__getitem__, values), key=lambda name: -abs(values[name]))
    rows = [Row(name, values[name]) for name in names[:top]]
    rest = sum((values[name] for name in names[top:]), 0.0)
    return Shared(total=total, constant=constant, rest=rest, rows=rows)


def _shared_table(shared: Shared, header: str, whole: str, own: str = "") -> TextTable:
    footer: list[list[Cell]] = [[shared["rest"], "all others"]]
    if round(shared["constant"], 6):
        footer.append([shared["constant"], own])
    lines: list[list[Cell]] = [[row.value, row.name] for row in shared["rows"]]
    return TextTable(["value", header], lines, [*footer, [shared["total"], whole]])
