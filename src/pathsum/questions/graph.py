"""The mechanism as a graph: the largest nodes, and the exact sum of the paths along each edge."""

import json
import os
from collections.abc import Iterator, Sequence
from typing import Any, TypedDict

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
from pathsum.model.units import PORT_NAMES
from pathsum.paths.sets import PathSet
from pathsum.questions.about import AboutModel, AboutTarget
from pathsum.questions.flows import (
    Flows,
    GraphPlace,
    NodeSizes,
    Vertex,
    covectors_of,
    own_positions,
)
from pathsum.questions.graph_nodes import TARGET, EdgeRow, NodeRow, Pooled, own_position
from pathsum.questions.graph_words import EMBEDDINGS, GraphWords
from pathsum.questions.groups import (
    AGAINST,
    AUTO,
    MOST_NODES,
    Groups,
    GroupsLike,
    groups_of,
    with_members,
)
from pathsum.questions.result import INTERVAL, FigureKind, largest_rows, without_folders
from pathsum.questions.table_parts import interval_text, labelled, left_out
from pathsum.questions.tested import Test, with_measured
from pathsum.text import plural

_FORMAT, _VERSION = "pathsum graph", 1
_EDGES_PER_NODE = 1.4
_NOTHING = 1e-9
_EDGES_SHOWN, _SENTENCES = 15, 3
_BOX_NUMBER = "all paths through it: the sum of its ways out"
INSIDE, OUTSIDE = "paths wholly within these nodes", "paths that leave them on the way"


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
    tested = Test.of(run, test)
    result = PathGraph(paths, flows_of(paths, top, neurons, given), given)
    if tested:
        add_tests(result, tested)
    return result


def add_tests(result: "AboutGraph", test: Test) -> None:
    def site(row: NodeRow) -> Site | None:
        return test.units((unit, result._patterns.where(row.position)) for unit in row._units)

    test.add_to(result, result.rows, result.rows, site)


def check_sizes(top: object, neurons: object) -> None:
    check_count("top", top, MOST_NODES)
    check_count("neurons", neurons, MOST_NODES, least=0)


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

    def _take_rows(self, pooled: Pooled) -> None:
        flows = pooled.flows
        whole = sum(flows.wholes) / len(flows.wholes)
        self._contrasted = flows.contrasted
        self.inside = sum(flows.insides) / len(flows.insides)
        self.share = self.inside / whole if abs(whole) > _NOTHING else None
        self.positions = [
            PlaceFacts(position=p, word=flows.word(p), example=flows.examples.get(p))
            for p in flows.places
        ]
        self.suggested: dict[str, list[str]] = {}
        for vertex, title in pooled.suggested.items():
            self.suggested.setdefault(title, []).append(str(vertex))
        self.rows, self.edges = tuple(pooled.node_rows()), pooled.edge_rows()
        self._patterns = pooled.patterns
        self._told = GraphWords(flows, self.rows, self.edges, self._change_at)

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
            yield from (Line(self._told.sentence(row)) for row in largest_rows(steps, _SENTENCES))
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
        pooled = Pooled(flows, groups, own_position)
        pooled.count_once([pooled.sums_of_repeated(paths)])
        self._take_rows(pooled)

    def _listed(self) -> float:
        return self.inside

    def _blocks(self) -> Iterator[TextBlock]:
        yield from self._preamble()
        yield from self._body([[self.inside, INSIDE], *self._totals(OUTSIDE)], many=False)
        yield from self._closing()

    def _picture_rows(self) -> list[TokenLine]:
        return self._token_lines()

    def _change_at(self, position: GraphPlace) -> str:
        return self._changes.at(int(position)) if self._changes else EMBEDDINGS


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


def diagram_of(result: AboutGraph, edges: int | None = None) -> Diagram:
    """`edges` is how many to draw, largest first. What is not drawn goes into the nodes' stubs."""
    usual = round(_EDGES_PER_NODE * len(result))
    drawn = drawn_edges(result.edges, edges, usual, [row.name for row in result])
    boxes, rows = [_box(result, row, drawn) for row in result], result._picture_rows()
    if result._told.reads_several:
        boxes[-1] = boxes[-1]._replace(position=ALL_READ.position)
        rows.append(ALL_READ)
    links = [Link(e.name, e.sender, e.receiver, e.port, e.value, e.interval) for e in drawn]
    summary = (
        f"{share_sentence(result)} Drawn: {len(drawn):,} of {plural(len(result.edges), 'edge')}."
    )
    ports = PORT_NAMES if result._contrasted else {}
    against = any(row.group and row.group.endswith(AGAINST) for row in result)
    return Diagram(boxes, links, rows, summary, ports, _BOX_NUMBER, INTERVAL, against)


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
        result._told.sentence(row),
    )


def _node_link(result: AboutGraph) -> dict[str, Any]:
    """With every edge. Two nodes may be joined through several ports, so the port is the key."""
    facts = result.to_dict()
    nodes = [
        {"id": node.pop("name"), **node, "sentence": result._told.sentence(row)}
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
        f"Paths wholly within the {plural(count, 'node')} and their inputs give "
        f"{result._told.number(result.inside)} of the {what}, {result._told.number(whole)}{share}."
    )
