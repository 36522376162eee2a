"""A graph as tables, and each of its nodes in words."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from pathsum.answers.flows import Place
from pathsum.answers.graph import Graph, MeanGraph, PathGraph
from pathsum.answers.nodes import TARGET, Attended, EdgeRow, NodeRow, Reads
from pathsum.answers.result import largest_rows
from pathsum.report.blocks import Block, Cell, Line, Table, heading, note
from pathsum.report.lines import (
    blocks_of,
    closing,
    labelled,
    left_out,
    notes_of,
    opening,
    totals,
)
from pathsum.report.runs import (
    INTERVAL,
    exact_for_each,
    first_row,
    interval_text,
    mean_totals,
    skipped_lines,
)
from pathsum.text import plural, quote

_EDGES_SHOWN, _SENTENCES = 15, 3
_PORTS = {"Q": "query", "K": "key", "V": "value"}
_INSIDE, _OUTSIDE = "paths wholly within these nodes", "paths that leave them on the way"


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
