"""A graph's nodes and edges as rows, with each group as one node.

Every node balances:

    starts + its edges in + other_in  =  its value  =  its edges out + other_out

where `starts` is the sum of the paths that have it as their source.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import TypedDict

import torch

from pathsum.answers.flows import (
    Flows,
    Place,
    Site,
    membership,
    pooled_edges,
)
from pathsum.answers.result import Row
from pathsum.datasets.means import intervals_of
from pathsum.linearised.units import Unit
from pathsum.model.attention import PORTS
from pathsum.paths.edges import WAYS

TARGET = "target"


class Attended(TypedDict):
    """The measured attention to one position, on the prompt and on any contrast."""

    position: Place
    weights: list[float]


class Reads(TypedDict):
    """The port by which most of a head's value enters, and what the head attends to for it."""

    port: str
    attention: list[Attended]


class NodeRow(Row):
    """Its value is the sum of all paths through it. A group's is what enters it from outside."""

    interval: list[float] | None
    kind: str
    position: Place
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


class Pooled:
    """A graph in which the sites that share a title and a place are one node."""

    def __init__(self, flows: Flows, titles: Mapping[Site, str]) -> None:
        self.flows, self.titles = flows, titles
        self.members: dict[Site | str, list[int]] = defaultdict(list)
        for n, site in enumerate(flows.sites):
            self.members[f"{titles[site]}@{site.place}" if site in titles else site].append(n)
        owners = {n: owner for owner, own in enumerate(self.members.values()) for n in own}
        pool = membership([owners[n] for n in range(len(owners))], len(self.members))
        self.site_values = torch.stack(flows.values)
        self.edges = pooled_edges(torch.stack(flows.edges), pool)
        # A path along an edge within a group would count twice in the sum of its members.
        within = self.edges.diagonal(dim1=1, dim2=2)
        self.within = within.mean(0).T[:, : len(PORTS)]
        values = self.site_values @ pool - within.sum(1)
        self.values = torch.cat([values, values.new_tensor(flows.wholes)[:, None]], 1)
        within.zero_()

    def node_rows(self) -> list[NodeRow]:
        """In the order that the model runs, with the target last."""
        means = self.values.mean(0).tolist()
        intervals = intervals_of(self.values, self.flows.contents)
        edges = self.edges.mean(0)
        entering, leaving = edges.sum((0, 2)).tolist(), edges.sum((1, 2)).tolist()
        rows = []
        for n, (name, own) in enumerate(self.members.items()):
            starting = [m for m in own if self.flows.sites[m] in self.flows.sources]
            starts = float(self.site_values[:, starting].sum(1).mean())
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
        flows, sites = self.flows, [self.flows.sites[n] for n in own]
        values = self.site_values[:, own].mean(0).tolist()
        members = sorted(map(Row, sites, values), key=lambda row: -abs(row.value))
        kinds = {site.unit.kind for site in sites}
        ports, reads = None, None
        if kinds == {"head"}:
            by_port = sum(each[own].sum(0) for each in flows.reads.values()) / len(flows.values)
            ports = dict(zip(PORTS, (by_port - self.within[node]).tolist(), strict=True))
            ports = ports if flows.contrasted else {"V": ports["V"]}
            reading = flows.reading(own)
            attention = [Attended(position=p, weights=weights) for p, weights in reading.attention]
            reads = Reads(port=PORTS[reading.port], attention=attention)
        return {
            "kind": kinds.pop() if len(kinds) == 1 else "group",
            "position": sites[0].place,
            "group": self.titles.get(sites[0]),
            "members": members,
            "label": flows.labels[sites[0].unit] if len(sites) == 1 else None,
            "ports": ports,
            "reads": reads,
            "_units": [row._item.unit for row in members],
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
        return sorted(rows, key=lambda row: -abs(row.value))
