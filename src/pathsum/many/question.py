"""A prompt and what is asked of it, as the user gave them. Its `Case` is the same in token ids."""

from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from pathsum.errors import PathsumError, check_choice
from pathsum.model.cases import METRICS, VIEWS, Metric
from pathsum.model.chat import Chat

MULTI_TOKEN = ("first", "whole")


@dataclass(frozen=True)
class Question:
    """The fields are the arguments of `Model.expand`, and what a row of a file can add to them.

    `places` names positions, by number or by text. `multi_token` says how an answer of several tokens
    counts, which by default is whole.
    """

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
    metric: Metric | None = None
    line: int = 0
    places: dict[str, str] = field(default_factory=dict)
    multi_token: str | None = None

    def __post_init__(self) -> None:
        check_choice("view of the MLPs", self.mlp, VIEWS)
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

    @property
    def reads_target(self) -> bool:
        return not callable(self.metric) and self.metric != "kl"

    @property
    def measured(self) -> Metric:
        """The metric, with its default. Answers that count whole have no logit."""
        whole = self.multi_token == "whole" and not self.raw
        return self.metric or ("logprob" if whole else "logit")

    def of(self, row: "Question") -> "Question":
        """This question, asked of a row. A row has no part that this has, but to respell it."""
        return replace(
            self,
            prompt=row.prompt,
            target=row.target or self.target,
            versus=row.versus or self.versus,
            contrast=self.contrast if row.contrast is None else row.contrast,
            line=row.line,
            places=row.places,
            multi_token=row.multi_token,
        )
