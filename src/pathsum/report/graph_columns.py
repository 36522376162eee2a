"""Which column of a graph's picture each node is in."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import or_
from statistics import fmean

from pathsum.answers.flows import Place
from pathsum.report.diagram import Depth
from pathsum.report.graph_boxes import Node

_MOST_LAYERS = 4  # that are put in one column only to save room


def span_of(nodes: Sequence[Node]) -> tuple[Depth, Depth]:
    depths = [depth for node in nodes for depth in node.box.depths]
    return min(depths), max(depths)


def columns_of(nodes: Sequence[Node]) -> list[list[Node]]:
    """In the model's order. Layers share a column if no edge joins them and it is no taller for it."""
    levels: list[list[Node]] = []
    for node in _in_order(nodes):
        if levels and node.box.depths[0] <= span_of(levels[-1])[1] and _apart([node], levels[-1]):
            levels[-1].append(node)
        else:
            levels.append([node])
    tallest = reduce(or_, map(_stacks, levels))
    columns = levels[:1]
    for nodes_of_level in levels[1:]:
        merged = [*columns[-1], *nodes_of_level]
        first, last = (depth[0] for depth in span_of(merged))
        near = first >= 0 and last - first < _MOST_LAYERS
        if near and _apart(nodes_of_level, columns[-1]) and _stacks(merged) <= tallest:
            columns[-1] = merged
        else:
            columns.append(nodes_of_level)
    return columns


def _in_order(nodes: Sequence[Node]) -> Iterator[Node]:
    """By depth, but after their senders. Among groups that feed each other, the least edge runs back."""
    waiting = sorted(
        nodes, key=lambda node: fmean(layer + part / 3 for layer, part in node.box.depths)
    )
    unmet = {node: {e for edges in node.entering.values() for e in edges} for node in nodes}
    while waiting:
        # Only what begins before the earliest ends can come first.
        earliest = min(node.box.depths[-1] for node in waiting)
        ready = [node for node in waiting if node.box.depths[0] <= earliest]
        first = min(ready, key=lambda node: sum(edge.width for edge in unmet[node]))
        waiting.remove(first)
        for edge in first.leaving:
            unmet[edge.receiver].remove(edge)
        yield first


def _apart(some: Sequence[Node], others: Sequence[Node]) -> bool:
    """Whether no edge joins one of some nodes to one of the others."""
    pairs = ((some, others), (others, some))
    return not any(e.receiver in b for a, b in pairs for node in a for e in node.leaving)


def _stacks(nodes: Sequence[Node]) -> Counter[Place]:
    return Counter(node.box.position for node in nodes)
