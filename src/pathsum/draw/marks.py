"""The marks that graphs and ribbons are made of, as plain data in pixels, with y downwards.

The page and the figures paint these, and place nothing themselves. A tone is "up" for what raises
the target, "down" for what lowers it, or another key of `TONES`.
"""

import math
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypedDict

# Blue and vermilion stay apart under every common kind of colour blindness.
UP, DOWN, QUIET = "#0072b2", "#c85200", "#5d6672"
TONES = {
    "up": UP,
    "down": DOWN,
    "quiet": QUIET,
    "ink": "#14181d",
    "band": "#f3f5f7",
    "paper": "#fff",
}
_BETWEEN, _LEVEL = 2.5, 0.05
_LEGEND_EDGE, _LEGEND_SIZE, _LEGEND_LINE = 6, 10.5, 19
_ARC = 0.448  # how far a Bézier's controls stand from the corner of a quarter circle, in radii
_MOST_DIGITS = 6  # Beyond them, zeros are harder to count than an exponent is to read.
_ROUNDING = 0.01  # of the last digit
_BYTE = re.compile(rb"<0x([89A-F][0-9A-F])>")

Point = tuple[float, float]


class TextMark(TypedDict):
    """`y` is the middle of the line, and `anchor` is "start", "middle" or "end"."""

    x: float
    y: float
    text: str
    size: float
    anchor: str
    tone: str
    bold: bool
    halo: bool  # a rim of paper, for text that lies over strokes


class Rectangle(TypedDict):
    """`tone` is its outline's, which is `line` wide. `opacity` is its fill's."""

    x: float
    y: float
    width: float
    height: float
    fill: str
    opacity: float
    tone: str
    line: float
    dash: list[float]


class Stroke(TypedDict):
    """`curve` is a point, then three more for each cubic Bézier. `arrow` is a polygon, or empty."""

    curve: list[Point]
    width: float
    tone: str
    dash: list[float]
    opacity: float
    arrow: list[Point]


class Marks(TypedDict):
    """They are painted in this order."""

    strokes: list[Stroke]
    rectangles: list[Rectangle]
    labels: list[TextMark]


class Picture(TypedDict):
    """Each edge and node is `Marks` with a `name` and other facts, as the page lets one choose it."""

    width: float
    height: float
    summary: str
    background: Marks
    edges: list[dict[str, Any]]
    nodes: list[dict[str, Any]]


def marks(
    strokes: Iterable[Stroke] = (),
    rectangles: Iterable[Rectangle] = (),
    labels: Iterable[TextMark] = (),
) -> Marks:
    return Marks(strokes=list(strokes), rectangles=list(rectangles), labels=list(labels))


def tone_of(value: float | None) -> str:
    return "quiet" if value is None else "up" if value >= 0 else "down"


def label(
    x: float,
    y: float,
    text: str,
    size: float,
    anchor: str = "start",
    tone: str = "ink",
    *,
    bold: bool = False,
    halo: bool = False,
) -> TextMark:
    x, y = _rounded((x, y))
    return TextMark(x=x, y=y, text=text, size=size, anchor=anchor, tone=tone, bold=bold, halo=halo)


def patch(
    x: float, y: float, width: float, height: float, tone: str, opacity: float = 1
) -> Rectangle:
    """A rectangle with no outline."""
    (x, y), (width, height) = _rounded((x, y)), _rounded((width, height))
    return Rectangle(
        x=x, y=y, width=width, height=height, fill=tone, opacity=opacity, tone=tone, line=0, dash=[]
    )


def frame(x: float, y: float, width: float, height: float, tone: str) -> Rectangle:
    dash = [3, 1.5] if tone == "down" else []
    return {**patch(x, y, width, height, tone), "fill": "paper", "line": 1, "dash": dash}


def tab(x: float, y: float, width: float, height: float, tone: str) -> Rectangle:
    return {**patch(x, y, width, height, tone, 0.2), "line": 0.5}


def arrow_length(width: float) -> float:
    return 5.5 + 0.45 * width


def arrow_width(width: float) -> float:
    return 4.5 + 1.1 * width


def stroke(curve: Sequence[Point], width: float, tone: str) -> Stroke:
    """With an arrow that goes on to the right. What lowers the target is dashed, for print in grey."""
    (x, y), half = curve[-1], arrow_width(width) / 2
    arrow = [(x - 0.3, y - half), (x + arrow_length(width), y), (x - 0.3, y + half)]
    return Stroke(
        curve=list(map(_rounded, curve)),
        width=round(width, 2),
        tone=tone,
        dash=[round(5 + width / 2, 2), 1.4] if tone == "down" else [],
        opacity=0.85,
        arrow=list(map(_rounded, arrow)),
    )


def ribbon(curve: Sequence[Point], width: float, tone: str, opacity: float) -> Stroke:
    """A stroke with no arrow and no dashes."""
    return {**stroke(curve, width, tone), "opacity": opacity, "arrow": [], "dash": []}


def stub(start: Point, length: float, width: float, tone: str) -> Stroke:
    return ribbon(level(start, length), width, tone, 0.35)


def level(start: Point, length: float) -> list[Point]:
    return [(start[0] + length * third / 3, start[1]) for third in range(4)]


def text_width(text: str, size: float) -> float:
    """Enough for DejaVu Sans, which is matplotlib's font and wider than most."""
    return size * sum(map(_advance, text))


def _advance(character: str) -> float:
    if unicodedata.east_asian_width(character) in "WF" or character in "MWmw@%…":
        return 1.0
    if character in " ijlI.,:;'|!ft()[]r-\\/\"":
        return 0.4
    return 0.84 if character in "+<>=#&±\N{MINUS SIGN}" else 0.74 if character.isupper() else 0.64


def fitted(text: str, size: float, room: float) -> str:
    """The text, cut in the middle if it would be too wide."""
    kept = min(len(text), int(room / (0.4 * size)))
    shown = text if kept == len(text) else ""
    while not shown or text_width(shown, size) > room:
        if kept < 2:
            return text[:1] if len(text) < 2 else "…"
        kept -= 1
        shown = f"{text[: (kept + 1) // 2]}…{text[len(text) - kept // 2 :]}"
    return shown


def wrapped(words: Sequence[str], size: float, room: float) -> list[str]:
    """In as few lines as fit, made as even as they can be."""
    words = [fitted(word, size, room) for word in words]
    lines, widest = _filled(words, size, room), max(text_width(word, size) for word in words)
    while (room := room - size / 2) >= widest:
        if len(narrower := _filled(words, size, room)) > len(lines):
            break
        lines = narrower
    return lines


def _filled(words: Sequence[str], size: float, room: float) -> list[str]:
    lines: list[str] = []
    for word in words:
        if lines and text_width(f"{lines[-1]} {word}", size) <= room:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines


def lines_of(text: str, size: float, room: float) -> list[str]:
    """Running text, whole. A word that is too long for a line is broken."""
    lines, line, width = [], "", 0.0
    for character in text:
        line, width = line + character, width + size * _advance(character)
        if width > room and len(line) > 1:
            cut = line.rfind(" ", 1) + 1 or len(line) - 1
            lines.append(line[:cut].rstrip())
            line, width = line[cut:], text_width(line[cut:], size)
    return [*lines, line]


def spelt_out(tokens: Sequence[str]) -> list[str]:
    """What each token adds to running text. Bytes that spell one character give it at the last."""
    own = [_BYTE.sub(lambda byte: bytes([int(byte[1], 16)]), each.encode()) for each in tokens]
    ends, texts, read = list(accumulate(map(len, own))), [""] * len(own), 0
    for character in b"".join(own).decode(errors="surrogateescape"):
        spelling = character.encode(errors="surrogateescape")
        read += len(spelling)
        is_stray = len(spelling) == 1 and not spelling.isascii()
        texts[bisect_left(ends, read)] += f"<0x{spelling[0]:02X}>" if is_stray else character
    return texts


def unquoted(word: str) -> str:
    return word[1:-1].replace('\\"', '"') if word.startswith('"') else word


def in_digits(value: float, digits: int) -> str:
    """With its sign. Only rounding error reads as zero. web/dom.js has the same rule."""
    size = abs(value) * 10.0**digits
    if size < _ROUNDING:
        return f"{0:+.{min(digits, _MOST_DIGITS)}f}"
    if size < 0.5 or digits > _MOST_DIGITS:
        return f"{value:+.{0 if size < 0.5 else 2}e}".replace("e-0", "e-")
    return f"{value:+.{digits}f}"


def typeset(value: float, digits: int) -> str:
    return in_digits(value, digits).replace("-", "\N{MINUS SIGN}")


def _rounded(point: Point) -> Point:
    return round(point[0], 2), round(point[1], 2)


@dataclass(eq=False)
class Bend:
    """A change of height in the gap after a column. `x` counts from the gap's first track."""

    gap: int
    start: float
    end: float
    width: float
    x: float = 0.0

    @property
    def radius(self) -> float:
        return 6 + 0.6 * self.width

    @property
    def is_level(self) -> bool:
        return abs(self.end - self.start) < _LEVEL

    def beside(self, other: "Bend") -> bool:
        """Whether the two cover any of the same heights."""
        top = max(min(self.start, self.end), min(other.start, other.end))
        bottom = min(max(self.start, self.end), max(other.start, other.end))
        return top - bottom < (self.width + other.width) / 2


def lay_tracks(bends: Sequence[Bend]) -> float:
    """Give each bend of one gap its `x`, and say how much room they take.

    Of two that fall, the lower turns first, and of two that rise the higher does. So they nest.
    """
    falling = sorted((b for b in bends if b.end > b.start), key=lambda bend: -bend.start)
    rising = sorted((b for b in bends if b.end <= b.start), key=lambda bend: bend.start)
    laid: list[Bend] = []
    for bend in (bend for bend in (*falling, *rising) if not bend.is_level):
        taken = [other.x + other.width / 2 + _BETWEEN for other in laid if bend.beside(other)]
        bend.x = max(taken, default=0.0) + bend.width / 2
        laid.append(bend)
    return max((bend.x + bend.radius for bend in laid), default=0.0)


def routed(start: Point, turns: Sequence[tuple[float, Bend]], stop: float) -> list[Point]:
    """A curve from a point to the x `stop`: level, but for each bend at its own x."""
    curve, y = [start], start[1]
    turns = [(x, bend) for x, bend in turns if not bend.is_level]
    for n, (x, bend) in enumerate(turns):
        onward = turns[n + 1][0] if n + 1 < len(turns) else stop
        fall, radius = bend.end - bend.start, bend.radius
        before = x - math.copysign(radius, x - curve[-1][0])
        after = x + math.copysign(radius, onward - x)
        curve += _line(curve[-1], (before, y))
        if abs(fall) < 2 * radius and before != after:
            curve += [(x, y), (x, y + fall), (after, y + fall)]
        else:
            down = math.copysign(min(radius, abs(fall) / 2), fall)
            curve += _corner((before, y), (x, y), (x, y + down))
            curve += _line(curve[-1], (x, y + fall - down))
            curve += _corner(curve[-1], (x, y + fall), (after, y + fall))
        y += fall
    return curve + _line(curve[-1], (stop, y))


def _line(start: Point, end: Point) -> list[Point]:
    return [] if start == end else [_between(start, end, 1 / 3), _between(start, end, 2 / 3), end]


def _corner(start: Point, corner: Point, end: Point) -> list[Point]:
    return [_between(corner, start, _ARC), _between(corner, end, _ARC), end]


def _between(a: Point, b: Point, share: float) -> Point:
    return a[0] + share * (b[0] - a[0]), a[1] + share * (b[1] - a[1])


class Legend:
    """A picture's key. Its entries run along a line, and go on to the next when that is full."""

    def __init__(self, y: float, width: float) -> None:
        self.x, self.y, self.width, self.right = float(_LEGEND_EDGE), y, width, 0.0
        self.marks = marks()

    def entry(self, room: float, words: str) -> Point:
        """Write the words after some room for their sample, and say where that starts."""
        width = room + 5 + text_width(words, _LEGEND_SIZE)
        if self.x + width > self.width and self.x > _LEGEND_EDGE:
            self.x, self.y = _LEGEND_EDGE, self.y + _LEGEND_LINE
        x = self.x
        self.marks["labels"].append(label(x + room + 5, self.y, words, _LEGEND_SIZE))
        self.x, self.right = x + width + 12, max(self.right, x + width)
        return x, self.y

    def beside(self, rectangles: Iterable[Rectangle], labels: Iterable[TextMark]) -> Marks:
        """Its own marks, with the rest of a picture's background."""
        own = self.marks
        return marks(own["strokes"], [*rectangles, *own["rectangles"]], [*labels, *own["labels"]])
