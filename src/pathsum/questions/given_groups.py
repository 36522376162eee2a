"""A graph's size and its groups, as a caller gives them."""

from collections.abc import Iterator, Mapping, Sequence

from pathsum.dictionaries.dictionary import Dictionary
from pathsum.errors import PathsumError, check_count
from pathsum.grammar.parser import parse_site
from pathsum.grammar.patterns import Choice, Name, Placed, check_name, named_dictionaries
from pathsum.model.cases import Case, Where
from pathsum.model.transformer import Transformer
from pathsum.model.units import DICTIONARY_KINDS
from pathsum.questions.flows import Placing
from pathsum.questions.graph import MOST_NODES
from pathsum.questions.groups import AUTO, Groups, Member

_KINDS = ("head", "mlp", "neuron", "feature")
_LONGEST_TITLE = 60
_EXAMPLE = '{"name movers": "L9H9, L9H6, L10H0"}'

GroupsLike = Mapping[str, str | Sequence[str]] | str | None


def check_sizes(top: object, neurons: object) -> None:
    check_count("top", top, MOST_NODES)
    check_count("neurons", neurons, MOST_NODES, least=0)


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
