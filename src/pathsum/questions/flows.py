"""A graph's numbers, for one prompt or many: first which nodes are largest, then what joins them.

A *place* is a position as the graph names it. Over many prompts it is a name or a distance from the
end, and the positions that share one have their values added up.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypedDict

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.draw.marks import spelt_out
from pathsum.linear.margins import attention_from
from pathsum.linear.run import LinearRun
from pathsum.linear.targets import exact
from pathsum.model.cases import Case
from pathsum.model.units import PORTS, QKV, Node, Unit
from pathsum.paths.edges import among, node_shares
from pathsum.paths.sets import PathSet
from pathsum.paths.through import Covectors, by_neuron
from pathsum.questions.story import Weights, attends, largest_shifts
from pathsum.questions.two_runs import Difference
from pathsum.questions.words import position_of, positions_read
from pathsum.text import quote

GraphPlace = int | str
# The place of each position of a prompt.
Placing = Callable[[Case], Sequence[GraphPlace]]


class Vertex(NamedTuple):
    """A node of a graph: a unit at a place."""

    unit: Unit
    place: GraphPlace

    def __str__(self) -> str:
        return f"{self.unit}@{self.place}"


def own_positions(case: Case) -> Sequence[GraphPlace]:
    return case.every_position


def aligned_positions(case: Case) -> Sequence[GraphPlace]:
    return case.aligned


def covectors_of(paths: PathSet, neurons: int) -> Covectors:
    return Covectors(by_neuron(paths) if neurons else paths)


class NodeSizes:
    """All paths through every unit at every place, summed over the prompts so far.

    A unit's paths are summed apart for each port, and for those that go straight on to the target and
    those that do not. Its size adds up the sizes of those sums, so it is not lost where they cancel.
    """

    def __init__(self, placing: Placing) -> None:
        self._placing = placing
        # By kind, layer and place, then by port. The columns are all paths, and the direct ones.
        self._sums: dict[Vertex, dict[str, Float[Tensor, "number 2"]]] = defaultdict(dict)

    def add(self, covectors: Covectors) -> None:
        run = covectors.run
        # No path passes a prompt's padding, so that may count as any place.
        padded = ([*self._placing(case), *[0] * len(run.alignment.every)] for case in run.cases)
        places = [place for own in padded for place in own[run.alignment.index]]
        distinct = {place: n for n, place in enumerate(dict.fromkeys(places))}
        pools = run.index([distinct[place] for place in places])
        at_the_target = pools.view(len(run.cases), -1)[:, run.target.rows].flatten()
        for (kind, layer, numbers, values, port), is_direct in node_shares(covectors):
            if not len(numbers):
                continue
            pooled = run.zeros(len(distinct), len(numbers))
            pooled.index_add_(0, at_the_target if is_direct else pools, values.flatten(0, 1))
            # Entry 0 is for the unit that has no number.
            entries = int(numbers.max()) + 2
            by_number = torch.zeros(len(distinct), entries, 2, device="cpu").double()
            by_number[:, numbers.cpu() + 1, int(is_direct)] = exact(pooled)
            for place, row in zip(distinct, by_number, strict=True):
                ports = self._sums[Vertex(Unit(kind, layer), place)]
                ports[port] = _padded_sum(ports.get(port), row)

    def choose(self, top: int, neurons: int) -> list[Vertex]:
        """The largest nodes and neurons, and the inputs that are as large as the smallest of them."""
        found = self.largest(top, lambda s: s.unit.layer >= 0 and s.unit.kind != "neuron")
        least = min(found.values(), default=0.0)
        found |= self.largest(neurons, lambda vertex: vertex.unit.kind == "neuron")
        inputs = self.largest(top, lambda vertex: vertex.unit.layer < 0)
        large = [vertex for vertex, size in inputs.items() if size >= least]
        return [*(large or list(inputs)[:1]), *found]

    def largest(self, most: int, wanted: Callable[[Vertex], bool]) -> dict[Vertex, float]:
        """With their sizes, largest first. A node that no path passes is never among them."""
        kinds = list(filter(wanted, self._sums))
        tops = [sizes.topk(min(most, len(sizes))) for sizes in map(self._sizes, kinds)]
        found = [
            (size, vertex, entry - 1)
            for vertex, top in zip(kinds, tops, strict=True)
            for size, entry in zip(top.values.tolist(), top.indices.tolist(), strict=True)
            if size
        ]
        found.sort(key=lambda each: -each[0])
        return {
            Vertex(unit._replace(number=number), place): size
            for size, (unit, place), number in found[:most]
        }

    def of(self, unit: Unit) -> dict[GraphPlace, float]:
        """The size of one unit at each place where any path passes it."""
        kinds = {
            vertex.place: self._sizes(vertex)
            for vertex in self._sums
            if vertex.unit[:2] == unit[:2]
        }
        entry = slice(unit.number + 1, unit.number + 2)
        found = {place: float(sizes[entry].sum()) for place, sizes in kinds.items()}
        return {place: size for place, size in found.items() if size}

    def _sizes(self, kind: Vertex) -> Float[Tensor, "number"]:
        through, direct = torch.stack(list(self._sums[kind].values())).unbind(-1)
        return (direct.abs() + (through - direct).abs()).sum(0)


def _padded_sum(a: Tensor | None, b: Tensor) -> Tensor:
    """Another batch may have other features active, and so more or fewer entries."""
    return b if a is None else torch.nn.utils.rnn.pad_sequence([a, b]).sum(1)


class Attended(TypedDict):
    """The measured attention to one position, on the prompt and on any contrast.

    Gated DeltaNet heads have no weights.
    """

    position: GraphPlace
    weights: list[float]


class Reads(TypedDict):
    """The port by which most of a head's value enters, and what the head attends to for it."""

    port: str
    attention: list[Attended]


class Flows:
    """Each prompt's paths among some vertices. The last receiver is the target."""

    def __init__(self, vertices: Sequence[Vertex], placing: Placing) -> None:
        self.vertices, self._placing = list(vertices), placing
        self.values: list[Float[Tensor, "vertex"]] = []
        self.edges: list[Float[Tensor, "vertex receiver way"]] = []
        self.insides: list[float] = []
        self.wholes: list[float] = []
        self.contents: list[Hashable] = []
        # These two are summed over the prompts, for each place that a head reads.
        self.reads: dict[GraphPlace, Float[Tensor, "vertex port"]] = {}
        self.attention: dict[GraphPlace, Float[Tensor, "vertex run"]] = {}
        self.words: dict[GraphPlace, list[str]] = defaultdict(
            list
        )  # one for each prompt that has it
        self.examples: dict[GraphPlace, str] = {}  # the first prompt's
        self.labels: dict[Unit, str | None] = {}
        self.ends: list[GraphPlace] = []  # where each prompt's target is read
        self.reads_several = False  # whether any is read after an answer's own tokens too
        self.contrasted, self.difference, self.view = False, Difference(), ""
        self.sources: set[Vertex] = set()
        self.ports: dict[Vertex, tuple[str, ...]] = {}  # those of each head
        self.attending: set[Vertex] = set()  # the heads that have a pattern
        self.bos: set[GraphPlace] = set()
        self._positions: dict[GraphPlace, list[float]] = defaultdict(list)

    @property
    def places(self) -> list[GraphPlace]:
        """In the order in which they come, on average."""
        means = {place: sum(own) / len(own) for place, own in self._positions.items()}
        return sorted(means, key=means.__getitem__)

    def word(self, place: GraphPlace) -> str | None:
        """The token as it is shown, if all prompts have the same one there."""
        words = self.words[place]
        in_every_prompt = len(words) == len(self.values)
        return words[0] if in_every_prompt and len(set(words)) == 1 else None

    def reading(self, heads: Sequence[int]) -> Reads:
        """Of some vertices together. For a query it is where attention shifts most, other than BOS."""
        places, prompts = self.places, len(self.values)
        reads = torch.stack([self.reads[place][list(heads)].sum(0) for place in places])
        port = int(reads.sum(0).abs().argmax())
        read = [int(reads[:, port].abs().argmax())]
        attending = [n for n in heads if self.vertices[n] in self.attending]
        if not attending or PORTS[port] not in QKV:
            return Reads(
                port=PORTS[port], attention=[Attended(position=places[read[0]], weights=[])]
            )
        attention = torch.stack([self.attention[place][attending].mean(0) for place in places])
        weights = (attention / prompts).tolist()
        if PORTS[port] == "Q":
            seen = [
                n for n, place in enumerate(places) if place not in self.bos and any(weights[n])
            ]
            shifts = largest_shifts([Weights(n, *weights[n]) for n in seen or read])
            read = [shift.position for shift in shifts]
        attended = [Attended(position=places[n], weights=weights[n]) for n in read]
        return Reads(port=PORTS[port], attention=attended)

    def add(self, covectors: Covectors) -> None:
        run = covectors.run
        self.contrasted, self.difference = run.contrasted, Difference.of(run)
        self.view = run.case.view
        self.reads_several |= len(positions_read(run)) > 1
        self.sources = {vertex for vertex in self.vertices if _is_source(run, vertex.unit)}
        heads = [vertex for vertex in self.vertices if vertex.unit.kind == "head"]
        self.attending = {vertex for vertex in heads if attends(run, vertex.unit)}
        for vertex in heads:
            own = run.model.weights.blocks[vertex.unit.layer].mixer.ports
            self.ports[vertex] = tuple(own) if run.contrasted else ("V",)
        self.wholes += (run.target.totals - run.target.constants).tolist()
        self.labels = {vertex.unit: run.label(vertex.unit) for vertex in self.vertices}
        for prompt, case in enumerate(run.cases):
            places = self._placing(case)
            self.ends.append(places[position_of(run.only(prompt))])
            self.contents.append(case.content)
            if case.has_bos:
                self.bos.add(places[0])
            for place, positions in _by_place(places).items():
                self._positions[place].append(case.before_the_end(positions[0]))
                self.words[place].append(_words(case, positions))
            self.examples = self.examples or {place: own[0] for place, own in self.words.items()}
            self._add_prompt(covectors, prompt, places)

    def _add_prompt(self, covectors: Covectors, prompt: int, places: Sequence[GraphPlace]) -> None:
        run, positions = covectors.run.only(prompt), _by_place(places)
        owned = [
            (owner, Node(unit, run.case.every_position[position]))
            for owner, (unit, place) in enumerate(self.vertices)
            for position in positions.get(place, ())
            if position in run.positions
        ]
        nodes = [node for _, node in owned]
        pool = membership([owner for owner, _ in owned], len(self.vertices))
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
    members = torch.tensor(owners, dtype=torch.long, device="cpu")
    return (members[:, None] == torch.arange(count, device="cpu")).double()


def pooled_edges(
    edges: Float[Tensor, "*prompt member _ way"], pool: Float[Tensor, "member owner"]
) -> Float[Tensor, "*prompt owner _ way"]:
    """The edges between the owners of some nodes. The target stays last."""
    by_sender = torch.einsum("...abp,as->...sbp", edges, pool)
    return torch.einsum("...sbp,br->...srp", by_sender, torch.block_diag(pool, pool.new_ones(1, 1)))


def _words(case: Case, positions: Sequence[int]) -> str:
    """Two answers stand side by side, so their tokens are not run together."""
    if len(positions) == 1:
        return case.words[positions[0]]
    texts: list[list[str]] = []
    for j in sorted(positions, key=case.before_the_end):
        if j >= case.shown and positions[0] < case.shown:
            continue  # A place is shown by the prompt's own words, if it has any.
        if not texts or (case.length <= j < case.shown and case.parents[j - case.length] != j - 1):
            texts.append([])
        texts[-1].append(case.tokens[j])
    return " ".join(quote("".join(spelt_out(tokens))) for tokens in texts)


def _is_source(run: LinearRun, unit: Unit) -> bool:
    return not any(unit in branch.units for stage in run.stages for branch in stage.branches)


def _by_place(places: Iterable[GraphPlace]) -> dict[GraphPlace, list[int]]:
    positions = defaultdict(list)
    for position, place in enumerate(places):
        positions[place].append(position)
    return positions


def _attention(run: LinearRun, nodes: Sequence[Node]) -> Float[Tensor, "node run pos"]:
    found = run.zeros(len(nodes), 2 if run.contrasted else 1, run.case.size)
    for n, (unit, position) in enumerate(nodes):
        if attends(run, unit):
            found[n] = attention_from(run, unit, position)[:, : run.case.size]
    return exact(found)
