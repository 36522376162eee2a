"""Nodes that play the same part, as one node: named by hand, or suggested by their edges."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from pathsum.dictionaries.dictionary import Dictionary
from pathsum.errors import PathsumError
from pathsum.grammar.parser import parse_site
from pathsum.grammar.patterns import Choice, Name, Placed, check_name, named_dictionaries
from pathsum.model.cases import ONLY, Case, Where, is_position
from pathsum.model.transformer import Transformer
from pathsum.model.units import DICTIONARY_KINDS, PORTS, Unit
from pathsum.questions.flows import Flows, GraphPlace, NodeSizes, Placing, Vertex, membership
from pathsum.text import quote

AUTO = "auto"
AGAINST = ", against"  # ends the title of a group that lowers the target
_VERBS = {"Q": "look at", "K": "match", "V": "move", "W": "store", "D": "forget at", "G": "gate at"}
_ALIKE = 0.5  # the product of two cosines: of what two nodes read, and of what they feed
MOST_NODES = 200
_KINDS = ("head", "mlp", "neuron", "feature")
_LONGEST_TITLE = 60
_EXAMPLE = '{"name movers": "L9H9, L9H6, L10H0"}'

GroupsLike = Mapping[str, str | Sequence[str]] | str | None


class Member(NamedTuple):
    """Some units as they were written, at these places or at any."""

    text: str
    name: Name
    places: Collection[GraphPlace] | None

    @property
    def unit(self) -> Unit | None:
        """The only one that it names, if it is no range."""
        kind, layers, numbers = self.name.kind, self.name.layers, self.name.numbers
        if layers is None or layers[0] != layers[1]:
            return None
        if kind == "mlp":
            return Unit(kind, layers[0])
        return Unit(kind, layers[0], numbers[0]) if numbers and numbers[0] == numbers[1] else None

    def covers(self, vertex: Vertex) -> bool:
        here = self.places is None or vertex.place in self.places
        return here and vertex.unit.layer >= 0 and self.name.covers(vertex.unit)


Groups = Mapping[str, Sequence[Member]]


def groups_of(
    given: GroupsLike,
    weights: Transformer,
    dictionaries: Sequence[Dictionary],
    case: Case,
    placing: Placing,
) -> Groups | str:
    """Positions are read on this case, which of many prompts is the first."""
    if given is None or (isinstance(given, str) and given == AUTO):
        return given or {}
    if not isinstance(given, Mapping):
        raise PathsumError(
            f'groups is {str(given)[:80]!r}, but it must be "{AUTO}" or a dict such as {_EXAMPLE}.'
        )
    places, groups = placing(case), dict[str, list[Member]]()
    for title, written in given.items():
        if not isinstance(title, str) or not 0 < len(title.strip()) <= _LONGEST_TITLE:
            raise PathsumError(
                f"A group's name is text of 1 to {_LONGEST_TITLE} characters, not {str(title)[:80]!r}."
            )
        texts = written if isinstance(written, list | tuple) else [written]
        if not texts or any(not str(text).strip() for text in texts):
            raise PathsumError(f"The group {title!r} is empty. Give it heads, as in {_EXAMPLE}.")
        groups[title] = []
        for piece in (piece for text in texts for piece in parse_site(text)):
            for name, where in _names(piece, None):
                if name.kind in DICTIONARY_KINDS:
                    named_dictionaries(name, dictionaries)
                else:
                    check_name(name, weights)
                at = None if where is None else {places[j] for j in case.positions(where)}
                text = str(name if where is None else Placed(name, where))
                groups[title].append(Member(text, name, at))
    if sum(map(len, groups.values())) > MOST_NODES:
        raise PathsumError(f"The groups name over {MOST_NODES} units. Name fewer.")
    return groups


def _names(piece: object, where: Where | None) -> Iterator[tuple[Name, Where | None]]:
    if isinstance(piece, Choice):
        for item in piece.items:
            yield from _names(item, where)
    elif isinstance(piece, Placed) and where is None:
        yield from _names(piece.inner, piece.where)
    elif isinstance(piece, Name) and piece.kind in _KINDS and not piece.ports:
        yield piece, where
    else:
        raise PathsumError(
            "A group holds heads, MLPs, neurons or features, with no ports and no arrows. Write "
            'them like "L9H9, L9H6@14, L10H*".'
        )


def with_members(vertices: Sequence[Vertex], groups: Groups, sizes: NodeSizes) -> list[Vertex]:
    """A unit that a group names joins the graph, where it is largest, if it was not chosen."""
    found = list(vertices)
    for member in (member for members in groups.values() for member in members):
        if any(map(member.covers, found)):
            continue
        if member.unit is None:
            raise PathsumError(
                f"{member.text} is none of the graph's nodes. Name its units one by one to add them, "
                "or raise `top=`."
            )
        sized = {Vertex(member.unit, place): size for place, size in sizes.of(member.unit).items()}
        if not (possible := list(filter(member.covers, sized))):
            raise PathsumError(f"No path to the target takes {member.text}. {_advice(member.unit)}")
        found.append(max(possible, key=sized.__getitem__))
    return found


def _advice(unit: Unit) -> str:
    if unit.kind == "mlp":
        return 'An MLP is a node with `mlp="step"` or `mlp="source"`, unless there are `neurons=`.'
    if unit.kind == "neuron":
        return "A neuron is a node only with `neurons=`."
    return "Leave it out of its group, or give another position."


def by_hand(vertices: Sequence[Vertex], groups: Groups) -> dict[Vertex, str]:
    """The title of each vertex that is in a group."""
    titles: dict[Vertex, str] = {}
    for title, members in groups.items():
        if any(title == str(vertex.unit) for vertex in vertices):
            raise PathsumError(f"{title} is the name of a node. Give the group another.")
        for vertex in (
            vertex for member in members for vertex in vertices if member.covers(vertex)
        ):
            if titles.setdefault(vertex, title) != title:
                raise PathsumError(
                    f"{vertex} is in both {quote(titles[vertex])} and {quote(title)}. Keep it in one."
                )
    return titles


def suggested_titles(flows: Flows) -> dict[Vertex, str]:
    """A number tells apart two groups that would have one name at one place."""
    titles, used = dict[Vertex, str](), Counter[tuple[str, GraphPlace]]()
    for members in _suggested(flows):
        title, place = _title(flows, members), flows.vertices[members[0]].place
        used[title, place] += 1
        title += f" ({used[title, place]})" if used[title, place] > 1 else ""
        titles |= {flows.vertices[n]: title for n in members}
    return titles


def _title(flows: Flows, members: list[int]) -> str:
    """Heads are named for what they do with their attention, and anything else for its kind."""
    kind = flows.vertices[members[0]].unit.kind
    title = "MLPs" if kind == "mlp" else f"{kind}s"
    if kind == "head":
        reads = flows.reading(members)
        port, first = reads["port"], reads["attention"][0]
        place, weights, verb = first["position"], first["weights"], _VERBS[port]
        if port == "Q" and not weights:
            verb = "look up from"
        elif port == "Q" and weights[0] < weights[1]:
            verb = "look away from"
        elif port == "V" and place == flows.vertices[members[0]].place:
            verb = "read"
        title = f"{verb} {_in_words(flows, place)}"
    helps = sum(values[members].sum() for values in flows.values) > 0
    return title if helps else title + AGAINST


def _in_words(flows: Flows, place: GraphPlace) -> str:
    if word := flows.word(place):
        return f"{place}:{word}"
    name = str(place).removesuffix(ONLY)
    return f"position {name}" if is_position(name) else f"the {name} token"


def _suggested(flows: Flows) -> list[list[int]]:
    """Sets of two or more vertices at one place, of one kind and sign, that read and feed alike.

    The two most alike sets are joined, for as long as their members are alike enough on average.
    """
    vertices, values = flows.vertices, torch.stack(flows.values).mean(0).tolist()
    # Where later steps undo what a node writes to the target, what it writes gives its sign.
    direct = torch.stack(flows.edges).mean(0)[:, -1, -1].tolist()
    values = [max(both, key=abs) for both in zip(values, direct, strict=True)]
    alike = _cosines(_what_is_read(flows)) * _cosines(_what_is_fed(flows))
    families: dict[object, list[list[int]]] = defaultdict(list)
    for n, (unit, place) in enumerate(vertices):
        if unit.layer >= 0 and not unit.owner:
            families[unit.kind, vertices[n] in flows.attending, place, values[n] > 0].append([n])
    found = [joined for sets in families.values() for joined in _joined(sets, alike)]
    return sorted(sorted(joined) for joined in found if len(joined) > 1)


def _joined(sets: list[list[int]], alike: Float[Tensor, "vertex vertex"]) -> list[list[int]]:
    while len(sets) > 1:
        means = alike.new_zeros(len(sets), len(alike))
        for mean, members in zip(means, sets, strict=True):
            mean[members] = 1 / len(members)
        between = (means @ alike @ means.T).triu(1)
        if between.max() < _ALIKE:
            break
        first, second = divmod(int(between.argmax()), len(sets))
        sets[first] += sets.pop(second)
    return sets


def _what_is_read(flows: Flows) -> Float[Tensor, "vertex way"]:
    """A head's paths by port and place. A query's are shared out by how its attention shifts."""
    places = flows.places
    reads = torch.stack([flows.reads[place] for place in places], -1).abs()
    if flows.contrasted:
        attention = torch.stack([flows.attention[place] for place in places], -1)
        shifts = (attention[:, 0] - attention[:, 1]).abs()
        shifts[:, [n for n, place in enumerate(places) if place in flows.bos]] = 0
        query = PORTS.index("Q")
        own = [n for n, vertex in enumerate(flows.vertices) if vertex in flows.attending]
        reads[own, query] = reads[own, query].sum(-1, keepdim=True) * normalize(shifts[own], dim=-1)
    # Whatever is no head reads its own position, and only that.
    in_place = reads.new_tensor([vertex.unit.kind != "head" for vertex in flows.vertices])
    return torch.cat([reads.flatten(1), in_place[:, None]], 1)


def _what_is_fed(flows: Flows) -> Float[Tensor, "vertex way"]:
    """The sizes of a node's edges by the place and port that they enter, and into the target."""
    edges, places = torch.stack(flows.edges).mean(0).abs(), flows.places
    owners = [*(places.index(vertex.place) for vertex in flows.vertices), len(places)]
    return torch.einsum("srp,rq->sqp", edges, membership(owners, len(places) + 1)).flatten(1)


def _cosines(rows: Float[Tensor, "vertex way"]) -> Float[Tensor, "vertex vertex"]:
    directions = normalize(rows, dim=-1)
    return directions @ directions.T
