"""The one exception that pathsum raises for anything a user can put right."""

from collections.abc import Collection
from difflib import get_close_matches
from importlib import import_module
from typing import Any

OUT_OF_MEMORY = (
    "Memory ran out. Let go of earlier results, which each hold their run, or use a shorter prompt or "
    "a smaller model."
)


class PathsumError(Exception):
    """Bad input, or work that cannot fit. The message says what arrived, the rule and the fix."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch has a class for it only on some devices."""
    said = isinstance(error, RuntimeError) and (
        "out of memory" in str(error).lower() or "allocate memory" in str(error)
    )
    return said or isinstance(error, MemoryError)


def check_choice(what: str, value: object, choices: Collection[str]) -> None:
    """Refuse a value that is not one of the choices, and name the nearest."""
    if isinstance(value, str) and value in choices:
        return
    raise PathsumError(
        f"{str(value)[:80]!r} is not a known {what}. Choose from {', '.join(choices)}."
        + did_you_mean(str(value), choices)
    )


def check_count(what: str, value: object, most: int, least: int = 1) -> None:
    """Refuse anything but a whole number within the limits."""
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise PathsumError(
            f"{what} is {value!r}, but it must be a whole number from {least} to {most:,}."
        )


def need_extra(module: str, extra: str, job: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ImportError:
        raise PathsumError(
            f'{job} needs {module}. Install the extra, from a clone of pathsum: pip install ".[{extra}]"'
        ) from None


def did_you_mean(word: str, choices: Collection[str]) -> str:
    close = get_close_matches(word[:80].lower(), list(choices), n=1)
    return f" Did you mean {close[0]}?" if close else ""
