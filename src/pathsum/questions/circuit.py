"""A circuit: its heads, its edges, and how faithful it is."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, TypedDict

from pathsum.circuits.experiment import Experiment
from pathsum.circuits.search import Circuit, NeuronCircuit, Size, Trial
from pathsum.draw.blocks import Block, Cell, Figure, Line, Table, heading, note
from pathsum.many.means import interval_of
from pathsum.many.prompts import Prompts
from pathsum.model.units import Edge, Unit
from pathsum.questions.about import INTERVAL, blocks_of, experts_notes, notes_of, skipped_lines
from pathsum.questions.patch import _CIRCUIT_SHOWN, AboutExperiment, _opening
from pathsum.questions.result import Row
from pathsum.text import plural, quote

_OTHERS_HOLD = {"zero": "zeros", "mean": "their means", "contrast": "their values on the contrast"}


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


class NeuronRow(LocatedRow):
    """Its value is the mean of all paths through it. Its position is where most of that is."""

    layer: int
    number: int


class SizeMeasured(TypedDict):
    """With only these neurons kept, and then with only these removed."""

    neurons: int
    kept: float
    faithfulness: float | None
    interval: list[float] | None
    kl: float
    removed: float
    lost: float | None


class FoundNeurons(AboutExperiment[NeuronRow]):
    """Everything measured is on the prompts that were held out, or on all if `held_out` is 0."""

    def __init__(self, experiment: Experiment, read: Prompts, circuit: NeuronCircuit) -> None:
        judges, whole = circuit.judges, circuit.sizes[-1].kept
        super().__init__(judges, read, whole.totals, ())
        self.notes += experts_notes(experiment.model)
        self.prompts = experiment.prompts
        self.held_out = 0 if judges is experiment else len(set(judges.contents))
        self.empty = float(whole.empty.targets.mean())
        self.empty_kl = float(whole.empty.divergences.mean())
        self.curve = list(map(_measured, circuit.sizes))
        self.faithfulness = whole.faithfulness
        counts = experiment.model.weights.neuron_counts()
        self.neurons = sum(counts.values())
        # The scores have every layer's neurons, end to end.
        layers, starts = list(counts), list(accumulate(counts.values(), initial=0))
        scores = circuit.scores[:, circuit.ranked]
        values, places = scores.sum(0).tolist(), scores.abs().argmax(0).tolist()
        rows = []
        for index, value, place in zip(circuit.ranked.tolist(), values, places, strict=True):
            block = bisect_right(starts, index) - 1
            layer, number = layers[block], index - starts[block]
            unit = Unit("neuron", layer, number)
            rows.append(
                NeuronRow(unit, value, layer=layer, number=number, **located(experiment, place))
            )
        self.rows = tuple(rows)


def _measured(size: Size) -> SizeMeasured:
    kept, left = size.kept, size.removed.faithfulness
    return SizeMeasured(
        neurons=int(kept.keep.sum()),
        kept=float(kept.kept.targets.mean()),
        faithfulness=kept.faithfulness,
        interval=faithfulness_interval(kept),
        kl=float(kept.kept.divergences.mean()),
        removed=float(size.removed.kept.targets.mean()),
        lost=None if left is None else 1 - left,
    )


@blocks_of.register
def _circuit(result: FoundCircuit) -> Iterator[Block]:
    yield from _opening(result)
    heads, mlps = ([row for row in rows if row.in_circuit] for rows in (result.rows, result.mlps))
    yield heading(
        f"A circuit of {plural(len(result.edges), 'edge')}, between {plural(len(heads), 'head')} "
        f"and {plural(len(mlps), 'MLP')}"
    )
    yield Line(
        f"Measured on the real model, with all other edges set to {_OTHERS_HOLD[result.ablation]}:"
    )
    yield _faithfulness(result)
    lines: list[list[Cell]] = [
        [result.total, "the whole model (measured)"],
        [result.kept, "the circuit (measured)"],
        [result.empty, "no edges (measured)"],
    ]
    yield Table(["target", "with"], lines)
    if result.path_share is not None:
        yield Line(
            f"Paths wholly within the circuit carry {result.path_share:z.1%} of the difference (exact)."
        )
    if len(result.curve) > 1:
        yield heading("The sizes tried, on the prompts that chose the circuit (measured)")
        lines = [
            [t["edges"], Figure(t["faithfulness"], "z.1%"), Figure(t["kl"], ".3f")]
            for t in result.curve
        ]
        yield Table(["edges", "faithfulness", "KL"], lines)
    label = result._label
    yield heading(f"Its strongest heads ({label})")
    lines, edges = [], [edge._item for edge in result.edges]
    for head in heads[:_CIRCUIT_SHOWN]:
        feeds = [str(receiver) for sender, receiver in edges if sender == head._item][:4]
        lines.append(
            [Figure(head.value, ".3f"), head.effect, head.name, _at(head), " ".join(feeds)]
        )
    yield Table(["strength", "effect", "head", "at", "feeds"], lines)
    yield heading(f"Its strongest edges ({label})")
    lines = [[edge.value, edge.name, _at(edge)] for edge in result.edges[:_CIRCUIT_SHOWN]]
    yield Table(["effect", "edge", "at"], lines)
    effect = "the sum of all paths that take it" if label == "exact" else "estimated from gradients"
    yield note(
        "Faithfulness is how far the target gets from its value with no edges (0%) to the whole "
        "model's (100%). Over 100% is a miss too. KL is the distance from the whole model's prediction."
    )
    yield note(
        f"An edge is what one head or MLP reads of another, and its effect is {effect}. A head's effect "
        "is the sum over its outgoing edges, and its strength their norm. The JSON has them all."
    )
    yield from skipped_lines(result.skipped)
    yield from notes_of(result)


@blocks_of.register
def _neurons(result: FoundNeurons) -> Iterator[Block]:
    yield from _opening(result)
    yield heading(f"{len(result):,} of the model's {result.neurons:,} neurons")
    judges = (
        f"{plural(result.held_out, 'prompt')} held out" if result.held_out else "the same prompts"
    )
    yield Line(
        f"Measured on the real model, on {judges}. The target is {result.total:+.3f}, and "
        f"{result.empty:+.3f} with all neurons set to {_OTHERS_HOLD[result.ablation]}."
    )
    lines: list[list[Cell]] = []
    for size in result.curve:
        kept = Figure(size["faithfulness"], "z.1%"), _share_interval(size["interval"])
        lines.append(
            [size["neurons"], *kept, Figure(size["kl"], ".3f"), Figure(size["lost"], "z.1%")]
        )
    headers = ["neurons", "faithfulness", INTERVAL, "KL", "lost without them"]
    yield Table(headers, lines, [[0, Figure(0, ".1%"), "", Figure(result.empty_kl, ".3f")]])
    yield heading("The top neurons: all paths through each, as a mean over the prompts (exact)")
    lines = [[row.value, row.name, _at(row)] for row in result.rows[:_CIRCUIT_SHOWN]]
    yield Table(["value", "neuron", "mostly at"], lines)
    yield note(
        "Faithfulness is the share of the gap between those two targets that comes back when only these "
        "neurons keep their own values. Over 100% is a miss too. Lost without them is the share that "
        "goes when only they are replaced. Heads are left alone. The ranking may favour neurons that "
        "help the target over those that work against it. The JSON has every neuron."
    )
    yield from skipped_lines(result.skipped)
    yield from notes_of(result)


def _share_interval(interval: list[float] | None) -> str:
    return "" if interval is None else f"{interval[0]:z.1%} to {interval[1]:z.1%}"


def _faithfulness(result: FoundCircuit) -> Table:
    def line(
        name: str, share: float | None, interval: list[float] | None, *kls: float
    ) -> list[Cell]:
        shown = "undefined" if share is None else Figure(share, "z.1%")
        spread = [_share_interval(interval)] if many else []
        return [name, shown, *spread, *(Figure(kl, ".3f") for kl in kls)]

    many = result.prompts > 1
    everything = f"all {result.prompts:,}" if many else "this one"
    lines = [line(everything, result.faithfulness, result.interval, result.kl, result.empty_kl)]
    if held := result.held_out:
        figures = held["faithfulness"], held["interval"], held["kl"], held["empty_kl"]
        lines.insert(0, line(f"{held['prompts']:,} held out", *figures))
    interval = [INTERVAL] if many else []
    return Table(["prompts", "faithfulness", *interval, "KL", "KL with no edges"], lines)


def _at(row: LocatedRow) -> str:
    return str(row.position) if row.token is None else f"{row.position}:{quote(row.token)}"
