"""The kinds of argument that commands share, and how each is read."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter, Token, convert

from pathsum.errors import PathsumError
from pathsum.files import decoded

_MOST_INPUT_BYTES = 1 << 24


def _whole_number(_: object, tokens: Sequence[Token]) -> int:
    """Left to itself, cyclopts would round --layer 1.5 to another layer."""
    number: int = convert(int, tokens)
    text = tokens[0].value
    if "." in text and float(text) != number:
        raise PathsumError(f"{tokens[0].keyword} is {text[:80]}, but it must be a whole number.")
    return number


ModelName = Annotated[
    str, Parameter(help="A short name such as gpt2, a Hugging Face id, or a folder.")
]
PromptText = Annotated[
    str, Parameter(help="The text, or - to read it from standard input.", allow_leading_hyphen=True)
]
Matching = Annotated[
    str | None,
    Parameter(
        help='Count only the paths that match a pattern, such as "... > L9H9". See sum --help.'
    ),
]
Words = Annotated[tuple[str, ...], Parameter(allow_leading_hyphen=True, show_default=False)]
Output = Annotated[Path | None, Parameter(name=["--output", "-o"])]
Flag = Annotated[bool, Parameter(show_default=False)]
Integer = Annotated[int, Parameter(converter=_whole_number)]
Repeated = Annotated[tuple[str, ...], Parameter(show_default=False)]
Text = Annotated[str | None, Parameter(allow_leading_hyphen=True)]
Source = Annotated[str | None, Parameter(name="--from")]


def place(text: str | None) -> Any:
    """A position if the text is a number, and otherwise a token."""
    return int(text) if text and re.fullmatch("-?[0-9]{1,9}", text) else text


def check_patterns(*patterns: str | None) -> None:
    """Report a slip in a pattern before any model is loaded."""
    from pathsum.grammar.parser import parse

    for pattern in patterns:
        if pattern is not None:
            parse(pattern)


def standard_input() -> str:
    data = sys.stdin.buffer.read(_MOST_INPUT_BYTES + 1)
    if not data:
        raise PathsumError(
            "- stands for standard input, which is empty. It can be read only once, so give - for "
            "the prompt or for the contrast, and not for both."
        )
    if len(data) > _MOST_INPUT_BYTES:
        raise PathsumError("Standard input holds over 16 MB, far more than any prompt. Shorten it.")
    # The last line break belongs to the file, not to the prompt.
    return decoded(data, "Standard input").removesuffix("\n")
