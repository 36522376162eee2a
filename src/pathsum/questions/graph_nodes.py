"""A graph's rows, and the pattern that each one is the sum of. A group of vertices is one node.

Every node balances:

    starts + its edges in + other_in  =  its value  =  its edges out + other_out

where `starts` is the sum of the paths that have it as their source. A path may leave a group and come
back. It still counts once, and `other_in` and `other_out` take up the difference.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import permutations
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.grammar.patterns import (
    EVERYTHING,
    And,
    Choice,
    InOrder,
    Not,
    Pattern,
    Placed,
    name_of,
)
from pathsum.many.means import intervals_of
from pathsum.model.cases import EACH, Where
from pathsum.model.units import PORTS, WEIGHTS, Unit
from pathsum.paths.edges import WAYS
from pathsum.paths.sets import PathSet
from pathsum.questions.flows import Flows, GraphPlace, Reads, Vertex, membership, pooled_edges
from pathsum.questions.groups import Groups, by_hand, suggested_titles
from pathsum.questions.result import Row, by_size

TARGET = "target"
# The positions that a place stands for.
Locating = Callable[[Any], Where]


def own_position(position: int) -> Where:
    return position, position


class NodeRow(Row):
    """Its value is the sum of all paths through it. One that passes several members counts once."""

    interval: list[float] | None
    kind: str
    position: GraphPlace
    group: str | None
    members: list[Row]
    label: str | None
    ports: dict[str, float] | None
    reads: Reads | None
    starts: float
    other_in: float
    other_out: float
    _units: list[Unit]
    _is_source: bool  # whether paths only start at it


class EdgeRow(Row):
    sender: str
    receiver: str
    port: str | None
    interval: list[float] | None


class GraphPatterns:
    """By the names of the nodes. It keeps no tensor, so that a result may hold it."""

    def __init__(self, flows: Flows, members: dict[str, list[Vertex]], where: Locating) -> None:
        self.members, self.where = members, where
        self._sources, self._ports = flows.sources, flows.ports if flows.contrasted else {}
        # The change in a step's own weights is another node, though its paths take that step first.
        # Anything that ends at a position is more than that change.
        two_models = flows.difference.contrast_model and not flows.difference.edit
        self._before = Placed(EVERYTHING, EACH) if two_models else EVERYTHING
        on_wire = [v for v in flows.vertices if v.unit.kind == "neuron" and flows.view == "carry"]
        self._on_wire = on_wire and _one_of([self._any_of([vertex]) for vertex in on_wire])

    def node(self, name: str) -> Pattern:
        if name == TARGET:
            return EVERYTHING
        is_last = self.members[name][0].unit == WEIGHTS
        return self._ending_at(name) if is_last else _chain(self._ending_at(name), EVERYTHING)

    def edge(self, sender: str, receiver: str, port: str | None) -> Pattern:
        """With neurons as nodes in view carry, it has a `not` inside, which the parser refuses."""
        start = self._ending_at(sender)
        end = [] if receiver == TARGET else [self._entered(receiver, port)]
        own = _chain(start, *end)
        if self._on_wire:  # A pattern lets any neuron come between two steps, and an edge no node.
            first = self._any_of(self.members[sender])
            via = _chain(first, EVERYTHING, self._on_wire, EVERYTHING, *end)
            own = And((own, _chain(EVERYTHING, And((_chain(first, *end), Not(via))))))
        return _chain(own, *[EVERYTHING] * len(end))

    def _ending_at(self, name: str) -> Pattern:
        sources = [vertex for vertex in self.members[name] if vertex in self._sources]
        steps = [vertex for vertex in self.members[name] if vertex not in self._sources]
        ways = [_chain(self._before, self._any_of(steps))] if steps else []
        return _one_of([*ways, self._any_of(sources)] if sources else ways)

    def _entered(self, name: str, port: str | None) -> Pattern:
        """The members that have a way in. With no port, those are the ones that are no heads."""
        steps = [vertex for vertex in self.members[name] if vertex not in self._sources]
        steps = [vertex for vertex in steps if (vertex.unit.kind == "head") == bool(port)]
        if not port or not self._ports:
            return self._any_of(steps)
        return self._any_of(
            [Vertex(v.unit.at(port), v.place) for v in steps if port in self._ports[v]]
        )

    def _any_of(self, vertices: Sequence[Vertex]) -> Pattern:
        """They share a place."""
        unit, where = vertices[0].unit, self.where(vertices[0].place)
        if unit.owner:
            return _chain(name_of(WEIGHTS), Placed(name_of(unit.owner), where))
        return Placed(_one_of([name_of(vertex.unit) for vertex in vertices]), where)


def _one_of(items: Sequence[Pattern]) -> Pattern:
    return Choice(tuple(items)) if items[1:] else items[0]


def _chain(*items: Pattern) -> Pattern:
    flat = [x for item in items for x in (item.items if isinstance(item, InOrder) else [item])]
    return InOrder(tuple(flat)) if flat[1:] else flat[0]


class Pooled:
    """A graph in which the vertices that share a title and a place are one node.

    Its sums count a path each time that it enters a node or takes an edge, until `count_once`.
    """

    def __init__(self, flows: Flows, groups: Groups | str, where: Locating) -> None:
        self.flows, self.suggested = flows, suggested_titles(flows)
        self.titles = self.suggested if isinstance(groups, str) else by_hand(flows.vertices, groups)
        self.members: dict[Vertex | str, list[int]] = defaultdict(list)
        for n, vertex in enumerate(flows.vertices):
            title = self.titles.get(vertex)
            self.members[f"{title}@{vertex.place}" if title else vertex].append(n)
        named = {str(name): [flows.vertices[n] for n in own] for name, own in self.members.items()}
        self.patterns = GraphPatterns(flows, named, where)
        owners = {n: owner for owner, own in enumerate(self.members.values()) for n in own}
        pool = membership([owners[n] for n in range(len(owners))], len(self.members))
        self.vertex_values = torch.stack(flows.values)
        self.edges = pooled_edges(torch.stack(flows.edges), pool)
        # A path along an edge within a group would count twice in the sum of its members.
        within = self.edges.diagonal(dim1=1, dim2=2)
        self.within = within.mean(0).T[:, : len(PORTS)]
        values = self.vertex_values @ pool - within.sum(1)
        self.values = torch.cat([values, values.new_tensor(flows.wholes)[:, None]], 1)
        within.zero_()
        self.repeated = list(self._repeated())

    def _repeated(self) -> Iterator[tuple[Float[Tensor, "prompt"], Pattern]]:
        """The entries of `values` and `edges` that one path could add to twice, with their patterns."""
        deep = [
            (n, name, own)
            for n, (name, own) in enumerate(self.patterns.members.items())
            if len({v.unit.depth for v in own}) > 1 and not self.flows.sources.issuperset(own)
        ]
        for n, name, _ in deep:
            yield self.values[:, n], self.patterns.node(name)
        for (a, sender, senders), (b, receiver, receivers) in permutations(deep, 2):
            if _alternate(senders, receivers):
                for way in self.edges[:, a, b].any(0).nonzero()[:, 0].tolist():
                    yield self.edges[:, a, b, way], self.patterns.edge(sender, receiver, WAYS[way])

    def sums_of_repeated(self, paths: PathSet) -> list[Float[Tensor, "prompt"]]:
        """Each costs a pass, as the edges between vertices do not say which paths come back."""
        return [paths.subset(pattern).sums for _, pattern in self.repeated]

    def count_once(self, batches: Sequence[list[Float[Tensor, "_"]]]) -> None:
        """From `sums_of_repeated` on each batch of prompts."""
        for (entries, _), *sums in zip(self.repeated, *batches, strict=True):
            entries.copy_(torch.cat(sums))

    def node_rows(self) -> list[NodeRow]:
        """In the order that the model runs, with the target last."""
        means = self.values.mean(0).tolist()
        intervals = intervals_of(self.values, self.flows.contents)
        edges = self.edges.mean(0)
        entering, leaving = edges.sum((0, 2)).tolist(), edges.sum((1, 2)).tolist()
        rows = []
        for n, (name, own) in enumerate(self.members.items()):
            starting = [m for m in own if self.flows.vertices[m] in self.flows.sources]
            starts = float(self.vertex_values[:, starting].sum(1).mean())
            others: dict[str, object] = {
                "starts": starts,
                "other_in": 0.0 if starting == own else means[n] - starts - entering[n],
                "_is_source": starting == own,
                "other_out": means[n] - leaving[n],
            }
            details = self._details(n, own)
            rows.append(NodeRow(name, means[n], interval=intervals[n], **details, **others))
        target = NodeRow(
            TARGET,
            means[-1],
            interval=intervals[-1],
            kind=TARGET,
            position=Counter(self.flows.ends).most_common(1)[0][0],
            group=None,
            members=[],
            label=None,
            ports=None,
            reads=None,
            _units=[],
            _is_source=False,
            starts=0.0,
            other_in=means[-1] - entering[-1],
            other_out=0.0,
        )
        return [*rows, target]

    def _details(self, node: int, own: list[int]) -> dict[str, object]:
        flows, vertices = self.flows, [self.flows.vertices[n] for n in own]
        values = self.vertex_values[:, own].mean(0).tolist()
        members = sorted(zip(vertices, values, strict=True), key=lambda member: -abs(member[1]))
        kinds = {vertex.unit.kind for vertex in vertices}
        ports, reads = None, None
        if kinds == {"head"}:
            by_port = sum(each[own].sum(0) for each in flows.reads.values()) / len(flows.values)
            every = zip(PORTS, (by_port - self.within[node]).tolist(), strict=True)
            ports = {p: value for p, value in every if any(p in flows.ports[v] for v in vertices)}
            reads = flows.reading(own)
        return {
            "kind": kinds.pop() if len(kinds) == 1 else "group",
            "position": vertices[0].place,
            "group": self.titles.get(vertices[0]),
            "members": [Row(*member) for member in members],
            "label": flows.labels[vertices[0].unit] if len(vertices) == 1 else None,
            "ports": ports,
            "reads": reads,
            "_units": [vertex.unit for vertex, _ in members],
        }

    def edge_rows(self) -> list[EdgeRow]:
        """Every edge that any path takes, largest first."""
        names = [*map(str, self.members), TARGET]
        taken = self.edges.any(0)
        values, rows = self.edges[:, taken], []
        intervals = intervals_of(values, self.flows.contents)
        for (sender, receiver, port), value, interval in zip(
            taken.nonzero().tolist(), values.mean(0).tolist(), intervals, strict=True
        ):
            entered = WAYS[port]
            name = f"{names[sender]} -> {names[receiver]}" + (f":{entered}" if entered else "")
            ends = {"sender": names[sender], "receiver": names[receiver], "port": entered}
            rows.append(EdgeRow(name, value, **ends, interval=interval))
        return by_size(rows)


def _alternate(first: Sequence[Vertex], second: Sequence[Vertex]) -> bool:
    """Whether a path could go from one group to the other, and back, and there again."""
    places = {first[0].place, second[0].place}
    if len(places) > 1 and not any(isinstance(place, str) for place in places):
        return False  # No path returns to a position, but a name may stand for several.
    depth = (-1, 0)
    for group in (first, second, first, second):
        later = [vertex.unit.depth for vertex in group if vertex.unit.depth > depth]
        if not later:
            return False
        depth = min(later)
    return True
