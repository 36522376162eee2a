"""What the commands share that take a file of prompts as readily as one prompt."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter

from pathsum.cli.arguments import Repeated
from pathsum.cli.options import TargetFlags
from pathsum.errors import PathsumError
from pathsum.many.records import SUFFIXES

PromptOrFile = Annotated[
    str,
    Parameter(
        help="One prompt, or a file of them (.csv, .tsv, .json, .jsonl, .txt).",
        allow_leading_hyphen=True,
    ),
]
Contrast = Annotated[
    str | None,
    Parameter(
        help="The same prompt with a word changed, in as many tokens. Replacements come from it.",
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
MetricName = Annotated[
    Literal["logit", "logprob", "prob", "kl"] | None,
    Parameter(
        help="What is measured: the target's logit, log-probability or probability, or the KL "
        "divergence from the untouched model. The default is the logit, or the log-probability if an "
        "answer has several tokens."
    ),
]


@Parameter(name="*", group=Group("A file of prompts", sort_key=2.2))
@dataclass(frozen=True, kw_only=True)
class RowFlags:
    """
    Parameters
    ----------
    columns
        What a file's columns mean, as in prompt=sentence,target=good or "prompt={city} is in".
    multi_token
        Measure answers of several tokens by their whole log-probability, or by the first token at
        which the target and the versus part. The default is whole, except in some published layouts.
    """

    columns: Repeated = ()
    multi_token: Literal["first", "whole"] | None = None

    @property
    def options(self) -> dict[str, Any]:
        return {"columns": ",".join(self.columns) or None, "multi_token": self.multi_token}


ROW_FLAGS = RowFlags()


def is_file(prompt: str) -> bool:
    """A misspelt file's name must not be explained as if it were a prompt."""
    return prompt.lower().endswith(SUFFIXES) and (" " not in prompt or os.path.exists(prompt))


def file_of(name: str | Path, flags: TargetFlags) -> Path:
    if flags.ids:
        raise PathsumError("--ids is for one prompt. In a JSON file, give each as a list of ids.")
    return Path(name)


def prompts_of(prompt: str, flags: TargetFlags) -> Any:
    return file_of(prompt, flags) if is_file(prompt) else flags.prompt(prompt)


def experiment_options(flags: TargetFlags, rows: RowFlags, contrast: str | None) -> dict[str, Any]:
    other = None if contrast is None else flags.prompt(contrast)
    return flags.options | rows.options | {"contrast": other}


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
