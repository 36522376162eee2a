"""One prompt and what is asked of it, in token ids, and the ways to name its positions."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from numbers import Integral
from typing import NamedTuple

from torch import Tensor

from pathsum.errors import PathsumError
from pathsum.text import quote

VIEWS = ("carry", "source", "step")
METRICS = ("logit", "logprob", "prob", "kl")


class Named(NamedTuple):
    """A position such as @target."""

    name: str


EACH = Named("*")  # every position, and in a sweep each in turn
ANSWER = Named("answer")  # the tokens of a whole answer, as they follow the prompt

Metric = str | Callable[[Tensor], object]  # A function takes the logits at the position read.
Span = tuple[int, int]  # both ends included
Where = Span | Named | str  # Text is one token, or several in a row.


@dataclass(frozen=True, eq=False)
class Case:
    """With no target and no direction, the target is the model's top prediction."""

    ids: tuple[int, ...]
    tokens: tuple[str, ...]
    position: int
    target: tuple[int, ...] = ()
    versus: tuple[int, ...] = ()
    raw: bool = False
    direction: Tensor | None = None
    layer: int | None = None  # where the direction is read, if not after the final norm
    view: str = "carry"
    contrast: tuple[int, ...] | None = None
    metric: Metric = "logit"
    weights: tuple[float, ...] = ()  # one for each token of the target, if it is weighted
    answers: tuple[tuple[int, ...], tuple[int, ...]] | None = None  # target and versus, if whole
    has_bos: bool = False
    line: int = 0
    places: Mapping[str, str] = field(default_factory=dict)  # a file's own names for positions
    roles: Mapping[str, frozenset[int]] = field(default_factory=dict)  # who speaks where in a chat
    notes: tuple[str, ...] = ()
    written: "Case | None" = None  # what names its positions, if it was reversed or continued

    @cached_property
    def words(self) -> list[str]:
        """The tokens as they are shown."""
        return ["BOS"] * self.has_bos + list(map(quote, self.tokens[self.has_bos :]))

    @cached_property
    def changed(self) -> list[int]:
        """The positions at which the contrast has another token."""
        pairs = zip(self.ids, self.contrast or self.ids, strict=True)
        return [position for position, (own, other) in enumerate(pairs) if own != other]

    @cached_property
    def named(self) -> dict[str, frozenset[int]]:
        """The file's own named positions, then the changed tokens, the target and the versus."""
        named = {name: self._place(text) for name, text in self.places.items()}
        if self.changed:
            named.setdefault("changed", frozenset(self.changed))
        for name, tokens in (("target", self.target), ("versus", self.versus)):
            found = [position for position, token in enumerate(self.ids) if (token,) == tokens]
            for count, position in enumerate(found, 1):
                named.setdefault(name if count == 1 else f"{name}{count}", frozenset([position]))
        return named

    def positions(self, where: Where) -> frozenset[int]:
        """The positions that follow an @."""
        if self.written and self.written.answers and where == ANSWER:
            return frozenset(range(len(self.written.ids), len(self.ids)))
        if self.written:
            return self.written.positions(where)
        if where == EACH:
            return frozenset(range(len(self.ids)))
        if isinstance(where, Named):
            named = {**self.roles, **self.named}
            if where.name not in named:
                raise PathsumError(
                    f"The prompt has no position named {where.name}. {_advice(where.name)}"
                )
            return named[where.name]
        if isinstance(where, str):
            return frozenset(position for span in self._spans(where) for position in span)
        first, last = (position_index(end, len(self.ids)) for end in where)
        if first > last:
            raise PathsumError(
                f"Positions {where[0]}..{where[1]} run backwards. Put the first first."
            )
        return frozenset(range(first, last + 1))

    def _place(self, text: str) -> frozenset[int]:
        """A file names a position by its number, or by the text that first stands there."""
        if re.fullmatch(r"\s*-?[0-9]{1,9}\s*", text):
            return frozenset([position_index(int(text), len(self.ids))])
        # A spreadsheet may have stripped its space.
        spans = self._occurrences(text) or self._spans(" " + text.strip())
        return frozenset(spans[0])

    def _spans(self, text: str) -> list[range]:
        if spans := self._occurrences(text):
            return spans
        near = [token for token in self.tokens if token.strip().lower() == text.strip().lower()]
        near += [" " + text] if self._occurrences(" " + text) else []
        advice = f"Did you mean {quote(near[0])}?" if near else "Give a position instead."
        raise PathsumError(
            f"No token of the prompt is {quote(text[:80])}, and no run of tokens. {advice}"
        )

    def _occurrences(self, text: str) -> list[range]:
        """Each token that is this text, or if there is none, each run of tokens that spells it."""
        if text in self.tokens:
            return [range(n, n + 1) for n, token in enumerate(self.tokens) if token == text]
        offsets = list(accumulate(map(len, self.tokens), initial=0))
        joined, position_at = "".join(self.tokens), {offset: n for n, offset in enumerate(offsets)}
        return [
            range(n, position_at[offset + len(text)])
            for n, offset in enumerate(offsets)
            if text and joined.startswith(text, offset) and offset + len(text) in position_at
        ]


def _advice(name: str) -> str:
    if name == "changed":
        return (
            "That names the tokens that a contrast changes, and there is no contrast. "
            "A run uses its rows' contrasts only with `pairs=True`."
        )
    if name in ("system", "user", "assistant"):
        return (
            "That names the words of a role in a chat, if it has any. Give `chat=True`, and for the "
            "assistant an opening."
        )
    if (side := name.rstrip("0123456789")) in ("target", "versus"):
        return f"That is where the {side} stands in the prompt, if it is given and is one token."
    return f'In a file, add a column at_{name}. A token goes in quotes, as in @" Mary".'


def position_index(position: object, length: int) -> int:
    """A position counted from 0. Negative ones count from the end."""
    if isinstance(position, bool) or not isinstance(position, Integral):
        raise PathsumError(f"A position is a whole number or some text, not {str(position)[:80]}.")
    if not -length <= int(position) < length:
        raise PathsumError(
            f"Position {str(position)[:80]} does not exist: the prompt has positions 0 to "
            f"{length - 1}, and -1 is the last."
        )
    return int(position) % length


def batches(cases: Sequence[Case], rows: int) -> Iterator[Sequence[Case]]:
    """Batches of about `rows` tokens. None is padded.

    Each has one length, one position read, and one kind of target: tokens or a direction.
    """
    groups = defaultdict(list)
    for case in cases:
        groups[len(case.ids), case.position, case.direction is None].append(case)
    for (length, *_), alike in groups.items():
        size = max(1, rows // length)
        for start in range(0, len(alike), size):
            yield alike[start : start + size]
