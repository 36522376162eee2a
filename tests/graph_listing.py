"""The slow reference for a graph: its numbers, counted off a list of every path."""

from collections import defaultdict
from itertools import pairwise

from enumeration import whole


def walks(paths, keep=lambda name: True):
    """Each path as its value and its stops, with the ports. Steps that are not kept are passed over."""
    for path in paths:
        (source, start), *steps = path.nodes
        stops = [(f"{whole(source)}@{start}", None)]
        for step, position in steps:
            unit, _, port = step.partition(":")
            if keep(f"{unit}@{position}"):
                stops.append((f"{unit}@{position}", port or ("V" if "H" in unit else None)))
        yield path.value, [*stops, ("target", None)]


def sizes_of(walked, on_wire=lambda name: False):
    """The sizes of the sums of the paths through each port, the direct ones apart, added up."""
    sums, sizes = defaultdict(float), defaultdict(float)
    for value, stops in walked:
        for n, stop in enumerate(stops):
            sums[stop, all(on_wire(name) for name, _ in stops[n + 1 : -1])] += value
    for ((name, _), _), value in sums.items():
        sizes[name] += abs(value)
    return sizes


def counted(walked, owners):
    """`owners` names the node that each stop in the graph belongs to. A path may pass a node twice.

    It counts once in a node and once in an edge. The other ways in and out are what is left.
    """
    facts = defaultdict(float)
    for value, stops in walked:
        nodes = [(owners.get(name), port) for name, port in stops]
        facts["inside"] += value * all(node for node, _ in nodes)
        if first := nodes[0][0]:
            facts[f"{first} starts"] += value
            facts[f"{first} other_in"] -= value
        for node in {node for node, _ in nodes if node}:
            for fact in ("value", "other_in", "other_out")[: 2 if node == "target" else 3]:
                facts[f"{node} {fact}"] += value
        steps = [(a, b, port) for (a, _), (b, port) in pairwise(nodes) if b and a != b]
        for _, receiver, port in steps:
            if port:
                facts[f"{receiver} {port}"] += value
        for sender, receiver, port in {step for step in steps if step[0]}:
            facts[f"{sender} -> {receiver}" + (f":{port}" if port else "")] += value
            facts[f"{sender} other_out"] -= value
            facts[f"{receiver} other_in"] -= value
    return facts


def owners_of(graph):
    return {"target": "target"} | {m.name: row.name for row in graph for m in row.members}


def facts_of(graph):
    """A graph's own numbers, under the names that `counted` gives."""
    facts = {"inside": graph.inside} | {edge.name: edge.value for edge in graph.edges}
    for row in graph:
        own = {key: row[key] for key in ("value", "starts", "other_in", "other_out")}
        facts |= {f"{row.name} {key}": x for key, x in (own | (row.ports or {})).items()}
    return facts
