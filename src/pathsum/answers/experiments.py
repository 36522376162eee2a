"""Patches and circuits: means over prompts on the real model."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypedDict

from pathsum.answers.about import AboutModel
from pathsum.answers.means import First, skips_of
from pathsum.answers.result import AnyRow, Row
from pathsum.circuits.experiment import Circuit, Experiment
from pathsum.circuits.sites import Site
from pathsum.datasets.means import Mean
from pathsum.datasets.prompts import Prompts
from pathsum.linearised.units import Edge, Unit


class AboutExperiment(AboutModel[AnyRow]):
    """`read` has the notes on the prompts, and the rows that were skipped."""

    def __init__(
        self, experiment: Experiment, read: Prompts, total: float, rows: Iterable[AnyRow]
    ) -> None:
        super().__init__(experiment.model, rows, read.notes)
        case, labels = experiment.cases[0], experiment.model.vocabulary.labels
        self.tokens = list(case.tokens)
        self.prompts = len({case.line for case in experiment.cases})
        target, versus = labels(experiment.first_target), labels(case.versus)
        self.first = First(
            line=case.line, prompt="".join(case.tokens), target=target, versus=versus
        )
        self.skipped = skips_of(read.skipped)
        self.ablation = experiment.ablation
        self.total = total


class SiteName(NamedTuple):
    """A site as it was written."""

    text: str
    unit: Unit | None

    def __str__(self) -> str:
        return self.text


class PatchRow(Row):
    """Its value is the measured change. `direct` and `frozen` are changes too."""

    after: float
    frozen: float
    direct: float | None
    interval: list[float] | None


class Patches(AboutExperiment[PatchRow]):
    def __init__(
        self, experiment: Experiment, read: Prompts, sites: Sequence[Site], *, ranked: bool
    ) -> None:
        total, changes = experiment.patch(sites)
        rows = []
        for site, (direct, frozen, measured) in zip(sites, changes, strict=True):
            mean = Mean(len(measured), float(measured.sum()), float(measured.square().sum()))
            value, interval = mean.over(mean.count)
            straight = None if math.isnan(direct[0]) else float(direct.mean())
            others = {"frozen": float(frozen.mean()), "direct": straight, "interval": interval}
            name = SiteName(site.name, site.only_unit)
            rows.append(PatchRow(name, value, after=total + value, **others))
        if ranked:
            rows.sort(key=lambda row: -abs(row.value))
        super().__init__(experiment, read, total, rows)
        self._ranked = ranked


class LocatedRow(Row):
    """In one prompt a position is its own number, and in many it counts from the end."""

    position: int
    token: str | None


class EdgeRow(LocatedRow):
    sender: str
    receiver: str
    kind: str | None
    _item: Edge


class SenderRow(LocatedRow):
    effect: float
    in_circuit: bool
    _item: Unit


class TrialFacts(TypedDict):
    edges: int
    kept: float
    faithfulness: float | None


class FoundCircuit(AboutExperiment[SenderRow]):
    def __init__(self, experiment: Experiment, read: Prompts, circuit: Circuit) -> None:
        super().__init__(experiment, read, circuit.total, ())
        self.curve = [
            TrialFacts(edges=edges, kept=kept, faithfulness=share)
            for edges, kept, share in circuit.curve
        ]
        _, self.kept, self.faithfulness = circuit.curve[-1]
        self.empty = circuit.empty
        self.path_sum = circuit.path_sum
        senders, receivers = list(experiment.graph.senders), list(experiment.graph.receivers)
        keep, scores = circuit.keep, circuit.scores.sum(0)
        self.edges: list[EdgeRow] = []
        backs = circuit.scores[:, keep].abs().argmax(0).tolist()
        for (r, s), score, back in zip(
            keep.nonzero().tolist(), scores[keep].tolist(), backs, strict=True
        ):
            edge = Edge(senders[s], receivers[r])
            ends = {"sender": str(edge.sender), "receiver": str(edge.receiver.whole)}
            port = edge.receiver.port or None
            self.edges.append(EdgeRow(edge, score, **ends, kind=port, **self._located(back)))
        self.edges.sort(key=lambda edge: -abs(edge.value))
        used = {end.whole for edge in self.edges for end in edge._item}
        strengths, effects = scores.norm(dim=0).tolist(), scores.sum(0).tolist()
        backs = circuit.scores.norm(dim=1).argmax(0).tolist()
        nodes = [
            SenderRow(unit, strength, effect=effect, in_circuit=unit in used, **self._located(back))
            for unit, strength, effect, back in zip(senders, strengths, effects, backs, strict=True)
        ]
        nodes.sort(key=lambda node: -node.value)
        self.rows = tuple(node for node in nodes if node._item.kind == "head")
        self.mlps = [node for node in nodes if node._item.kind == "mlp"]

    def _located(self, back: int) -> dict[str, object]:
        if self.prompts > 1:
            return {"position": -1 - back, "token": None}
        return {"position": len(self.tokens) - 1 - back, "token": self.tokens[-1 - back]}
