"""Which token of a prompt meets which of its contrast, when their lengths differ.

Equal tokens meet, as far as their order allows. Within a stretch that differs the ends meet, as a model
gathers a phrase at its last token. The others meet nothing.
"""

from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import takewhile, zip_longest

# A position in the prompt and one in the contrast. Either may have no token there.
Slot = tuple[int | None, int | None]
Spans = tuple[range, range]


class ContrastOnly(int):
    """The position of a token that only the contrast has. It is spelt by its place there: c4."""

    own: int

    def __new__(cls, position: int, own: int = 0) -> "ContrastOnly":
        made = super().__new__(cls, position)
        made.own = own
        return made

    def __repr__(self) -> str:
        return f"c{self.own}"


def line_up(prompt: Sequence[int], contrast: Sequence[int], spans: Iterable[Spans]) -> list[Slot]:
    """The ends of each pair of `spans` meet. A pair that crosses an earlier one is passed over."""
    kept: list[Spans] = []
    for pair in spans:
        if all(_precedes(pair, other) or _precedes(other, pair) for other in kept):
            kept.append(pair)
    slots: list[Slot] = []
    done = 0, 0
    for own, other in sorted(kept, key=lambda pair: pair[0].start):
        before = range(done[0], own.start), range(done[1], other.start)
        slots += _by_token(prompt, contrast, *before)
        slots += [*_by_token(prompt, contrast, own[:-1], other[:-1]), (own[-1], other[-1])]
        done = own.stop, other.stop
    rest = range(done[0], len(prompt)), range(done[1], len(contrast))
    return [*slots, *_by_token(prompt, contrast, *rest)]


def _precedes(first: Spans, second: Spans) -> bool:
    return all(a.stop <= b.start for a, b in zip(first, second, strict=True))


def _by_token(
    prompt: Sequence[int], contrast: Sequence[int], own: range, other: range
) -> Iterator[Slot]:
    if len(prompt) < len(contrast):
        # difflib breaks ties by the order of its inputs, which must not decide the result.
        yield from ((j, k) for k, j in _by_token(contrast, prompt, other, own))
        return

    def alike(own: range, other: range) -> int:
        pairs = zip(own, other, strict=False)
        return len(list(takewhile(lambda pair: prompt[pair[0]] == contrast[pair[1]], pairs)))

    # difflib may take quadratic time, so it is spared what both begin and end with.
    start = alike(own, other)
    end = alike(own[start:][::-1], other[start:][::-1])
    a, b = own[start : len(own) - end], other[start : len(other) - end]
    yield from zip(own[:start], other[:start], strict=True)
    middle = SequenceMatcher(None, [prompt[j] for j in a], [contrast[k] for k in b], autojunk=False)
    for _, i, j, k, m in middle.get_opcodes():
        yield from reversed(list(zip_longest(a[i:j][::-1], b[k:m][::-1])))
    yield from zip(own[len(own) - end :], other[len(other) - end :], strict=True)
