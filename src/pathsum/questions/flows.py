"""A graph's numbers, for one prompt or many: first which nodes are largest, then what joins them.

A *place* is a position as the graph names it. Over many prompts it is a name or a distance from the
end, and the positions that share one have their values added up.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypedDict

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.linear.margins import attention_from
from pathsum.linear.run import LinearRun
from pathsum.linear.targets import exact
from pathsum.many.means import intervals_of
from pathsum.model.cases import Case
from pathsum.model.units import PORTS, Node, Unit
from pathsum.paths.edges import WAYS, among, node_shares
from pathsum.paths.sets import PathSet
from pathsum.paths.through import Covectors, by_neuron
from pathsum.questions.result import Row
from pathsum.questions.story import Weights, largest_shifts
from pathsum.text import quote

TARGET = "target"

Place = int | str
# The place of each position of a prompt.
Placing = Callable[[Case], Sequence[Place]]


class Site(NamedTuple):
    """A node of a graph: a unit at a place."""

    unit: Unit
    place: Place

    def __str__(self) -> str:
        return f"{self.unit}@{self.place}"


def own_positions(case: Case) -> Sequence[Place]:
    return range(len(case.ids))


def aligned_positions(case: Case) -> Sequence[Place]:
    return case.aligned


def covectors_of(paths: PathSet, neurons: int) -> Covectors:
    return Covectors(by_neuron(paths) if neurons else paths)


class Sizes:
    """All paths through every unit at every place, summed over the prompts so far.

    A head's size is the sum of its ports' sizes, so that it is not lost where they cancel.
    """

    def __init__(self, placing: Placing) -> None:
        self._placing = placing
        # By kind, layer and place, then by port.
        self._sums: dict[Site, dict[str, Float[Tensor, "number"]]] = defaultdict(dict)

    def add(self, covectors: Covectors) -> None:
        run = covectors.run
        places = [place for case in run.cases for place in self._placing(case)[run.alignment.index]]
        distinct = {place: n for n, place in enumerate(dict.fromkeys(places))}
        pools = run.index([distinct[place] for place in places])
        for kind, layer, numbers, values, port in node_shares(covectors):
            if not len(numbers):
                continue
            pooled = run.zeros(len(distinct), len(numbers))
            pooled.index_add_(0, pools, values.flatten(0, 1))
            # Entry 0 is for the unit that has no number.
            by_number = torch.zeros(len(distinct), int(numbers.max()) + 2, device="cpu").double()
            by_number[:, numbers.cpu() + 1] = exact(pooled)
            for place, row in zip(distinct, by_number, strict=True):
                ports = self._sums[Site(Unit(kind, layer), place)]
                ports[port] = _padded_sum(ports.get(port), row)

    def choose(self, top: int, neurons: int) -> list[Site]:
        """The largest nodes and neurons, and the inputs that are as large as the smallest of them."""
        found = self.largest(top, lambda s: s.unit.layer >= 0 and s.unit.kind != "neuron")
        least = min(found.values(), default=0.0)
        found |= self.largest(neurons, lambda site: site.unit.kind == "neuron")
        inputs = self.largest(top, lambda site: site.unit.layer < 0)
        large = [site for site, size in inputs.items() if size >= least]
        return [*(large or list(inputs)[:1]), *found]

    def largest(self, most: int, wanted: Callable[[Site], bool]) -> dict[Site, float]:
        """With their sizes, largest first. A node that no path passes is never among them."""
        kinds = list(filter(wanted, self._sums))
        tops = [sizes.topk(min(most, len(sizes))) for sizes in map(self._sizes, kinds)]
        found = [
            (size, site, entry - 1)
            for site, top in zip(kinds, tops, strict=True)
            for size, entry in zip(top.values.tolist(), top.indices.tolist(), strict=True)
            if size
        ]
        found.sort(key=lambda each: -each[0])
        return {
            Site(unit._replace(number=number), place): size
            for size, (unit, place), number in found[:most]
        }

    def of(self, unit: Unit) -> dict[Place, float]:
        """The size of one unit at each place where any path passes it."""
        kinds = {site.place: self._sizes(site) for site in self._sums if site.unit[:2] == unit[:2]}
        entry = slice(unit.number + 1, unit.number + 2)
        found = {place: float(sizes[entry].sum()) for place, sizes in kinds.items()}
        return {place: size for place, size in found.items() if size}

    def _sizes(self, kind: Site) -> Float[Tensor, "number"]:
        return torch.stack(list(self._sums[kind].values())).abs().sum(0)


def _padded_sum(a: Tensor | None, b: Tensor) -> Tensor:
    """Another batch may have other features active, and so more or fewer entries."""
    return b if a is None else torch.nn.utils.rnn.pad_sequence([a, b]).sum(1)


class Attention(NamedTuple):
    """What a head gives to one place, in each run."""

    place: Place
    weights: list[float]


class Reading(NamedTuple):
    """The port by which most of a head's value enters, and the attention that tells of it."""

    port: int
    attention: list[Attention]


class Flows:
    """Each prompt's paths among some sites. The last receiver is the target."""

    def __init__(self, sites: Sequence[Site], placing: Placing) -> None:
        self.sites, self._placing = list(sites), placing
        self.values: list[Float[Tensor, "site"]] = []
        self.edges: list[Float[Tensor, "site receiver way"]] = []
        self.insides: list[float] = []
        self.wholes: list[float] = []
        self.contents: list[Hashable] = []
        # These two are summed over the prompts, for each place that a head reads.
        self.reads: dict[Place, Float[Tensor, "site port"]] = {}
        self.attention: dict[Place, Float[Tensor, "site run"]] = {}
        self.words: dict[Place, list[str]] = defaultdict(list)  # one for each prompt that has it
        self.examples: dict[Place, str] = {}  # the first prompt's
        self.labels: dict[Unit, str | None] = {}
        self.ends: list[Place] = []  # where each prompt's target is read
        self.contrasted = False
        self.sources: set[Site] = set()
        self.bos: set[Place] = set()
        self._positions: dict[Place, list[float]] = defaultdict(list)

    @property
    def places(self) -> list[Place]:
        """In the order in which they come, on average."""
        means = {place: sum(own) / len(own) for place, own in self._positions.items()}
        return sorted(means, key=means.__getitem__)

    def word(self, place: Place) -> str | None:
        """The token as it is shown, if all prompts have the same one there."""
        words = self.words[place]
        in_every_prompt = len(words) == len(self.values)
        return words[0] if in_every_prompt and len(set(words)) == 1 else None

    def reading(self, heads: Sequence[int]) -> Reading:
        """Of some sites together. For a query it is where attention shifts most, other than BOS."""
        places, prompts = self.places, len(self.values)
        reads = torch.stack([self.reads[place][list(heads)].sum(0) for place in places])
        attention = torch.stack([self.attention[place][list(heads)].mean(0) for place in places])
        weights, port = (attention / prompts).tolist(), int(reads.sum(0).abs().argmax())
        read = [int(reads[:, port].abs().argmax())]
        if PORTS[port] == "Q":
            seen = [
                n for n, place in enumerate(places) if place not in self.bos and any(weights[n])
            ]
            shifts = largest_shifts([Weights(n, *weights[n]) for n in seen or read])
            read = [shift.position for shift in shifts]
        return Reading(port, [Attention(places[n], weights[n]) for n in read])

    def add(self, covectors: Covectors, end: int) -> None:
        """`end` is the position of the target."""
        run = covectors.run
        self.contrasted = run.contrasted
        self.sources = {site for site in self.sites if _is_source(run, site.unit)}
        self.wholes += (run.target.totals - run.target.constants).tolist()
        self.labels = {site.unit: run.label(site.unit) for site in self.sites}
        for prompt, case in enumerate(run.cases):
            places = self._placing(case)
            self.ends.append(places[end])
            self.contents.append(case.content)
            if case.has_bos:
                self.bos.add(places[0])
            for place, positions in _by_place(places).items():
                self._positions[place].append(positions[0] - case.length)
                self.words[place].append(_words(case, positions))
            self.examples = self.examples or {place: own[0] for place, own in self.words.items()}
            self._add_prompt(covectors, prompt, places)

    def _add_prompt(self, covectors: Covectors, prompt: int, places: Sequence[Place]) -> None:
        run, positions = covectors.run.only(prompt), _by_place(places)
        owned = [
            (owner, Node(unit, position))
            for owner, (unit, place) in enumerate(self.sites)
            for position in positions.get(place, ())
            if position in run.positions
        ]
        nodes = [node for _, node in owned]
        pool = membership([owner for owner, _ in owned], len(self.sites))
        found = among(covectors, prompt, nodes)
        self.values.append(exact(found.values) @ pool)
        self.edges.append(pooled_edges(exact(found.edges), pool))
        self.insides.append(found.inside)
        reads = run.alignment.by_position(exact(found.reads))
        reads = torch.einsum("npj,ns->spj", reads, pool)
        # A head at several positions is given the mean of its patterns.
        attention = torch.einsum("nrj,ns->srj", _attention(run, nodes), pool / pool.sum(0).clamp(1))
        for place, own in positions.items():
            self.reads[place] = self.reads.get(place, 0) + reads[..., own].sum(-1)
            self.attention[place] = self.attention.get(place, 0) + attention[..., own].sum(-1)


def membership(owners: Sequence[int], count: int) -> Float[Tensor, "member owner"]:
    return torch.eye(count, dtype=torch.float64, device="cpu")[list(owners)]


def pooled_edges(
    edges: Float[Tensor, "*prompt member _ way"], pool: Float[Tensor, "member owner"]
) -> Float[Tensor, "*prompt owner _ way"]:
    """The edges between the owners of some nodes. The target stays last."""
    by_sender = torch.einsum("...abp,as->...sbp", edges, pool)
    return torch.einsum("...sbp,br->...srp", by_sender, torch.block_diag(pool, pool.new_ones(1, 1)))


def _words(case: Case, positions: Sequence[int]) -> str:
    if len(positions) == 1:
        return case.words[positions[0]]
    return quote("".join(case.tokens[position] for position in positions))


def _is_source(run: LinearRun, unit: Unit) -> bool:
    return not any(unit in branch.units for stage in run.stages for branch in stage.branches)


def _by_place(places: Iterable[Place]) -> dict[Place, list[int]]:
    positions = defaultdict(list)
    for position, place in enumerate(places):
        positions[place].append(position)
    return positions


def _attention(run: LinearRun, nodes: Sequence[Node]) -> Float[Tensor, "node run pos"]:
    found = run.zeros(len(nodes), 2 if run.contrasted else 1, len(run.case.ids))
    for n, (unit, position) in enumerate(nodes):
        if unit.kind == "head":
            found[n, :, : position + 1] = attention_from(run, unit, position)
    return exact(found)


# A graph's nodes and edges as rows, with each group as one node.
#
# Every node balances:
#
#     starts + its edges in + other_in  =  its value  =  its edges out + other_out
#
# where `starts` is the sum of the paths that have it as their source.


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
