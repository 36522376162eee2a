"""From scores to a circuit of a given size."""

import heapq
from collections.abc import Iterator
from itertools import islice

from jaxtyping import Bool, Float
from torch import Tensor

from pathsum.circuits.graph import Graph


def grow(graph: Graph, strengths: Float[Tensor, "receiver sender"]) -> Iterator[tuple[int, int]]:
    """Every edge, as receiver and sender: always the strongest whose receiver leads to the logits."""
    readers: dict[int, list[int]] = {}
    for receiver, number in graph.receivers.items():
        readers.setdefault(graph.senders.get(receiver.whole, -1), []).append(number)
    sizes, visible = strengths.tolist(), graph.edges.sum(1).tolist()
    waiting: list[tuple[float, int, int]] = []
    sender = -1  # the logits
    while True:
        for number in readers.pop(sender, ()):
            for earlier in range(visible[number]):
                heapq.heappush(waiting, (-sizes[number][earlier], number, earlier))
        if not waiting:
            return
        _, number, sender = heapq.heappop(waiting)
        yield number, sender


def grown(graph: Graph, strengths: Tensor, size: int) -> Bool[Tensor, "receiver sender"]:
    """The first `size` edges of `grow`."""
    return graph.mask(list(islice(grow(graph, strengths), size)))
