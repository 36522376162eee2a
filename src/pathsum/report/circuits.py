"""A circuit as rows: its heads, its edges, and how faithful it is."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from jaxtyping import Bool, Float
from torch import Tensor

from pathsum.circuits.graph import Graph
from pathsum.report.blocks import Block, Cell, Figure, Line, Table, heading, note
from pathsum.report.patches import WITH
from pathsum.report.result import Result, Row
from pathsum.report.runs import many_opening, skipped_lines
from pathsum.report.subject import notes_of
from pathsum.text import plural, quote

_SHOWN = 15


@dataclass(frozen=True)
class Scored:
    """Mean scores, with positions counted back from the end of each prompt."""

    graph: Graph
    by_position: Float[Tensor, "back receiver sender"]
    keep: Bool[Tensor, "receiver sender"]


def circuit_result(facts: dict[str, Any], scored: Scored) -> Result:
    graph, by_position, keep = scored.graph, scored.by_position, scored.keep
    scores, senders, receivers = by_position.sum(0), list(graph.senders), list(graph.receivers)
    tokens = facts["tokens"]

    def located(back: int) -> dict[str, Any]:
        """In one prompt a position is its own number, and in many it counts from the end."""
        if facts["prompts"] > 1:
            return {"position": -1 - back, "token": None}
        return {"position": len(tokens) - 1 - back, "token": tokens[-1 - back]}

    edges = []
    backs = by_position[:, keep].abs().argmax(0).tolist()
    for (r, s), score, back in zip(
        keep.nonzero().tolist(), scores[keep].tolist(), backs, strict=True
    ):
        sender, (unit, kind) = str(senders[s]), receivers[r]
        ends = {"sender": sender, "receiver": str(unit), "kind": kind or None}
        edges.append(Row(f"{sender} -> {receivers[r]}", score, **ends, **located(back)))
    edges.sort(key=lambda edge: -abs(edge.value))
    used = {end for edge in edges for end in (edge.sender, edge.receiver)}
    strengths, places = scores.norm(dim=0).tolist(), by_position.norm(dim=1).argmax(0).tolist()
    nodes = [
        Row(
            str(unit),
            strengths[s],
            effect=float(scores[:, s].sum()),
            in_circuit=str(unit) in used,
            **located(places[s]),
        )
        for unit, s in sorted(graph.senders.items(), key=lambda item: -strengths[item[1]])
    ]
    heads = [node for node in nodes if node.name.startswith("L")]
    mlps = [node for node in nodes if node.name.startswith("M")]
    return Result(heads, facts | {"mlps": mlps, "edges": edges}, _show)


def _show(result: Result) -> Iterator[Block]:
    yield from many_opening(result)
    heads, mlps = ([row for row in rows if row.in_circuit] for rows in (result.rows, result.mlps))
    sizes = (
        plural(len(result.edges), "edge"),
        plural(len(heads), "head"),
        plural(len(mlps), "MLP"),
    )
    yield heading("A circuit of {}, between {} and {}".format(*sizes))
    faithfulness = "undefined" if result.faithfulness is None else f"{result.faithfulness:.1%}"
    yield Line(
        f"Its faithfulness is {faithfulness} (measured), with other edges at {WITH[result.ablation]}."
    )
    values: list[list[Cell]] = [
        [result.total, "the whole model (measured)"],
        [result.kept, "the circuit (measured)"],
        [result.empty, "no edges (measured)"],
        [result.path_sum, "the sum of the circuit's own paths, with the constant (exact)"],
    ]
    yield Table(["target", "with"], values)
    yield heading("Its strongest heads (estimated)")
    lines: list[list[Cell]] = []
    for head in heads[:_SHOWN]:
        feeds = [
            edge.name.partition(" -> ")[2] for edge in result.edges if edge.sender == head.name
        ]
        lines.append(
            [Figure(head.value, ".3f"), head.effect, head.name, _where(head), " ".join(feeds[:4])]
        )
    yield Table(["strength", "effect", "head", "at", "feeds"], lines)
    yield heading("Its strongest edges (estimated)")
    edges: list[list[Cell]] = [
        [edge.value, edge.name, _where(edge)] for edge in result.edges[:_SHOWN]
    ]
    yield Table(["effect", "edge", "at"], edges)
    yield note(
        "Effects pass through softmaxes, so they are estimates. A head's strength is the root sum of "
        "squares of its outgoing edges, and its effect is their sum. --json has every head and edge."
    )
    yield from skipped_lines(result)
    yield from notes_of(result)


def _where(row: Row) -> str:
    return str(row.position) if row.token is None else f"{row.position}:{quote(row.token)}"
