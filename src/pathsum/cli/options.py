"""The arguments and options that commands share."""

import json
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter

import pathsum
from pathsum.cli.dictionaries import DICTIONARY_FLAGS, DictionaryFlags
from pathsum.cli.figures import figure_options
from pathsum.cli.spelling import with_flags
from pathsum.errors import PathsumError, need_extra
from pathsum.files import FIGURES, check_output

_MOST_INPUT_BYTES = 1 << 24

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


@Parameter(name="*", group=Group("Model and output", sort_key=3))
@dataclass(frozen=True, kw_only=True)
class Common:
    """
    Parameters
    ----------
    revision
        A branch, tag or commit of the model on Hugging Face.
    device
        auto, cpu, cuda, cuda:N or mps.
    dtype
        float32 or float64. The printed error shows only that the paths add up. To see how many digits
        are right, compare the two.
    json
        Print one JSON object, not tables.
    figure
        Also draw the result, in an .svg, .png or .pdf file.
    figure_option
        A setting for --figure, such as edges=15, top=30, kind=bars or caption=false. Repeat for more.
    """

    revision: Annotated[tuple[str, ...], Parameter(show_default=False)] = ()
    device: str = "auto"
    dtype: str = "float32"
    json: Flag = False
    figure: Path | None = None
    figure_option: Annotated[tuple[str, ...], Parameter(show_default=False)] = ()

    def __post_init__(self) -> None:
        figure_options(self.figure, self.figure_option)
        if self.figure:
            check_output(self.figure, *FIGURES)
            need_extra("matplotlib", "figures", "Drawing a figure")

    @property
    def only_revision(self) -> str | None:
        if self.revision[1:]:
            raise PathsumError("Only `run` takes several revisions. Give --revision once.")
        return self.revision[0] if self.revision else None

    def load(self, model: str) -> "pathsum.Model":
        return pathsum.load(
            model, revision=self.only_revision, device=self.device, dtype=self.dtype
        )

    def show(self, result: "pathsum.Result") -> None:
        from pathsum.report import blocks_of, terminal
        from pathsum.report.blocks import reworded

        if self.figure:
            result.save(self.figure, **figure_options(self.figure, self.figure_option))
        if self.json:
            print(json.dumps(result.to_dict()))
        else:
            terminal.show(reworded(blocks_of(result), with_flags))


@Parameter(name="*", group=Group("The prompt", sort_key=1))
@dataclass(frozen=True, kw_only=True)
class PromptFlags:
    """
    Parameters
    ----------
    mlp
        How paths treat MLPs. With carry, a path lists only heads, and its value includes what the MLPs
        do along the way. With source, each MLP's output starts paths. With step, paths list MLPs too.
    no_bos
        Do not put the beginning-of-sequence token (BOS) before the prompt.
    chat
        Wrap the prompt in the model's chat template.
    system
        A system message for the chat.
    opening
        The first words of the assistant's reply, which the target then continues.
    template_option
        A setting for the chat template, such as enable_thinking=false. Repeat for more.
    ids
        The prompt is token ids, such as "50256 464 3290", used as given.
    """

    mlp: Literal["carry", "source", "step"] = "carry"
    no_bos: Flag = False
    chat: Flag = False
    system: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    opening: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    template_option: Annotated[tuple[str, ...], Parameter(show_default=False)] = ()
    ids: Flag = False

    @property
    def options(self) -> dict[str, Any]:
        """For the library. `mlp` is apart, as a circuit has no view."""
        messages = {"system": self.system, "opening": self.opening}
        chat = dict(map(_template_option, self.template_option))
        chat |= {key: text for key, text in messages.items() if text is not None}
        return {"bos": not self.no_bos, "chat": chat or self.chat}

    def prompt(self, text: str) -> str | list[int]:
        from pathsum.model.tokens import parse_ids

        text = _standard_input() if text == "-" else text
        return parse_ids(text, "--ids was given") if self.ids else text

    def expand(self, model: "pathsum.Model", prompt: str) -> "pathsum.Expansion":
        return model.expand(self.prompt(prompt), mlp=self.mlp, **self.options)


@Parameter(name="*", group=Group("What is explained", sort_key=2))
@dataclass(frozen=True, kw_only=True)
class TargetFlags(PromptFlags):
    """
    Parameters
    ----------
    target
        The token whose logit is explained, such as " Mary" with its space, or an id such as "#5335".
        Repeat it for the mean of several. The default is the model's own prediction. Commands that
        list paths also take a neuron or a feature, such as M10N2326.
    versus
        A token whose logit is subtracted from the target's. Repeat it for the mean of several.
    at
        Where the prediction is made: a token, or a position. Positions count from 0, which is BOS if
        there is one, or from -1 at the end.
    raw
        With no --versus, the mean of all logits is subtracted from the target. This leaves it in.
    """

    target: Words = ()
    versus: Words = ()
    at: Annotated[str, Parameter(allow_leading_hyphen=True)] = "-1"
    raw: Flag = False

    @property
    def options(self) -> dict[str, Any]:
        sides = {"target": self.target or None, "versus": self.versus or None}
        return super().options | sides | {"at": place(self.at), "raw": self.raw}


@Parameter(name="*", group=Group("What is explained", sort_key=2))
@dataclass(frozen=True, kw_only=True)
class ContrastFlags(TargetFlags):
    """
    Parameters
    ----------
    contrast
        The same prompt with a word changed, in as many tokens. The paths then explain the difference in
        the target, and can show what steers attention. Use it to ask why; leave it out to see what was
        moved where.
    blank
        Make the contrast by putting the mean embedding in place of these tokens: 10, 2..5,
        " Eiffel Tower" or all. Repeat for more.
    metric
        With a contrast, what to compare: the target's logit, log-probability or probability, or the KL
        divergence between the two whole predictions.
    """

    contrast: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    blank: Words = ()
    metric: Literal["logit", "logprob", "prob", "kl"] = "logit"

    @property
    def options(self) -> dict[str, Any]:
        contrast = None if self.contrast is None else self.prompt(self.contrast)
        chosen = {"contrast": contrast, "blank": list(self.blank) or None, "metric": self.metric}
        return super().options | chosen


@Parameter(name="*", group=Group("What is explained", sort_key=2))
@dataclass(frozen=True, kw_only=True)
class ExpandFlags(ContrastFlags):
    """
    Parameters
    ----------
    answer
        In place of --target: text of several tokens, each of which is explained in turn.
    query
        In place of --target: explain why this head looks where it does, by the paths into its query.
    key
        The same, by the paths into the head's keys.
    source
        With --query or --key: the position or token that the head looks at.
    layer
        Read the target from the residual stream that enters this layer (the logit lens).
    """

    answer: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    query: str | None = None
    key: str | None = None
    source: Annotated[str | None, Parameter(name="--from")] = None
    layer: int | None = None
    dictionaries: DictionaryFlags = DICTIONARY_FLAGS

    def ask(
        self,
        model: "pathsum.Model",
        prompt: str,
        ask: Callable[["pathsum.Expansion"], Any],
    ) -> "pathsum.Result":
        from pathsum.answers.pieces import Pieces

        head = self.query or self.key
        aims = [self.target or self.versus, self.answer is not None, self.query, self.key]
        stray = (self.source and not head) or (self.answer and self.at != "-1")
        if stray or sum(map(bool, aims)) > 1:
            raise PathsumError(
                "Give only one of --target (with --versus), --answer, --query and --key. --from goes "
                "with the last two, and --at does not go with --answer."
            )
        options: dict[str, Any] = self.options | {"mlp": self.mlp, "layer": self.layer}
        options["dictionary"] = self.dictionaries.load(model)
        if self.answer is not None:
            options = {k: v for k, v in options.items() if k not in ("target", "versus", "at")}
            each = model.expand_answer(self.prompt(prompt), self.answer, **options)
            return Pieces(list(map(ask, each)))
        paths = model.expand(self.prompt(prompt), **options)
        if head:
            paths = (paths.query if self.query else paths.key)(head, source=place(self.source))
        return ask(paths)


COMMON, PROMPT_FLAGS, TARGET_FLAGS, EXPAND_FLAGS = (
    Common(),
    PromptFlags(),
    TargetFlags(),
    ExpandFlags(),
)
CONTRAST_FLAGS = ContrastFlags()


def place(text: str | None) -> Any:
    """A position if the text is a number, and otherwise a token."""
    return int(text) if text and re.fullmatch("-?[0-9]{1,9}", text) else text


def check_patterns(*patterns: str | None) -> None:
    """Report a slip in a pattern before any model is loaded."""
    from pathsum.paths.parser import parse

    for pattern in patterns:
        if pattern is not None:
            parse(pattern)


def _template_option(text: str) -> tuple[str, Any]:
    """The value is JSON if it can be, and otherwise text."""
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not name.isidentifier():
        raise PathsumError(
            f"--template-option is {text[:80]!r}, but it must be like enable_thinking=false."
        )
    # A template would take the text "False" for true.
    in_json = {"true": "true", "false": "false", "none": "null"}.get(value.lower(), value)
    try:
        return name, json.loads(in_json)
    except (ValueError, RecursionError):
        return name, value


def _standard_input() -> str:
    data = sys.stdin.buffer.read(_MOST_INPUT_BYTES + 1)
    if len(data) > _MOST_INPUT_BYTES:
        raise PathsumError("Standard input holds over 16 MB, far more than any prompt. Shorten it.")
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        raise PathsumError("Standard input is not UTF-8 or UTF-16 text. Convert it.") from None
    # The last line break belongs to the file, not to the prompt.
    return text.replace("\r\n", "\n").removesuffix("\n")
