"""The mechanism as a graph: the largest nodes, and the exact sum of the paths along each edge."""

import os
from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module
from itertools import islice
from typing import NamedTuple, TypedDict

from jaxtyping import Float
from torch import Tensor

from pathsum.draw.blocks import Block, Cell, Line, Table, heading, note
from pathsum.many.means import dominance, interval_of
from pathsum.model.cases import Case
from pathsum.model.loading import Loaded
from pathsum.paths.sets import PathSet
from pathsum.questions.about import (
    INTERVAL,
    AboutModel,
    AboutTarget,
    First,
    blocks_of,
    closing,
    exact_for_each,
    first_row,
    interval_text,
    labelled,
    left_out,
    mean_totals,
    metric_name,
    notes_of,
    opening,
    position_of,
    skipped_lines,
    skips_of,
    totals,
)
from pathsum.questions.flows import (
    TARGET,
    Attended,
    EdgeRow,
    Flows,
    NodeRow,
    Place,
    Pooled,
    Reads,
    Site,
    Sizes,
    covectors_of,
    own_positions,
)
from pathsum.questions.groups import AUTO, Groups, by_hand, suggested_titles, with_members
from pathsum.questions.result import largest_rows
from pathsum.text import plural, quote

MOST_NODES = 200
_NOTHING = 1e-9
_EDGES_SHOWN, _SENTENCES = 15, 3
_PORTS = {"Q": "query", "K": "key", "V": "value"}
_INSIDE, _OUTSIDE = "paths wholly within these nodes", "paths that leave them on the way"


class PlaceFacts(TypedDict):
    """`word` is the token as it is shown, if all prompts have it there. `example` is the first's."""

    position: Place
    word: str | None
    example: str | None


class _Graph:
    """The facts that one prompt's graph shares with the mean of many."""

    rows: Sequence[NodeRow]

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a .dot file for Graphviz, or a .json file for networkx's `node_link_graph`."""
        import_module("pathsum.draw.graph_files").export(self, path)

    def _draw_from(self, flows: Flows, groups: Groups | str) -> None:
        whole = sum(flows.wholes) / len(flows.wholes)
        self.inside = sum(flows.insides) / len(flows.insides)
        self.share = self.inside / whole if abs(whole) > _NOTHING else None
        self.positions = [
            PlaceFacts(position=p, word=flows.word(p), example=flows.examples.get(p))
            for p in flows.places
        ]
        titles = suggested_titles(flows)
        self.suggested: dict[str, list[str]] = {}
        for site, title in titles.items():
            self.suggested.setdefault(title, []).append(str(site))
        if not isinstance(groups, str):
            titles = by_hand(flows.sites, groups)
        pooled = Pooled(flows, titles)
        self.rows, self.edges = tuple(pooled.node_rows()), pooled.edge_rows()


class PathGraph(_Graph, AboutTarget[NodeRow]):
    """`rest` is the sum of the paths that leave the nodes anywhere on their way."""

    def __init__(self, paths: PathSet, flows: Flows, groups: Groups | str) -> None:
        AboutTarget.__init__(self, paths, ())
        self._draw_from(flows, groups)

    def _listed(self) -> float:
        return self.inside


def flows_of(paths: PathSet, top: int, neurons: int = 0, groups: Groups | str = AUTO) -> Flows:
    """For one prompt. Groups by hand may add nodes."""
    covectors, sizes = covectors_of(paths, neurons), Sizes(own_positions)
    sizes.add(covectors)
    flows = Flows(chosen(sizes, top, neurons, groups), own_positions)
    flows.add(covectors, position_of(paths.run))
    return flows


def chosen(sizes: Sizes, top: int, neurons: int, groups: Groups | str) -> list[Site]:
    sites = sizes.choose(top, neurons)
    if not isinstance(groups, str):
        sites = with_members(sites, groups, sizes)
    return sorted(sites, key=lambda site: site.unit.depth)


class Measured(NamedTuple):
    """What the prompts of a mean have in common, and each one's line and totals."""

    case: Case
    first: First
    contrast: str | None
    lines: list[int]
    totals: Float[Tensor, "prompt"]
    constants: Float[Tensor, "prompt"]
    errors: Float[Tensor, "prompt"]
    skipped: list[tuple[int, str]]


class MeanGraph(_Graph, AboutModel[NodeRow]):
    def __init__(
        self,
        model: Loaded,
        measured: Measured,
        flows: Flows,
        groups: Groups | str,
        notes: Sequence[str],
    ) -> None:
        AboutModel.__init__(self, model, (), notes)
        self.mlp, self.metric = measured.case.view, metric_name(measured.case.metric)
        self.prompts, self.first = len(measured.lines), measured.first
        self.contrast = measured.contrast
        self.total = float(measured.totals.mean())
        self.interval = interval_of(measured.totals, flows.contents)
        self.constant = float(measured.constants.mean())
        self.error = max(measured.errors.tolist(), key=abs)
        self._draw_from(flows, groups)
        self.inside_interval = interval_of(
            measured.totals.new_tensor(flows.insides), flows.contents
        )
        self.rest = self.total - self.constant - self.inside
        self.skipped = skips_of(measured.skipped)
        totals = list(zip(measured.lines, measured.totals.tolist(), strict=True))
        self.notes += dominance(totals, "total")


Graph = PathGraph | MeanGraph


@blocks_of.register
def _one_graph(result: PathGraph) -> Iterator[Block]:
    yield from opening(result)
    yield from _body(result, [[result.inside, _INSIDE], *totals(result, _OUTSIDE)])
    yield from closing(result)


@blocks_of.register
def _mean_graph(result: MeanGraph) -> Iterator[Block]:
    yield from first_row(result, result.contrast)
    footer: list[list[Cell]] = [
        [result.inside, _INSIDE, interval_text(result.inside_interval)],
        [result.rest, f"rest: {_OUTSIDE}"],
        *mean_totals(result, "the prompts"),
    ]
    yield from _body(result, footer)
    yield note(
        f"{exact_for_each(contrasted=result.contrast is not None)} The nodes were chosen on the same "
        "prompts. A position is known by its name, or else counts from the end."
    )
    yield from skipped_lines(result.skipped)
    yield from notes_of(result)


def _body(result: Graph, sums: list[list[Cell]]) -> Iterator[Block]:
    many = isinstance(result, MeanGraph) and result.prompts > 1
    yield heading(
        "Nodes: all paths through each, and how much of that comes from, or goes to, nodes not listed"
    )
    intervals = [INTERVAL] if many else []

    def line(row: NodeRow | EdgeRow) -> list[Cell]:
        return [row.value, row.name, interval_text(row.interval)] if many else [row.value, row.name]

    nodes: list[list[Cell]] = []
    for row in result:
        from_others = None if row._is_source else row.other_in
        to_others = None if row.kind == TARGET else row.other_out
        nodes.append([*line(row), from_others, to_others])
    headers = ["value", "node", *intervals, "from others", "to others"]
    yield labelled(Table(headers, nodes), result.rows)
    for row in (row for row in result if row.group):
        yield Line([f"{row.name}:", *(member.name for member in row.members)])
    yield heading("Edges: all paths that go straight from one node to the next")
    shown = result.edges[:_EDGES_SHOWN]
    edges = [*map(line, shown), *left_out(result.edges, shown, "smaller edges")]
    yield Table(["value", "edge", *intervals], edges)
    yield heading(share_sentence(result))
    headers = ["value", "paths", *intervals]
    yield Table(headers, [], [cells[: len(headers)] for cells in sums])
    steps = [row for row in result if row.members and row._units[0].layer >= 0]
    if steps:
        yield heading("The largest nodes in words")
        yield from (Line(node_sentence(result, row)) for row in largest_rows(steps, _SENTENCES))
        yield Line("")
    if result.suggested and not any(row.group for row in result):
        yield note('Some nodes have similar edges. `groups="auto"` draws each such set as one.')


def share_sentence(result: Graph) -> str:
    count = sum(unit.layer >= 0 for row in result for unit in row._units)
    whole = result.total - result.constant
    what = "difference" if result.contrast else "sum of all paths"
    share = "" if result.share is None else f", or {result.share:.0%}"
    return (
        f"Paths wholly within the {plural(count, 'node')} and their inputs give {result.inside:+.3f} "
        f"of the {what}, {whole:+.3f}{share}."
    )


def node_pattern(row: NodeRow) -> str | None:
    """A pattern whose sum is the node's value. A group has none: a path may enter it twice."""
    if len(row.members) != 1:
        return None
    name = row.members[0].name
    return f"{name} > ..." if row._is_source else f"... > {name} > ..."


def node_sentence(result: Graph, row: NodeRow) -> str:
    """What it read, and what it changed."""
    name = row.name
    entering = _notable(edge for edge in result.edges if edge.receiver == name)
    leaving = _notable(edge for edge in result.edges if edge.sender == name)
    if row.kind == TARGET:
        written = f" Within the graph it gets most from {_senders(entering)}." if entering else ""
        return f"All paths add up to {row.value:+.3f} at {_place(result, row.position)}.{written}"
    sentences = [_what_it_reads(result, row)]
    links = []
    if entering:
        links.append(f"gets most from {_senders(entering)}")
    if leaving:
        links.append(f"{'changes' if result.contrast else 'feeds'} {_receivers(leaving)}")
    if links:
        sentences.append(f"Within the graph it {', and it '.join(links)}.")
    effect = "raises" if row.value > 0 else "lowers"
    sentences.append(f"In all it {effect} the target by {abs(row.value):.3f}.")
    return " ".join(sentences)


def _what_it_reads(result: Graph, row: NodeRow) -> str:
    at, unit = _place(result, row.position), row._units[0]
    name = f"The group [{row.group}]" if row.group else str(unit)
    name += f" ({quote(row.label[:60])})" if row.label else ""
    if row.reads:
        return f"{name} at {at} {_attends(result, row.reads, row.position)}."
    if row.kind == "input":
        if isinstance(result, PathGraph) and result.contrast:
            return f"At {at} the contrast has {quote(result.contrast[int(row.position)])}."
        if result.contrast:
            return f"At {at} the contrasts have other tokens."
        return f"The input at {at} is the token, its position and the biases."
    if row.kind == "routing":
        return f"At {at} the two runs share the work differently among the experts."
    if row._is_source:
        what = "the change in what" if result.contrast else "what"
        return f"Paths start at {what} {name} writes at {at}."
    return f"{name} works on the stream at {at}."


def _attends(result: Graph, reads: Reads, own: Place) -> str:
    def weights(each: Attended) -> str:
        on_prompt, *other = each["weights"]
        against = f", against {other[0]:.2f} on the contrast" if other else ""
        return f"{_place(result, each['position'])} (attention {on_prompt:.2f}{against})"

    first = reads["attention"][0]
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
        f"{edge.sender} ({edge.value:+.3f}{f', by its {_PORTS[edge.port]}' if edge.port else ''})"
        for edge in edges
    )


def _receivers(edges: Sequence[EdgeRow]) -> str:
    def receiver(edge: EdgeRow) -> str:
        if edge.receiver == TARGET:
            return "the target directly"
        return f"the {_PORTS[edge.port]} of {edge.receiver}" if edge.port else edge.receiver

    return " and ".join(f"{receiver(edge)} ({edge.value:+.3f})" for edge in edges)


def _notable(edges: Iterable[EdgeRow]) -> list[EdgeRow]:
    """The largest, and the next unless it is far smaller."""
    two = list(islice(edges, 2))
    return [edge for edge in two if abs(edge.value) >= abs(two[0].value) / 5]


def _place(result: Graph, position: Place) -> str:
    word = next(facts["word"] for facts in result.positions if facts["position"] == position)
    return f"{position}:{word}" if word else f"@{position}"
