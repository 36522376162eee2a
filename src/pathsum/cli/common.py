"""The options that every command has: which model is loaded, and how the result is shown."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cyclopts import Group, Parameter

import pathsum
from pathsum.cli.arguments import Flag, Repeated, with_flags
from pathsum.errors import PathsumError, check_choice, need_extra
from pathsum.files import FIGURES, check_output

_FIGURE_OPTIONS = ("kind", "edges", "top", "caption")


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

    revision: Repeated = ()
    device: str = "auto"
    dtype: str = "float32"
    json: Flag = False
    figure: Path | None = None
    figure_option: Repeated = ()

    def __post_init__(self) -> None:
        if self.figure_option and not self.figure:
            raise PathsumError("--figure-option is for a figure. Give --figure FILE too.")
        for text in self.figure_option:
            _figure_option(text)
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
        """The figure is saved first, as whatever reads the output may stop before its end."""
        try:
            if self.figure:
                result.save(self.figure, **dict(map(_figure_option, self.figure_option)))
        except PathsumError:
            self._print(result)  # It may have taken long, and is not lost for want of its figure.
            raise
        self._print(result)

    def _print(self, result: "pathsum.Result") -> None:
        from pathsum.draw.blocks import reworded, show
        from pathsum.questions.result import blocks_of

        if self.json:
            print(json.dumps(result.to_dict()))
        else:
            show(reworded(blocks_of(result), with_flags))


COMMON = Common()


def _figure_option(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise PathsumError(f"--figure-option is {text[:80]!r}, but it must be like edges=15.")
    check_choice("option for a figure", name, _FIGURE_OPTIONS)
    if re.fullmatch("-?[0-9]{1,9}", value):
        return name, int(value)
    return name, {"true": True, "false": False}.get(value.lower(), value)
