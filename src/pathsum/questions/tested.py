"""A share beside its test: what the real model does when the row's own site is patched."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from pathsum.circuits.experiment import Experiment, check_room
from pathsum.dictionaries.dictionary import Dictionary
from pathsum.draw.blocks import Cell, TextTable
from pathsum.edits.graph import Graph
from pathsum.edits.replacements import Ablation
from pathsum.edits.sites import Place, Site, place_of
from pathsum.errors import PathsumError
from pathsum.linear.run import LinearRun
from pathsum.model.cases import Case, Where
from pathsum.model.loading import Loaded
from pathsum.model.units import Node, Unit
from pathsum.questions.about import AboutModel
from pathsum.questions.result import AnyRow, Row

# A unit, at some positions or at all.
Located = tuple[Unit, Where | None]


class Test:
    """Sites take their values on the contrast or in the contrast model, or else zero, as in `patch`."""

    def __init__(
        self,
        model: Loaded,
        cases: Sequence[Case],
        dictionaries: Sequence[Dictionary],
        firing: Unit | None,
    ) -> None:
        check_room(model, cases, edges=False)
        self._dictionaries, self._graph = dictionaries, Graph(model.weights)
        self._ablation = "contrast" if model.other or cases[0].contrast else "zero"
        target = firing and place_of(firing, (), dictionaries)
        self._experiment = Experiment(
            model, self._graph, cases, Ablation(self._ablation), firing=target
        )

    @classmethod
    def of(cls, run: LinearRun, wanted: object) -> "Test | None":
        check_testable(wanted, edited=bool(run.edit), attending=bool(run.target.attending))
        firing = run.target.firing and run.target.firing.unit
        return cls(run.model, run.cases, run.dictionaries, firing) if wanted else None

    def units(self, units: Iterable[Located]) -> Site | None:
        places = self._places(units)
        return Site(", ".join(map(str, places)), places) if places else None

    def layer(self, layer: int) -> Site | None:
        return self.units((unit, None) for unit in self._graph.senders if unit.layer == layer)

    def node(self, node: Node) -> Site | None:
        """A port that reads other positions is replaced at all, for what it writes at this one."""
        unit, where = node.unit, (node.position, node.position)
        if unit.port in ("", "G") or (
            unit.port == "Q" and unit.layer in self._graph.weights.attention_layers
        ):
            return self.units([(unit, where)])
        site = self.units([(unit, None)])
        return site and replace(site, only_at=Place(unit.whole, (where,)))

    def path(self, units: Iterable[Located]) -> Site | None:
        places = self._places(units)
        return Site(" > ".join(map(str, places)), path=places) if places else None

    def add_to(
        self,
        result: AboutModel,
        rows: Iterable[AnyRow],
        shown: Sequence[AnyRow],
        site_of: Callable[[AnyRow], Site | None],
    ) -> None:
        """Every row gets `measured`. It is null for one that is not shown, or has no site."""
        changes = dict(zip(map(id, shown), self.changes(list(map(site_of, shown))), strict=True))
        for row in rows:
            vars(row)["measured"] = changes.get(id(row))
        self.describe(result)

    def changes(self, sites: Sequence[Site | None]) -> list[float | None]:
        real = [site for site in sites if site]
        if not real:
            return [None] * len(sites)
        self._experiment.check_time(real, 0)
        _, changes = self._experiment.patch(real, only_measured=True)
        means = iter(changes[:, -1].mean(-1).tolist())
        return [next(means) if site else None for site in sites]

    def describe(self, result: AboutModel) -> None:
        model, case = self._experiment.model, self._experiment.cases[0]
        replacement = "its value on the contrast" if case.contrast else "zero"
        replacement = "its value in the contrast model" if model.other else replacement
        sign = "A share that held up would have the same size, with the opposite sign."
        if case.metric == "kl":
            sign = "Here that is the KL divergence from the untouched run."
        vars(result)["ablation"] = self._ablation
        result._test_note = (
            f"Measured change is what the real model's target does when the row's site is replaced by "
            f"{replacement}, as in `patch`. {sign}"
        )

    def _places(self, units: Iterable[Located]) -> tuple[Place, ...]:
        """None of them, if one is nothing that can be patched."""
        places = [
            place_of(unit, () if where is None else (where,), self._dictionaries)
            for unit, where in units
        ]
        return tuple(place for place in places if place and all(places))


def check_testable(wanted: object, *, edited: bool, attending: bool) -> None:
    if not isinstance(wanted, bool):
        raise PathsumError(f"test is {str(wanted)[:80]!r}, but it must be True or False.")
    if wanted and edited:
        raise PathsumError(
            "These paths are already those of a patch, so `test=True` has no plain run to patch. "
            'Give `patch` the edit and a row as one site, as in "L9H9, L10H7".'
        )
    if wanted and attending:
        raise PathsumError("`patch` does not measure a head's attention. Leave out `test=True`.")


def with_measured(table: TextTable, rows: Sequence[Row]) -> TextTable:
    """With a second column, if the rows were tested. They are the table's first lines."""
    if not rows or "measured" not in rows[0]:
        return table

    def beside(line: Sequence[Cell], change: Cell) -> list[Cell]:
        return [line[0], change, *line[1:]]

    changes = [row["measured"] for row in rows] + [None] * (len(table.rows) - len(rows))
    return replace(
        table,
        headers=[table.headers[0], "measured change", *table.headers[1:]],
        rows=list(map(beside, table.rows, changes)),
        footer=[beside(line, None) for line in table.footer],
    )
