"""One prompt and what is asked of it, in token ids, and the ways to name its positions."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, groupby
from numbers import Integral
from statistics import fmean
from typing import NamedTuple, TypeVar

from torch import Tensor

from pathsum.errors import PathsumError
from pathsum.model.lineup import ContrastOnly, Slot
from pathsum.model.positions import Order
from pathsum.text import quote

VIEWS = ("carry", "source", "step")
METRICS = ("logit", "logprob", "prob", "kl")
# Both stand in place of a token's id, for the mean of all tokens. Only other ghosts see a ghost.
BLANK, GHOST = -1, -2


class Named(NamedTuple):
    """A position such as @target."""

    name: str


@dataclass(frozen=True)
class Aligned:
    """The positions that go by one name among many prompts, as in @-5.only. A prompt may have none."""

    name: int | str
    is_typed: bool = field(default=False, compare=False)  # and so may be misspelt


@dataclass(frozen=True)
class PartOf:
    """The first or the last token of a span, or those between: @subject.last."""

    where: "Where"
    part: str


class Noise(NamedTuple):
    """In place of the mean embedding, each blank is its own token's, plus so many times their spread."""

    times: float
    seed: int
    ids: tuple[int, ...]


SPAN_PARTS = {"first": slice(1), "middle": slice(1, -1), "last": slice(-1, None)}
ONLY = ".only"  # ends an aligned name that would otherwise mean more, or be missing in some prompt
_OWN_NAME = re.compile(r"changed|answer|(target|versus)[0-9]*")  # Any prompt may lack these.
ONWARD = 10**9  # the end of a span that also takes in every later token, as in @-1..
EACH = Named("*")  # every position, and in a sweep each in turn
CHANGED = "changed"  # the name of the positions at which a contrast differs
IN_CONTRAST = "_contrast"  # ends the name of a file's span, as it stands in the contrast
CONTRASTS_OWN = re.compile(r"c([0-9]{1,9})(?:\.\.c([0-9]{1,9}))?")  # its positions: c4, or c4..c6
ANSWER = Named("answer")  # the tokens of a whole answer, as they follow the prompt
CONTEXT = "context"  # the name of a context's tokens

Item = TypeVar("Item")
Metric = str | Callable[[Tensor], object]  # A function takes the logits at the position read.
Span = tuple[int, int]  # both ends included
Where = Span | Named | Aligned | PartOf | str  # Text is one token, or several in a row.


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

    A `contrast` has the token that meets each position, or else a ghost. If the lengths differ,
    `slots` has each position's place in the line that both prompts make together. The `extra` tokens
    that only the contrast has come last, in it and in `tokens`.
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
    noise: Noise | None = None
    slots: tuple[int, ...] = ()
    extra: int = 0
    metric: Metric = "logit"
    weights: tuple[float, ...] = ()  # one for each token or answer of the target, if it is weighted
    answers: Answers | None = None
    parents: tuple[int, ...] = ()
    shared: int = 0  # how many of those every answer begins with
    stretch: range | None = (
        None  # the positions read, if one answer stands there with its last token
    )
    has_bos: bool = False
    line: int = 0
    places: Mapping[str, str] = field(default_factory=dict)  # a file's own names for positions
    roles: Mapping[str, frozenset[int]] = field(default_factory=dict)  # who speaks where in a chat
    # The contrast's own positions under either kind of name, if the lengths differ.
    in_contrast: Mapping[str, Collection[int]] = field(default_factory=dict)
    narrowed: Collection[int | str] = ()  # the `narrowed_names` of the prompts that it is among
    notes: tuple[str, ...] = ()
    original: "Case | None" = (
        None  # the case as it was asked, if it was changed; @names refer to it
    )

    @property
    def length(self) -> int:
        """The prompt's own."""
        return self.shown - len(self.parents)

    @property
    def shown(self) -> int:
        """How many positions the prompt and its answers have."""
        return self.size - self.extra

    @property
    def size(self) -> int:
        """How many positions there are in all."""
        return len(self.slots or self.ids)

    @property
    def filled(self) -> tuple[int, ...]:
        """The ids, with a ghost for each token that only the contrast has."""
        return self.ids + (GHOST,) * (self.size - len(self.ids))

    def order(self, context: int) -> Order:
        """Of its `ids`. A prompt that is run alone needs no slots."""
        if len(self.ids) < self.size or not self.slots:
            return Order(len(self.ids), self.parents)
        ghosts = frozenset(j for j, token in enumerate(self.ids) if token == GHOST)
        return Order(self.size, self.parents, self.slots, ghosts, context)

    @cached_property
    def in_line(self) -> list[int]:
        """Every position, as the tokens are read. Those that only the contrast has know their names."""
        if not self.slots:
            return list(range(self.size))
        # An experiment may have exchanged the two prompts, and positions keep their names.
        exchanged = self.filled[-1] != GHOST
        contrast = self.ids if exchanged else self.contrast or ()
        positions, own = [], 0
        for j in sorted(range(self.size), key=self.slots.__getitem__):
            positions.append(j if j < self.shown else ContrastOnly(j, own))
            own += contrast[j] != GHOST
        return positions

    @cached_property
    def every_position(self) -> Sequence[int]:
        return sorted(self.in_line) if self.extra else range(self.size)

    @cached_property
    def contrast_positions(self) -> list[int]:
        """Where each of the contrast's own tokens stands."""
        return [j for j in self.in_line if self.contrast and self.contrast[j] != GHOST]

    @property
    def contrast_ids(self) -> tuple[int, ...]:
        """The contrast as it was given, with no answers."""
        contrast = self.contrast or ()
        return tuple(contrast[j] for j in self.contrast_positions)[: -len(self.parents) or None]

    @property
    def lineup(self) -> list[Slot]:
        """The prompt's position and the contrast's, in each slot."""
        own = {j: n for n, j in enumerate(self.contrast_positions)}
        line = self.in_line[: self.size - len(self.parents)]
        return [(j if j < self.length else None, own.get(j)) for j in line]

    def against(
        self, contrast: Sequence[int], labels: Sequence[str], line: Sequence[Slot]
    ) -> "Case":
        """A prompt, with a contrast of another length."""
        slots = sorted(range(len(line)), key=lambda slot: line[slot][0] is None)
        met = [line[slot][1] for slot in slots]
        extra = [k for k in met[self.length :] if k is not None]
        return replace(
            self,
            tokens=(*self.tokens, *(labels[k] for k in extra)),
            contrast=tuple(GHOST if k is None else contrast[k] for k in met),
            slots=tuple(slots),
            extra=len(extra),
        )

    def followed_by(self, ids: tuple[int, ...], labels: Sequence[str]) -> "Case":
        """With the same tokens after the prompt and after any contrast."""

        def longer(items: tuple[Item, ...], more: Sequence[Item]) -> tuple[Item, ...]:
            return (*items[: self.shown], *more, *items[self.shown :])

        return replace(
            self,
            ids=longer(self.ids, ids),
            tokens=longer(self.tokens, labels),
            contrast=self.contrast and longer(self.contrast, ids),
            slots=self.slots and longer(self.slots, range(self.size, self.size + len(ids))),
        )

    def alone(self) -> "Case":
        """Without its contrast, which still names positions."""
        tokens, original = self.tokens[: self.shown], self.original or self
        return replace(self, tokens=tokens, contrast=None, slots=(), extra=0, original=original)

    @property
    def reads(self) -> list[int]:
        """The positions whose predictions count."""
        if self.stretch:
            return list(self.stretch)
        return [self.position, *(range(self.length, self.shown) if self.answers else ())]

    @property
    def content(self) -> Hashable:
        """What copies of a row share."""
        case = self.original or self
        return case.ids, case.contrast, case.position, case.answers or (case.target, case.versus)

    def unanswered(self) -> "Case":
        """The prompt alone, for a job that does not measure the target. That still names positions."""

        def shorter(items: tuple[Item, ...]) -> tuple[Item, ...]:
            return items[: self.length] + items[self.shown :]

        alone = replace(
            self,
            ids=shorter(self.ids),
            tokens=shorter(self.tokens),
            contrast=self.contrast and shorter(self.contrast),
            slots=shorter(self.slots),
            position=self.parents[0] if self.parents else self.position,
            parents=(),
            shared=0,
            stretch=None,
        )
        original = self.original.unanswered() if self.original else alone
        return replace(alone, answers=None, versus=(), weights=(), original=original)

    @cached_property
    def words(self) -> list[str]:
        """The tokens as they are shown."""
        return ["BOS"] * self.has_bos + list(map(quote, self.tokens[self.has_bos :]))

    @cached_property
    def changed(self) -> list[int]:
        """The positions at which the contrast has another token, or none, as they are read."""
        own, other = self.filled, self.contrast or self.ids
        return [j for j in self.in_line if own[j] != other[j]]

    @property
    def first_change(self) -> int:
        """Every position before it is the same in both runs, and all of them are if it is `size`."""
        return self.in_line.index(self.changed[0]) if self.changed else self.size

    @cached_property
    def named(self) -> dict[str, frozenset[int]]:
        """The file's own named positions, then the changed tokens, the target and the versus."""
        if self.original:
            return self.original.named
        own = (name for name in self.places if not name.endswith(IN_CONTRAST))
        named = {name: self._with_extra(name, self.place(self.places[name])) for name in own}
        if self.changed:
            named.setdefault(CHANGED, frozenset(self.changed))
        for name, answers in zip(Answers._fields, self.sides(self.target), strict=True):
            for count, span in enumerate(self._copies_of(answers), 1):
                named.setdefault(name if count == 1 else f"{name}{count}", frozenset(span))
        if self.answers or self.parents:
            named.setdefault(ANSWER.name, frozenset(range(self.length, self.shown)))
        return named

    def with_names(self) -> "Case":
        """Itself, once the names that its row gives to positions are known to be good."""
        _ = self.named
        return self

    @cached_property
    def plainly_aligned(self) -> list[int | str]:
        """What each position is called among many prompts, so that they can be compared.

        That is its first name, or else it is counted from the prompt's end. Position 0 stays itself.
        """
        names: dict[int, int | str] = {0: 0} | dict.fromkeys(range(self.shown, self.size), CHANGED)
        for name, positions in reversed(self.named.items()):
            names |= dict.fromkeys(positions, name)
        length = (self.original or self).length
        return [names.get(position, position - length) for position in range(self.size)]

    @cached_property
    def aligned(self) -> list[int | str]:
        """The same names, spelt so that they mean the same when they are typed."""
        return [f"{name}{ONLY}" if name in self.narrowed else name for name in self.plainly_aligned]

    @property
    def traced(self) -> dict[int | str, frozenset[int]]:
        """The positions under each `aligned` name, with each named span in the parts that it has."""
        return {
            name_of_position(where): positions
            for name in dict.fromkeys(self.plainly_aligned[j] for j in self.in_line)
            for where in _in_parts(name, self.places, self.narrowed)
            if (positions := self.positions(where))
        }

    def before_the_end(self, position: int) -> int:
        """How far a position is from the end of the line, as a negative number. It orders them."""
        return (self.slots[position] if self.slots else position) - self.length - self.extra

    def sides(self, target: Sequence[int]) -> Answers:
        """The target and the versus as answers. `target` has the prediction, if none was given."""
        each = (tuple(Answer((token,), (0,)) for token in side) for side in (target, self.versus))
        return self.answers or Answers(*each)

    def positions(self, where: Where) -> frozenset[int]:
        """The positions that follow an @."""
        if isinstance(where, PartOf):
            whole = sorted(j for j in self.positions(where.where) if j < self.shown)
            spans = (
                [j for _, j in run] for _, run in groupby(enumerate(whole), lambda x: x[1] - x[0])
            )
            part = frozenset(j for span in spans for j in span[SPAN_PARTS[where.part]])
            if where.part == "middle" and not (part or isinstance(where.where, Aligned)):
                raise _no_middle(where.where)
            return part
        if isinstance(where, tuple) and where[-1] == ONWARD:
            first = (self.original or self).index(where[0])
            return frozenset(self.in_line[self.in_line.index(first) :])
        if self.original:
            found, shown = self.original.positions(where), self.original.shown
            extra = zip(
                range(shown, self.original.size), range(self.shown, self.size), strict=False
            )
            return frozenset(
                [*(j for j in found if j < shown), *(k for j, k in extra if j in found)]
            )
        if where == EACH:
            return frozenset(self.in_line)
        if isinstance(where, Aligned):
            wanted = str(where.name).removesuffix(ONLY)
            is_known = wanted in self.named or _OWN_NAME.fullmatch(wanted)
            if where.is_typed and not is_known:
                raise PathsumError(f"The prompt has no position named {wanted}. {_advice(wanted)}")
            return frozenset(
                n for n, name in enumerate(self.plainly_aligned) if str(name) == wanted
            )
        if isinstance(where, Named):
            roles = {role: self._with_extra(role, own) for role, own in self.roles.items()}
            named = roles | self.named
            if where.name not in named and (span := CONTRASTS_OWN.fullmatch(where.name)):
                return self._of_contrast(int(span[1]), int(span[2] or span[1]))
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
        own = range(first, last + 1 + (self.shared if where[1] == -1 else 0))
        line = self.in_line[self.slots[first] : self.slots[last] + 1] if self.slots else ()
        return frozenset([*line, *own])

    def index(self, position: object) -> int:
        """A position counted from 0. Negative ones count from the end of the prompt."""
        if isinstance(position, bool) or not isinstance(position, Integral):
            raise PathsumError(
                f"A position is a whole number or some text, not {str(position)[:80]}."
            )
        if isinstance(position, ContrastOnly):
            return position
        number = int(position)
        if not -self.length <= number < self.shown:
            raise PathsumError(
                f"Position {str(position)[:80]} does not exist: the prompt has positions 0 to "
                f"{self.length - 1}, and -1 is the last."
            )
        return number + self.length if number < 0 else number

    def _with_extra(self, name: str, own: Collection[int]) -> frozenset[int]:
        """A span also has the tokens that only the contrast has under its name."""
        theirs = (self.contrast_positions[k] for k in self.in_contrast.get(name, ()))
        return frozenset([*own, *(j for j in theirs if j >= self.shown)])

    def _of_contrast(self, first: int, last: int) -> frozenset[int]:
        if self.contrast is None:
            raise PathsumError(f"c{first} is a position of the contrast, and there is no contrast.")
        if first > last:
            raise PathsumError(f"Positions c{first}..c{last} run backwards. Put the first first.")
        if last >= len(self.contrast_ids):
            raise PathsumError(
                f"Position c{last} does not exist: the contrast has positions c0 to "
                f"c{len(self.contrast_ids) - 1}."
            )
        start, end = (self.in_line.index(self.contrast_positions[k]) for k in (first, last))
        return frozenset(self.in_line[start : end + 1])

    def _copies_of(self, answers: Sequence[Answer]) -> list[range]:
        """Where the prompt holds an answer, if there is just one."""
        if len(answers) != 1:
            return []
        tokens, size = answers[0].tokens, len(answers[0].tokens)
        starts = range(self.length + 1 - size)
        return [range(n, n + size) for n in starts if self.ids[n : n + size] == tokens]

    def place(self, text: str) -> range:
        """A file names a position by its number, by a range, or by the text that first stands there."""
        first, _, last = text.partition("..")
        if (
            is_position(first)
            and is_position(last)
            and self.index(int(first)) <= self.index(int(last))
        ):
            return range(self.index(int(first)), self.index(int(last)) + 1)
        if is_position(text):
            return range(self.index(int(text)), self.index(int(text)) + 1)
        # A spreadsheet may have stripped its space.
        spans = self._occurrences(text) or self._spans(" " + text.strip())
        return spans[0]

    def _spans(self, text: str) -> list[range]:
        if spans := self._occurrences(text):
            return spans
        if extra := [j for j in self.every_position[self.shown :] if self.tokens[j] == text]:
            raise PathsumError(f"Only the contrast has {quote(text[:80])}. It is at @{extra[0]}.")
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


def narrowed_names(cases: Iterable[Case], *, parts: bool) -> frozenset[int | str]:
    """The aligned names that, as typed, would be other positions in some prompt, or none of it.

    A row for -5 leaves out a prompt whose subject is there, so that the rows add up. A typed @-5
    takes it in. `parts` also looks at the middle of each named span.
    """
    used, faithful, count = set[int | str](), Counter[int | str](), 0
    for case in (each.original or each for each in cases):
        count += 1
        groups: dict[int | str, set[int]] = defaultdict(set)
        for position, name in enumerate(case.plainly_aligned):
            groups[name].add(position)
        for name, own in groups.items():
            typed = Named(name) if isinstance(name, str) else (name, name)
            used.add(name)
            with suppress(PathsumError):
                faithful[name] += case.positions(typed) == own
            if parts and name in case.places:
                used.add(middle := f"{name}.middle")
                faithful[middle] += bool(case.positions(PartOf(Aligned(name), "middle")))
    return frozenset(name for name in used if faithful[name] < count)


def _in_parts(
    name: int | str, spans: Collection[str], narrowed: Collection[int | str]
) -> list[Aligned | PartOf]:
    only = Aligned(f"{name}{ONLY}")
    whole = only if name in narrowed else Aligned(name)
    if name not in spans:
        return [whole]
    return [PartOf(only if f"{name}.{part}" in narrowed else whole, part) for part in SPAN_PARTS]


def name_of_position(where: Aligned | PartOf) -> int | str:
    if isinstance(where, Aligned):
        return where.name
    assert isinstance(where.where, Aligned)
    name, only, _ = str(where.where.name).partition(ONLY)
    return f"{name}.{where.part}{only}"


def is_position(text: str) -> bool:
    return re.fullmatch(r"\s*-?[0-9]{1,9}\s*", text) is not None


def _no_middle(span: Where) -> PathsumError:
    name = f"@{span.name}" if isinstance(span, Named) else "The span"
    zero = f", or {name}.middle.only to count it as zero" if name.startswith("@") else ""
    return PathsumError(
        f"{name} has no middle in this prompt: that is the tokens between its first and its last. "
        f"Give .first or .last{zero}."
    )


def _advice(name: str) -> str:
    if name == CHANGED:
        return "That names the tokens that a contrast changes, and there is no contrast."
    if name == ANSWER.name:
        return "That names the tokens of an answer that has several."
    if name == CONTEXT:
        return "That names the tokens of a context, and none was given."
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
            distances[name].append(case.before_the_end(position))
    return sorted(distances, key=lambda name: (name != 0, fmean(distances[name])))


def swept_positions(cases: Sequence[Case]) -> list[Aligned | PartOf] | None:
    """The `shared_names`, with each of a file's spans in parts if it is ever several tokens."""
    if (names := shared_names(cases)) is None:
        return None
    asked = [case.original or case for case in cases]
    spans = {name for case in asked for name in case.places if case.aligned.count(name) > 1}
    narrowed = narrowed_names(cases, parts=True)
    wheres = (where for name in names for where in _in_parts(name, spans, narrowed))
    return [where for where in wheres if any(case.positions(where) for case in cases)]
