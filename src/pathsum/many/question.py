"""A prompt and what is asked of it, as the user gave them. Its `Case` is the same in token ids.

The options that several questions share are the fields of `Question`, which has their defaults. A
function names the group that it takes, as `**options: Unpack[RowOptions]`, and hands them on whole.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial, wraps
from typing import Any, TypedDict, get_args

import numpy as np
from torch import Tensor

from pathsum.errors import PathsumError, check_choice, check_count
from pathsum.many.columns import Columns, Fields
from pathsum.model.cases import METRICS, VIEWS, Metric
from pathsum.model.chat import Chat, Messages
from pathsum.model.torch_settings import Arguments, Returned

MULTI_TOKEN = ("first", "whole")

Prompt = str | Sequence[int] | Messages | Tensor | np.ndarray
Blank = int | str | Sequence[int | str]
VersusLike = str | int | Sequence[str | int]
# Some tokens, tokens with weights, or a direction in the stream.
TargetLike = VersusLike | Mapping[str, float] | Mapping[int, float] | Tensor | np.ndarray


@dataclass(frozen=True)
class Question:
    """The shared options of `Model`'s methods, and what a row of a file can add to them."""

    prompt: Any = None
    target: Any = None
    versus: Any = None
    contrast: Any = None
    _: KW_ONLY
    at: int | str = -1
    mlp: str = "carry"
    raw: bool = False
    bos: bool = True
    chat: Chat = False
    layer: int | None = None
    blank: Any = None
    noise: float | None = None
    metric: Metric | None = None
    dictionary: Any = None
    edit: Any = None
    ablation: Any = None
    vector: Any = None
    scale: float | None = None
    seed: int | None = None
    contrast_model: Any = None
    pairs: bool | None = None
    columns: Columns | None = None
    multi_token: str | None = None
    # Only a row has these.
    line: int = 0
    places: dict[str, str] = field(default_factory=dict)  # named positions, by number or by text
    record: Fields | None = None  # all its columns, if a metric or a split of the rows needs them
    counted: str | None = None  # what `multi_token` comes to, given the file's layout and answers

    def __post_init__(self) -> None:
        check_choice("view of the MLPs", self.mlp, VIEWS)
        if self.noise is not None:
            self._check_noise(self.noise)
        if self.metric is not None and not callable(self.metric):
            check_choice("metric", self.metric, METRICS)
        if self.metric in (None, "logit"):
            return
        name = "A function as the metric" if callable(self.metric) else f"The metric {self.metric}"
        if self.raw:
            raise PathsumError(f"{name} reads the prediction as it is, so it takes no `raw=True`.")
        # A row's own target is let be: it serves the file's other metrics, and may name a position.
        aimed = self.target is not None or self.versus is not None
        if not self.reads_target and aimed and not self.line:
            raise PathsumError(
                f"{name} reads the whole prediction, so it takes no target or versus."
            )

    def _check_noise(self, times: object) -> None:
        if isinstance(times, bool) or not isinstance(times, int | float) or not 0 < times < 1000:
            raise PathsumError(
                f"noise is {repr(times)[:80]}, but it must be a number above 0 and under 1,000. "
                "Causal tracing uses 3."
            )
        check_count("seed", self.seed or 0, 2**32, least=0)
        if self.blank is None:
            raise PathsumError(
                "`noise=` is added to the tokens that `blank=` names. Give that too."
            )

    @property
    def metric_takes_row(self) -> bool:
        """Whether it is a function that needs a second argument."""
        with suppress(TypeError, ValueError):  # It is a name, or a function with no signature.
            given = inspect.signature(self.metric).parameters.values()  # type: ignore[arg-type]
            return (
                sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in given) == 2
            )
        return False

    @property
    def unblanked(self) -> "Question":
        return replace(self, contrast=None, blank=None, noise=None)

    @property
    def has_contrast(self) -> bool:
        """For all rows. One with a system message of its own is otherwise the prompt."""
        own_system = isinstance(self.chat, Mapping) and self.chat.get("contrast_system") is not None
        return self.contrast is not None or own_system

    @property
    def reads_target(self) -> bool:
        return not callable(self.metric) and self.metric != "kl"

    @property
    def measured(self) -> Metric:
        """The metric, with its default. Answers that count whole have no logit."""
        whole = self.counted == "whole" and not self.raw
        return self.metric or ("logprob" if whole else "logit")

    def of(self, row: "Question") -> "Question":
        """This question, asked of a row. A row has no part that this has, but to respell it."""
        takes_row = row.record is not None and self.metric_takes_row
        return replace(
            self,
            metric=partial(_on_row, self.metric, row.record) if takes_row else self.metric,
            prompt=row.prompt,
            target=row.target or self.target,
            versus=row.versus or self.versus,
            contrast=self.contrast if row.contrast is None else row.contrast,
            chat=row.chat or self.chat,
            line=row.line,
            places=row.places,
            counted=row.counted,
            record=row.record,
        )


def _on_row(metric: Any, record: Fields | None, logits: Tensor) -> object:
    try:
        return metric(logits, dict(record or {}))
    except KeyError as error:
        raise PathsumError(
            f"The metric asked for {error}, and the row has {', '.join(record or ())}. Names of "
            "columns are in lower case, with _ for a space."
        ) from error


class TextOptions(TypedDict, total=False):
    bos: bool
    chat: Chat


class _PromptOptions(TextOptions, total=False):
    contrast: Prompt | None
    blank: Blank | None
    noise: float | None
    metric: Metric | None
    raw: bool


class _PositionOptions(TypedDict, total=False):
    at: int | str


class _PathOptions(TypedDict, total=False):
    mlp: str
    dictionary: Any


class _OtherRunOptions(TypedDict, total=False):
    contrast_model: Any
    ablation: str | None
    vector: Tensor | np.ndarray | None
    scale: float | None
    seed: int | None


class AnswerOptions(_PromptOptions, _PathOptions, _OtherRunOptions, total=False):
    edit: str | Sequence[str] | None
    layer: int | None


class ExpandOptions(_PositionOptions, AnswerOptions):
    pass


class RowOptions(_PositionOptions, _PromptOptions, total=False):
    target: TargetLike | None
    versus: VersusLike | None
    columns: Columns | None
    multi_token: str | None


class PatchOptions(RowOptions, _PathOptions, _OtherRunOptions, total=False):
    layer: int | None


class MeanOptions(RowOptions, AnswerOptions, total=False):
    pairs: bool | None


def takes_options(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Make a function's `**options` as if they were written out: shown by `help`, and no others."""
    written = inspect.signature(function)
    *own, options = written.parameters.values()
    (group,) = get_args(options.annotation)
    shared = [
        inspect.Parameter(name, options.KEYWORD_ONLY, default=vars(Question)[name], annotation=kind)
        for name, kind in group.__annotations__.items()
    ]
    signature = written.replace(parameters=[*own, *shared])

    @wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Returned:
        for name in keywords:
            if name not in signature.parameters:
                raise TypeError(
                    f"{function.__name__}() got an unexpected keyword argument {name!r}"
                )
        return function(*arguments, **keywords)

    vars(call)["__signature__"] = signature
    return call
