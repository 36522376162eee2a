"""Circuits in the JSON of MIB and EAP-IG.

EAP-IG goes by the edges. Before it measures a circuit it works out the nodes from them, and drops
any edge that is on no route from the input to the logits.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxtyping import Bool, Float
from torch import Tensor

from pathsum.edits.graph import Graph
from pathsum.edits.sites import site_of
from pathsum.errors import PathsumError
from pathsum.files import protect, replacing
from pathsum.model.config import read_json
from pathsum.model.transformer import Transformer
from pathsum.model.units import INPUT, LOGITS, Unit
from pathsum.text import plural

FORMAT = 1

Entries = dict[str, dict[str, Any]]


def write_circuit(
    path: Path,
    weights: Transformer,
    graph: Graph,
    keep: Bool[Tensor, "receiver sender"],
    scores: Float[Tensor, "receiver sender"],
) -> None:
    kept, values = keep.tolist(), scores.tolist()
    edges = {
        name: {"score": values[receiver][sender], "in_graph": kept[receiver][sender]}
        for name, (receiver, sender) in _edge_names(graph).items()
    }
    used = {end for name, edge in edges.items() if edge["in_graph"] for end in _ends(name)}
    nodes = {name: {"in_graph": name in used} for name in (*map(_node, graph.senders), "logits")}
    circuit = {"pathsum_format": FORMAT, "cfg": _shape(weights), "nodes": nodes, "edges": edges}
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(circuit), "utf-8")


def read_circuit(
    path: Path,
    weights: Transformer,
    graph: Graph,
    notes: list[str] | None = None,
    *,
    size: int | None = None,
    signed: bool = False,
    against_contrast: bool = True,
) -> Bool[Tensor, "receiver sender"]:
    """The edges marked in, or with a `size`, that many by their scores. Any notes are added."""
    circuit = read_json(
        path, "Give a circuit's JSON, such as `circuit` and EAP-IG's to_json write."
    )
    names, notes = _edge_names(graph), [] if notes is None else notes
    nodes, edges = _entries(path, circuit, weights)
    for name in edges:
        if name not in names:
            raise PathsumError(f"{path} has the edge {name[:80]}, which this model does not have.")
    ours = "pathsum_format" in circuit
    if not ours:  # A notebook may well write its own circuit, measure it, and write it again.
        protect(path)
    if size is None:
        kept = _marked_edges(path, nodes, edges, notes, ours=ours)
    else:
        kept = _strongest_edges(path, edges, size, signed=signed)
        scores = "highest signed scores" if signed else "largest absolute scores"
        notes.append(f"These are the {size:,} edges of {path.name} with the {scores}.")
    kept = _with_whole_senders(path, kept, _neuron_masks(circuit, nodes), notes)
    # Against a contrast, an edge that is cut off carries the same whether it is in or out.
    if not ours and not against_contrast and len(joined := _connected(kept)) < len(kept):
        notes.append(
            f"As in EAP-IG, {plural(len(kept) - len(joined), 'edge')} on no route from the input to "
            "the logits did not count."
        )
        kept = joined
    return graph.mask([names[name] for name in kept])


def _entries(path: Path, circuit: dict[str, Any], weights: Transformer) -> tuple[Entries, Entries]:
    """The nodes and the edges, once they are known to be a circuit of this model."""
    shape, nodes, edges = (circuit.get(key, {}) for key in ("cfg", "nodes", "edges"))
    if circuit.get("pathsum_format", FORMAT) != FORMAT:
        raise PathsumError(f"{path} was written by a later pathsum. Upgrade to read it.")
    if not ("edges" in circuit and isinstance(shape, dict) and _well_formed(edges)):
        raise PathsumError(
            f'{path} is not a circuit. It needs "edges", each like "a5.h5->a8.h6<v>": '
            '{"in_graph": true}.'
        )
    if isinstance(nodes, dict):  # In 2024, EAP-IG wrote each node as a boolean.
        nodes = {
            name: {"in_graph": node} if isinstance(node, bool) else node
            for name, node in nodes.items()
        }
    if not _well_formed(nodes):
        raise PathsumError(
            f'{path} has "nodes" that cannot be read. Write each like "a5.h5": {{"in_graph": true}}, '
            "or leave them out."
        )
    for key, value in _shape(weights).items():
        if shape.get(key, value) != value:
            raise PathsumError(
                f"{path} is for a model with {key} {str(shape[key])[:80]}, but this one has {value}."
            )
    return nodes, edges


def _well_formed(entries: object) -> bool:
    return isinstance(entries, dict) and all(
        isinstance(entry, dict)
        and not entry.keys().isdisjoint(["in_graph", "score"])
        and entry.get("in_graph", False) in (True, False)
        for entry in entries.values()
    )


def _marked_edges(
    path: Path, nodes: Entries, edges: Entries, notes: list[str], *, ours: bool
) -> list[str]:
    kept = [name for name, edge in edges.items() if edge.get("in_graph")]
    marked = {name for name, node in nodes.items() if node.get("in_graph")} - {"input", "logits"}
    if not kept and _scores(edges):
        raise PathsumError(
            f"{path} has scores, and no edge marked in. Give `circuit` this file with `edges=`, for "
            "that many of its strongest."
        )
    if not kept and (marked or _scores(nodes)):
        raise PathsumError(
            f"{path} marks or scores only nodes, and no edge. Write out the heads and MLPs to keep, "
            'as in "L9H9, M0".'
        )
    if not kept:
        notes.append(f"{path.name} marks no edge in, so the circuit is empty.")
    out = {name for name, node in nodes.items() if not node.get("in_graph", True)} - {"logits"}
    within = [name for name in kept if out.isdisjoint(_ends(name))]
    if len(within) == len(kept):
        return kept
    count = plural(len(kept) - len(within), "edge")
    if ours and marked:  # In our format, marking one node out has always taken out its edges.
        notes.append(f"{path.name} marks nodes out, which takes out {count} marked in.")
        return within
    notes.append(
        f"{path.name} has {count} marked in at nodes that are not. As in EAP-IG, edges decide."
    )
    return kept


def _scores(entries: Entries) -> dict[str, float]:
    """EAP-IG leaves zero or NaN where it has no score."""
    scores = {name: entry.get("score") for name, entry in entries.items()}
    return {
        name: score
        for name, score in scores.items()
        if isinstance(score, int | float) and abs(score) > 0
    }


def _strongest_edges(path: Path, edges: Entries, size: int, *, signed: bool) -> list[str]:
    scores = _scores(edges)
    if size > len(scores):
        raise PathsumError(
            f"{path} has scores for {plural(len(scores), 'edge')}, and {size:,} were asked for. Ask "
            "for fewer, or leave out `edges=` for those that it marks in."
        )
    return sorted(scores, key=lambda name: -(scores[name] if signed else abs(scores[name])))[:size]


def _neuron_masks(circuit: dict[str, Any], nodes: Entries) -> dict[str, Any]:
    """Which entries of its output each node sends. Older files hold these beside the nodes."""
    beside = circuit["neurons"] if isinstance(circuit.get("neurons"), dict) else {}
    masks = beside | {name: node["neurons"] for name, node in nodes.items() if "neurons" in node}
    return {name: mask for name, mask in masks.items() if mask is not None}


def _with_whole_senders(
    path: Path, kept: list[str], masks: dict[str, Any], notes: list[str]
) -> list[str]:
    silent = set()
    for sender in sorted({_ends(name)[0] for name in kept} & masks.keys()):
        mask = masks[sender]
        if not isinstance(mask, list) or any(mask) != all(mask):
            raise PathsumError(
                f'{path} keeps only some "neurons" of {sender}, but here an edge is in or out as a '
                'whole. Take "neurons" out of the file to measure its whole edges.'
            )
        if not any(mask):
            silent.add(sender)
    if silent:
        notes.append(
            f'{path.name} keeps no "neurons" of {plural(len(silent), "node")}, such as {min(silent)}, '
            "so the edges from them are out."
        )
    return [name for name in kept if _ends(name)[0] not in silent]


def _connected(edges: list[str]) -> list[str]:
    """The edges that are on some route from the input to the logits."""
    while True:
        ends = {edge: _ends(edge) for edge in edges}
        sending = {"logits", *(sender for sender, _ in ends.values())}
        receiving = {"input", *(receiver for _, receiver in ends.values())}
        left = [
            edge
            for edge, (sender, receiver) in ends.items()
            if sender in receiving and receiver in sending
        ]
        if len(left) == len(edges):
            return edges
        edges = left


def _shape(weights: Transformer) -> dict[str, Any]:
    return {
        "n_layers": len(weights.blocks),
        "n_heads": max((block.mixer.heads for block in weights.blocks), default=0),
        "parallel_attn_mlp": any(block.parallel for block in weights.blocks),
        "d_model": weights.width,
    }


def _edge_names(graph: Graph) -> dict[str, tuple[int, int]]:
    senders, receivers = list(map(_node, graph.senders)), list(map(_node, graph.receivers))
    return {f"{senders[s]}->{receivers[r]}": (r, s) for r, s in graph.edges.nonzero().tolist()}


def _ends(edge: str) -> list[str]:
    return edge.partition("<")[0].split("->")


def _node(unit: Unit) -> str:
    names = {"head": f"a{unit.layer}.h{unit.number}", "mlp": f"m{unit.layer}"}
    return names.get(unit.kind, unit.kind) + (f"<{unit.port.lower()}>" if unit.port else "")


def written_circuit(
    texts: Sequence[str], graph: Graph, weights: Transformer
) -> tuple[Bool[Tensor, "receiver sender"], list[str]]:
    """The edges that are named, and all those among the units that are named. Then any note."""
    sites = [site_of(text, graph, weights) for text in texts]
    for site in sites:
        partial = any(place.where or not place.is_output for place in site.places)
        if partial or site.path or site.neuron_edges:
            raise PathsumError(
                f"{site.name[:80]} cannot be part of a circuit, whose edges join whole heads and "
                "MLPs at all positions. Give heads and MLPs (L9H9, M0), or edges (L8H6 -> L9H9:Q), "
                "with no @."
            )
    named = [
        (receiver, graph.senders[sender.unit])
        for site in sites
        for sender, receivers in site.edges
        for receiver in receivers
    ]
    keep, notes = graph.mask(named), []
    units = {place.unit for site in sites for place in site.nodes}
    if units and weights.has_mlps and not any(unit.kind == "mlp" for unit in units):
        units |= {unit for unit in graph.senders if unit.kind == "mlp"}
        notes.append(
            "The circuit names no MLP, so all are kept. Name some, such as M0, to keep only those."
        )
    if units:
        units |= {INPUT, LOGITS}
        receives = keep.new_tensor([receiver.whole in units for receiver in graph.receivers])
        sends = keep.new_tensor([sender in units for sender in graph.senders])
        keep |= graph.edges & receives[:, None] & sends
    return keep, notes
