"""Words and numbers as they are shown. Text from a prompt or a model never acts on a terminal."""

import math
import unicodedata
from collections.abc import Iterable, Sequence

_PLACES, _MOST_PLACES = 3, 6
_ESCAPES = {"\n": "\\n", "\t": "\\t", "\r": "\\r"}


def visible(text: str) -> str:
    """The text with every control, invisible or direction-changing character written out."""
    return "".join(map(_visible_character, text))


def visible_lines(text: str) -> str:
    """The same, but with its line breaks."""
    return "\n".join(map(visible, text.split("\n")))


def _visible_character(character: str) -> str:
    if character == " " or unicodedata.category(character)[0] not in "CZ":
        return character
    code = ord(character)
    return _ESCAPES.get(character) or (f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}")


def quote(text: str) -> str:
    """A token in double quotes, in the form that a pattern accepts after @."""
    return '"' + visible(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def clipped(text: str, most: int) -> str:
    """A long text's start and end."""
    return text if len(text) <= most else f"{text[: most // 2]} … {text[-(most // 2) :]}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some_of(names: Sequence[str], most: int, between: str = ", ") -> str:
    """The first few, and how many more there are."""
    shown = between.join(names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def places_for(values: Iterable[float], least: int = _PLACES) -> int:
    """`least`, unless the largest would then have under two significant digits. Then it has three."""
    largest = max((abs(value) for value in values if math.isfinite(value)), default=0.0)
    needed = 2 - int(f"{largest:.2e}".partition("e")[2])
    return least if needed <= least + 1 else needed


def digits(*values: float) -> str:
    """The format for numbers that are read together, such as ".3f"."""
    places = places_for(values)
    return f".{places}f" if places <= _MOST_PLACES else ".2e"


def signed(value: float, *beside: float) -> str:
    """Beside a larger number it has that one's digits, so rounding error still reads as zero."""
    return format(value, f"+z{digits(value, *beside)}")


def unsigned(value: float, *beside: float) -> str:
    return format(value, f"z{digits(value, *beside)}")


def shows_beside(value: float, *others: float) -> bool:
    """Whether it would reach the last digit that the largest of the others is shown to."""
    return abs(value) >= 0.5 * 10.0 ** -places_for(others)


def big_number(count: int) -> str:
    """In full up to a trillion, and like 1.35e20 beyond."""
    if count < 10**12:
        return f"{count:,}"
    # Path counts outgrow a float, so the leading digits are taken in integers.
    exponent = max(0, int(count.bit_length() * 0.30103) - 15)
    mantissa, _, power = f"{count // 10**exponent:.2e}".partition("e")
    return f"{mantissa}e{int(power) + exponent}"


def byte_size(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count / 1e3:,.1f} kB"
