"""A graph's nodes in words: what each one read, and what it changed."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from pathsum.draw.marks import in_digits
from pathsum.model.units import PORT_NAMES
from pathsum.questions.flows import Attended, Flows, GraphPlace, Reads
from pathsum.questions.graph_nodes import TARGET, EdgeRow, NodeRow
from pathsum.questions.two_runs import remainder_sentence
from pathsum.text import places_for, quote

EMBEDDINGS = "the two models' embeddings differ"
_NOTICEABLY = 1.1
_WITH_NO_WEIGHTS = {
    "Q": "looks up something else in its memory",
    "K": "responds to a change in the key under which it stored {}",
    "V": "recalls what it stored at {}",
    "W": "responds to a change in how strongly it stored {}",
    "D": "responds to a change in how much it forgot at {}",
    "G": "lets another share through its gate",
}


class GraphWords:
    """`change_at` says how the inputs of two runs differ at a place."""

    def __init__(
        self,
        flows: Flows,
        nodes: Sequence[NodeRow],
        edges: Sequence[EdgeRow],
        change_at: Callable[[GraphPlace], str],
    ) -> None:
        self.reads_several, self._edges = flows.reads_several, edges
        self._contrasted, self._other_run = flows.contrasted, flows.difference.names[1]
        self._many = len(flows.values) > 1
        self._digits = places_for(row.value for row in nodes)
        self._words = {place: flows.word(place) for place in flows.places}
        inputs = [row.position for row in nodes if row.kind == "input" and flows.contrasted]
        self._changes = {place: change_at(place) for place in inputs}

    def number(self, value: float) -> str:
        return in_digits(value, self._digits)

    def sentence(self, row: NodeRow) -> str:
        entering = _notable(edge for edge in self._edges if edge.receiver == row.name)
        leaving = _notable(edge for edge in self._edges if edge.sender == row.name)
        senders = " and ".join(map(self._sender, entering))
        if row.kind == TARGET:
            written = f" Within the graph it gets most from {senders}." if entering else ""
            at = "all the positions read" if self.reads_several else self._place(row.position)
            return f"All paths add up to {self.number(row.value)} at {at}.{written}"
        sentences, links = [self._what_it_reads(row)], []
        if entering:
            links.append(f"gets most from {senders}")
        if leaving:
            receivers = " and ".join(map(self._receiver, leaving))
            links.append(f"{'changes' if self._contrasted else 'feeds'} {receivers}")
        if links:
            sentences.append(f"Within the graph it {', and it '.join(links)}.")
        effect = "raises" if row.value > 0 else "lowers"
        in_all = f"it {effect} the target by {self.number(row.value).lstrip('+-')}"
        cancels = leaving and abs(leaving[0].value) > _NOTICEABLY * abs(row.value)
        sentences.append(
            f"{'Its ways out partly cancel, so in' if cancels else 'In'} all {in_all}."
        )
        return " ".join(sentences)

    def _what_it_reads(self, row: NodeRow) -> str:
        at, unit = self._place(row.position), row._units[0]
        name = f"The group [{row.group}]" if row.group else str(unit)
        name += f" ({quote(row.label[:60])})" if row.label else ""
        if row.reads:
            return f"{name} at {at} {self._attends(row, row.reads)}."
        if row.kind == "input":
            if self._contrasted:
                return f"At {at} {self._changes[row.position]}."
            return f"The input at {at} is the token, its position and the biases."
        if not row.group and (sentence := remainder_sentence(unit, at)):
            return sentence
        if row._is_source:
            what = "the change in what" if self._contrasted else "what"
            return f"Paths start at {what} {name} writes at {at}."
        return f"{name} works on the stream at {at}."

    def _attends(self, row: NodeRow, reads: Reads) -> str:
        attention = "mean attention" if self._many or row.members[1:] else "attention"

        def weights(each: Attended) -> str:
            on_prompt, *other = each["weights"]
            against = f", against {other[0]:.2f} {self._other_run}" if other else ""
            return f"{self._place(each['position'])} ({attention} {on_prompt:.2f}{against})"

        first = reads["attention"][0]
        if not first["weights"]:
            return _WITH_NO_WEIGHTS[reads["port"]].format(self._place(first["position"]))
        if reads["port"] == "Q":
            shifts = [
                f"{'more' if each['weights'][0] > each['weights'][1] else 'less'} at {weights(each)}"
                for each in reads["attention"]
            ]
            return f"looks {' and '.join(shifts)}"
        if reads["port"] == "K":
            return f"responds to a change in the key at {weights(first)}"
        verb = "reads" if first["position"] == row.position else "brings over"
        return f"{verb} what is at {weights(first)}"

    def _sender(self, edge: EdgeRow) -> str:
        way = f", by its {PORT_NAMES[edge.port]}" if edge.port else ""
        return f"{edge.sender} ({self.number(edge.value)}{way})"

    def _receiver(self, edge: EdgeRow) -> str:
        name = "the target directly" if edge.receiver == TARGET else edge.receiver
        way = f"the {PORT_NAMES[edge.port]} of " if edge.port else ""
        return f"{way}{name} ({self.number(edge.value)})"

    def _place(self, position: GraphPlace) -> str:
        return f"{position}:{word}" if (word := self._words[position]) else f"@{position}"


def _notable(edges: Iterable[EdgeRow]) -> list[EdgeRow]:
    """The largest, and the next unless it is far smaller."""
    two = list(islice(edges, 2))
    return [edge for edge in two if abs(edge.value) >= abs(two[0].value) / 5]
