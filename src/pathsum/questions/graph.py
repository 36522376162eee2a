"""The mechanism as a graph: the largest nodes, and the exact sum of the paths along each edge.

A group of nodes is one row. Every node balances:

    starts + its edges in + other_in  =  its value  =  its edges out + other_out

where `starts` is the sum of the paths that have it as their source.
"""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple, TypedDict

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.draw.blocks import Cell, Line, TextBlock, TextTable, heading, note
from pathsum.draw.diagram import (
    ALL_READ,
    LAST,
    Box,
    Diagram,
    Link,
    TokenLine,
    dot_lines,
    drawn_edges,
)
from pathsum.draw.figures import Chart, Painting
from pathsum.draw.graph_layout import graph_layout
from pathsum.edits.sites import Site
from pathsum.errors import check_count
from pathsum.files import check_output, replacing
from pathsum.many.means import dominance, interval_of, intervals_of
from pathsum.model.cases import ANSWER, Case, Where
from pathsum.model.loading import Loaded
from pathsum.model.units import PORT_NAMES, PORTS, WEIGHTS, Unit
from pathsum.paths.edges import WAYS
from pathsum.paths.sets import PathSet
from pathsum.questions.about import AboutMeanPaths, AboutModel, AboutTarget, First, skips_of
from pathsum.questions.flows import (
    Attended,
    Flows,
    GraphPlace,
    NodeSizes,
    Reads,
    Vertex,
    covectors_of,
    membership,
    own_positions,
    pooled_edges,
)
from pathsum.questions.groups import (
    AUTO,
    MOST_NODES,
    Groups,
    GroupsLike,
    by_hand,
    groups_of,
    suggested_titles,
    with_members,
)
from pathsum.questions.result import INTERVAL, FigureKind, Row, largest_rows, without_folders
from pathsum.questions.table_parts import interval_text, labelled, left_out
from pathsum.questions.tested import Test, with_measured
from pathsum.questions.two_runs import remainder_sentence
from pathsum.questions.words import metric_name
from pathsum.text import plural, quote

TARGET = "target"
_FORMAT, _VERSION = "pathsum graph", 1
_EDGES_PER_NODE = 1.4
_NOTHING = 1e-9
_EDGES_SHOWN, _SENTENCES = 15, 3
_WITH_NO_WEIGHTS = {
    "Q": "looks up something else in its memory",
    "K": "responds to a change in the key under which it stored {}",
    "V": "recalls what it stored at {}",
    "W": "responds to a change in how strongly it stored {}",
    "D": "responds to a change in how much it forgot at {}",
    "G": "lets another share through its gate",
}
_EMBEDDINGS = "the two models' embeddings differ"
_INSIDE, _OUTSIDE = "paths wholly within these nodes", "paths that leave them on the way"


def graph(
    paths: PathSet,
    top: int = 20,
    *,
    neurons: int = 0,
    groups: GroupsLike = None,
    test: bool = False,
) -> "PathGraph":
    """The largest heads at their positions, and the exact sum of the paths along each edge.

    Args:
        top: How many nodes, besides the tokens. MLPs compete with the heads in the views step and
            source, and so do the features of a dictionary.
        neurons: Also this many of the largest neurons, in place of whole MLPs.
        groups: Draw some nodes as one, as in {"name movers": "L9H9, L9H6, L10H0"}. "auto" takes
            the result's `suggested`: nodes that read and feed alike.
        test: Also patch each node, and give it the `measured` change. A group is patched as one.
    """
    check_sizes(top, neurons)
    run = paths.run
    given = groups_of(groups, run.model.weights, run.dictionaries, run.case, own_positions)
    tested, result = (
        Test.of(run, test),
        PathGraph(paths, flows_of(paths, top, neurons, given), given),
    )
    if tested:
        add_tests(result, tested, lambda position: (position, position))
    return result


def add_tests(result: "AboutGraph", test: Test, where: Callable[[Any], Where]) -> None:
    """`where` gives the positions that a node's place stands for."""

    def site(row: NodeRow) -> Site | None:
        return test.units((unit, where(row.position)) for unit in row._units)

    test.add_to(result, result.rows, result.rows, site)


def check_sizes(top: object, neurons: object) -> None:
    check_count("top", top, MOST_NODES)
    check_count("neurons", neurons, MOST_NODES, least=0)


class NodeRow(Row):
    """Its value is the sum of all paths through it. A group's is what enters it from outside."""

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


class _Pooled:
    """A graph in which the vertices that share a title and a place are one node."""

    def __init__(self, flows: Flows, titles: Mapping[Vertex, str]) -> None:
        self.flows, self.titles = flows, titles
        self.members: dict[Vertex | str, list[int]] = defaultdict(list)
        for n, vertex in enumerate(flows.vertices):
            self.members[f"{titles[vertex]}@{vertex.place}" if vertex in titles else vertex].append(
                n
            )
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
        return sorted(rows, key=lambda row: -abs(row.value))


class PlaceFacts(TypedDict):
    """`word` is the token as it is shown, if all prompts have it there. `example` is the first's."""

    position: GraphPlace
    word: str | None
    example: str | None


class AboutGraph(AboutModel[NodeRow]):
    """What one prompt's graph shares with the mean of many."""

    total: float
    constant: float

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a .dot file for Graphviz, or a .json file for networkx's `node_link_graph`."""
        file = check_output(path, ".dot", ".json")
        if file.suffix.lower() == ".dot":
            # Only the edges that the picture draws. All of them would take Graphviz minutes.
            lines = dot_lines(diagram_of(self), self._shared_caption())
            text = "\n".join([f"// {_FORMAT}, version {_VERSION}", *lines])
        else:
            text = json.dumps(_node_link(self), indent=1)
        with replacing(file) as temporary:
            temporary.write_text(text + "\n", "utf-8")

    def _take_rows(self, flows: Flows, groups: Groups | str) -> None:
        whole = sum(flows.wholes) / len(flows.wholes)
        self._contrasted, self._reads_several = flows.contrasted, flows.reads_several
        self.inside = sum(flows.insides) / len(flows.insides)
        self.share = self.inside / whole if abs(whole) > _NOTHING else None
        self.positions = [
            PlaceFacts(position=p, word=flows.word(p), example=flows.examples.get(p))
            for p in flows.places
        ]
        titles = suggested_titles(flows)
        self.suggested: dict[str, list[str]] = {}
        for vertex, title in titles.items():
            self.suggested.setdefault(title, []).append(str(vertex))
        if not isinstance(groups, str):
            titles = by_hand(flows.vertices, groups)
        pooled = _Pooled(flows, titles)
        self.rows, self.edges = tuple(pooled.node_rows()), pooled.edge_rows()

    def _body(self, sums: list[list[Cell]], *, many: bool) -> Iterator[TextBlock]:
        yield heading(
            "Nodes: all paths through each, and how much of that comes from, or goes to, nodes "
            "not listed"
        )
        intervals = [INTERVAL] if many else []

        def line(row: NodeRow | EdgeRow) -> list[Cell]:
            return (
                [row.value, row.name, interval_text(row.interval)]
                if many
                else [row.value, row.name]
            )

        nodes: list[list[Cell]] = []
        for row in self:
            from_others = None if row._is_source else row.other_in
            to_others = None if row.kind == TARGET else row.other_out
            nodes.append([*line(row), from_others, to_others])
        headers = ["value", "node", *intervals, "from others", "to others"]
        yield with_measured(labelled(TextTable(headers, nodes), self.rows), self.rows)
        for row in (row for row in self if row.group):
            yield Line([f"{row.name}:", *(member.name for member in row.members)])
        yield heading("Edges: all paths that go straight from one node to the next")
        shown = self.edges[:_EDGES_SHOWN]
        edges = [*map(line, shown), *left_out(self.edges, shown, "smaller edges")]
        yield TextTable(["value", "edge", *intervals], edges)
        yield heading(share_sentence(self))
        headers = ["value", "paths", *intervals]
        yield TextTable(headers, [], [cells[: len(headers)] for cells in sums])
        steps = [row for row in self if row.members and row._units[0].layer >= 0]
        if steps:
            yield heading("The largest nodes in words")
            yield from (Line(node_sentence(self, row)) for row in largest_rows(steps, _SENTENCES))
            yield Line("")
        if self.suggested and not any(row.group for row in self):
            yield note('Some nodes have similar edges. `groups="auto"` draws each such set as one.')

    def _figures(self) -> dict[str, FigureKind]:
        return {"graph": FigureKind(self._graph, "edges"), "bars": FigureKind(self._bars, "top")}

    def _graph(self, edges: int | None = None) -> Chart:
        return Painting.of(graph_layout(diagram_of(self, edges)))

    def _picture_rows(self) -> list[TokenLine]:
        raise NotImplementedError

    def _change_at(self, position: GraphPlace) -> str:
        raise NotImplementedError


class PathGraph(AboutGraph, AboutTarget[NodeRow]):
    """`rest` is the sum of the paths that leave the nodes anywhere on their way."""

    def __init__(self, paths: PathSet, flows: Flows, groups: Groups | str) -> None:
        AboutTarget.__init__(self, paths, ())
        self._take_rows(flows, groups)

    def _listed(self) -> float:
        return self.inside

    def _blocks(self) -> Iterator[TextBlock]:
        yield from self._preamble()
        yield from self._body([[self.inside, _INSIDE], *self._totals(_OUTSIDE)], many=False)
        yield from self._closing()

    def _picture_rows(self) -> list[TokenLine]:
        return self._token_lines()

    def _change_at(self, position: GraphPlace) -> str:
        return self._changes.at(int(position)) if self._changes else _EMBEDDINGS


def flows_of(paths: PathSet, top: int, neurons: int = 0, groups: Groups | str = AUTO) -> Flows:
    """For one prompt. Groups by hand may add nodes."""
    covectors, sizes = covectors_of(paths, neurons), NodeSizes(own_positions)
    sizes.add(covectors)
    flows = Flows(chosen(sizes, top, neurons, groups), own_positions)
    flows.add(covectors)
    return flows


def chosen(sizes: NodeSizes, top: int, neurons: int, groups: Groups | str) -> list[Vertex]:
    vertices = sizes.choose(top, neurons)
    if not isinstance(groups, str):
        vertices = with_members(vertices, groups, sizes)
    return sorted(vertices, key=lambda vertex: vertex.unit.depth)


class PromptTotals(NamedTuple):
    """What the prompts of a mean have in common, and each one's line and totals."""

    case: Case
    first: First
    contrast: str | None
    lines: list[int]
    totals: Float[Tensor, "prompt"]
    constants: Float[Tensor, "prompt"]
    errors: Float[Tensor, "prompt"]
    lengths: Float[Tensor, "prompt"]
    skipped: list[tuple[int, str]]


class MeanGraph(AboutGraph, AboutMeanPaths[NodeRow]):
    def __init__(
        self,
        model: Loaded,
        measured: PromptTotals,
        flows: Flows,
        groups: Groups | str,
        notes: Sequence[str],
    ) -> None:
        AboutModel.__init__(self, model, (), notes)
        self.mlp, self.metric = measured.case.view, metric_name(measured.case.metric)
        self.prompts, self.first = len(measured.lines), measured.first
        self._noise = measured.case.noise and measured.case.noise.times
        self.contrast = self._contrast_text = measured.contrast
        self._difference = flows.difference
        self.edit, self.contrast_model = flows.difference
        self.length = (
            float(measured.lengths.mean()) if measured.case.contrast and not self.edit else None
        )
        self.total = float(measured.totals.mean())
        self.interval = interval_of(measured.totals, flows.contents)
        self.constant = float(measured.constants.mean())
        self.error = max(measured.errors.tolist(), key=abs)
        self._take_rows(flows, groups)
        self.inside_interval = interval_of(
            measured.totals.new_tensor(flows.insides), flows.contents
        )
        self.rest = self.total - self.constant - self.inside
        self.skipped = skips_of(measured.skipped)
        totals = list(zip(measured.lines, measured.totals.tolist(), strict=True))
        self.notes += dominance(totals, "total")

    def _blocks(self) -> Iterator[TextBlock]:
        yield from self._preamble()
        yield from self._length_line()
        footer: list[list[Cell]] = [
            [self.inside, _INSIDE, interval_text(self.inside_interval)],
            [self.rest, f"rest: {_OUTSIDE}"],
            *self._totals("the prompts"),
        ]
        yield from self._body(footer, many=self.prompts > 1)
        yield note(
            f"{self._exactness()} The nodes were chosen on the same "
            "prompts. A position is known by its name, or else counts from the end."
        )
        yield from self._note_lines()

    def _picture_rows(self) -> list[TokenLine]:
        lines = []
        for facts in self.positions:
            position, word, example = facts["position"], facts["word"], facts["example"]
            remark = f"e.g. {example}" if example and not word else None
            lines.append(TokenLine(position, word, remark, apart=position == ANSWER.name))
        return lines

    def _change_at(self, position: GraphPlace) -> str:
        return _EMBEDDINGS if self.contrast_model else "the contrasts have other tokens"


def diagram_of(result: AboutGraph, edges: int | None = None) -> Diagram:
    """`edges` is how many to draw, largest first. What is not drawn goes into the nodes' stubs."""
    usual = round(_EDGES_PER_NODE * len(result))
    drawn = drawn_edges(result.edges, edges, usual, [row.name for row in result])
    boxes, rows = [_box(result, row, drawn) for row in result], result._picture_rows()
    if result._reads_several:
        boxes[-1] = boxes[-1]._replace(position=ALL_READ.position)
        rows.append(ALL_READ)
    links = [Link(e.name, e.sender, e.receiver, e.port, e.value, e.interval) for e in drawn]
    summary = (
        f"{share_sentence(result)} Drawn: {len(drawn):,} of {plural(len(result.edges), 'edge')}."
    )
    return Diagram(boxes, links, rows, summary, PORT_NAMES if result._contrasted else {}, INTERVAL)


def _box(result: AboutGraph, row: NodeRow, drawn: Sequence[EdgeRow]) -> Box:
    name = row.name
    entering = row.starts + sum(edge.value for edge in drawn if edge.receiver == name)
    leaving = sum(edge.value for edge in drawn if edge.sender == name)
    units = sorted(row._units, key=lambda unit: unit.depth)
    return Box(
        name,
        row.position,
        [unit.depth for unit in units] or [LAST],
        "all paths to the" if row.kind == TARGET and result.constant else row.group or row.label,
        list(map(str, units)) or [TARGET],
        row.value,
        row.interval,
        (row.value - entering, 0.0 if row.kind == TARGET else row.value - leaving),
        node_sentence(result, row),
        node_pattern(result, row),
    )


def _node_link(result: AboutGraph) -> dict[str, Any]:
    """With every edge. Two nodes may be joined through several ports, so the port is the key."""
    facts = result.to_dict()
    nodes = [
        {"id": node.pop("name"), **node, "sentence": node_sentence(result, row)}
        for node, row in zip(facts.pop("rows"), result, strict=True)
    ]
    edges = [
        {"source": edge["sender"], "target": edge["receiver"], "key": edge["port"] or ""}
        | {key: edge[key] for key in ("port", "value", "interval")}
        for edge in facts.pop("edges")
    ]
    facts["model"] = without_folders(result, facts["model"])
    if facts["contrast_model"]:
        facts["contrast_model"] = without_folders(result, facts["contrast_model"])
    facts["notes"] = [without_folders(result, note) for note in facts["notes"]]
    for each in facts.get("dictionaries", ()):
        each["name"] = without_folders(result, each["name"])
    about = {"format": _FORMAT, "version": _VERSION, **facts}
    return {"directed": True, "multigraph": True, "graph": about, "nodes": nodes, "edges": edges}


def share_sentence(result: AboutGraph) -> str:
    count = sum(unit.layer >= 0 for row in result for unit in row._units)
    whole = result.total - result.constant
    what = "difference" if result._contrasted else "sum of all paths"
    share = "" if result.share is None else f", or {result.share:.0%}"
    return (
        f"Paths wholly within the {plural(count, 'node')} and their inputs give {result.inside:+.3f} "
        f"of the {what}, {whole:+.3f}{share}."
    )


def node_pattern(result: AboutGraph, row: NodeRow) -> str | None:
    """A pattern whose sum is the node's value. A group has none: a path may enter it twice."""
    if len(row.members) != 1:
        return None
    name = row.members[0].name
    if row._is_source:
        return name if row._units[0] == WEIGHTS else f"{name} > ..."
    # The change in a step's own weights is another node.
    own = f" and not weights > {name} > ..." if result._difference.contrast_model else ""
    return (
        f"... > {name} > ...{own if row.kind != 'neuron' and not result._difference.edit else ''}"
    )


def node_sentence(result: AboutGraph, row: NodeRow) -> str:
    """What it read, and what it changed."""
    name = row.name
    entering = _notable(edge for edge in result.edges if edge.receiver == name)
    leaving = _notable(edge for edge in result.edges if edge.sender == name)
    if row.kind == TARGET:
        written = f" Within the graph it gets most from {_senders(entering)}." if entering else ""
        at = "all the positions read" if result._reads_several else _place(result, row.position)
        return f"All paths add up to {row.value:+.3f} at {at}.{written}"
    sentences = [_what_it_reads(result, row)]
    links = []
    if entering:
        links.append(f"gets most from {_senders(entering)}")
    if leaving:
        links.append(f"{'changes' if result._contrasted else 'feeds'} {_receivers(leaving)}")
    if links:
        sentences.append(f"Within the graph it {', and it '.join(links)}.")
    effect = "raises" if row.value > 0 else "lowers"
    sentences.append(f"In all it {effect} the target by {abs(row.value):.3f}.")
    return " ".join(sentences)


def _what_it_reads(result: AboutGraph, row: NodeRow) -> str:
    at, unit = _place(result, row.position), row._units[0]
    name = f"The group [{row.group}]" if row.group else str(unit)
    name += f" ({quote(row.label[:60])})" if row.label else ""
    if row.reads:
        return f"{name} at {at} {_attends(result, row.reads, row.position)}."
    if row.kind == "input":
        if result._contrasted:
            return f"At {at} {result._change_at(row.position)}."
        return f"The input at {at} is the token, its position and the biases."
    if not row.group and (sentence := remainder_sentence(unit, at)):
        return sentence
    if row._is_source:
        what = "the change in what" if result._contrasted else "what"
        return f"Paths start at {what} {name} writes at {at}."
    return f"{name} works on the stream at {at}."


def _attends(result: AboutGraph, reads: Reads, own: GraphPlace) -> str:
    def weights(each: Attended) -> str:
        on_prompt, *other = each["weights"]
        against = f", against {other[0]:.2f} {result._difference.names[1]}" if other else ""
        return f"{_place(result, each['position'])} (attention {on_prompt:.2f}{against})"

    first = reads["attention"][0]
    if not first["weights"]:
        return _WITH_NO_WEIGHTS[reads["port"]].format(_place(result, first["position"]))
    if reads["port"] == "Q":
        shifts = [
            f"{'more' if each['weights'][0] > each['weights'][1] else 'less'} at {weights(each)}"
            for each in reads["attention"]
        ]
        return f"looks {' and '.join(shifts)}"
    if reads["port"] == "K":
        return f"responds to a change in the key at {weights(first)}"
    return f"{'reads' if first['position'] == own else 'brings over'} what is at {weights(first)}"


def _senders(edges: Sequence[EdgeRow]) -> str:
    return " and ".join(
        f"{edge.sender} ({edge.value:+.3f}{f', by its {PORT_NAMES[edge.port]}' if edge.port else ''})"
        for edge in edges
    )


def _receivers(edges: Sequence[EdgeRow]) -> str:
    def receiver(edge: EdgeRow) -> str:
        if edge.receiver == TARGET:
            return "the target directly"
        return f"the {PORT_NAMES[edge.port]} of {edge.receiver}" if edge.port else edge.receiver

    return " and ".join(f"{receiver(edge)} ({edge.value:+.3f})" for edge in edges)


def _notable(edges: Iterable[EdgeRow]) -> list[EdgeRow]:
    """The largest, and the next unless it is far smaller."""
    two = list(islice(edges, 2))
    return [edge for edge in two if abs(edge.value) >= abs(two[0].value) / 5]


def _place(result: AboutGraph, position: GraphPlace) -> str:
    word = next(facts["word"] for facts in result.positions if facts["position"] == position)
    return f"{position}:{word}" if word else f"@{position}"
