"""The kinds of argument that commands share, how each is read, and how messages name them."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter, Token, convert

from pathsum.errors import PathsumError
from pathsum.files import decoded
from pathsum.many.records import SUFFIXES

_MOST_INPUT_BYTES = 1 << 24
_OPTIONS = (
    "ablation|any_model|at|blank|chat|check|columns|contrast|contrast_model|dictionary|each|edges|holdout_by|judge|keep|mean_top|signed|test|edit|"
    "faithfulness|groups|holdout|key|neurons|reverse|"
    "layer|matching|max_tokens|metric|mlp|multi_token|noise|pairs|pieces|prove|query|raw|refine|scale|seed|site|steps|top|vector"
)
_OTHERS = {"`bos=False`": "--no-bos", "`pairs=False`": "--no-pairs"}
# `prove=True`, `mlp="step"`, `matching=` and `key("L9H9")`
_OPTION = re.compile(rf'`({_OPTIONS})(?:=True|=|="([^"`]+)"|\("(\w+)"\))`')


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
LookedAt = Annotated[str | None, Parameter(name="--from")]
PromptOrFile = Annotated[
    str,
    Parameter(
        help="One prompt, or a file of them (.csv, .tsv, .tab, .json, .jsonl, .txt).",
        allow_leading_hyphen=True,
    ),
]
Scheduler = Annotated[
    str | None,
    Parameter(help="The address of a Dask scheduler, to spread the work over a cluster."),
]
Pairs = Annotated[
    bool | None,
    Parameter(
        negative="--no-pairs",
        help="Explain the difference between each prompt of a file and the contrast in its row. This "
        "is the default if the file has contrasts. With --no-pairs, each prompt gets a frozen run.",
    ),
]
Tested = Annotated[
    bool,
    Parameter(
        show_default=False,
        help="Also patch each row on the real model, and print the measured change beside its share.",
    ),
]
Judge = Annotated[
    Path | None, Parameter(help="A second file of prompts, which only tests what the first chose.")
]
HoldoutBy = Annotated[
    str | None,
    Parameter(
        help="A column. Whole groups of rows are kept for testing, by their values in it. "
        "COLUMN=VALUE says which. If the column has train, the other rows test."
    ),
]
MetricName = Annotated[
    Literal["logit", "logprob", "prob", "kl"] | None,
    Parameter(
        help="What is measured: the target's logit, log-probability or probability, or the KL "
        "divergence from the untouched model. The default is the logit, or the log-probability if an "
        "answer has several tokens."
    ),
]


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
            "the prompt, the contrast or the context, and not for two of them."
        )
    if len(data) > _MOST_INPUT_BYTES:
        raise PathsumError("Standard input holds over 16 MB, far more than any prompt. Shorten it.")
    # The last line break belongs to the file, not to the prompt.
    return decoded(data, "Standard input").removesuffix("\n")


def context_of(names: Sequence[str]) -> Any:
    """Files, or else the text of standard input."""
    if list(names) == ["-"]:
        return {"standard input": standard_input().strip()}
    for name in names:
        if not os.path.exists(name):
            raise PathsumError(
                f"--context is {name[:80]!r}, and there is no such file. Give text files, or - alone "
                "to read the text from standard input."
            )
    return list(map(Path, names))


def is_file(prompt: str) -> bool:
    """A misspelt file's name must not be explained as if it were a prompt."""
    return prompt.lower().endswith(SUFFIXES) and (" " not in prompt or os.path.exists(prompt))


def check_not_read(output: Path | None, *inputs: str | None) -> None:
    """Refuse to write over a file that the same command reads."""
    if output is None or not os.path.exists(output):
        return
    for name in filter(None, inputs):
        if os.path.exists(name) and os.path.samefile(name, output):
            raise PathsumError(
                f"--output is {output}, which this command also reads, and it would be lost. Give "
                "another name."
            )


def with_flags(text: str) -> str:
    """Messages name options as Python does, in backquotes. Here they become flags."""

    def flag(option: re.Match[str]) -> str:
        name, value = "--" + option[1].replace("_", "-"), option[2] or option[3]
        return f"{name} {shlex.quote(value)}" if value else name

    for in_python, in_shell in _OTHERS.items():
        text = text.replace(in_python, in_shell)
    return _OPTION.sub(flag, text)
