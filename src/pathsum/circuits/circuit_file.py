"""Circuits in the JSON of MIB and EAP-IG."""

import json
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from pathsum.circuits.graph import Graph
from pathsum.errors import PathsumError
from pathsum.files import replacing
from pathsum.linearised.units import Unit
from pathsum.model.config import read_json
from pathsum.model.transformer import Transformer

FORMAT = 1


def write_circuit(
    path: Path,
    weights: Transformer,
    graph: Graph,
    keep: Bool[Tensor, "receiver sender"],
    scores: Float[Tensor, "receiver sender"],
) -> None:
    names, kept, values = _edge_names(graph), keep.tolist(), scores.tolist()
    edges = {n: {"score": values[r][s], "in_graph": kept[r][s]} for n, (r, s) in names.items()}
    used = {end for name, edge in edges.items() if edge["in_graph"] for end in _ends(name)}
    nodes = {name: {"in_graph": name in used} for name in (*map(_node, graph.senders), "logits")}
    circuit = {"pathsum_format": FORMAT, "cfg": _shape(weights), "nodes": nodes, "edges": edges}
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(circuit), "utf-8")


def read_circuit(path: Path, weights: Transformer, graph: Graph) -> Bool[Tensor, "receiver sender"]:
    """An edge that is not listed is out, and so is one whose node is marked out."""
    circuit = read_json(path, "Give a circuit's JSON, such as `circuit` writes.")
    names = _edge_names(graph)
    shape, nodes, edges = (circuit.get(key, {}) for key in ("cfg", "nodes", "edges"))
    if circuit.get("pathsum_format", FORMAT) != FORMAT:
        raise PathsumError(f"{path} was written by a later pathsum. Upgrade to read it.")
    if not ("edges" in circuit and isinstance(shape, dict) and _marked(nodes) and _marked(edges)):
        raise PathsumError(
            f'{path} is not a circuit. It needs "edges", each like "a5.h5->a8.h6<v>": '
            '{"in_graph": true}.'
        )
    for key, value in _shape(weights).items():
        if shape.get(key, value) != value:
            raise PathsumError(
                f"{path} is for a model with {key} {shape[key]}, but this one has {value}."
            )
    out = {name for name, node in nodes.items() if not node["in_graph"]} - {"logits"}
    keep = torch.zeros_like(graph.edges)
    for name, edge in edges.items():
        if name not in names:
            raise PathsumError(f"{path} has the edge {name[:80]}, which this model does not have.")
        if edge["in_graph"] and out.isdisjoint(_ends(name)):
            keep[names[name]] = True
    return keep


def _marked(entries: object) -> bool:
    return isinstance(entries, dict) and all(
        isinstance(entry, dict) and entry.get("in_graph") in (True, False)
        for entry in entries.values()
    )


def _shape(weights: Transformer) -> dict[str, Any]:
    return {
        "n_layers": len(weights.blocks),
        "n_heads": max((block.attention.heads for block in weights.blocks), default=0),
        "parallel_attn_mlp": any(block.parallel for block in weights.blocks),
        "d_model": weights.width,
    }


def _edge_names(graph: Graph) -> dict[str, tuple[int, int]]:
    senders, receivers = list(map(_node, graph.senders)), list(map(_node, graph.receivers))
    return {f"{senders[s]}->{receivers[r]}": (r, s) for r, s in graph.edges.nonzero().tolist()}


def _ends(edge: str) -> list[str]:
    return edge.partition("<")[0].split("->")


def _node(unit: Unit) -> str:
    names = {"head": f"a{unit.layer}.h{unit.head}", "mlp": f"m{unit.layer}"}
    return names.get(unit.kind, unit.kind) + (f"<{unit.port.lower()}>" if unit.port else "")
