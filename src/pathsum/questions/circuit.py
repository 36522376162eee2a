"""A circuit of edges or of neurons: what is in it, and how faithful it is."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, dropwhile
from typing import Any, TypedDict

from pathsum.circuits.experiment import Experiment
from pathsum.circuits.search import Circuit, NeuronCircuit, Size, Trial
from pathsum.draw.blocks import Cell, Formatted, Line, TextBlock, TextTable, heading, note
from pathsum.draw.diagram import ALL_READ, LAST, Box, Diagram, Link, TokenLine, drawn_edges
from pathsum.draw.figures import Axis, Chart, Curves, Painting, Series
from pathsum.draw.graph_layout import graph_layout
from pathsum.many.means import interval_of
from pathsum.many.prompts import Prompts
from pathsum.model.units import INPUT, LOGITS, PORT_NAMES, Edge, Unit
from pathsum.questions.about import experts_notes
from pathsum.questions.listing import picture_rows
from pathsum.questions.patch import AboutExperiment
from pathsum.questions.result import INTERVAL, FigureKind, Row, by_size
from pathsum.questions.table_parts import target_cell, target_texts
from pathsum.text import digits, plural, quote, signed

_CIRCUIT_SHOWN, _EDGES_DRAWN = 15, 20
_OTHERS_HOLD = {
    "zero": "zeros",
    "mean": "their means",
    "position_mean": "their means at each position",
    "contrast": "their values on the contrast",
}


class LocatedRow(Row):
    """In one prompt a position is its own number. In many it counts from the end, or is a name."""

    position: int | str
    token: str | None


class CircuitEdgeRow(LocatedRow):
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
    interval: list[float] | None
    kl: float


class HeldOut(TypedDict):
    prompts: int
    faithfulness: float | None
    interval: list[float] | None
    kl: float
    empty_kl: float
    curve: list[SizeTried]  # smaller circuits, and last this one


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
                curve=list(map(_size_tried, [*circuit.smaller, held_out])),
            )
        self.curve = list(map(_size_tried, circuit.curve))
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
                f"On these prompts all edges together make a difference of "
                f"{signed(judged.difference)}, which cannot be told from zero. A share of that means "
                "little, so go by the KL."
            )
        self._names, self._end = experiment.names, located(experiment, experiment.end)["position"]
        if any(len(case.reads) > 1 for case in experiment.cases):
            self._end = ALL_READ.position
        self._list(experiment, circuit)

    def _list(self, experiment: Experiment, circuit: Circuit) -> None:
        senders, receivers = list(experiment.graph.senders), list(experiment.graph.receivers)
        keep, scores = circuit.judged.keep, circuit.scores.total
        self.edges: list[CircuitEdgeRow] = []
        places = circuit.scores.by_edge.abs().argmax(0).tolist()
        for (r, s), score, place in zip(
            keep.nonzero().tolist(), scores[keep].tolist(), places, strict=True
        ):
            edge = Edge(senders[s], receivers[r])
            ends = {"sender": str(edge.sender), "receiver": str(edge.receiver.whole)}
            port = edge.receiver.port or None
            self.edges.append(
                CircuitEdgeRow(edge, score, **ends, kind=port, **located(experiment, place))
            )
        self.edges.sort(key=lambda edge: -abs(edge.value))
        used = {end.whole for edge in self.edges for end in edge._item}
        strengths, effects = scores.norm(dim=0).tolist(), scores.sum(0).tolist()
        places = circuit.scores.by_sender.argmax(0).tolist()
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

    def _blocks(self) -> Iterator[TextBlock]:
        yield from self._preamble()
        heads, mlps = ([row for row in rows if row.in_circuit] for rows in (self.rows, self.mlps))
        yield heading(
            f"A circuit of {plural(len(self.edges), 'edge')}, between {plural(len(heads), 'head')} "
            f"and {plural(len(mlps), 'MLP')}"
        )
        yield Line(
            f"Measured on the real model, with all other edges set to {_OTHERS_HOLD[self.ablation]}:"
        )
        yield self._faithfulness_table()
        lines: list[list[Cell]] = [
            [target_cell(self.total, self.metric), "the whole model (measured)"],
            [target_cell(self.kept, self.metric), "the circuit (measured)"],
            [target_cell(self.empty, self.metric), "no edges (measured)"],
        ]
        yield TextTable(["target", "with"], lines)
        if self.path_share is not None:
            yield Line(
                f"Paths wholly within the circuit carry {self.path_share:z.1%} of the difference "
                "(exact)."
            )
        if len(self.curve) > 1:
            yield heading("The sizes tried, on the prompts that chose the circuit (measured)")
            lines = [
                [t["edges"], Formatted(t["faithfulness"], "z.1%"), Formatted(t["kl"], ".3f")]
                for t in self.curve
            ]
            yield TextTable(["edges", "faithfulness", "KL"], lines)
        label = self._label
        yield heading(f"Its strongest heads ({label})")
        lines, edges = [], [edge._item for edge in self.edges]
        form = digits(*(head.value for head in heads))
        for head in heads[:_CIRCUIT_SHOWN]:
            feeds = [str(receiver) for sender, receiver in edges if sender == head._item][:4]
            lines.append(
                [Formatted(head.value, form), head.effect, head.name, _at(head), " ".join(feeds)]
            )
        yield TextTable(["strength", "effect", "head", "at", "feeds"], lines)
        yield heading(f"Its strongest edges ({label})")
        lines = [[edge.value, edge.name, _at(edge)] for edge in self.edges[:_CIRCUIT_SHOWN]]
        yield TextTable(["effect", "edge", "at"], lines)
        effect = (
            "the sum of all paths that take it" if label == "exact" else "estimated from gradients"
        )
        yield note(
            "Faithfulness is how far the target gets from its value with no edges (0%) to the "
            "whole model's (100%). Over 100% is a miss too. KL is the distance from the whole "
            "model's prediction."
        )
        yield note(
            f"An edge is what one head or MLP reads of another, and its effect is {effect}. A "
            "head's effect is the sum over its outgoing edges, and its strength their norm. The "
            "JSON has them all."
        )
        yield from self._note_lines()

    def _faithfulness_table(self) -> TextTable:
        def line(
            name: str, share: float | None, interval: list[float] | None, *kls: float
        ) -> list[Cell]:
            shown = "undefined" if share is None else Formatted(share, "z.1%")
            spread = [_share_interval(interval)] if many else []
            return [name, shown, *spread, *(Formatted(kl, ".3f") for kl in kls)]

        many = self.prompts > 1
        everything = f"all {self.prompts:,}" if many else "this one"
        lines = [line(everything, self.faithfulness, self.interval, self.kl, self.empty_kl)]
        if held := self.held_out:
            figures = held["faithfulness"], held["interval"], held["kl"], held["empty_kl"]
            lines.insert(0, line(f"{held['prompts']:,} held out", *figures))
        interval = [INTERVAL] if many else []
        return TextTable(["prompts", "faithfulness", *interval, "KL", "KL with no edges"], lines)

    def _measure(self) -> str:
        return "strength: the norm of its edges' scores"

    def _drawn_rows(self) -> Sequence[Row]:
        return by_size([*self.rows, *self.mlps])

    def _figures(self) -> dict[str, FigureKind]:
        own = {"graph": FigureKind(self._graph, "edges"), "faithfulness": FigureKind(self._curve)}
        return own | super()._figures()

    def _curve(self) -> Chart:
        if held := self.held_out:
            return _curve("edges", held["curve"], f"{plural(held['prompts'], 'prompt')} held out")
        return _curve("edges", self.curve, "no prompts held out")

    def _graph(self, edges: int | None = None) -> Chart:
        """Its edges are summed over positions, so each unit stands where most of its effect is."""
        drawn = drawn_edges(self.edges, edges, _EDGES_DRAWN)
        boxes, links = dict[str, Box](), []
        for edge in drawn:
            sender, receiver = (self._box(end.whole, edge) for end in edge._item)
            boxes |= {sender.name: sender, receiver.name: receiver}
            links.append(Link(edge.name, sender.name, receiver.name, edge.kind, edge.value))
        summary = (
            f"Drawn: {len(drawn):,} of the circuit's {plural(len(self.edges), 'edge')}, by their "
            f"scores ({self._label}). Edges are summed over positions, and each node stands where "
            "most of its effect is."
        )
        rows = self._token_lines({box.position for box in boxes.values()})
        return Painting.of(
            graph_layout(
                Diagram(list(boxes.values()), links, rows, summary, PORT_NAMES, "its effect")
            )
        )

    def _box(self, unit: Unit, edge: CircuitEdgeRow) -> Box:
        name = str(unit)
        if unit == INPUT:
            return Box(f"{name}@{edge.position}", edge.position, [unit.depth], None, [name], None)
        if unit == LOGITS:
            return Box(name, self._end, [LAST], None, [name], None)
        row = next(row for row in (*self.rows, *self.mlps) if row._item == unit)
        return Box(name, row.position, [unit.depth], None, [name], row.effect)

    def _token_lines(self, used: set[int | str]) -> list[TokenLine]:
        """Positions are aligned if there are many prompts, whose tokens then differ."""
        lines = picture_rows(self._line, self._words, self._sides, {})
        if self.prompts > 1:
            names = dropwhile(lambda name: name not in used, dict.fromkeys(self._names))
            lines = [TokenLine(name, None) for name in names]
        return [*lines, ALL_READ] if self._end == ALL_READ.position else lines


def located(experiment: Experiment, place: int) -> dict[str, Any]:
    """The details of a LocatedRow, from its number among the experiment's `names`."""
    if experiment.prompts > 1:
        return {"position": experiment.names[place], "token": None}
    case = experiment.cases[0]
    return {"position": case.every_position[place], "token": case.tokens[place]}


def _size_tried(trial: Trial) -> SizeTried:
    kept, kl = (float(values.mean()) for values in trial.kept)
    return SizeTried(
        edges=int(trial.keep.sum()),
        kept=kept,
        faithfulness=trial.faithfulness,
        interval=faithfulness_interval(trial),
        kl=kl,
    )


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

    def _blocks(self) -> Iterator[TextBlock]:
        yield from self._preamble()
        yield heading(f"{len(self):,} of the model's {self.neurons:,} neurons")
        judges = (
            f"{plural(self.held_out, 'prompt')} held out" if self.held_out else "all these prompts"
        )
        whole, empty = target_texts([self.total, self.empty], self.metric)
        yield Line(
            f"Measured on the real model, on {judges}. The target is {whole}, and "
            f"{empty} with all neurons set to {_OTHERS_HOLD[self.ablation]}."
        )
        lines: list[list[Cell]] = []
        for size in self.curve:
            kept = Formatted(size["faithfulness"], "z.1%"), _share_interval(size["interval"])
            lines.append(
                [
                    size["neurons"],
                    *kept,
                    Formatted(size["kl"], ".3f"),
                    Formatted(size["lost"], "z.1%"),
                ]
            )
        headers = ["neurons", "faithfulness", INTERVAL, "KL", "lost without them"]
        yield TextTable(
            headers, lines, [[0, Formatted(0, ".1%"), "", Formatted(self.empty_kl, ".3f")]]
        )
        yield heading("The top neurons: all paths through each, as a mean over the prompts (exact)")
        lines = [[row.value, row.name, _at(row)] for row in self.rows[:_CIRCUIT_SHOWN]]
        yield TextTable(["value", "neuron", "mostly at"], lines)
        yield note(
            "Faithfulness is the share of the gap between those two targets that comes back when "
            "only these neurons keep their own values. Over 100% is a miss too. Lost without them "
            "is the share that goes when only they are replaced. Heads are left alone. The "
            "ranking may favour neurons that help the target over those that work against it. The "
            "JSON has every neuron."
        )
        yield from self._note_lines()

    def _measure(self) -> str:
        return self._averaged("part of the difference")

    def _figures(self) -> dict[str, FigureKind]:
        return {"faithfulness": FigureKind(self._curve), **super()._figures()}

    def _curve(self) -> Chart:
        judges = plural(self.held_out, "prompt") if self.held_out else "no prompts"
        return _curve("neurons", self.curve, f"{judges} held out")


def _curve(kept: str, sizes: Sequence[Mapping[str, Any]], label: str) -> Chart:
    shares = [math.nan if size["faithfulness"] is None else size["faithfulness"] for size in sizes]
    intervals = [size["interval"] for size in sizes]
    return Curves(
        series=[Series(label, shares, intervals)],
        along=Axis(f"{kept} kept", [f"{size[kept]:,}" for size in sizes]),
        measure="faithfulness (measured)",
        reference=("the whole model", 1.0),
        remark=f"The band is the {INTERVAL}." if any(intervals) else "",
    )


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


def _share_interval(interval: list[float] | None) -> str:
    return "" if interval is None else f"{interval[0]:z.1%} to {interval[1]:z.1%}"


def _at(row: LocatedRow) -> str:
    return str(row.position) if row.token is None else f"{row.position}:{quote(row.token)}"
