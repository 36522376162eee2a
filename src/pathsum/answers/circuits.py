"""A circuit: its heads, its edges, and how faithful it is."""

from typing import Any, TypedDict

from pathsum.answers.experiments import AboutExperiment
from pathsum.answers.result import Row
from pathsum.circuits.experiment import Experiment
from pathsum.circuits.search import Circuit, Trial
from pathsum.datasets.means import interval_of
from pathsum.datasets.prompts import Prompts
from pathsum.linearised.units import Edge, Unit


class LocatedRow(Row):
    """In one prompt a position is its own number. In many it counts from the end, or is a name."""

    position: int | str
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


class SizeTried(TypedDict):
    edges: int
    kept: float
    faithfulness: float | None
    kl: float


class HeldOut(TypedDict):
    prompts: int
    faithfulness: float | None
    interval: list[float] | None
    kl: float
    empty_kl: float


class FoundCircuit(AboutExperiment[SenderRow]):
    def __init__(self, experiment: Experiment, read: Prompts, circuit: Circuit) -> None:
        judged, held_out = circuit.judged, circuit.held_out
        super().__init__(experiment, read, judged.totals, ())
        self.kept = float(judged.kept.targets.mean())
        self.empty = float(judged.empty.targets.mean())
        self.faithfulness = judged.faithfulness
        self.interval = faithfulness_interval(judged)
        self.kl = float(judged.kept.divergences.mean())
        self.empty_kl = float(judged.empty.divergences.mean())
        self.held_out = None
        if held_out:
            self.held_out = HeldOut(
                prompts=len(set(held_out.contents)),
                faithfulness=held_out.faithfulness,
                interval=faithfulness_interval(held_out),
                kl=float(held_out.kept.divergences.mean()),
                empty_kl=float(held_out.empty.divergences.mean()),
            )
        self.curve = list(map(_size_tried, circuit.curve))
        self.path_sum = experiment.frozen_sum(judged.keep)
        self.path_share = None
        self._label = "exact" if experiment.exact else "estimated"
        if experiment.exact and self.faithfulness is not None:
            self.path_share = experiment.contrast_share(judged.keep)
        if circuit.stopped_short:
            self.notes.append(
                f"No circuit of up to {self.curve[-1]['edges']:,} edges came near enough to "
                "the whole model, so this is the nearest. `edges=` or `faithfulness=` goes further."
            )
        spread = interval_of(judged.totals - judged.empty.targets, judged.contents)
        if self.faithfulness is not None and spread and spread[0] < 0 < spread[1]:
            self.notes.append(
                f"On these prompts all edges together make a difference of {judged.difference:+.3f}, "
                "which cannot be told from zero. A share of that means little, so go by the KL."
            )
        self._names, self._end = experiment.names, located(experiment, experiment.end)["position"]
        self._list(experiment, circuit)

    def _list(self, experiment: Experiment, circuit: Circuit) -> None:
        senders, receivers = list(experiment.graph.senders), list(experiment.graph.receivers)
        keep, scores = circuit.judged.keep, circuit.scores.sum(0)
        self.edges: list[EdgeRow] = []
        places = circuit.scores[:, keep].abs().argmax(0).tolist()
        for (r, s), score, place in zip(
            keep.nonzero().tolist(), scores[keep].tolist(), places, strict=True
        ):
            edge = Edge(senders[s], receivers[r])
            ends = {"sender": str(edge.sender), "receiver": str(edge.receiver.whole)}
            port = edge.receiver.port or None
            self.edges.append(EdgeRow(edge, score, **ends, kind=port, **located(experiment, place)))
        self.edges.sort(key=lambda edge: -abs(edge.value))
        used = {end.whole for edge in self.edges for end in edge._item}
        strengths, effects = scores.norm(dim=0).tolist(), scores.sum(0).tolist()
        places = circuit.scores.norm(dim=1).argmax(0).tolist()
        nodes = [
            SenderRow(
                unit, strength, effect=effect, in_circuit=unit in used, **located(experiment, place)
            )
            for unit, strength, effect, place in zip(
                senders, strengths, effects, places, strict=True
            )
        ]
        nodes.sort(key=lambda node: -node.value)
        self.rows = tuple(node for node in nodes if node._item.kind == "head")
        self.mlps = [node for node in nodes if node._item.kind == "mlp"]


def located(experiment: Experiment, place: int) -> dict[str, Any]:
    """The details of a LocatedRow, from its number among the experiment's `names`."""
    if experiment.prompts > 1:
        return {"position": experiment.names[place], "token": None}
    return {"position": place, "token": experiment.cases[0].tokens[place]}


def _size_tried(trial: Trial) -> SizeTried:
    kept, kl = (float(values.mean()) for values in trial.kept)
    return SizeTried(edges=int(trial.keep.sum()), kept=kept, faithfulness=trial.faithfulness, kl=kl)


def faithfulness_interval(trial: Trial) -> list[float] | None:
    """Faithfulness is a ratio of two means. To first order, each prompt moves it by its residual."""
    if trial.faithfulness is None:
        return None
    recovered, whole = (each - trial.empty.targets for each in (trial.kept.targets, trial.totals))
    residuals = (recovered - trial.faithfulness * whole) / trial.difference
    return interval_of(trial.faithfulness + residuals, trial.contents)
