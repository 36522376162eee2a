"""One prompt and what is asked of it, in token ids, and the ways to name its positions."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from numbers import Integral
from statistics import fmean
from typing import NamedTuple

from torch import Tensor

from pathsum.errors import PathsumError
from pathsum.text import quote

VIEWS = ("carry", "source", "step")
METRICS = ("logit", "logprob", "prob", "kl")


class Named(NamedTuple):
    """A position such as @target."""

    name: str


@dataclass(frozen=True)
class Aligned:
    """The positions that go by one name among many prompts. A prompt may have none."""

    name: int | str


EACH = Named("*")  # every position, and in a sweep each in turn
ANSWER = Named("answer")  # the tokens of a whole answer, as they follow the prompt

Metric = str | Callable[[Tensor], object]  # A function takes the logits at the position read.
Span = tuple[int, int]  # both ends included
Where = Span | Named | Aligned | str  # Text is one token, or several in a row.


class Answer(NamedTuple):
    """Each token is predicted at the one of its case's `reads` that has this number."""

    tokens: tuple[int, ...]
    reads: tuple[int, ...]


class Answers(NamedTuple):
    target: tuple[Answer, ...]
    versus: tuple[Answer, ...]


@dataclass(frozen=True, eq=False)
class Case:
    """With no target and no direction, the target is the model's top prediction.

    If `answers` count whole, `target` and `versus` are their first tokens. All but their last ones
    stand after the prompt, in `ids` and in any contrast, where each follows one of `parents`.
    """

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
    weights: tuple[float, ...] = ()  # one for each token or answer of the target, if it is weighted
    answers: Answers | None = None
    parents: tuple[int, ...] = ()
    shared: int = 0  # how many of those every answer begins with
    has_bos: bool = False
    line: int = 0
    places: Mapping[str, str] = field(default_factory=dict)  # a file's own names for positions
    roles: Mapping[str, frozenset[int]] = field(default_factory=dict)  # who speaks where in a chat
    notes: tuple[str, ...] = ()
    original: "Case | None" = (
        None  # the case as it was asked, if it was changed; @names refer to it
    )

    @property
    def length(self) -> int:
        """The prompt's own."""
        return len(self.ids) - len(self.parents)

    @property
    def reads(self) -> list[int]:
        """The positions whose predictions count."""
        return [self.position, *(range(self.length, len(self.ids)) if self.answers else ())]

    @property
    def content(self) -> Hashable:
        """What copies of a row share."""
        case = self.original or self
        return case.ids, case.contrast, case.position, case.answers or (case.target, case.versus)

    def unanswered(self) -> "Case":
        """The prompt alone, for a job that does not measure the target. That still names positions."""
        alone = replace(
            self,
            ids=self.ids[: self.length],
            tokens=self.tokens[: self.length],
            contrast=self.contrast and self.contrast[: self.length],
            position=self.parents[0] if self.parents else self.position,
            parents=(),
            shared=0,
        )
        original = self.original.unanswered() if self.original else alone
        return replace(alone, answers=None, versus=(), weights=(), original=original)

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
        if self.original:
            return self.original.named
        named = {name: self._place(text) for name, text in self.places.items()}
        if self.changed:
            named.setdefault("changed", frozenset(self.changed))
        for name, answers in zip(Answers._fields, self.sides(self.target), strict=True):
            for count, span in enumerate(self._copies_of(answers), 1):
                named.setdefault(name if count == 1 else f"{name}{count}", frozenset(span))
        if self.answers or self.parents:
            named.setdefault(ANSWER.name, frozenset(range(self.length, len(self.ids))))
        return named

    @cached_property
    def aligned(self) -> list[int | str]:
        """What each position is called among many prompts, so that they can be compared.

        That is its first name, or else it is counted from the prompt's end. Position 0 stays itself.
        """
        names: dict[int, int | str] = {0: 0}
        for name, positions in reversed(self.named.items()):
            names |= dict.fromkeys(positions, name)
        length = (self.original or self).length
        return [names.get(position, position - length) for position in range(len(self.ids))]

    def sides(self, target: Sequence[int]) -> Answers:
        """The target and the versus as answers. `target` has the prediction, if none was given."""
        each = (tuple(Answer((token,), (0,)) for token in side) for side in (target, self.versus))
        return self.answers or Answers(*each)

    def positions(self, where: Where) -> frozenset[int]:
        """The positions that follow an @."""
        if self.original:
            return self.original.positions(where)
        if where == EACH:
            return frozenset(range(len(self.ids)))
        if isinstance(where, Aligned):
            return frozenset(n for n, name in enumerate(self.aligned) if name == where.name)
        if isinstance(where, Named):
            named = {**self.roles, **self.named}
            if where.name not in named:
                raise PathsumError(
                    f"The prompt has no position named {where.name}. {_advice(where.name)}"
                )
            return named[where.name]
        if isinstance(where, str):
            return frozenset(position for span in self._spans(where) for position in span)
        first, last = map(self.index, where)
        if first > last:
            raise PathsumError(
                f"Positions {where[0]}..{where[1]} run backwards. Put the first first."
            )
        # Answers that begin alike are told apart only after that, so the prompt's end is there too.
        return frozenset(range(first, last + 1 + (self.shared if where[1] == -1 else 0)))

    def index(self, position: object) -> int:
        """A position counted from 0. Negative ones count from the end of the prompt."""
        if isinstance(position, bool) or not isinstance(position, Integral):
            raise PathsumError(
                f"A position is a whole number or some text, not {str(position)[:80]}."
            )
        number = int(position)
        if not -self.length <= number < len(self.ids):
            raise PathsumError(
                f"Position {str(position)[:80]} does not exist: the prompt has positions 0 to "
                f"{self.length - 1}, and -1 is the last."
            )
        return number + self.length if number < 0 else number

    def _copies_of(self, answers: Sequence[Answer]) -> list[range]:
        """Where the prompt holds an answer, if there is just one."""
        if len(answers) != 1:
            return []
        tokens, size = answers[0].tokens, len(answers[0].tokens)
        starts = range(self.length + 1 - size)
        return [range(n, n + size) for n in starts if self.ids[n : n + size] == tokens]

    def _place(self, text: str) -> frozenset[int]:
        """A file names a position by its number, or by the text that first stands there."""
        if re.fullmatch(r"\s*-?[0-9]{1,9}\s*", text):
            return frozenset([self.index(int(text))])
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
        tokens = self.tokens[: self.length]
        if text in tokens:
            return [range(n, n + 1) for n, token in enumerate(tokens) if token == text]
        offsets = list(accumulate(map(len, tokens), initial=0))
        joined, position_at = "".join(tokens), {offset: n for n, offset in enumerate(offsets)}
        return [
            range(n, position_at[offset + len(text)])
            for n, offset in enumerate(offsets)
            if text and joined.startswith(text, offset) and offset + len(text) in position_at
        ]


def _advice(name: str) -> str:
    if name == "changed":
        return "That names the tokens that a contrast changes, and there is no contrast."
    if name == ANSWER.name:
        return "That names the tokens of an answer that has several."
    if name in ("system", "user", "assistant"):
        return (
            "That names the words of a role in a chat, if it has any. Give `chat=True`, and for the "
            "assistant an opening."
        )
    if (side := name.rstrip("0123456789")) in ("target", "versus"):
        return f"That is where the {side} stands in the prompt, if one was given and it does."
    return f'In a file, add a column at_{name}. A token goes in quotes, as in @" Mary".'


def shared_names(cases: Sequence[Case]) -> list[int | str] | None:
    """Every aligned name, in their usual order. None if the prompts line up as they stand."""
    if all(case.aligned == cases[0].aligned for case in cases):
        return None
    distances = defaultdict(list)
    for case in cases:
        for position, name in enumerate(case.aligned):
            distances[name].append(position - case.length)
    return sorted(distances, key=lambda name: (name != 0, fmean(distances[name])))


def batches(cases: Sequence[Case], rows: int) -> Iterator[Sequence[Case]]:
    """Batches of about `rows` tokens. None is padded.

    Each has one length, one order of its tokens, and the same positions read.
    """
    groups = defaultdict(list)
    for case in cases:
        groups[len(case.ids), case.parents, tuple(case.reads)].append(case)
    for (length, *_), alike in groups.items():
        size = max(1, rows // length)
        for start in range(0, len(alike), size):
            yield alike[start : start + size]
